//! What acts on the cluster's objects: the scheduler, the kubelets and NVIDIA's mig-manager.

use std::collections::BTreeMap;
use std::rc::Rc;

use gpuslice_core::ledger::NodeRecord;
use gpuslice_platform::inventory::mig::{CONFIG_LABEL, STATE_LABEL};
use gpuslice_platform::objects::{Node, slim};
use gpuslice_platform::ports::{Kind, Table};
use gpuslice_platform::store::decode;
use serde_json::{Value, json};

use crate::cluster::{all, name_of};
use crate::tables::items_of;
use crate::world::World;
use crate::{checks, disks};

pub const GPU: &str = "nvidia.com/gpu";
/// Where a re-sliced node has what its cards really hold.
const CARDS: &str = "cards";
pub const UNPULLABLE_IMAGE: &str = "example/missing:1";

pub type Devices = BTreeMap<String, u64>;

pub fn add(world: &Rc<World>, name: &str, gpu_type: &str, devices: &Devices, labels: Value) {
    let mut resources = json!({ "cpu": "96", "memory": "1024Gi", "pods": "110" });
    devices.iter().for_each(|(resource, count)| resources[resource] = count.to_string().into());
    let mut node = json!({
        "metadata": { "name": name, "labels": labels },
        "spec": { "providerID": format!("aws:///zone-a/i-{name}") },
        "status": { "capacity": resources, "allocatable": resources, "conditions": [{ "type": "Ready", "status": "True" }] },
    });
    node["metadata"]["labels"]["GpuType"] = gpu_type.into();
    node["metadata"]["labels"]["topology.kubernetes.io/zone"] = "zone-a".into();
    world.create(Kind::NODE.everywhere(), node).expect("node names are distinct");
}

/// The NVIDIA resources among these quantities.
pub fn devices_in(resources: &Value) -> Devices {
    let count = |quantity: &Value| quantity.as_u64().or_else(|| quantity.as_str()?.parse().ok());
    let resources = resources
        .as_object()
        .into_iter()
        .flatten()
        .filter(|(name, _)| name.starts_with("nvidia.com/"));
    resources
        .filter_map(|(name, quantity)| {
            Some((name.clone(), count(quantity).filter(|count| *count > 0)?))
        })
        .collect()
}

pub fn requests_of(pod: &Value) -> Devices {
    devices_in(&pod["spec"]["containers"][0]["resources"]["requests"])
}

pub fn pods_on(world: &World, node: &str) -> Vec<Value> {
    all(&world.objects.borrow(), Kind::POD)
        .filter(|pod| pod["spec"]["nodeName"] == node && pod["status"]["phase"] != "Failed")
        .cloned()
        .collect()
}

pub fn pod_changed(world: &Rc<World>, old: &Value, new: &Value) {
    let is_schedulable = |pod: &Value| {
        !pod.is_null() && pod["spec"]["schedulingGates"].as_array().is_none_or(Vec::is_empty)
    };
    let is_deleted = |pod: &Value| !pod["metadata"]["deletionTimestamp"].is_null();
    if is_schedulable(new) && !is_schedulable(old) {
        let pod = new.clone();
        world.spawn(async move |world| run_pod(world, &pod).await);
    }
    if is_deleted(new) && !is_deleted(old) {
        let pod = new.clone();
        world.spawn(async move |world| {
            world.sleep_ms(if world.chance(0.6) { 1..100 } else { 100..3000 }).await;
            if has_kubelet(world, pod["spec"]["nodeName"].as_str().unwrap_or_default()) {
                world.remove(Kind::POD, &pod);
            }
        });
    }
}

fn has_kubelet(world: &World, node: &str) -> bool {
    world
        .object(Kind::NODE, node)
        .is_some_and(|node| slim::<Node>(&node).is_ok_and(|node| node.is_ready()))
}

async fn run_pod(world: &Rc<World>, pod: &Value) {
    if disks::list(world, pod).await {
        return;
    }
    let terms = &pod["spec"]["affinity"]["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"]
        ["nodeSelectorTerms"];
    let node =
        terms[0]["matchFields"][0]["values"][0].as_str().expect("every pod is pinned to a node");
    world.sleep_ms(1..30).await;
    while !fits(world, pod, node) {
        let Some(current) = world.current(Kind::POD, pod) else { return };
        if current["status"].is_null() {
            world.note("pod unschedulable", || name_of(pod).into());
            let refusal =
                json!({ "type": "PodScheduled", "status": "False", "reason": "Unschedulable" });
            world.amend(
                Kind::POD,
                pod,
                json!({ "status": { "phase": "Pending", "conditions": [refusal] } }),
            );
        }
        world.sleep_ms(1000..4000).await;
    }
    world.amend(
        Kind::POD,
        pod,
        json!({ "spec": { "nodeName": node }, "status": { "phase": "Pending", "conditions": [] } }),
    );

    disks::mount(world, pod, node).await;
    world.sleep_ms(if world.chance(0.6) { 1..100 } else { 100..4000 }).await;
    let status = if pod["spec"]["containers"][0]["image"] == UNPULLABLE_IMAGE {
        json!({ "containerStatuses": [{ "name": "gpu-dev", "state": { "waiting": { "reason": "ImagePullBackOff" } } }] })
    } else {
        json!({ "phase": "Running", "conditions": [{ "type": "Ready", "status": "True" }] })
    };
    if has_kubelet(world, node)
        && world.current(Kind::POD, pod).is_some_and(|pod| pod["status"]["phase"] == "Pending")
    {
        world.amend(Kind::POD, pod, json!({ "status": status }));
    }
}

fn fits(world: &World, pod: &Value, name: &str) -> bool {
    let Some(node) =
        world.object(Kind::NODE, name).filter(|node| node["spec"]["unschedulable"] != true)
    else {
        return false;
    };
    let (offered, neighbours) = (devices_in(&node["status"]["allocatable"]), pods_on(world, name));
    let has_room = |(resource, count): (&String, &u64)| {
        let held: u64 =
            neighbours.iter().filter_map(|neighbour| requests_of(neighbour).remove(resource)).sum();
        held + count <= offered.get(resource).copied().unwrap_or(0)
    };
    has_kubelet(world, name) && requests_of(pod).iter().all(has_room)
}

/// Only a new value of the label sets mig-manager off.
pub fn node_changed(world: &Rc<World>, old: &Value, new: &Value) {
    let config = &new["metadata"]["labels"][CONFIG_LABEL];
    if !old.is_null() && !config.is_null() && *config != old["metadata"]["labels"][CONFIG_LABEL] {
        let node = new.clone();
        world.spawn(async move |world| run_mig_manager(world, &node).await);
    }
}

/// A node whose change and way back both failed waits for an operator, who does as the alarm says.
pub fn restart_stuck_managers(world: &Rc<World>) {
    let items = world.items.borrow();
    for (key, item) in items_of(&items, Table::Ledger) {
        let Some(name) = key.range.as_deref().and_then(|item| item.strip_prefix("n#")) else {
            continue;
        };
        let body: BTreeMap<String, NodeRecord> = decode(item).expect("the ledger is readable");
        if let Some(node) =
            world.object(Kind::NODE, name).filter(|_| body["node"].slicing.is_stuck())
        {
            world.note("mig-manager restarted by an operator", || name.into());
            world.spawn(async move |world| run_mig_manager(world, &node).await);
        }
    }
}

/// Like the real one, it takes no notice of pods.
async fn run_mig_manager(world: &Rc<World>, node: &Value) {
    let set_state = |state: &str| {
        world.amend(Kind::NODE, node, json!({ "metadata": { "labels": { STATE_LABEL: state } } }))
    };
    let config = &node["metadata"]["labels"][CONFIG_LABEL];
    // A run that a newer label overtakes before it has changed anything counts for nothing.
    let current = || {
        world
            .current(Kind::NODE, node)
            .filter(|now| now["metadata"]["labels"][CONFIG_LABEL] == *config)
    };
    world.sleep_ms(100..2000).await;
    let Some(before) = current() else { return };
    // It goes by the cards themselves, which the device plugin may not have caught up with.
    let had = devices_in(before.get(CARDS).unwrap_or(&before["status"]["allocatable"]));
    let Some(wanted) = devices_of_config(world, config.as_str().unwrap_or_default()) else {
        return set_state("failed");
    };
    if wanted == had {
        return set_state("success");
    }
    set_state("pending");
    world.sleep_ms(1000..6000).await;
    let is_stormy = world.weather.get().throttle > 0.0;
    if current().is_none() || is_stormy && world.chance(0.1) {
        return world.note("re-slice hung", || name_of(node).into());
    }
    if is_stormy && world.chance(0.15) {
        world.note("re-slice failed", || name_of(node).into());
        return set_state("failed");
    }
    checks::node_emptied(world, name_of(node), "re-sliced");
    world.note("re-slice", || format!("{} to {wanted:?}", name_of(node)));
    let retired = had.keys().map(|resource| (resource, 0));
    let cards = retired.chain(wanted.iter().map(|(resource, count)| (resource, *count)));
    let cards: BTreeMap<_, _> =
        cards.map(|(resource, count)| (resource, count.to_string())).collect();
    world.amend(Kind::NODE, node, json!({ CARDS: cards }));
    // `success` comes before the device plugin has registered again.
    set_state("success");
    world.sleep_ms(100..3000).await;
    if let Some(cards) = world.current(Kind::NODE, node).map(|mut node| node[CARDS].take()) {
        world.amend(
            Kind::NODE,
            node,
            json!({ "status": { "capacity": cards, "allocatable": cards } }),
        );
    }
}

fn devices_of_config(world: &World, name: &str) -> Option<Devices> {
    let map = world.object(Kind::CONFIG_MAP, &world.settings.borrow().mig_config_map)?;
    let file: Value = serde_saphyr::from_str(map["data"]["config.yaml"].as_str()?).ok()?;
    let mut devices = Devices::new();
    for entry in file["mig-configs"][name].as_array()? {
        let cards = entry["devices"].as_array().map_or(8, |indexes| indexes.len() as u64);
        if entry["mig-enabled"] == false {
            *devices.entry(GPU.into()).or_default() += cards;
        }
        for (profile, count) in entry["mig-devices"].as_object().into_iter().flatten() {
            *devices.entry(format!("nvidia.com/mig-{profile}")).or_default() +=
                cards * count.as_u64()?;
        }
    }
    Some(devices)
}
