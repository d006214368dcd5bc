//! A start that was promised stands, whatever happens around it.

use gpuslice_core::catalog::DeviceKind;
use gpuslice_core::fleet::{Devices, Stock};
use gpuslice_core::id::ReservationId;
use gpuslice_core::lifecycle::observations::PodState;
use gpuslice_core::time::{HOUR, MINUTE, SECOND};

use crate::pool::{Pool, extend};

/// One node with a box that ends in an hour, a waiter for the whole node, and a backfill of the
/// same hour that is still starting.
fn with_backfill() -> (Pool, ReservationId, ReservationId) {
    let mut pool = Pool::of(1);
    pool.run(4, 1);
    let (waiter, backfill) = (pool.ask(8, 1), pool.ask(4, 1));
    (pool, waiter, backfill)
}

#[test]
fn the_queue_limit_counts_only_time_without_a_start() {
    let mut pool = Pool::of(1);
    pool.run(1, 240);
    let waiter = pool.ask(8, 1);

    pool.wait(HOUR * 100);
    assert_eq!(pool.status(&waiter).wait_minutes, Some(140 * 60));

    pool.fleet.nodes[0].withheld = Some("it is cordoned".into());
    pool.plan();
    pool.wait(HOUR * 47);
    assert_eq!(pool.status(&waiter).start, None);
    pool.wait(HOUR);
    assert!(pool.ending(&waiter).reason.contains("with no start time"));
}

#[test]
fn a_backfill_cannot_extend_into_a_promise_during_a_cordon() {
    let (mut pool, waiter, backfill) = with_backfill();
    pool.come_up(&[&backfill]);

    pool.fleet.nodes[0].withheld = Some("it is cordoned".into());
    pool.plan();
    pool.edit(&backfill, "m1", extend(23 * 60));
    pool.fleet.nodes[0].withheld = None;
    pool.plan();

    assert!(pool.get(&backfill).notices[0].text.contains("ahead of an earlier request"));
    assert_eq!(pool.status(&waiter).wait_minutes, Some(60));
}

#[test]
fn a_backfill_that_is_slow_to_start_is_shortened_and_told() {
    let (mut pool, waiter, backfill) = with_backfill();

    pool.wait(MINUTE * 20);
    pool.come_up(&[&backfill]);

    assert_eq!(pool.running(&backfill).expires, pool.now + MINUTE * 40);
    assert!(pool.get(&backfill).notices[0].text.contains("20m shorter"));
    assert_eq!(pool.status(&waiter).wait_minutes, Some(40));
}

#[test]
fn a_backfill_that_would_lose_half_its_time_gives_way() {
    let (mut pool, waiter, backfill) = with_backfill();

    pool.wait(MINUTE * 30);
    pool.see(&[&backfill], PodState::Gone);

    assert!(pool.status_line(&backfill).contains("gave way"));
    assert_eq!(pool.status(&waiter).wait_minutes, Some(30));
}

#[test]
fn a_slow_backfill_keeps_its_length_where_there_is_room() {
    let mut pool = Pool::of(1);
    pool.run(4, 3);
    let (_, backfill) = (pool.ask(8, 1), pool.ask(4, 1));

    pool.wait(MINUTE * 20);
    pool.come_up(&[&backfill]);

    assert_eq!(pool.running(&backfill).expires, pool.now + HOUR);
}

#[test]
fn a_group_whose_last_part_is_delivered_late_goes_behind_promises_made_meanwhile() {
    let mut pool = Pool::of(2);
    (0..2).for_each(|_| drop(pool.run(8, 1)));
    let [zero, one] = [pool.part(0), pool.part(1)];
    pool.admit(zero);
    pool.wait(SECOND);
    let waiter = pool.ask(8, 1);

    pool.wait(SECOND * 7);
    let one = pool.admit(one);

    assert_eq!([&waiter, &one].map(|id| pool.status(id).wait_minutes), [Some(60), Some(120)]);
}

#[test]
fn a_waiter_outlasts_the_replacement_of_the_only_node_that_fits_it() {
    let mut pool = Pool::of(2);
    for (node, usable) in pool.fleet.nodes.iter_mut().zip([4, 16]) {
        let (kind, resource) =
            (DeviceKind::Slice("1g.10gb".into()), "nvidia.com/mig-1g.10gb".into());
        node.devices =
            Devices::Counted(vec![Stock { kind, resource, usable, foreign: 0, leaving: 0 }]);
    }
    let [holder, waiter] = [16, 8].map(|count| {
        let mut request = pool.request(count, 1);
        request.ask.sku = "h100-mig-1g".into();
        pool.admit(request)
    });
    pool.come_up(&[&holder]);

    let replaced = pool.fleet.nodes.remove(1);
    pool.see(&[&holder], PodState::Gone);
    assert_eq!(pool.status(&waiter).start, None);

    pool.fleet.nodes.push(replaced);
    pool.see(&[&holder], PodState::Gone);
    assert!(pool.is_preparing(&waiter));
}
