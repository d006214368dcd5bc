use gpuslice_core::lifecycle::observations::{Culprit, NodeState, Observation, PodState};
use gpuslice_core::reservation::Outcome;
use gpuslice_core::time::{HOUR, MINUTE, SECOND};

use crate::pool::{Pool, TIMEOUTS};

#[test]
fn a_request_that_the_scheduler_refuses_keeps_its_place() {
    let mut pool = Pool::of(1);
    let (refused, later) = (pool.ask(8, 1), pool.ask(8, 1));
    pool.provision(&refused);

    for _ in 0..2 {
        pool.see(&[&refused], PodState::Unschedulable("no room".into()));
        pool.now = pool.now + MINUTE;
    }
    pool.see(&[&refused], PodState::Gone);
    pool.wait(MINUTE);

    assert!(pool.is_preparing(&refused));
    assert_eq!((pool.get(&refused).attempt, pool.status(&later).position), (2, 1));
}

#[test]
fn an_image_that_cannot_be_pulled_fails_only_after_some_patience() {
    let mut pool = Pool::of(1);
    let id = pool.ask(1, 1);
    let failing =
        PodState::Failing { why: "no such image".into(), logs: None, culprit: Culprit::Request };

    pool.see(&[&id], failing.clone());
    assert!(pool.is_preparing(&id));

    pool.wait(MINUTE * 3);
    pool.see(&[&id], failing);
    assert_eq!(pool.ending(&id).reason, "no such image");
    assert!(pool.ledger.nodes.is_empty(), "no node is blamed");
}

#[test]
fn a_silent_node_is_a_warning_first_and_a_loss_later() {
    let mut pool = Pool::of(1);
    let id = pool.run(1, 1);
    let silent = Observation {
        pod: PodState::Starting(String::new()),
        machine: NodeState::SilentSince(pool.now),
        oom_at: None,
    };

    pool.see_all(&[&id], silent.clone());
    assert!(pool.running(&id).trouble.as_ref().unwrap().contains("has not answered"));

    pool.wait(MINUTE * 5);
    pool.see_all(&[&id], silent);
    assert!(pool.ending(&id).reason.contains("node-0, was lost"));
}

#[test]
fn each_oom_kill_is_counted_once_and_ends_nothing() {
    let mut pool = Pool::of(1);
    let (id, start) = (pool.run(1, 1), pool.now);

    for at in [start, start, start + SECOND] {
        pool.see_all(
            &[&id],
            Observation {
                pod: PodState::Ready { ip: None },
                machine: NodeState::Fine,
                oom_at: Some(at),
            },
        );
    }

    assert_eq!(pool.running(&id).oom.as_ref().unwrap().count, 2);
}

#[test]
fn every_wait_has_a_deadline() {
    let mut pool = Pool::of(1);
    let (mut own_image, mut nowhere) = (pool.request(1, 1), pool.request(1, 1));
    own_image.options.image = Some("mine:1".into());
    nowhere.ask.labels.insert("rack".into(), "none".into());
    let (active, preparing, queued) = (pool.run(1, 2), pool.admit(own_image), pool.admit(nowhere));

    pool.wait(HOUR);
    assert_eq!(pool.ending(&preparing).outcome, Outcome::Failed);
    pool.wait(HOUR);
    assert_eq!(pool.ending(&active).outcome, Outcome::Expired);
    pool.wait(HOUR * 47);
    assert_eq!(pool.ending(&queued).outcome, Outcome::Cancelled);
}

#[test]
fn the_next_look_is_soon_for_a_starting_pod_and_at_the_first_warning_for_a_running_one() {
    let mut pool = Pool::of(1);
    let id = pool.ask(1, 1);
    assert_eq!(pool.ledger.next_pass_at(&TIMEOUTS, pool.now), Some(pool.now + SECOND));

    pool.come_up(&[&id]);
    let reservation = pool.ledger.reservations.get_mut(&id).unwrap();
    reservation.dev_box.applied = reservation.dev_box.wanted.clone();

    assert_eq!(pool.ledger.next_pass_at(&TIMEOUTS, pool.now), Some(pool.now + MINUTE * 30));
}
