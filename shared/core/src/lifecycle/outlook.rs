//! Tells each waiter its place, its start and why it waits.

use std::collections::BTreeMap;

use super::Chore;
use super::schedule::Deferred;
use crate::catalog::{Catalog, DeviceKind, Sku};
use crate::ledger::Ledger;
use crate::plan::{Ask, DEFAULT_LENGTH, WaitReason};
use crate::reservation::{Outlook, Reservation, State};
use crate::time::Timestamp;

/// The minutes that a waiter is told are right to one part in this many.
const WAIT_PRECISION: u32 = 50;
/// How many waiters one plan gives a new place or time, and how many while a box is to be made.
/// The next plan goes on from there, so a long queue moving up holds up no start.
const MAX_RETOLD: usize = 2000;
const MAX_RETOLD_BEFORE_A_START: usize = 100;

/// A SKU on which a newcomer could start now, with up to this many devices.
#[derive(Clone, Copy)]
pub struct FreeNow<'a> {
    pub sku: &'a Sku,
    pub max_reservable: u32,
}

impl Ledger {
    /// `free_now` has the most useful SKUs first.
    pub fn inform(
        &mut self,
        deferred: Vec<Deferred>,
        free_now: &[FreeNow<'_>],
        catalog: &Catalog,
        now: Timestamp,
    ) {
        let is_starting = |holder: &Reservation| holder.chore() == Some(Chore::Provision);
        let most_retold = match self.reservations.values().any(is_starting) {
            true => MAX_RETOLD_BEFORE_A_START,
            false => MAX_RETOLD,
        };
        let mut retold = 0;
        let mut lengths: BTreeMap<String, u32> = BTreeMap::new();
        for Deferred { members, start, reason, promise } in deferred {
            let first = &self.reservations[&members[0]];
            let start = start.filter(|_| first.hold().is_none_or(|hold| hold.until.is_some()));
            let position = lengths.entry(first.request.ask.sku.clone()).or_default();
            *position += 1;
            let outlook = Outlook {
                position: *position,
                start: start.map(|start| Timestamp::from_secs((start.secs() + 30) / 60 * 60)),
                wait_minutes: start.map(|start| {
                    start.since(now).as_secs().div_ceil(60).try_into().unwrap_or(u32::MAX)
                }),
                reason: self.explain(first, &reason, free_now, catalog),
            };
            for id in members {
                let member = self.reservations.get_mut(&id).expect("a plan removes nobody");
                let State::Queued(waiting) = &member.state else { continue };
                if let Some(told) = &waiting.outlook {
                    if waiting.promise == promise && is_still_true(told, &outlook) {
                        continue;
                    }
                    retold += 1;
                    if retold > most_retold {
                        continue;
                    }
                }
                member.count_startless_time(now);
                if let State::Queued(waiting) = &mut member.state {
                    (waiting.outlook, waiting.promise) = (Some(outlook.clone()), promise.clone());
                    waiting.startless_since = start.is_none().then_some(now);
                }
            }
        }
        if retold > most_retold {
            self.request_review();
        }
    }

    fn explain(
        &self,
        waiter: &Reservation,
        reason: &WaitReason,
        free_now: &[FreeNow<'_>],
        catalog: &Catalog,
    ) -> String {
        let why = waiter.hold().map_or_else(|| reason.to_string(), |hold| hold.why.clone());
        let mut sentences = vec![format!("Waiting: {why}.")];
        sentences.extend(waiter.setback.iter().map(|it| format!("Its last try: {}", it.why)));
        sentences.extend(self.agenda.supply.clone());
        if waiter.hold().is_none() && waiter.setback.is_none() {
            let other = free_now.iter().find(|other| other.serves(&waiter.request.ask, catalog));
            sentences.extend(other.map(|other| format!("{} is free now.", other.sku.name)));
        }
        sentences.join(" ")
    }
}

impl FreeNow<'_> {
    /// Whether the same request would start at once if it named this SKU.
    fn serves(&self, ask: &Ask, catalog: &Catalog) -> bool {
        let Some(asked) = catalog.sku(&ask.sku) else { return false };
        let (other, devices) = (self.sku, ask.count * ask.nodes);
        let is_cpu = |sku: &Sku| sku.kind == DeviceKind::Slot;
        // Slices cannot work together as several whole GPUs do.
        let can_share_work = devices == 1 || asked.is_virtual() || !other.is_virtual();
        // In its own pool, what is free may be a gap before someone's promised start.
        let lasts = ask.duration <= DEFAULT_LENGTH || other.machine.name != asked.machine.name;
        other.name != asked.name
            && is_cpu(other) == is_cpu(asked)
            && devices <= self.max_reservable
            && (devices <= other.capacity_per_node || devices % other.capacity_per_node == 0)
            && ask.labels.is_empty()
            && can_share_work
            && lasts
    }
}

impl Reservation {
    /// Since when it has been waiting with no start time, if it is.
    pub(super) fn startless_since(&self) -> Option<Timestamp> {
        let State::Queued(waiting) = &self.state else { return None };
        let has_start = waiting.outlook.as_ref().is_some_and(|outlook| outlook.start.is_some());
        let is_first_wait = self.attempt == 0 && !has_start;
        waiting.startless_since.or(is_first_wait.then_some(self.request.recorded))
    }

    /// Adds the time since [`Self::startless_since`] to its total. The caller restarts that clock.
    pub(super) fn count_startless_time(&mut self, now: Timestamp) {
        if let Some(since) = self.startless_since() {
            self.startless_for += now.since(since);
        }
    }
}

/// Counting every wait down by the minute would rewrite the whole queue at each sweep.
fn is_still_true(told: &Outlook, now: &Outlook) -> bool {
    let is_close = |(told, left): (u32, u32)| told.abs_diff(left) <= left / WAIT_PRECISION;
    (told.position, told.start, &told.reason) == (now.position, now.start, &now.reason)
        && told.wait_minutes.zip(now.wait_minutes).is_none_or(is_close)
}
