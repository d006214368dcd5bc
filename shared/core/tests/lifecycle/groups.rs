use gpuslice_core::catalog::Catalog;
use gpuslice_core::lifecycle::edits::Change;
use gpuslice_core::lifecycle::observations::PodState;
use gpuslice_core::reservation::{Ending, Outcome, Reservation, State};
use gpuslice_core::time::{HOUR, MINUTE};

use crate::pool::{Pool, TIMEOUTS, extend};

#[test]
fn a_group_starts_when_its_last_part_comes_and_its_clock_when_its_last_box_answers() {
    let mut pool = Pool::of(2);
    let (zero, one) = (pool.part(0), pool.part(1));
    let one = pool.admit(one);
    assert!(!pool.is_preparing(&one));

    let zero = pool.admit(zero);
    pool.come_up(&[&one]);
    assert!(pool.is_preparing(&zero) && pool.is_preparing(&one));

    pool.wait(MINUTE);
    pool.come_up(&[&zero, &one]);
    assert_eq!([&zero, &one].map(|id| pool.running(id).expires), [pool.now + HOUR * 2; 2]);
}

#[test]
fn extending_or_cancelling_one_part_reaches_the_other() {
    let mut pool = Pool::of(2);
    let [zero, one] = [pool.part(0), pool.part(1)].map(|part| pool.admit(part));
    pool.come_up(&[&zero, &one]);

    pool.edit(&one, "m1", extend(60));
    assert_eq!(pool.running(&zero).expires, pool.now + HOUR * 3);

    pool.edit(&zero, "m2", Change::Cancel);
    assert_eq!(pool.ending(&one).outcome, Outcome::Cancelled);
}

#[test]
fn a_part_that_comes_after_its_group_was_cancelled_is_cancelled() {
    let mut pool = Pool::of(2);
    let (zero, one) = (pool.part(0), pool.part(1));
    let zero = pool.admit(zero);
    pool.edit(&zero, "m1", Change::Cancel);
    assert!(!pool.ledger.is_finished(pool.get(&zero), &TIMEOUTS, pool.now));

    let one = pool.admit(one);

    assert_eq!(pool.ending(&one).outcome, Outcome::Cancelled);
    assert!(pool.ledger.is_finished(pool.get(&zero), &TIMEOUTS, pool.now));
}

#[test]
fn a_refused_part_ends_its_group_at_once_with_the_cause() {
    let mut pool = Pool::of(2);
    let (zero, one) = (pool.part(0), pool.part(1));
    let one = pool.admit(one);
    let state = State::Ended(Ending::failed("You have no disk 'wrok'.", pool.now));

    pool.ledger.admit(
        Reservation { state, ..Reservation::queued(zero) },
        &Catalog::builtin(),
        pool.now,
    );

    assert!(pool.ending(&one).reason.contains("no disk 'wrok'"), "{:?}", pool.ending(&one));
}

#[test]
fn a_group_that_stays_incomplete_fails() {
    let mut pool = Pool::of(2);
    let part = pool.part(1);
    let id = pool.admit(part);

    pool.wait(MINUTE * 6);

    assert!(pool.ending(&id).reason.contains("1 of 2 parts"));
}

#[test]
fn a_stranger_cannot_join_or_harm_a_group() {
    let mut pool = Pool::of(2);
    let (zero, mut stranger, one) = (pool.part(0), pool.part(1), pool.part(1));
    stranger.user = "mallory".into();

    let [zero, stranger, one] = [zero, stranger, one].map(|part| pool.admit(part));

    assert!(pool.ending(&stranger).reason.contains("someone else's"));
    assert!(pool.is_preparing(&zero) && pool.is_preparing(&one));
}

#[test]
fn one_refused_pod_sends_the_whole_group_back_once_both_pods_are_gone() {
    let mut pool = Pool::of(2);
    let [zero, one] = [pool.part(0), pool.part(1)].map(|part| pool.admit(part));

    pool.see(&[&zero], PodState::Displaced("OutOfcpu".into()));
    pool.see(&[&zero], PodState::Gone);
    assert!(pool.get(&zero).state.placement().is_some());

    pool.see(&[&zero, &one], PodState::Gone);
    assert_eq!(pool.status(&zero), pool.status(&one));
}
