//! Tells each waiter its place, its start and why it waits.

use std::collections::BTreeMap;

use super::BoxAction;
use super::schedule::Deferred;
use crate::catalog::{Catalog, DeviceKind, Sku};
use crate::ledger::Ledger;
use crate::plan::{Ask, DEFAULT_LENGTH};
use crate::reservation::{Reservation, State};
use crate::time::Timestamp;
use crate::waiting::QueueStatus;

/// The minutes that a waiter is told are right to one part in this many.
const WAIT_PRECISION: u32 = 50;
/// How many waiters one plan gives a new position or time, and how many while a box is to be made.
/// The next plan updates the rest, so a long queue that moves up does not delay a start.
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
    pub fn update_queue_statuses(
        &mut self,
        deferred: Vec<Deferred>,
        free_now: &[FreeNow<'_>],
        catalog: &Catalog,
        now: Timestamp,
    ) {
        let is_starting = |holder: &Reservation| holder.action() == Some(BoxAction::Provision);
        let most_retold = match self.reservations.values().any(is_starting) {
            true => MAX_RETOLD_BEFORE_A_START,
            false => MAX_RETOLD,
        };
        let mut retold = 0;
        let mut lengths: BTreeMap<String, u32> = BTreeMap::new();
        for Deferred { members, start, reason, promise } in deferred {
            let first = &self.reservations[&members[0]];
            let check = first.slowest_check();
            let start = start.filter(|_| check.is_none_or(|check| check.until.is_some()));
            let needs_only_devices = check.is_none() && first.failed_attempt.is_none();
            let other = free_now.iter().find(|other| other.serves(&first.request.ask, catalog));
            let position = lengths.entry(first.request.ask.sku.clone()).or_default();
            *position += 1;
            let status = QueueStatus {
                position: *position,
                start: start.map(|start| Timestamp::from_secs((start.secs() + 30) / 60 * 60)),
                wait_minutes: start.map(|start| {
                    start.since(now).as_secs().div_ceil(60).try_into().unwrap_or(u32::MAX)
                }),
                reason: check.map_or(reason, |check| check.why.clone()),
                launch: self.pool_state.launch.clone(),
                free_now: other.filter(|_| needs_only_devices).map(|other| other.sku.name.clone()),
            };
            for id in members {
                let member = self.reservations.get_mut(&id).expect("a plan removes nobody");
                let State::Queued(waiting) = &member.state else { continue };
                if let Some(told) = &waiting.status {
                    if waiting.promise == promise && is_still_true(told, &status) {
                        continue;
                    }
                    retold += 1;
                    if retold > most_retold {
                        continue;
                    }
                }
                member.count_startless_time(now);
                if let State::Queued(waiting) = &mut member.state {
                    (waiting.status, waiting.promise) = (Some(status.clone()), promise.clone());
                    waiting.startless_since = start.is_none().then_some(now);
                }
            }
        }
        if retold > most_retold {
            self.request_replan();
        }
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
    /// Says why it waits, in a clause and then in sentences. Returns `None` until it is planned.
    pub fn why_waiting(&self) -> Option<String> {
        let status = self.queue_status()?;
        let mut sentences = vec![format!("{}.", status.reason)];
        sentences.extend(self.failed_attempt.iter().map(|it| format!("Its last try: {}", it.why)));
        sentences.extend(status.launch.iter().map(ToString::to_string));
        sentences.extend(status.free_now.iter().map(|sku| format!("{sku} is free now.")));
        Some(sentences.join(" "))
    }

    /// Since when it has been waiting with no start time, if it is.
    pub(super) fn startless_since(&self) -> Option<Timestamp> {
        let waiting = self.waiting()?;
        let has_start = waiting.status.as_ref().is_some_and(|status| status.start.is_some());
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
fn is_still_true(told: &QueueStatus, now: &QueueStatus) -> bool {
    let is_close = |(told, left): (u32, u32)| told.abs_diff(left) <= left / WAIT_PRECISION;
    *told == QueueStatus { wait_minutes: told.wait_minutes, ..now.clone() }
        && told.wait_minutes.zip(now.wait_minutes).is_none_or(is_close)
}
