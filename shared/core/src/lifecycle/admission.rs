//! Admission checks keep a waiter from starting until all that it needs, besides devices, is ready.

use crate::id::ReservationId;
use crate::ledger::Ledger;
use crate::reservation::{Reservation, State};
use crate::time::{SECOND, Timestamp};
use crate::waiting::{AdmissionCheck, PendingCheck};

impl Reservation {
    /// The pending check that is expected to pass last.
    pub fn slowest_check(&self) -> Option<&PendingCheck> {
        self.waiting()?.checks.values().max_by_key(|it| it.until.unwrap_or(Timestamp::NEVER))
    }

    /// The earliest start that its checks allow. A check stays pending even past its estimate.
    pub(super) fn admitted_from(&self, now: Timestamp) -> Timestamp {
        let until = |it: &PendingCheck| it.until.unwrap_or(Timestamp::NEVER).max(now + SECOND);
        self.slowest_check().map_or(Timestamp::default(), until)
    }
}

impl Ledger {
    /// Records that a waiter's check is pending or, with `None`, that it has passed. An estimate is
    /// kept until its time has come, so that repeating a check rewrites nothing.
    pub fn set_check(
        &mut self,
        id: &ReservationId,
        check: AdmissionCheck,
        pending: Option<PendingCheck>,
        now: Timestamp,
    ) {
        let state = self.reservations.get_mut(id).map(|waiter| &mut waiter.state);
        let Some(State::Queued(waiting)) = state else { return };
        match (waiting.checks.get(&check), pending) {
            (old, new) if old == new.as_ref() => return,
            (Some(old), Some(new)) if old.why == new.why && old.until > Some(now) => return,
            (_, Some(new)) => waiting.checks.insert(check, new),
            (_, None) => waiting.checks.remove(&check),
        };
        self.request_replan();
    }
}
