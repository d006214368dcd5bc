//! A fault of a node or of the cluster fails no request.

use gpuslice_core::id::ReservationId;
use gpuslice_core::lifecycle::observations::{Culprit, PodState, Report};
use gpuslice_core::time::{HOUR, MINUTE, SECOND};

use crate::pool::{Pool, TIMEOUTS};

/// Keeps the box from starting until its claim is given up.
fn obstruct(pool: &mut Pool, id: &ReservationId, culprit: Culprit) {
    let failing = PodState::Failing { why: "It is broken.".into(), logs: None, culprit };
    pool.provision(id);
    pool.see(&[id], failing.clone());
    pool.wait(TIMEOUTS.failing_start);
    pool.see(&[id], failing);
    pool.see(&[id], PodState::Gone);
}

fn deny(pool: &mut Pool, id: &ReservationId) {
    pool.report(id, Report::Denied("A quota refuses it.".into()));
    pool.see(&[id], PodState::Gone);
}

#[test]
fn pods_that_are_refused_for_ten_seconds_cost_nobody_a_place() {
    let mut pool = Pool::of(1);
    let ids: Vec<_> = (0..12).map(|_| pool.ask(8, 1)).collect();

    for _ in 0..10 {
        deny(&mut pool, &ids[0]);
        pool.wait(SECOND);
    }
    pool.come_up(&[&ids[0]]);

    assert_eq!(pool.running(&ids[0]).expires, pool.now + HOUR);
    assert!(ids[1..].iter().map(|id| pool.status(id).position).eq(1..12));
}

#[test]
fn pods_that_are_refused_for_hours_fail_nobody_and_the_cause_is_shown() {
    let mut pool = Pool::of(1);
    let ids = [(); 3].map(|()| pool.ask(8, 1));

    for _ in 0..600 {
        ids.iter().for_each(|id| deny(&mut pool, id));
        pool.wait(MINUTE);
    }

    assert!(ids.iter().all(|id| pool.get(id).state.ending().is_none()));
    let waiter = ids.iter().find(|id| pool.get(id).state.placement().is_none()).unwrap();
    assert!(pool.status_line(waiter).contains("A quota refuses it."));
}

#[test]
fn a_node_that_cannot_start_a_box_is_withheld_from_everyone_and_tried_again_later() {
    let mut pool = Pool::of(2);
    let first = pool.ask(4, 9);

    obstruct(&mut pool, &first, Culprit::Node);
    pool.come_up(&[&first]);
    let (second, third) = (pool.run(4, 9), pool.ask(4, 1));

    assert_eq!([&first, &second].map(|id| pool.node_of(id)), ["node-1"; 2]);
    assert!(!pool.is_preparing(&third));
    assert_eq!(pool.ledger.pool_state.replan_at, Some(pool.now + MINUTE * 5));

    pool.wait(MINUTE * 5);
    obstruct(&mut pool, &third, Culprit::Node);
    let quarantine = pool.ledger.nodes["node-0"].quarantine.clone().unwrap();
    assert_eq!((quarantine.until, &*quarantine.why), (pool.now + MINUTE * 10, "It is broken."));

    pool.wait(MINUTE * 10);
    pool.come_up(&[&third]);
    assert_eq!((pool.node_of(&third), &pool.ledger.nodes["node-0"].quarantine), ("node-0", &None));
}

#[test]
fn a_node_that_fails_admission_is_withheld_after_one_try() {
    let mut pool = Pool::of(2);
    let first = pool.ask(1, 1);

    pool.see(&[&first], PodState::Rejected("A GPU is lost.".into()));
    let second = pool.ask(1, 1);

    assert_eq!(pool.node_of(&second), "node-1");
}

#[test]
fn a_box_that_no_node_could_start_gives_its_gpus_to_the_next_and_blames_no_node() {
    let mut pool = Pool::of(1);
    let (stuck, next) = (pool.ask(8, 1), pool.ask(8, 1));

    for _ in 0..3 {
        while !pool.is_preparing(&stuck) {
            pool.wait(MINUTE);
        }
        obstruct(&mut pool, &stuck, Culprit::Cluster);
    }

    assert!(pool.is_preparing(&next) && pool.ledger.nodes.is_empty());
    assert!(pool.status_line(&stuck).contains("Its last try: It is broken."));
}

#[test]
fn the_default_image_that_never_comes_up_is_the_nodes_fault() {
    let mut pool = Pool::of(2);
    let id = pool.ask(1, 1);

    pool.wait(TIMEOUTS.preparing);
    pool.see(&[&id], PodState::Gone);

    assert_eq!(pool.node_of(&id), "node-1");
}
