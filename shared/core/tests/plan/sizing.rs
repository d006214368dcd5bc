use gpuslice_core::catalog::DeviceKind;
use gpuslice_core::fleet::{Compute, Devices, Node};
use gpuslice_core::plan::{Ask, Grant};
use gpuslice_core::waiting::WaitReason;

use crate::nodes::*;
use crate::world::*;

#[test]
fn one_gpu_gets_an_eighth_of_the_node() {
    let decision = World::new([whole("a")]).request(ask("h100", 1, 60));
    let placement = placed(&decision);
    let requests = Compute {
        cpu_millis: 21_375,
        memory_mib: 225_000,
        pods: 1,
        scratch_mib: 75_000,
        ..Compute::default()
    };
    assert_eq!(placement.requests, requests);
    assert_eq!((placement.cpu_limit_millis, placement.memory_limit_mib), (35_625, 247_952));
    assert_eq!(
        (&placement.grant, placement.whole_node),
        (&Grant::Resource("nvidia.com/gpu".into()), false)
    );
}

#[test]
fn whole_node_gets_efa_and_huge_pages_and_no_more_cpu_than_there_is() {
    let decision = World::new([whole("a")]).request(ask("h100", 8, 60));
    let placement = placed(&decision);
    assert!(placement.whole_node);
    assert_eq!((placement.requests.efa_cards, placement.requests.hugepages_mib), (32, 5120));
    assert_eq!(placement.cpu_limit_millis, 190_000);
}

#[test]
fn whole_node_leaves_memory_for_daemons_that_request_none() {
    let decision = World::new([whole("a")]).request(ask("h100", 8, 60));
    assert_eq!(placed(&decision).memory_limit_mib, 2_000_000 - 16 * 1024);
}

#[test]
fn seventh_box_with_a_disk_waits_for_an_attachment_and_one_without_starts() {
    let mut world = World::new([Node { max_volumes: Some(6), ..whole("a") }]);
    for minutes in [90, 60, 90, 90, 90, 90, 90] {
        world.join(ask("h100", 1, minutes)).has_disk = true;
    }
    world.join(ask("h100", 1, 600));

    let decisions = world.pass().decisions;

    assert_eq!(waits(&decisions[6]), (Some(at(60)), WaitReason::Volumes));
    assert_eq!(world.held.len(), 7);
}

#[test]
fn user_with_a_limit_is_never_given_larger_devices() {
    let world = World::new([on_demand(whole("a"))]).holding(ask("h100", 1, 600));
    let slices = ask("h100-mig-1g", 7, 60);

    assert_eq!(placed(&world.clone().request(slices.clone())).kind, DeviceKind::Gpu);
    assert_eq!(waits(&world.clone().request(Ask { exact: true, ..slices })).1, WaitReason::Reslice);
}

#[test]
fn type_without_efa_gets_none() {
    let node = Node { gpus: 4, ..counted("a", &[(GPU, 4)]) };
    let decision = World::new([node]).of_pool("t4").request(ask("t4", 4, 60));
    assert_eq!((placed(&decision).whole_node, placed(&decision).requests.efa_cards), (true, 0));
}

#[test]
fn slices_never_get_efa_even_all_of_them() {
    let decision = World::new([counted("a", &[(G1, 56)])]).request(ask("h100-mig-1g", 56, 60));
    assert_eq!((placed(&decision).whole_node, placed(&decision).requests.efa_cards), (false, 0));
}

#[test]
fn all_32_slices_of_a_balanced_node_run_at_once() {
    let mut world = World::new([balanced("a")]);
    for (sku, slices) in [("h100-mig-1g", 16), ("h100-mig-2g", 8), ("h100-mig-3g", 8)] {
        (0..slices).for_each(|_| _ = world.join(ask(sku, 1, 60)));
    }
    world.pass();
    assert_eq!(world.held.len(), 32);
    assert_eq!(world.held[31].placement.requests.cpu_millis, 190_000 * 3 * 9 / (56 * 10));
}

#[test]
fn cpu_that_other_pods_use_limits_what_starts_and_what_is_offered() {
    let mut world = World::new([whole("a")]);
    world.node("a").room.cpu_millis = 50_000;
    assert_eq!((world.offer("h100").free, world.offer("h100").max_reservable), (2, 2));
    assert_eq!(waits(&world.request(ask("h100", 3, 60))), (None, WaitReason::Foreign));
    placed(&world.request(ask("h100", 2, 60)));
    assert_eq!(waits(&world.request(ask("h100", 1, 60))), (Some(at(60)), WaitReason::Busy));
}

#[test]
fn pod_count_limits_what_starts() {
    let mut world = World::new([whole("a")]);
    world.node("a").room.pods = 1;
    placed(&world.request(ask("h100", 1, 60)));
    assert_eq!(world.offer("h100").free, 0);
    assert_eq!(waits(&world.request(ask("h100", 1, 60))).0, Some(at(60)));
}

#[test]
fn cpu_slot_is_a_third_of_the_node_however_many_are_left() {
    let cpu = Node { gpus: 0, ..node("a", Devices::Slots(2)) };
    let mut world = World::new([cpu]).of_pool("cpu-x86");
    assert_eq!(world.offer("cpu-x86").free, 2);
    let decision = world.request(ask("cpu-x86", 1, 60));
    let placement = placed(&decision);
    assert_eq!((placement.requests.cpu_millis, placement.requests.memory_mib), (53_833, 533_333));
    assert_eq!((&placement.grant, placement.whole_node), (&Grant::Slot, false));
    placed(&world.request(ask("cpu-x86", 1, 90)));
    assert_eq!(waits(&world.request(ask("cpu-x86", 1, 60))).0, Some(at(60)));
}
