//! How far a reservation can be extended before it costs a waiter its start.

use super::offers::largest;
use crate::id::ReservationId;
use crate::plan::input::{Claim, MOMENT, PlanningInput};
use crate::plan::search::schedule::Schedule;
use crate::time::Timestamp;

/// The latest end, up to `wanted`, that the claims `ids` can have without delaying any of the first
/// `protected` waiters. The answer is never earlier than the end that the claims have now.
pub fn latest_end(
    input: &PlanningInput<'_>,
    ids: &[ReservationId],
    wanted: Timestamp,
    protected: usize,
) -> Timestamp {
    let ours = |claim: &Claim<'_>| ids.contains(claim.id);
    let present = input.claims.iter().filter(|claim| ours(claim)).map(|claim| claim.until).max();
    let Some(present) = present else { return wanted };
    let queue = &input.queue[..protected.min(input.queue.len())];
    if wanted <= present || queue.is_empty() {
        return wanted.max(present);
    }

    // Each answer is tried by planning with it, since a displaced waiter may lose nothing.
    let starts_with = |claims: &[Claim<'_>]| -> Vec<Timestamp> {
        let bookings = Schedule::new(&PlanningInput { claims, ..*input }).book_queue(queue);
        bookings.iter().map(|b| b.as_ref().map_or(Timestamp::NEVER, |b| b.start)).collect()
    };
    let promised = starts_with(input.claims);
    let harmless = |until: Timestamp| {
        let extend = |claim: &Claim<'_>| ours(claim).then_some(until);
        let claims =
            input.claims.iter().map(|c| Claim { until: extend(c).unwrap_or(c.until), ..*c });
        let starts = starts_with(&claims.collect::<Vec<_>>());
        starts.iter().zip(&promised).all(|(start, promised)| start <= promised)
    };
    if harmless(wanted) {
        return wanted;
    }

    // An extension first hurts where it meets a waiter's start, or the re-slice before it.
    let reslice = input.allowances.reslice.max(MOMENT);
    let mut ends: Vec<_> = promised.iter().flat_map(|&start| [start - reslice, start]).collect();
    ends.retain(|&end| present < end && end < wanted);
    ends.sort_unstable();
    ends.dedup();
    ends.insert(0, present);
    ends[largest(ends.len() as u32 - 1, |at| harmless(ends[at as usize])) as usize]
}
