//! Puts the ledger before the planner, and writes its decisions back.

use std::collections::BTreeMap;

use super::Chore;
use super::deadlines::is_complete;
use crate::catalog::{Catalog, DeviceKind, Machine};
use crate::fleet::Fleet;
use crate::id::ReservationId;
use crate::ledger::{Ledger, ids_of, place_of};
use crate::plan::{
    Allowances, Claim, Decision, Offer, Placement, Pool, Promise, WaitReason, Waiter, offers, plan,
};
use crate::reservation::{Ending, Outlook, Reservation, Starting, State};
use crate::time::{SECOND, Timestamp};

/// The minutes that a waiter is told are right to one part in this many.
const WAIT_PRECISION: u32 = 50;
/// How many waiters one plan gives a new place or time, and how many while a box is to be made.
/// The next plan goes on from there, so a long queue moving up holds up no start.
const MAX_RETOLD: usize = 2000;
const MAX_RETOLD_BEFORE_A_START: usize = 100;

/// All that planning needs besides the ledger.
#[derive(Clone, Copy)]
pub struct Scene<'a> {
    pub catalog: &'a Catalog,
    pub machine: &'a Machine,
    pub fleet: &'a Fleet,
    pub allowances: Allowances,
    pub now: Timestamp,
}

/// A unit that the plan leaves in the queue.
pub struct Deferred {
    pub members: Vec<ReservationId>,
    pub start: Option<Timestamp>,
    pub reason: WaitReason,
    promise: Option<Promise>,
}

impl Ledger {
    /// The units that wait, in order. A group takes its place once all its parts have come.
    pub fn queue(&self) -> Vec<Vec<&Reservation>> {
        let mut units = self.units();
        units.retain(|unit| is_complete(unit) && unit.iter().all(|member| member.is_waiting()));
        units
    }

    /// Lends the planner's view of the ledger. Its queue is that of [`Self::queue`].
    pub fn as_pool<R>(&self, scene: &Scene<'_>, ask_planner: impl FnOnce(&Pool<'_>) -> R) -> R {
        let Scene { catalog, machine, fleet, allowances, now } = *scene;
        let claims: Vec<_> = (self.reservations.values())
            .filter_map(|holder| {
                let (placement, until) =
                    holder.state.placement().zip(holder.claimed_until(allowances, now))?;
                Some(Claim { id: holder.id(), placement, until })
            })
            .collect();
        let queue: Vec<_> = self.queue().iter().map(|unit| waiter(unit, now)).collect();
        let standing = &self.standing(allowances, now);
        let memory = &self.agenda.memory;
        ask_planner(&Pool {
            catalog,
            machine,
            fleet,
            claims: &claims,
            queue: &queue,
            standing,
            memory,
            allowances,
            now,
        })
    }

    pub fn offers(&self, scene: &Scene<'_>) -> Vec<Offer> {
        self.as_pool(scene, offers)
    }

    /// Sets how the pods of groups that have none yet will be named.
    pub fn rank_pods(&mut self, is_ranked: bool) {
        for member in self.reservations.values_mut() {
            if member.request.group.is_some() && matches!(member.state, State::Queued(_)) {
                member.ranked_pods = is_ranked;
            }
        }
    }

    /// Claims devices for all who can start, and fences the nodes to re-slice. Those who are left
    /// are returned, to be passed to [`Self::inform`].
    pub fn schedule(&mut self, scene: &Scene<'_>) -> Vec<Deferred> {
        let now = scene.now;
        let units: Vec<_> = self.queue().iter().map(|unit| ids_of(unit)).collect();
        let plan = self.as_pool(scene, plan);
        let mut deferred = Vec::new();
        self.agenda.review_at = plan.review_at;
        for (members, decision) in units.into_iter().zip(plan.decisions) {
            match decision {
                Decision::Start(placements) => {
                    for (id, placement) in members.into_iter().zip(placements) {
                        self.reservations
                            .entry(id)
                            .and_modify(|member| member.claim(placement, now));
                    }
                }
                Decision::Wait { start, reason, promise } => {
                    deferred.push(Deferred { members, start, reason, promise })
                }
                Decision::Impossible(why) => self.end(&members[0], Ending::failed(why, now)),
            }
        }
        for (node, layout) in plan.reslices {
            self.nodes.entry(node).or_default().slicing.begin_on_demand(layout, now);
        }
        deferred
    }

    /// Tells each waiter its place, its start and why it waits. `free_now` has the SKUs that a
    /// newcomer could start on, the most useful first.
    pub fn inform(
        &mut self,
        deferred: Vec<Deferred>,
        free_now: &[String],
        catalog: &Catalog,
        now: Timestamp,
    ) {
        let has_gpu = |sku: &str| catalog.sku(sku).is_some_and(|sku| sku.kind != DeviceKind::Slot);
        let is_starting = |holder: &Reservation| holder.chore() == Some(Chore::Provision);
        let most_retold = match self.reservations.values().any(is_starting) {
            true => MAX_RETOLD_BEFORE_A_START,
            false => MAX_RETOLD,
        };
        let mut retold = 0;
        let mut lengths: BTreeMap<String, u32> = BTreeMap::new();
        for Deferred { members, start, reason, promise } in deferred {
            let sku = self.reservations[&members[0]].request.ask.sku.clone();
            let hold = self.reservations[&members[0]].hold();
            let start = start.filter(|_| hold.is_none_or(|hold| hold.until.is_some()));
            let why = hold.map_or_else(|| reason.to_string(), |hold| hold.why.clone());
            let mut reason = format!("Waiting: {why}.");
            if let Some(supply) = &self.agenda.supply {
                reason = format!("{reason} {supply}");
            }
            if hold.is_none()
                && let Some(other) =
                    free_now.iter().find(|other| **other != sku && has_gpu(other) == has_gpu(&sku))
            {
                reason = format!("{reason} {other} is free now.");
            }
            let position = lengths.entry(sku).or_default();
            *position += 1;
            let outlook = Outlook {
                position: *position,
                start: start.map(|start| Timestamp::from_secs((start.secs() + 30) / 60 * 60)),
                wait_minutes: start.map(|start| {
                    start.since(now).as_secs().div_ceil(60).try_into().unwrap_or(u32::MAX)
                }),
                reason,
            };
            for id in members {
                let Some(Reservation { state: State::Queued(waiting), .. }) =
                    self.reservations.get_mut(&id)
                else {
                    continue;
                };
                if let Some(told) = &waiting.outlook {
                    if waiting.promise == promise && is_still_true(told, &outlook) {
                        continue;
                    }
                    retold += 1;
                    if retold > most_retold {
                        continue;
                    }
                }
                (waiting.outlook, waiting.promise) = (Some(outlook.clone()), promise.clone());
            }
        }
        if retold > most_retold {
            self.request_review();
        }
    }
}

impl Reservation {
    fn claim(&mut self, placement: Placement, now: Timestamp) {
        self.attempt += 1;
        self.pod_uid = None;
        self.inherited_pod = None;
        self.applied = Default::default();
        let progress = "Devices claimed; creating the box.".into();
        self.state = State::Preparing(Starting {
            placement,
            since: now,
            ports: None,
            progress,
            troubled_since: None,
        });
    }
}

/// Counting every wait down by the minute would rewrite the whole queue at each sweep.
fn is_still_true(told: &Outlook, now: &Outlook) -> bool {
    let is_close = |(told, left): (u32, u32)| told.abs_diff(left) <= left / WAIT_PRECISION;
    (told.position, told.start, &told.reason) == (now.position, now.start, &now.reason)
        && told.wait_minutes.zip(now.wait_minutes).is_none_or(is_close)
}

fn waiter<'a>(unit: &[&'a Reservation], now: Timestamp) -> Waiter<'a> {
    let first = unit[0];
    let (promise, not_before) = match &first.state {
        State::Queued(waiting) => (waiting.promise.as_ref(), first.held_until(now)),
        // Its last pod still has the name that its next one needs.
        _ => (None, now + SECOND),
    };
    Waiter {
        ask: &first.request.ask,
        arrived: place_of(unit).arrived,
        promise,
        not_before,
        shunned: &first.shunned,
    }
}
