//! Whether a request can have its disk.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{DEFAULT_NAME, Disk, Holder, State};
use crate::id::ReservationId;
use crate::ledger::Ledger;
use crate::reservation::{self, DiskWish, Reservation};
use crate::time::{MINUTE, SECOND, Timestamp};

/// A save is expected to end at the next multiple of this, counted from its start.
const SAVE_ALLOWANCE: Duration = MINUTE.saturating_mul(2);
/// Past this, no devices stand idle for a request that waits for its disk.
const MAX_PROMISED_WAIT: Duration = MINUTE.saturating_mul(10);

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Access {
    Free,
    Later(Hold),
    /// Why not, as a clause, and what to do, as a sentence.
    Denied {
        why: String,
        remedy: String,
    },
}

/// What keeps a waiter from starting, though it keeps its place.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Hold {
    /// An estimate. With none, no devices are set aside for it.
    pub until: Option<Timestamp>,
    /// Follows "Waiting: ".
    pub why: String,
}

/// How far the claim that holds a disk has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tenure {
    Live,
    /// Its pod may still run.
    Ending,
    Over,
}

impl Holder {
    /// By the holder's entry in its pool's ledger.
    pub fn tenure(&self, entry: &Reservation) -> Tenure {
        match &entry.state {
            _ if entry.id() != &self.id || entry.attempt > self.attempt => Tenure::Over,
            // The entry was read while the transaction that lent the disk was being applied.
            _ if entry.attempt < self.attempt => Tenure::Live,
            reservation::State::Preparing(_) | reservation::State::Active(_) => Tenure::Live,
            reservation::State::Releasing { .. } => Tenure::Ending,
            reservation::State::Queued(_) | reservation::State::Ended(_) => Tenure::Over,
        }
    }
}

impl Reservation {
    /// Whether it waits in the queue, and wants a disk.
    pub fn seeks_disk(&self) -> bool {
        self.is_waiting() && self.request.options.disk != DiskWish::None
    }

    pub fn hold(&self) -> Option<&Hold> {
        match &self.state {
            reservation::State::Queued(waiting) => waiting.hold.as_ref(),
            _ => None,
        }
    }

    /// A hold lasts until it is lifted, whatever its estimate was.
    pub fn held_until(&self, now: Timestamp) -> Timestamp {
        let until = |hold: &Hold| hold.until.unwrap_or(Timestamp::NEVER).max(now + SECOND);
        self.hold().map_or(Timestamp::default(), until)
    }
}

impl Ledger {
    /// Sets or lifts a waiter's hold. An estimate stands until its time has come.
    pub fn hold(&mut self, id: &ReservationId, hold: Option<Hold>, now: Timestamp) {
        let Some(Reservation { state: reservation::State::Queued(waiting), .. }) =
            self.reservations.get_mut(id)
        else {
            return;
        };
        let stands = waiting.hold.as_ref().zip(hold.as_ref()).is_some_and(|(old, new)| {
            old.why == new.why && old.until.is_some_and(|until| until > now)
        });
        if !stands && waiting.hold != hold {
            waiting.hold = hold;
            self.request_review();
        }
    }
}

impl DiskWish {
    pub fn name(&self) -> Option<&str> {
        match self {
            Self::None => None,
            Self::Implied => Some(DEFAULT_NAME),
            Self::Named(name) => Some(name),
        }
    }
}

impl Disk {
    pub fn access(&self, wish: &DiskWish, now: Timestamp) -> Access {
        let name = &self.name;
        let later = |since: Timestamp, why: String| {
            let allowances = now.since(since).as_secs() / SAVE_ALLOWANCE.as_secs() + 1;
            let wait = Duration::from_secs(SAVE_ALLOWANCE.as_secs() * allowances);
            Access::Later(Hold { until: (wait <= MAX_PROMISED_WAIT).then(|| since + wait), why })
        };
        match &self.state {
            State::Held { holder, .. } => Access::Denied {
                why: format!("'{name}' is in use by reservation {}", holder.id.short()),
                remedy: "Cancel that one first, or choose another disk with --disk.".into(),
            },
            _ if self.purge_at.is_some_and(|at| at > now) && *wish == DiskWish::Implied => {
                Access::Denied {
                    why: format!("'{name}' was deleted"),
                    remedy: format!("Reserve with --disk {name} to have it back."),
                }
            }
            State::Idle => Access::Free,
            State::Cloning { since, .. } => {
                later(*since, format!("the disk that '{name}' copies is being saved"))
            }
            State::Saving(save) => match &save.failure {
                None => later(save.since, format!("disk '{name}' is being saved")),
                Some(failure) => Access::Later(Hold {
                    until: None,
                    why: format!(
                        "saving disk '{name}' failed ({failure}) and is being tried again. Its files are safe; --no-persist starts without them"
                    ),
                }),
            },
        }
    }
}
