//! Puts the ledger before the planner, and writes its decisions back.

use std::collections::BTreeSet;

use super::deadlines::is_complete;
use crate::catalog::{Catalog, Machine};
use crate::fleet::Fleet;
use crate::id::ReservationId;
use crate::ledger::{Ledger, ids_of, place_of};
use crate::plan::{
    Allowances, Claim, Decision, Offer, Placement, Pool, Promise, WaitReason, Waiter, offers, plan,
};
use crate::reservation::{DiskWish, Ending, Reservation, Starting, State};
use crate::time::{SECOND, Timestamp};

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
    pub(super) promise: Option<Promise>,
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
                Some(Claim { id: holder.id(), placement, until, has_disk: holder.disk.is_some() })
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
        self.note_suspended_promises(scene);
        self.restore_lost_time(Some(scene), now);
        let units: Vec<_> = self.queue().iter().map(|unit| ids_of(unit)).collect();
        let plan = self.as_pool(scene, plan);
        let next_retry = self.next_retry(now).filter(|_| !units.is_empty());
        self.agenda.review_at = plan.review_at.into_iter().chain(next_retry).min();
        let (mut deferred, mut promised_nodes) = (Vec::new(), BTreeSet::new());
        for (members, decision) in units.into_iter().zip(plan.decisions) {
            match decision {
                Decision::Start(placements) => {
                    let is_backfill = placements.iter().any(|it| promised_nodes.contains(&it.node));
                    for (id, placement) in members.into_iter().zip(placements) {
                        self.reservations.entry(id).and_modify(|member| {
                            let end = now + scene.allowances.startup + member.duration;
                            member.claim(placement, is_backfill.then_some(end), now)
                        });
                    }
                }
                Decision::Wait { start, reason, promise } => {
                    promised_nodes.extend(promise.iter().flat_map(|it| it.nodes.iter().cloned()));
                    deferred.push(Deferred { members, start, reason, promise })
                }
                Decision::Impossible(_) if self.reservations[&members[0]].may_fit_again(scene) => {
                    let reason = WaitReason::NoMachine;
                    deferred.push(Deferred { members, start: None, reason, promise: None })
                }
                Decision::Impossible(why) => self.end(&members[0], Ending::failed(why, now)),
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
    fn may_fit_again(&self, scene: &Scene<'_>) -> bool {
        let ask = &self.request.ask;
        let was_planned =
            !matches!(&self.state, State::Queued(waiting) if waiting.outlook.is_none());
        let sku = scene.catalog.skus_of(&scene.machine.name).find(|sku| sku.name == ask.sku);
        (was_planned || self.attempt > 0) && sku.is_some_and(|it| ask.count <= it.capacity_per_node)
    }

    fn claim(&mut self, placement: Placement, ends_by: Option<Timestamp>, now: Timestamp) {
        self.count_startless_time(now);
        self.attempt += 1;
        self.pod_uid = None;
        self.inherited_pod = None;
        self.setback = None;
        self.applied = Default::default();
        let progress = "Devices claimed; creating the box.".into();
        self.state = State::Preparing(Starting {
            placement,
            since: now,
            ports: None,
            progress,
            troubled_since: None,
            ends_by,
        });
    }
}

fn waiter<'a>(unit: &[&'a Reservation], now: Timestamp) -> Waiter<'a> {
    let first = unit[0];
    let (promise, not_before) = match &first.state {
        State::Queued(waiting) => {
            (waiting.promise.as_ref(), first.held_until(now).max(first.paused_until(now)))
        }
        // Its last pod still has the name that its next one needs.
        _ => (None, first.paused_until(now).max(now + SECOND)),
    };
    Waiter {
        ask: &first.request.ask,
        arrived: place_of(unit).arrived,
        has_disk: first.request.options.disk != DiskWish::None,
        promise,
        not_before,
        shunned: &first.shunned,
    }
}
