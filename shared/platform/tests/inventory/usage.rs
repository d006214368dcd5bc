use gpuslice_core::fleet::Devices;
use serde_json::{Value, json};

use crate::cluster::*;

fn h100() -> Cluster {
    Cluster::of(node("h100", &[], &[(GPU, "8")]))
}

/// The GPUs that others hold, and that pods of ours with no claim hold.
fn held(cluster: &Cluster) -> (u32, u32) {
    let Devices::Counted(stock) = cluster.node().devices else { panic!("it has a device plugin") };
    (stock[0].foreign, stock[0].leaving)
}

fn daemon(requests: Pairs<'_>) -> Value {
    with(pod(requests), "metadata/ownerReferences", json!([{ "kind": "DaemonSet" }]))
}

#[test]
fn sidecar_runs_beside_the_init_containers_after_it() {
    let sidecar = with(container(&[(GPU, "1")]), "restartPolicy", json!("Always"));
    let init = container(&[(GPU, "2")]);
    let starting_with = |init| h100().pod(with(pod(&[(GPU, "1")]), "spec/initContainers", init));

    assert_eq!(held(&starting_with(json!([sidecar, init]))), (3, 0));
    assert_eq!(held(&starting_with(json!([init, sidecar]))), (2, 0));
}

#[test]
fn only_a_finished_or_unbound_pod_holds_nothing() {
    for (field, value, holds) in [
        ("status/phase", "Pending", true),
        ("metadata/deletionTimestamp", "2026-01-01T00:00:00Z", true),
        ("status/phase", "Succeeded", false),
        ("status/phase", "Failed", false),
        ("spec/nodeName", "", false),
    ] {
        let cluster = h100().pod(with(pod(&[(GPU, "1")]), field, json!(value)));
        assert_eq!(held(&cluster).0, u32::from(holds), "{field}={value}");
        assert_eq!(cluster.inventory.held_nodes().contains("node"), holds);
    }
    assert!(!h100().pod(pod(&[(GPU, "0"), ("cpu", "1")])).inventory.held_nodes().contains("node"));
}

#[test]
fn our_pod_counts_once_and_only_our_namespace_is_believed() {
    let asking = |gpus| pod(&[(GPU, gpus), ("cpu", "10")]);
    let impostor = with(ours(CLAIMED, asking("4")), "metadata/namespace", json!("ci"));
    let cluster = h100().pod(ours(CLAIMED, asking("1"))).pod(ours(UNCLAIMED, asking("2")));
    let cluster = cluster.pod(impostor);

    assert_eq!(held(&cluster), (4, 2));
    assert_eq!(cluster.node().room.cpu_millis, 90_000);
}

#[test]
fn our_pod_that_another_ledger_keeps_is_not_about_to_leave() {
    assert_eq!(held(&h100().pod(ours(KEPT_ELSEWHERE, pod(&[(GPU, "2")])))), (2, 0));
}

#[test]
fn node_with_a_hardware_fault_is_withheld_but_not_for_its_monitors_own_trouble() {
    let reporting = |reason| {
        let fault =
            json!({ "type": "AcceleratedHardwareReady", "status": "False", "reason": reason });
        let conditions = json!([{ "type": "Ready", "status": "True" }, fault]);
        Cluster::of(with(node("h100", &[], &[(GPU, "8")]), "status/conditions", conditions))
    };

    reporting("NvidiaXID79Error").assert_withheld("NvidiaXID79Error");
    assert_eq!(reporting("DCGMError").node().withheld, None);
}

#[test]
fn quantities_are_read_in_every_notation() {
    for (cpu, memory, left) in [
        ("100m", "1Gi", (99_900, 999 * 1024)),
        ("1e1", "1048576Ki", (90_000, 999 * 1024)),
        ("0.5", "1G", (99_500, 1_023_046)),
        ("1k", "1Ti", (0, 0)),
    ] {
        let room = h100().pod(pod(&[("cpu", cpu), ("memory", memory)])).node().room;
        assert_eq!((room.cpu_millis, room.memory_mib), left, "{cpu} {memory}");
    }
}

#[test]
fn pod_level_request_replaces_the_containers_and_overhead_adds() {
    let pod = with(pod(&[("cpu", "1")]), "spec/resources/requests", map(&[("cpu", "4")]));
    let pod = with(pod, "spec/overhead", map(&[("cpu", "250m")]));
    assert_eq!(h100().pod(pod).node().room.cpu_millis, 95_750);
}

#[test]
fn devices_share_what_daemons_and_bystanders_leave_down_to_half() {
    let mirror = map(&[("kubernetes.io/config.mirror", "x")]);
    let cpus = |bystander| {
        let cluster = h100()
            .pod(daemon(&[("cpu", "3")]))
            .pod(with(pod(&[("cpu", "1")]), "metadata/annotations", mirror.clone()))
            .pod(pod(&[("cpu", "12"), (GPU, "1")]));
        let node = cluster.pod(pod(&[("cpu", bystander)])).node();
        (node.shareable.cpu_millis, node.room.cpu_millis)
    };

    assert_eq!(cpus("6"), (90_000, 78_000));
    assert_eq!(cpus("80"), (48_000, 4_000));
}

#[test]
fn other_pods_take_room_from_the_slots_of_a_cpu_node_and_never_shrink_them() {
    let cpus = |pod| {
        let node =
            Cluster::of(node("cpu-x86", &[], &[])).pod(daemon(&[("cpu", "10")])).pod(pod).node();
        assert_eq!((node.devices, node.shareable.cpu_millis), (Devices::Slots(3), 90_000));
        node.room.cpu_millis
    };

    assert_eq!(cpus(ours(CLAIMED, pod(&[("cpu", "30")]))), 90_000);
    assert_eq!(cpus(ours(UNCLAIMED, pod(&[("cpu", "30")]))), 60_000);
    assert_eq!(cpus(pod(&[("cpu", "100m")])), 89_900);
}

#[test]
fn node_out_of_service_is_withheld_with_its_devices_described() {
    for (field, value, cause) in [
        ("spec/unschedulable", json!(true), "cordoned"),
        ("status/conditions", json!([{ "type": "Ready", "status": "Unknown" }]), "not Ready"),
        ("metadata/deletionTimestamp", json!("2026-01-01T00:00:00Z"), "being deleted"),
    ] {
        let cluster = Cluster::of(with(node("h100", &[], &[(GPU, "8")]), field, value));
        cluster.assert_withheld(cause);
        assert_eq!(cluster.node().devices, h100().node().devices);
    }
}

#[test]
fn taint_withholds_a_node_unless_boxes_tolerate_it_for_good() {
    for (key, value, effect, is_served) in [
        (GPU, "present", "NoSchedule", true),
        ("team", "ml", "NoExecute", true),
        ("other", "", "PreferNoSchedule", true),
        (GPU, "present", "NoExecute", false),
        ("team", "web", "NoSchedule", false),
        ("brief", "", "NoExecute", false),
    ] {
        let taints = json!([{ "key": key, "value": value, "effect": effect }]);
        let node = Cluster::of(with(node("t4", &[], &[(GPU, "4")]), "spec/taints", taints)).node();
        assert_eq!(node.withheld.is_none(), is_served, "{key}={value}:{effect}");
    }
}

#[test]
fn users_get_the_public_address_if_there_is_one() {
    let addresses = json!([
        { "type": "InternalIP", "address": "10.0.0.1" },
        { "type": "ExternalIP", "address": "2001:db8::1" },
        { "type": "ExternalIP", "address": "192.0.2.1" },
    ]);
    let node = Cluster::of(with(node("t4", &[], &[(GPU, "4")]), "status/addresses", addresses));
    assert_eq!(node.node().address, "192.0.2.1".parse().ok());
}
