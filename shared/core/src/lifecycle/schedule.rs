//! Puts the ledger before the planner, and writes its decisions back.

use std::collections::BTreeSet;

use super::deadlines::is_complete;
use crate::catalog::{Catalog, Machine};
use crate::dev_box::DevBox;
use crate::fleet::Fleet;
use crate::id::ReservationId;
use crate::ledger::{Ledger, ids_of};
use crate::plan::{
    Allowances, Claim, Decision, Offer, Placement, PlanningInput, Promise, Waiter, offers, plan,
};
use crate::policy::order::{QueueOrder, place_of};
use crate::reservation::{DiskRequest, Ending, Reservation, Starting, State};
use crate::time::{SECOND, Timestamp};
use crate::waiting::WaitReason;

/// All that planning needs besides the ledger.
#[derive(Clone)]
pub struct PlanningContext<'a> {
    pub catalog: &'a Catalog,
    pub machine: &'a Machine,
    pub fleet: Fleet,
    pub order: QueueOrder,
    pub allowances: Allowances,
    pub now: Timestamp,
}

/// A unit that the plan leaves in the queue.
pub struct Deferred {
    pub members: Vec<ReservationId>,
    pub start: Option<Timestamp>,
    pub reason: WaitReason,
    pub(super) promise: Option<Promise>,
}

impl Ledger {
    /// The units that wait, in order. A group takes its place once all its parts have come.
    pub fn queue(&self) -> Vec<Vec<&Reservation>> {
        let mut units = self.units();
        units.retain(|unit| is_complete(unit) && unit.iter().all(|member| member.is_waiting()));
        units
    }

    /// The units that wait, in the order in which the policy has them booked.
    pub fn booking_order(&self, context: &PlanningContext<'_>) -> Vec<Vec<&Reservation>> {
        let mut queue = self.queue();
        if let QueueOrder::ByKey(key) = context.order {
            let claims = self.claims(context);
            queue.sort_by_cached_key(|unit| key(&waiter(unit, context.now), &claims));
        }
        queue
    }

    /// Puts a question to the planner. The input's queue is in [`Self::booking_order`].
    pub(super) fn ask_planner<R>(
        &self,
        context: &PlanningContext<'_>,
        question: impl FnOnce(&PlanningInput<'_>) -> R,
    ) -> R {
        let PlanningContext { catalog, machine, allowances, now, .. } = *context;
        let queue = Vec::from_iter(self.booking_order(context).iter().map(|it| waiter(it, now)));
        question(&PlanningInput {
            catalog,
            machine,
            fleet: &context.fleet,
            claims: &self.claims(context),
            queue: &queue,
            constraints: &self.constraints(allowances, now),
            history: &self.pool_state.history,
            allowances,
            now,
        })
    }

    fn claims(&self, context: &PlanningContext<'_>) -> Vec<Claim<'_>> {
        let claims = self.reservations.values().filter_map(|holder| {
            let (id, owner, has_disk) = (holder.id(), &holder.request.user, holder.disk.is_some());
            let until = holder.claimed_until(context.allowances, context.now)?;
            Some(Claim { id, owner, placement: holder.state.placement()?, until, has_disk })
        });
        claims.collect()
    }

    /// What a newcomer could have of each of the pool's SKUs, and how many units wait for that SKU.
    pub fn offers(&self, context: &PlanningContext<'_>) -> Vec<(Offer, usize)> {
        self.ask_planner(context, |input| {
            let with_waiters = |offer: Offer| {
                let waiters = input.queue.iter().filter(|it| it.ask.sku == offer.sku).count();
                (offer, waiters)
            };
            offers(input).into_iter().map(with_waiters).collect()
        })
    }

    /// Sets how the pods of groups that have none yet will be named.
    pub fn rank_pods(&mut self, is_ranked: bool) {
        for member in self.reservations.values_mut() {
            if member.request.group.is_some() && matches!(member.state, State::Queued(_)) {
                member.dev_box.ranked_pods = is_ranked;
            }
        }
    }

    /// Claims devices for all who can start, and fences the nodes to re-slice. Those who are left
    /// are returned, to be passed to [`Self::update_queue_statuses`].
    pub fn schedule(&mut self, context: &PlanningContext<'_>) -> Vec<Deferred> {
        let now = context.now;
        self.note_suspended_promises(context);
        self.restore_lost_time(Some(context), now);
        let units: Vec<_> = self.booking_order(context).iter().map(|unit| ids_of(unit)).collect();
        let plan = self.ask_planner(context, plan);
        let next_retry = self.next_retry(now).filter(|_| !units.is_empty());
        self.pool_state.replan_at = plan.replan_at.into_iter().chain(next_retry).min();
        let (mut deferred, mut promised_nodes) = (Vec::new(), BTreeSet::new());
        for (members, decision) in units.into_iter().zip(plan.decisions) {
            match decision {
                Decision::Start(placements) => {
                    let is_backfill = placements.iter().any(|it| promised_nodes.contains(&it.node));
                    for (id, placement) in members.into_iter().zip(placements) {
                        self.reservations.entry(id).and_modify(|member| {
                            let end = now + context.allowances.startup + member.duration;
                            member.claim(placement, is_backfill.then_some(end), now)
                        });
                    }
                }
                Decision::Wait { start, reason, promise } => {
                    promised_nodes.extend(promise.iter().flat_map(|it| it.nodes.iter().cloned()));
                    deferred.push(Deferred { members, start, reason, promise })
                }
                Decision::Impossible(_)
                    if self.reservations[&members[0]].may_fit_again(context) =>
                {
                    let reason = WaitReason::NoMachine;
                    deferred.push(Deferred { members, start: None, reason, promise: None })
                }
                Decision::Impossible(why) => {
                    self.end(&members[0], Ending::failed(why.to_string(), now))
                }
            }
        }
        for (node, layout) in plan.reslices {
            self.nodes.entry(node).or_default().slicing.begin_on_demand(layout, now);
        }
        deferred
    }
}

impl Reservation {
    /// A request that was once told to wait is not failed because the node that it fits has gone.
    /// That node may be on its way back.
    fn may_fit_again(&self, context: &PlanningContext<'_>) -> bool {
        let ask = &self.request.ask;
        let was_planned = self.waiting().is_none_or(|waiting| waiting.status.is_some());
        let sku = context.catalog.skus_of(&context.machine.name).find(|sku| sku.name == ask.sku);
        (was_planned || self.attempt > 0) && sku.is_some_and(|it| ask.count <= it.capacity_per_node)
    }

    fn claim(&mut self, placement: Placement, ends_by: Option<Timestamp>, now: Timestamp) {
        self.count_startless_time(now);
        self.attempt += 1;
        self.failed_attempt = None;
        let DevBox { wanted, ranked_pods, .. } = std::mem::take(&mut self.dev_box);
        self.dev_box = DevBox { wanted, ranked_pods, ..DevBox::default() };
        self.state = State::Preparing(Starting { ends_by, ..Starting::new(placement, now) });
    }
}

fn waiter<'a>(unit: &[&'a Reservation], now: Timestamp) -> Waiter<'a> {
    let first = unit[0];
    let (promise, not_before) = match &first.state {
        State::Queued(waiting) => {
            (waiting.promise.as_ref(), first.admitted_from(now).max(first.paused_until(now)))
        }
        // Its last pod still has the name that its next one needs.
        _ => (None, first.paused_until(now).max(now + SECOND)),
    };
    Waiter {
        owner: &first.request.user,
        ask: &first.request.ask,
        arrived: place_of(unit).arrived,
        has_disk: first.request.options.disk != DiskRequest::None,
        promise,
        not_before,
        avoided_nodes: &first.avoided_nodes,
    }
}
