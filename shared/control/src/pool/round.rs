//! One round of a pass: read, decide, commit, act.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use gpuslice_core::id::ReservationId;
use gpuslice_core::ledger::{Ledger, ids_of};
use gpuslice_core::lifecycle::edits::Edit;
use gpuslice_core::lifecycle::outlook::FreeNow;
use gpuslice_core::lifecycle::schedule::Scene;
use gpuslice_core::lifecycle::sightings::Report;
use gpuslice_core::plan::Offer;
use gpuslice_core::reservation::{Ending, Reservation, State};
use gpuslice_core::time::Timestamp;
use gpuslice_platform::inventory::Inventory;
use gpuslice_platform::objects::Pod;
use gpuslice_platform::ports::{Fault, Key, Result, Table};
use gpuslice_platform::store::Snapshot;
use gpuslice_platform::store::inbox::Inbox;
use gpuslice_platform::wire::availability;

use super::look::Looked;
use super::set_aside;
use crate::commit::{Committed, Extras};
use crate::wake::Subject;
use crate::{Invocation, Service, disks};

/// Losing this many commits means that others are at work on the pool: leave it to them.
const MAX_LOST_RACES: u32 = 6;
const RETRY_UNREADABLE_CLUSTER: Duration = Duration::from_secs(5);

pub enum Next {
    Again,
    /// Until this time, if nothing is asked of the pool.
    Rest(Option<Timestamp>),
}

/// What one invocation's rounds pass on to each other. Losing it loses only time.
pub struct Pass<'a> {
    pub(super) invocation: &'a Invocation<'a>,
    pool: &'a str,
    pub(super) survey: Option<&'a Inventory>,
    /// The pod that the last round saw move.
    pub(super) watched: Option<Pod>,
    pub(super) reports: Vec<(ReservationId, u32, Report)>,
    /// Those whose chore failed, and is left to a later pass.
    pub(super) stalled: BTreeSet<ReservationId>,
    planning_put_off: bool,
    lost_races: u32,
}

impl<'a> Pass<'a> {
    pub fn new(
        invocation: &'a Invocation<'a>,
        pool: &'a str,
        survey: Option<&'a Inventory>,
    ) -> Self {
        Self {
            invocation,
            pool,
            survey,
            watched: None,
            reports: Vec::new(),
            stalled: BTreeSet::new(),
            planning_put_off: false,
            lost_races: 0,
        }
    }

    pub async fn round(&mut self) -> Result<Next> {
        let service = self.invocation;
        let rules = service.rules();
        let (before, inbox) = service.store.load_with_inbox(self.pool).await?;
        let (mut ledger, mut extras) = (before.ledger.clone(), Extras::default());

        set_aside::tend(service, self.pool, &mut ledger, &inbox, &mut extras).await?;
        let postponed = self.take_in(&mut ledger, inbox, &mut extras);
        ledger.tick(&rules, service.now());
        let mut looked = self.look(&ledger).await;
        ledger.observe(&looked.sightings, &rules, service.now());
        if let Some(gateway) = &service.settings.gateway {
            ledger.route_through(gateway);
        }
        disks::review_holds(service, &mut ledger).await;

        // A pod that is deleted now is often gone in a moment, and one plan can then serve for both.
        let begins_release = ledger.reservations.values().any(|reservation| {
            let is_releasing = |state: &State| matches!(state, State::Releasing { .. });
            is_releasing(&reservation.state)
                && !before
                    .ledger
                    .reservations
                    .get(reservation.id())
                    .is_some_and(|old| is_releasing(&old.state))
        });
        let put_off = begins_release && !self.planning_put_off && self.survey.is_none();
        let is_readable = put_off
            || self.review(&before.ledger, &mut ledger, postponed, &mut extras, &mut looked).await;

        let Committed { snapshot, events } = match service.commit(&before, ledger, extras).await {
            Err(Fault::Unmet(_) | Fault::Conflict(_)) if self.lost_races < MAX_LOST_RACES => {
                self.lost_races += 1;
                service.outside.clock.pause(Duration::from_millis(5 << self.lost_races)).await;
                return Ok(Next::Again);
            }
            committed => committed?,
        };
        self.reports.clear();
        self.survey = None;
        self.planning_put_off = put_off;

        let ledger = &snapshot.ledger;
        let hand_over = hand_over(service, &before.ledger, &snapshot);
        let wake_disks = disks::wake_returned(service, &before, ledger);
        let chores = self.do_chores(ledger, &looked);
        let (has_news, ..) =
            futures::join!(chores, service.announce(events), hand_over, wake_disks);
        let now = service.now();
        let next_look = ledger.next_look(&rules, now);
        let is_review_due = ledger.agenda.review_at.is_some_and(|at| at <= now)
            && snapshot.version != before.version;
        Ok(match is_readable {
            _ if has_news || begins_release => Next::Again,
            true if is_review_due => Next::Again,
            true => Next::Rest(next_look),
            false => Next::Rest(Some(now + RETRY_UNREADABLE_CLUSTER)),
        })
    }

    /// Applies the inbox and the last round's reports. Returns the edits that need the fleet.
    fn take_in(&self, ledger: &mut Ledger, inbox: Inbox, extras: &mut Extras) -> Vec<(Key, Edit)> {
        let now = self.invocation.now();
        for (key, newcomer) in inbox.newcomers {
            extras.bound.entry(newcomer.id().clone()).or_default().push(key.delete());
            extras.admitted.insert(newcomer.id().clone(), newcomer.clone());
            ledger.admit(newcomer, &self.invocation.catalog, now);
        }
        for (id, attempt, report) in &self.reports {
            ledger.report(id, *attempt, report.clone(), &self.invocation.rules(), now);
        }
        apply_edits(ledger, inbox.edits, None, now, extras)
    }

    /// Plans the pool if that is due. False if it was, and the cluster could not be read.
    async fn review(
        &self,
        stored: &Ledger,
        ledger: &mut Ledger,
        postponed: Vec<(Key, Edit)>,
        extras: &mut Extras,
        looked: &mut Looked,
    ) -> bool {
        let service = self.invocation;
        let is_due = ledger.agenda.review_at.is_some_and(|at| at <= service.now());
        if self.survey.is_none() && postponed.is_empty() {
            if !is_due {
                return true;
            }
            // With nobody waiting, only a node that was re-sliced may need a new layout.
            if ledger.queue().is_empty() && ledger.nodes.is_empty() {
                ledger.agenda.review_at = None;
                return true;
            }
        }
        let Some(machine) = service.catalog.machine(self.pool) else {
            let ending = Ending::failed(
                format!("{} is no longer offered. Choose another type.", self.pool),
                service.now(),
            );
            let waiting: Vec<_> = ledger.queue().iter().flat_map(|unit| ids_of(unit)).collect();
            waiting.iter().for_each(|id| ledger.end(id, ending.clone()));
            ledger.agenda.review_at = None;
            return true;
        };
        // What made the review due may have happened after the survey.
        let needs_fresh = self.survey.is_none() || is_due && !ledger.queue().is_empty();
        if needs_fresh && looked.inventory.is_none() {
            looked.inventory = self.inventory().await;
        }
        let Some(inventory) = looked.inventory.as_ref().or(self.survey) else { return false };

        // A pod whose claim ended in this round was seen to be gone, even if an older list has it.
        let fleet = service.fleet(inventory, machine, &[stored, ledger]).await;
        let scene = service.scene(machine, &fleet, service.now());
        apply_edits(ledger, postponed, Some(&scene), scene.now, extras);
        ledger.rank_pods(service.settings.ranks_pods());
        let deferred = disks::schedule(service, ledger, &scene, extras).await;
        if !deferred.is_empty() {
            let free_now = self.free_now(ledger, &scene).await;
            ledger.inform(deferred, &free_now, &service.catalog, scene.now);
        }
        true
    }

    pub(super) async fn inventory(&self) -> Option<Inventory> {
        let inventory = self.invocation.outside.cluster.inventory_of(self.pool).await;
        if let Err(fault) = &inventory {
            tracing::warn!(pool = self.pool, %fault, "nothing starts while the cluster is unreadable");
        }
        inventory.ok()
    }

    /// This pool's SKUs by its own plan, largest first, then the others by their last refresh.
    async fn free_now<'s>(&self, ledger: &Ledger, scene: &Scene<'s>) -> Vec<FreeNow<'s>> {
        let rows =
            self.invocation.outside.tables.scan(Table::Availability).await.unwrap_or_default();
        let rows: BTreeMap<_, _> = rows
            .into_iter()
            .map(availability::Row)
            .map(|row| (row.sku().to_owned(), row))
            .collect();
        let is_closed =
            |name: &String| rows.get(name).is_some_and(|row| row.maintenance().is_some());
        let offered = |offer: Offer| {
            Some(FreeNow {
                sku: scene.catalog.sku(&offer.sku)?,
                max_reservable: offer.max_reservable,
            })
        };
        let mut free: Vec<_> = ledger.offers(scene).into_iter().filter_map(offered).collect();
        free.sort_by(|a, b| b.sku.gpu_equivalent().total_cmp(&a.sku.gpu_equivalent()));
        let elsewhere = scene.catalog.skus().iter().filter(|sku| sku.machine.name != self.pool);
        free.extend(elsewhere.filter_map(|sku| {
            Some(FreeNow { sku, max_reservable: rows.get(&sku.name)?.max_reservable() })
        }));
        free.retain(|it| {
            it.max_reservable > 0 && !is_closed(&it.sku.name) && !is_closed(&it.sku.machine.name)
        });
        free
    }
}

/// Calls the reconciler for a new fence, and scaling for a new waiter. If either call is lost,
/// their schedules make up for it within a minute.
async fn hand_over(service: &Service, before: &Ledger, after: &Snapshot) {
    let (allowances, now) = (service.rules().allowances, service.now());
    let reslicing = |ledger: &Ledger| ledger.reslicing_nodes(allowances, now);
    let is_told_to_wait = |reservation: &Reservation| matches!(&reservation.state, State::Queued(waiting) if waiting.outlook.is_some());
    let is_new_waiter = |waiter: &Reservation| {
        is_told_to_wait(waiter)
            && !before.reservations.get(waiter.id()).is_some_and(is_told_to_wait)
    };

    let mut sent = Ok(());
    if !reslicing(&after.ledger).is_subset(&reslicing(before)) {
        sent =
            service.wake_after(Subject::Layouts(after.pool.clone()).after(0), Duration::ZERO).await;
    }
    if after.ledger.reservations.values().any(is_new_waiter) {
        sent = sent.and(service.wake_by(Subject::Supply(after.pool.clone()).after(0), now).await);
    }
    if let Err(fault) = sent {
        tracing::warn!(pool = after.pool, %fault, "a follow-up was not sent");
    }
}

/// Returns those that could not be judged without a scene.
fn apply_edits(
    ledger: &mut Ledger,
    edits: Vec<(Key, Edit)>,
    scene: Option<&Scene<'_>>,
    now: Timestamp,
    extras: &mut Extras,
) -> Vec<(Key, Edit)> {
    let mut postponed = Vec::new();
    for (key, edit) in edits {
        match ledger.edit(&edit, scene, now) {
            // Applying an edit twice is harmless, so it may leave the inbox in a later transaction.
            Ok(()) => extras.loose.push(key.delete().into()),
            Err(_) => postponed.push((key, edit)),
        }
    }
    postponed
}
