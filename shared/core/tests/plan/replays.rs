//! The simulator keeps one schedule, where production plans at every event. They must agree.

use std::fmt::Write;
use std::time::Duration;

use gpuslice_core::fleet::Node;
use gpuslice_core::plan::{Claim, Waiter};
use gpuslice_core::policy::order::QueueOrder;
use gpuslice_core::simulate::{self, Outcome, Setup, Workload};
use gpuslice_core::time::Timestamp;
use rand::rngs::ChaCha8Rng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};

use crate::nodes::*;
use crate::world::*;

const SETUP: Setup =
    Setup { nodes: 3, reslice: Duration::from_secs(180), order: QueueOrder::Arrival };

/// The minute, length, SKU and count of requests whose mix swings between GPUs and slices.
fn requests(seed: u64) -> Vec<(u32, u32, &'static str, u32)> {
    let rng = &mut ChaCha8Rng::seed_from_u64(seed);
    let gpus = [("h100", 1), ("h100", 1), ("h100", 2), ("h100", 8), ("h100-mig-2g", 1)];
    let slices = [("h100-mig-1g", 1), ("h100-mig-1g", 3), ("h100-mig-2g", 1), ("h100-mig-3g", 1)];
    let mut minute = 0;
    let request = |index: u32| {
        let (sizes, gap) = if index % 150 < 30 { (&gpus[..], 50) } else { (&slices[..], 10) };
        minute += rng.random_range(0..gap);
        let &(sku, count) = sizes.choose(rng).unwrap();
        (minute, *[60, 120, 240, 480].choose(rng).unwrap(), sku, count)
    };
    (0..200).map(request).collect()
}

fn agree(seed: u64, node: fn(&str) -> Node, strategy: fn(&Workload, Setup) -> Outcome) -> Outcome {
    let mut world = World::new(["a", "b", "c"].map(node));
    let mut csv = "arrival_s,duration_s,sku,count\n".to_owned();
    for (minute, minutes, sku, count) in requests(seed) {
        writeln!(csv, "{},{},{sku},{count}", at(minute).secs(), minutes * 60).unwrap();
        world.run_until(at(minute));
        world.request(ask(sku, count, minutes));
    }
    world.run_until(Timestamp::NEVER);

    let outcome = strategy(&Workload::parse(&csv, &CATALOG, "h100").unwrap(), SETUP);
    let starts: Vec<_> = world.started.values().map(|(start, _)| Some(*start)).collect();
    assert_eq!(outcome.starts, starts, "seed {seed}");
    assert!(outcome.mean_wait_minutes > 1.0, "the pool is contended");
    outcome
}

#[test]
fn on_demand_replay_starts_everyone_when_production_would() {
    for seed in 0..3 {
        let outcome = agree(seed, |name| on_demand(whole(name)), simulate::on_demand);
        assert!(outcome.reslices > Some(1) && outcome.substitutions > Some(0));
    }
}

#[test]
fn dynamic_replay_starts_everyone_when_production_would() {
    agree(0, |name| partitionable(name, 8), simulate::dynamic_dra);
}

#[test]
fn replay_in_passes_agrees_with_the_quick_replay() {
    let mut csv = "arrival_s,duration_s,sku,count\n".to_owned();
    for (minute, minutes, sku, count) in requests(7) {
        writeln!(csv, "{},{},{sku},{count}", at(minute).secs(), minutes * 60).unwrap();
    }
    let workload = Workload::parse(&csv, &CATALOG, "h100").unwrap();
    let in_passes = Setup { order: QueueOrder::ByKey(|_, _| 0), ..SETUP };

    for strategy in [simulate::unsliced, simulate::on_demand, simulate::dynamic_dra] {
        assert_eq!(strategy(&workload, in_passes), strategy(&workload, SETUP));
    }
}

#[test]
fn replay_judges_an_order_that_puts_short_requests_first() {
    let csv = "arrival_s,duration_s,sku,count\n0,3600,h100,8\n60,7200,h100,8\n120,600,h100,8\n";
    let workload = Workload::parse(csv, &CATALOG, "h100").unwrap();
    let shortest_first = |waiter: &Waiter<'_>, _: &[Claim<'_>]| waiter.ask.duration.as_secs();
    let starts = |order| {
        let outcome = simulate::unsliced(&workload, Setup { nodes: 1, order, ..SETUP });
        Vec::from_iter(outcome.starts.iter().map(|start| start.unwrap().secs()))
    };

    assert_eq!(starts(QueueOrder::Arrival), [0, 3600, 10_800]);
    assert_eq!(starts(QueueOrder::ByKey(shortest_first)), [0, 4200, 3600]);
}
