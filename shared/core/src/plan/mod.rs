//! Decides who starts where, who waits and why, and until when.

mod types;

pub use types::*;

use crate::id::ReservationId;
use crate::time::Timestamp;

pub fn plan(_pool: &Pool<'_>) -> Plan {
    todo!()
}

/// One offer for each SKU of the pool, once the queue has been served.
pub fn offers(_pool: &Pool<'_>) -> Vec<Offer> {
    todo!()
}

/// The latest `until`, up to `wanted`, that the claims `ids` can have without delaying any of the
/// first `protected` waiters. Never earlier than the one they have.
pub fn latest_end(
    _pool: &Pool<'_>,
    _ids: &[ReservationId],
    _wanted: Timestamp,
    _protected: usize,
) -> Timestamp {
    todo!()
}
