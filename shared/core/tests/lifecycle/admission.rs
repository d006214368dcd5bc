//! A waiter starts only once all of its admission checks have passed.

use gpuslice_core::id::ReservationId;
use gpuslice_core::reservation::Reservation;
use gpuslice_core::time::{HOUR, MINUTE, Timestamp};
use gpuslice_core::waiting::{AdmissionCheck, PendingCheck, WaitReason};

use crate::pool::Pool;

fn set(pool: &mut Pool, id: &ReservationId, check: AdmissionCheck, until: Option<Timestamp>) {
    let why = WaitReason::DiskSaving("work".into());
    let pending = until.map(|until| PendingCheck { until: Some(until), why });
    pool.ledger.set_check(id, check, pending, pool.now);
    pool.plan();
}

#[test]
fn waiter_starts_when_the_last_of_its_checks_passes() {
    let mut pool = Pool::of(1);
    let request = pool.request(8, 1);
    let id = request.id.clone();
    pool.ledger.reservations.insert(id.clone(), Reservation::queued(request));
    let (soon, late) = (pool.now + MINUTE * 5, pool.now + HOUR);

    set(&mut pool, &id, AdmissionCheck::Disk, Some(soon));
    set(&mut pool, &id, AdmissionCheck::Image, Some(late));
    assert_eq!(pool.status(&id).wait_minutes, Some(60));

    set(&mut pool, &id, AdmissionCheck::Image, None);
    assert_eq!(pool.status(&id).wait_minutes, Some(5));

    set(&mut pool, &id, AdmissionCheck::Disk, None);
    assert!(pool.is_preparing(&id));
}
