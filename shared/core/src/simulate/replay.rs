//! One run of a workload on one made-up fleet.
//!
//! A replay in passes runs production's own scheduling step at every event, and works under any
//! order. In order of arrival, planning again gives the same bookings, so there a far quicker
//! replay keeps one schedule and books each request once. A test shows that the two agree.

use std::collections::BTreeMap;
use std::ops::ControlFlow;

use super::Job;
use super::testbed::Testbed;
use crate::fleet::{Devices, Fleet, Node, Strategy};
use crate::id::ReservationId;
use crate::ledger::Ledger;
use crate::lifecycle::schedule::PlanningContext;
use crate::plan::{Allowances, DemandHistory, Fence, PlanningInput, Schedule, Waiter};
use crate::policy::order::QueueOrder;
use crate::reservation::{Membership, Ports, Request, Reservation, Running, State};
use crate::reslice::Slicing;
use crate::time::Timestamp;

#[derive(Default)]
pub struct Replay {
    /// One for each job.
    pub starts: Vec<Option<Timestamp>>,
    pub reslices: usize,
    pub substitutions: usize,
}

impl Testbed<'_> {
    pub fn replay(&self, nodes: Vec<Node>) -> Replay {
        match self.setup.order {
            QueueOrder::Arrival => self.replay_while(nodes, |_, _| ControlFlow::Continue(())),
            QueueOrder::ByKey(_) => self.replay_in_passes(nodes),
        }
    }

    /// Replays in order of arrival. It shows `watch` each job's start as soon as that is booked,
    /// and stops early if `watch` says so.
    pub fn replay_while(
        &self,
        nodes: Vec<Node>,
        mut watch: impl FnMut(&Job, Option<Timestamp>) -> ControlFlow<()>,
    ) -> Replay {
        let follows_demand = nodes.iter().any(|node| node.on_demand.is_some());
        let PlanningContext { catalog, machine, fleet, allowances, now, .. } = self.context(nodes);
        let (constraints, no_history) = Default::default();
        let mut schedule = Schedule::new(&PlanningInput {
            catalog,
            machine,
            fleet: &fleet,
            claims: &[],
            queue: &[],
            constraints: &constraints,
            history: &no_history,
            allowances,
            now,
        });
        let (mut history, mut replay) = (DemandHistory::default(), Replay::default());
        for (job, ask) in self.workload.jobs().iter().zip(&self.asks) {
            replay.reslices += run_until(&mut schedule, job.arrival, &history);
            if follows_demand {
                history.note_arrival(catalog, ask, job.arrival);
            }
            schedule.advance(job.arrival, &history);
            let booking = schedule.book_queue(&[Waiter::new("", ask, job.arrival)]).remove(0);
            replay.reslices += schedule.begin_reslices().len();
            replay.substitutions += booking.iter().filter(|it| it.is_substitution()).count();
            let start = booking.map(|booking| booking.start);
            replay.starts.push(start);
            if watch(job, start).is_break() {
                return replay;
            }
        }
        let last_start = replay.starts.iter().flatten().max().copied().unwrap_or_default();
        replay.reslices += run_until(&mut schedule, last_start, &history);
        replay
    }

    fn replay_in_passes(&self, nodes: Vec<Node>) -> Replay {
        let (jobs, mut context) = (self.workload.jobs(), self.context(nodes));
        let mut replay = Replay { starts: vec![None; jobs.len()], ..Replay::default() };
        let (mut ledger, mut job_of) = (Ledger::default(), BTreeMap::new());
        let mut arrivals = jobs.iter().enumerate().peekable();
        while arrivals.peek().is_some() || !ledger.queue().is_empty() {
            let event = next_event(&ledger, &context);
            let arrival = arrivals.next_if(|(_, job)| event.is_none_or(|at| job.arrival < at));
            let Some(at) = arrival.map(|(_, job)| job.arrival).or(event) else { break };
            let now = context.now.max(at);
            context.now = now;
            replay.reslices += end_what_is_due(&mut ledger, &mut context);
            for (index, request) in arrival.into_iter().flat_map(|(index, _)| self.parts(index)) {
                job_of.insert(request.id.clone(), index);
                ledger.admit(Reservation::queued(request), context.catalog, now);
            }

            let deferred = ledger.schedule(&context);
            ledger.update_queue_statuses(deferred, &[], context.catalog, now);

            for (id, it) in &mut ledger.reservations {
                let (State::Preparing(starting), job) = (&it.state, job_of[id]) else { continue };
                let is_first_part = replay.starts[job].replace(now).is_none();
                let is_larger = starting.placement.kind != jobs[job].kind;
                replay.substitutions += usize::from(is_first_part && is_larger);
                let ports = Ports { ssh: 0, jupyter: None };
                it.state = State::Active(Running::new(starting, ports, now, now + it.duration));
            }
        }
        replay
    }

    /// The requests of one job, as a client would send them: one for each node.
    fn parts(&self, job: usize) -> impl Iterator<Item = (usize, Request)> {
        let (ask, arrived) = (&self.asks[job], self.workload.jobs()[job].arrival);
        let id = move |rank| -> ReservationId {
            format!("{job:08}-{rank}").parse().expect("digits and a hyphen make an ID")
        };
        (0..ask.nodes).map(move |rank| {
            let group = (ask.nodes > 1).then(|| Membership { id: id(0), rank });
            (job, Request { group, ..Request::new(id(rank), "", ask.clone(), arrived) })
        })
    }

    fn context(&self, nodes: Vec<Node>) -> PlanningContext<'_> {
        PlanningContext {
            catalog: &self.catalog,
            machine: self.machine(),
            fleet: Fleet { nodes, ..Fleet::default() },
            order: self.setup.order,
            allowances: Allowances { reslice: self.setup.reslice, ..Allowances::default() },
            now: self.workload.jobs()[0].arrival,
        }
    }
}

/// Runs the pass that follows each end of a reservation or a re-slice. Returns the re-slices begun.
fn run_until(schedule: &mut Schedule<'_>, until: Timestamp, history: &DemandHistory) -> usize {
    let mut reslices = 0;
    while let Some(event) = schedule.next_layout_event().filter(|&event| event <= until) {
        schedule.advance(event, history);
        reslices += schedule.begin_reslices().len();
    }
    reslices
}

/// The next end of a claim or a re-slice, or else the time that the last plan asked for.
fn next_event(ledger: &Ledger, context: &PlanningContext<'_>) -> Option<Timestamp> {
    let PlanningContext { allowances, now, .. } = *context;
    let ends = ledger.reservations.values().filter_map(|it| it.claimed_until(allowances, now));
    let ready = ledger.constraints(allowances, now).into_values().filter_map(|it| match it.fence {
        Some(Fence::Reslicing { ready_at, .. }) => Some(ready_at),
        _ => None,
    });
    ends.chain(ready).chain(ledger.pool_state.replan_at).min()
}

/// Ends the claims and the re-slices whose time has come. Returns how many re-slices ended.
fn end_what_is_due(ledger: &mut Ledger, context: &mut PlanningContext<'_>) -> usize {
    let PlanningContext { catalog, machine, allowances, now, .. } = *context;
    ledger
        .reservations
        .retain(|_, it| it.is_waiting() || it.claimed_until(allowances, now) > Some(now));
    let mut resliced = 0;
    for node in &mut context.fleet.nodes {
        if let Some(record) = ledger.nodes.get_mut(&node.name)
            && let Some(Fence::Reslicing { layout, ready_at }) =
                record.slicing.constraints(allowances, now).fence
            && ready_at <= now
        {
            node.devices = Devices::Counted(layout.stock(catalog, &machine.name, Strategy::Mixed));
            record.slicing = Slicing::resliced(now);
            resliced += 1;
        }
    }
    resliced
}
