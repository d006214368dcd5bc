use gpuslice_core::catalog::DeviceKind;
use gpuslice_core::fleet::{Compute, Devices, Pick};
use gpuslice_core::geometry::{GpuModel, footprint};
use gpuslice_core::plan::{Grant, Placement};
use gpuslice_platform::inventory::dra::claim_specs;
use serde_json::{Map, Value, json};

use crate::cluster::*;

const DRIVER: &str = "gpu.nvidia.com";

fn memory_slices(prefix: &str, slices: u16) -> Map<String, Value> {
    let taken = (0..16).filter(|slice| slices >> slice & 1 == 1);
    taken.map(|slice| (format!("{prefix}{slice}"), json!({ "value": "1" }))).collect()
}

fn gpu(card: u32) -> Value {
    let attributes =
        json!({ "type": { "string": "gpu" }, "uuid": { "string": format!("GPU-{card}") } });
    json!({ "name": format!("gpu-{card}"), "attributes": attributes })
}

fn mig(card: u32, profile: &str, start: u32) -> Value {
    json!({ "name": format!("gpu-{card}-mig-{profile}-{start}"), "attributes": {
        "type": { "string": "mig" },
        "profile": { "string": profile },
        "parentUUID": { "string": format!("GPU-{card}") },
    }})
}

/// Two balanced cards, each listed beside its own slices, as driver v25.8 lists them.
fn both_advertised() -> Vec<Value> {
    let card = |card| {
        let slices = [("3g.40gb", 4, 4), ("2g.20gb", 0, 2), ("1g.10gb", 2, 1), ("1g.10gb", 3, 1)];
        let slices = slices.map(|(profile, start, size)| {
            let uuid = json!(format!("MIG-{card}-{start}"));
            let slice = with(mig(card, profile, start), "attributes/uuid/string", uuid);
            with(slice, "capacity", memory_slices("memorySlice", footprint(start, size)).into())
        });
        slices.into_iter().chain([gpu(card)])
    };
    (0..2).flat_map(card).collect()
}

fn slice(devices: Vec<Value>) -> Value {
    let pool = json!({ "name": "node", "generation": 1, "resourceSliceCount": 1 });
    json!({ "spec": { "driver": DRIVER, "nodeName": "node", "pool": pool, "devices": devices } })
}

fn listing(devices: Vec<Value>) -> Cluster {
    Cluster::of(node("h100", &[], &[])).slice(slice(devices))
}

/// One H100 whose every placement is listed, with its counters in a slice of their own.
fn partitionable() -> Cluster {
    let model = GpuModel::named("h100-80gb").unwrap();
    let consuming = |device, slices| {
        let counters = memory_slices("memory-slice-", slices);
        with(device, "consumesCounters", json!([{ "counterSet": "set", "counters": counters }]))
    };
    let mut devices = vec![consuming(gpu(0), model.whole())];
    for profile in &model.profiles {
        let placed = |&at: &u16| consuming(mig(0, &profile.name, at.trailing_zeros()), at);
        devices.extend(profile.placements.iter().map(placed));
    }
    let counters = json!([{ "name": "set", "counters": memory_slices("memory-slice-", 0xff) }]);
    let slices = [slice(devices), with(slice(vec![]), "spec/sharedCounters", counters)];
    slices.into_iter().fold(Cluster::of(node("h100", &[], &[])), |cluster, slice| {
        cluster.slice(with(slice, "spec/pool/resourceSliceCount", json!(2)))
    })
}

fn claim(devices: &[&str]) -> Value {
    let result = |device| json!({ "driver": DRIVER, "pool": "node", "device": device });
    with(json!({}), "status/allocation/devices/results", devices.iter().map(result).collect())
}

/// How many of each kind could be had, were only that kind asked for.
#[track_caller]
fn free<const N: usize>(cluster: &Cluster, kinds: [&str; N]) -> [usize; N] {
    let node = cluster.node();
    assert_eq!(node.withheld, None);
    let Devices::Listed(cards) = node.devices else { panic!("it has a DRA driver") };
    kinds.map(|kind| {
        let mut count = 0;
        for card in &cards {
            let mut taken = card.foreign | card.leaving;
            for device in card.devices.iter().filter(|device| device.kind.to_string() == kind) {
                if device.footprint & taken == 0 {
                    taken |= device.footprint;
                    count += 1;
                }
            }
        }
        count
    })
}

const BALANCED: [&str; 4] = ["whole GPU", "3g.40gb", "2g.20gb", "1g.10gb"];

#[test]
fn gpu_listed_beside_its_own_slices_is_not_offered() {
    assert_eq!(free(&listing(vec![gpu(0), gpu(1)]), BALANCED), [2, 0, 0, 0]);
    assert_eq!(free(&listing(both_advertised()), BALANCED), [0, 2, 2, 4]);
    listing(both_advertised()).assert_noted("gpu-0 left out: it is cut into slices");
}

#[test]
fn claim_on_the_parent_takes_its_slices() {
    let cluster = listing(both_advertised()).claim(claim(&["gpu-0"]));

    assert_eq!(free(&cluster, BALANCED), [0, 1, 1, 2]);
    assert!(cluster.inventory.held_nodes().contains("node"));
}

#[test]
fn claim_on_a_slice_that_is_listed_no_more_takes_its_card() {
    let cluster = listing(vec![gpu(1), gpu(10)]).claim(claim(&["gpu-1-mig-9-4-4"]));
    assert_eq!(free(&cluster, ["whole GPU"]), [1]);
}

#[test]
fn admin_access_and_other_drivers_hold_nothing() {
    for (field, value) in [("adminAccess", json!(true)), ("driver", json!("nic.example.com"))] {
        let mut claim = claim(&["gpu-0"]);
        claim["status"]["allocation"]["devices"]["results"][0][field] = value;
        let cluster = listing(vec![gpu(0)]).claim(claim);
        assert_eq!(free(&cluster, ["whole GPU"]), [1]);
        assert!(!cluster.inventory.held_nodes().contains("node"));
    }
}

#[test]
fn taint_on_a_parent_reaches_its_slices() {
    let tainted = |index: usize, effect| {
        let mut devices = both_advertised();
        devices[index]["taints"] = json!([{ "key": "gpu.nvidia.com/xid", "effect": effect }]);
        listing(devices)
    };

    assert_eq!(free(&tainted(4, "NoSchedule"), BALANCED), [0, 1, 1, 2]);
    assert_eq!(free(&tainted(0, "NoExecute"), BALANCED), [0, 1, 2, 4]);
    assert_eq!(free(&tainted(4, "None"), BALANCED), [0, 2, 2, 4]);
    tainted(4, "NoSchedule").assert_noted("gpu.nvidia.com/xid:NoSchedule");
}

#[test]
fn only_a_complete_pool_of_the_latest_generation_counts() {
    let newer = with(slice(vec![gpu(0)]), "spec/pool/generation", json!(2));
    assert_eq!(free(&listing(both_advertised()).slice(newer.clone()), BALANCED), [1, 0, 0, 0]);

    let half = with(newer, "spec/pool/resourceSliceCount", json!(2));
    listing(both_advertised()).slice(half).assert_withheld("1 of 2 ResourceSlices");
}

#[test]
fn node_with_both_the_driver_and_the_plugin_is_withheld() {
    let cluster = Cluster::of(node("h100", &[], &[(GPU, "8")])).slice(slice(vec![gpu(0)]));
    cluster.assert_withheld("run only one");
}

#[test]
fn static_slices_with_no_stated_place_are_told_apart_if_they_fit() {
    let slices = |count| listing((0..count).map(|start| mig(0, "3g.40gb", start)).collect());

    assert_eq!(free(&slices(2).claim(claim(&["gpu-0-mig-3g.40gb-0"])), ["3g.40gb"]), [1]);
    assert_eq!(free(&slices(3), ["3g.40gb"]), [0]);
    slices(3).assert_noted("does not fit");
}

#[test]
fn partitionable_capacity_comes_from_placements_not_from_the_list() {
    let kinds = ["whole GPU", "4g.40gb", "3g.40gb", "2g.20gb", "1g.10gb", "1g.10gb+me"];
    let held = claim(&["gpu-0-mig-1g.10gb-0", "gpu-0-mig-1g.10gb-1", "gpu-0-mig-1g.10gb-5"]);

    assert_eq!(free(&partitionable(), kinds), [1, 1, 2, 3, 7, 1]);
    assert_eq!(free(&partitionable().claim(held), kinds), [0, 0, 0, 1, 4, 1]);
}

#[test]
fn partition_whose_counters_are_missing_is_not_offered() {
    let mut cluster = partitionable();
    let counters = &mut cluster.inventory.slices[1].spec.shared_counters[0].counters;
    std::sync::Arc::make_mut(&mut counters.0).remove("memory-slice-7");

    assert_eq!(free(&cluster, ["whole GPU", "3g.40gb", "1g.10gb"]), [0, 1, 7]);
}

#[test]
fn our_allocation_is_reported_once_all_its_claims_are_allocated() {
    let cluster = partitionable()
        .claim(ours(CLAIMED, claim(&["gpu-0-mig-3g.40gb-4"])))
        .claim(ours(UNCLAIMED, claim(&["gpu-0-mig-2g.20gb-0"])));

    let fleet = cluster.fleet();
    let pick = Pick { card: "GPU-0".into(), uuid: None, footprint: footprint(4, 4) };
    assert_eq!(fleet.allocated, [(CLAIMED.parse().unwrap(), vec![pick])].into());
    let Devices::Listed(cards) = &fleet.nodes[0].devices else { panic!("it has a DRA driver") };
    assert_eq!((cards[0].foreign, cards[0].leaving), (0, footprint(0, 2)));
    assert!(cluster.claim(ours(CLAIMED, json!({}))).fleet().allocated.is_empty());
}

#[test]
fn claims_pin_each_device_and_hold_at_most_32() {
    let pick = |n: u32| Pick {
        card: "GPU-0".into(),
        uuid: (n > 0).then(|| format!("MIG-\"{n}")),
        footprint: 1,
    };
    let placement = Placement {
        node: "node".into(),
        zone: String::new(),
        address: None,
        kind: DeviceKind::Slice("1g.10gb".into()),
        count: 56,
        grant: Grant::Picked((0..56).map(pick).collect()),
        requests: Compute::default(),
        cpu_limit_millis: 0,
        memory_limit_mib: 0,
        whole_node: false,
        notes: Vec::new(),
    };

    let specs: Vec<_> =
        claim_specs(&placement).iter().map(|spec| serde_json::json!(spec)).collect();

    let requests: Vec<_> =
        specs.iter().map(|s| s["devices"]["requests"].as_array().unwrap()).collect();
    assert_eq!(requests.iter().map(|requests| requests.len()).collect::<Vec<_>>(), [32, 24]);
    let test =
        |n: usize| requests[0][n]["exactly"]["selectors"][0]["cel"]["expression"].as_str().unwrap();
    assert!(
        test(0).contains(r#".parentUUID == "GPU-0""#)
            && test(0).ends_with(r#".profile == "1g.10gb""#)
    );
    assert!(test(1).ends_with(r#".uuid == "MIG-\"1""#));
}
