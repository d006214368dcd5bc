//! Decides who starts where, who waits and why, and until when.
//!
//! Every plan starts from the claims alone and books the waiters in order of arrival, each at the
//! earliest time that the bookings before it leave open. A later request can therefore start first
//! only in a gap. Bookings only ever take options away, and among equally early ones a waiter
//! keeps its promise, so planning again gives the same times until something ends early or late.

mod board;
mod cards;
mod claims;
mod demand;
mod draft;
mod explain;
mod extension;
mod index;
mod kinds;
mod memory;
mod offers;
mod placement;
mod request;
mod reslicing;
mod search;
mod setting;
mod site;
mod timeline;
mod track;
mod types;

use std::time::Duration;

pub(crate) use board::Board;
pub(crate) use draft::fullest_cards;
pub use extension::latest_end;
pub use memory::Memory;
pub use offers::{DEFAULT_LENGTH, offers};
pub use types::*;

use self::explain::Explainer;
use crate::time::{SECOND, Timestamp};

/// How long devices are expected to stay held once they should have been free.
const MOMENT: Duration = SECOND;
/// How soon to look again when waiters depend on pods whose end no claim will announce.
const LEAVING_REVIEW: Duration = Duration::from_secs(10);

pub fn plan(pool: &Pool<'_>) -> Plan {
    let mut board = Board::new(pool);
    let bookings = board.book_queue(pool.queue);
    let reslices = board.begin_reslices();

    let mut explainer = Explainer::new(pool, &board);
    let decisions: Vec<_> = (pool.queue.iter().zip(bookings))
        .map(|(waiter, booking)| match booking {
            Some(booking) if board.starts_now(&booking) => {
                Decision::Start(board.placements(&booking))
            }
            Some(booking) => Decision::Wait {
                start: Some(booking.start),
                reason: explainer.why_later(waiter, &booking),
                promise: Some(board.promise(booking)),
            },
            None => explainer.why_unbooked(waiter),
        })
        .collect();

    let waits = decisions.iter().any(|decision| matches!(decision, Decision::Wait { .. }));
    let review_at = waits.then(|| review_time(pool, &board)).flatten();
    Plan { decisions, reslices, review_at }
}

/// The next instant at which something opens up without a claim ending.
fn review_time(pool: &Pool<'_>, board: &Board<'_>) -> Option<Timestamp> {
    let retries = pool.queue.iter().flat_map(|waiter| {
        waiter.shunned.iter().map(|(_, until)| *until).chain([waiter.not_before])
    });
    let layouts = board.sites.iter().flat_map(|site| site.layout_times());
    let leaving = board.sites.iter().any(|site| site.has_leaving);
    retries
        .chain(layouts)
        .chain(leaving.then_some(pool.now + LEAVING_REVIEW))
        .filter(|&at| pool.now < at && at < Timestamp::NEVER)
        .min()
}
