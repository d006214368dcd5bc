//! Takes nodes out of service: those that idle or are broken, and those that AWS takes back.
//!
//! An idle node is fenced in the ledger, so that no reservation gets it, and cordoned, so that no
//! other pod does. Only if a list made after both shows it empty is its instance terminated.

use std::collections::{BTreeSet, HashSet};
use std::rc::Rc;
use std::time::Duration;

use gpuslice_core::ledger::{Ledger, Retiring};
use gpuslice_core::time::{HOUR, MINUTE, SECOND};
use gpuslice_platform::inventory::Inventory;
use gpuslice_platform::objects::{Node, Pod};
use gpuslice_platform::ports::{Capacity, Kind, Result};
use gpuslice_platform::sight;
use gpuslice_platform::store::Snapshot;
use serde_json::{Value, json};

use super::{Scalable, instance_of, live_instances};
use crate::Service;
use crate::commit::Extras;

const CORDON_ANNOTATION: &str = "gpuslice/cordoned-to-retire";
/// Longer than an invocation, so that whoever fenced a node is done with it before another takes over.
const TAKE_OVER_AFTER: Duration = MINUTE;
/// Each takes three calls, one after another, and the sweep has its other work still to do.
const MAX_RETIRED_AT_ONCE: usize = 40;

/// A node that is fenced to be retired.
struct Fenced<'a> {
    node: &'a Node,
    /// `None` if its group needs it after all.
    capacity: Option<Capacity>,
}

pub(super) async fn idle_nodes(
    service: &Service,
    pool: &str,
    scalables: &[Scalable<'_>],
    needed: &BTreeSet<String>,
    survey: &Inventory,
) -> Result<()> {
    let before = service.store.load(pool).await?;
    let mut busy = nodes_in_use(service, survey);
    busy.extend(before.ledger.claimed_nodes());
    busy.extend(needed.iter().map(String::as_str));
    let mut ledger = before.ledger.clone();
    let fenced = fence_idle(service, &mut ledger, scalables, &busy);
    if !service.try_commit(&before, ledger, Extras::default()).await? || fenced.is_empty() {
        return Ok(());
    }

    for Fenced { node, .. } in &fenced {
        set_cordon(service, node, true).await?;
    }
    // The scheduler may have chosen the node just before it heard of the cordon.
    service.outside.clock.pause(SECOND).await;
    let inventory = service.outside.cluster.inventory().await?;
    let in_use = nodes_in_use(service, &inventory);
    let (empty, kept): (Vec<_>, Vec<_>) = fenced
        .into_iter()
        .partition(|it| it.capacity.is_some() && !in_use.contains(&*it.node.metadata.name));

    for Fenced { node, .. } in &kept {
        set_cordon(service, node, false).await?;
    }
    if !kept.is_empty() {
        let lift_fences = |ledger: &mut Ledger| {
            kept.iter().for_each(|it| reinstate(ledger, &it.node.metadata.name));
            ledger.request_review();
        };
        service.amend(pool, lift_fences).await?;
    }
    for (node, capacity) in empty.into_iter().filter_map(|it| Some((it.node, it.capacity?))) {
        let instance = instance_of(node);
        tracing::info!(node = node.metadata.name, instance, "terminating an idle node");
        service.outside.groups.terminate(instance, capacity).await?;
    }
    Ok(())
}

/// Notes since when each node has idled. Fences those that have for long enough, and takes over
/// those that another invocation fenced and left.
fn fence_idle<'a>(
    service: &Service,
    ledger: &mut Ledger,
    scalables: &[Scalable<'a>],
    busy: &HashSet<&str>,
) -> Vec<Fenced<'a>> {
    let now = service.now();
    let mut fenced = Vec::new();
    for scalable @ Scalable { group, nodes, .. } in scalables {
        // Auto Scaling lowers the desired capacity with the maximum, but ends no protected instance.
        let mut surplus = live_instances(group).saturating_sub(group.max);
        let mut spare = if scalable.scales() { group.desired.saturating_sub(group.min) } else { 0 };
        for node in
            nodes.iter().filter(|it| !ledger.set_aside.nodes.contains_key(&it.metadata.name))
        {
            let name = &node.metadata.name;
            let record = ledger.nodes.entry(name.clone()).or_default();
            let is_stuck = record.slicing.is_stuck();
            let is_broken = is_stuck || sight::machine(Some(node)).is_lost(&service.rules(), now);
            let capacity = match () {
                () if surplus > 0 => Some(Capacity::Kept),
                () if spare > 0 => Some(Capacity::Lowered),
                () => (is_broken && scalable.scales()).then_some(Capacity::Kept),
            };
            let is_due = match record.retiring {
                Some(Retiring::Idle(since)) => now >= since + TAKE_OVER_AFTER,
                Some(Retiring::Interrupted(_)) => false,
                None => {
                    // A node that its operator cordoned is being looked at.
                    let is_tended = node.spec.unschedulable || record.slicing.is_changing();
                    let is_idle = !busy.contains(name.as_str()) && (is_stuck || !is_tended);
                    record.idle_since = is_idle.then(|| record.idle_since.unwrap_or(now));
                    let is_long = |since| surplus > 0 || now >= since + service.settings.idle_node;
                    capacity.is_some() && record.idle_since.is_some_and(is_long)
                }
            };
            if is_due && fenced.len() < MAX_RETIRED_AT_ONCE {
                record.retiring = Some(Retiring::Idle(now));
                fenced.push(Fenced { node, capacity });
            }
            let room = if surplus > 0 { &mut surplus } else { &mut spare };
            *room = room.saturating_sub(record.retiring.is_some().into());
        }
    }
    fenced
}

/// Fences the node that a spot interruption warning names, if it is one of ours.
pub async fn note_interruption(service: &Service, event: &Value, survey: &Inventory) -> Result<()> {
    if event["detail-type"] != "EC2 Spot Instance Interruption Warning" {
        return Ok(());
    }
    let is_warned = |node: &&Node| event["detail"]["instance-id"] == instance_of(node);
    for machine in service.catalog.machines() {
        for node in survey.nodes_of(machine).filter(is_warned) {
            let (name, now) = (&node.metadata.name, service.now());
            tracing::warn!(node = name, "a spot interruption is coming");
            let fence = |ledger: &mut Ledger| {
                let record = ledger.nodes.entry(name.clone()).or_default();
                record.retiring = Some(Retiring::Interrupted(now));
                ledger.request_review();
            };
            service.amend(&machine.name, fence).await?;
        }
    }
    Ok(())
}

/// Drops what we kept of nodes that have left, and of interruptions that never came.
pub async fn forget_departed(
    service: &Service,
    before: &Rc<Snapshot>,
    survey: &Inventory,
) -> Result<()> {
    let now = service.now();
    let present: BTreeSet<_> = survey.nodes.iter().map(|node| &node.metadata.name).collect();
    let claimed = before.ledger.claimed_nodes();
    let mut departed = Vec::new();
    for (name, record) in &before.ledger.nodes {
        let is_stale = match record.retiring {
            Some(Retiring::Interrupted(since)) if now > since + HOUR => true,
            // The survey may be older than the fence.
            Some(Retiring::Idle(since) | Retiring::Interrupted(since)) => {
                !present.contains(name) && now > since + TAKE_OVER_AFTER
            }
            None => record.idle_since.is_some() && !present.contains(name),
        };
        // A quarantine that has run out is kept for a day, so that the next one is longer.
        let is_stale = is_stale
            || record
                .quarantine
                .as_ref()
                .is_some_and(|it| now > it.until + HOUR * 24 || !present.contains(name));
        departed.extend((is_stale && !claimed.contains(name.as_str())).then_some(name));
    }
    if !departed.is_empty() {
        let mut ledger = before.ledger.clone();
        for name in departed {
            reinstate(&mut ledger, name);
            ledger.nodes.entry(name.clone()).and_modify(|record| record.quarantine = None);
        }
        service.try_commit(before, ledger, Extras::default()).await?;
    }
    Ok(())
}

fn reinstate(ledger: &mut Ledger, node: &str) {
    if let Some(record) = ledger.nodes.get_mut(node) {
        (record.retiring, record.idle_since) = (None, None);
    }
}

/// A box on a CPU node holds no device, and one that gpu-dev made has no claim.
fn nodes_in_use<'a>(service: &Service, inventory: &'a Inventory) -> HashSet<&'a str> {
    let is_box = |pod: &&Pod| {
        pod.metadata.namespace == service.settings.namespace
            && pod.metadata.owner_references.iter().all(|owner| owner.kind != "DaemonSet")
    };
    let mut nodes = inventory.held_nodes();
    nodes.extend(inventory.pods.iter().filter(is_box).map(|pod| &*pod.spec.node_name));
    nodes
}

/// Touches no cordon but our own.
async fn set_cordon(service: &Service, node: &Node, on: bool) -> Result<()> {
    let (cluster, nodes) = (&service.outside.cluster, Kind::NODE.everywhere());
    let Some(current) = cluster.get(nodes, &node.metadata.name).await? else { return Ok(()) };
    let is_ours = !current["metadata"]["annotations"][CORDON_ANNOTATION].is_null();
    let is_needed = if on { current["spec"]["unschedulable"] != true } else { is_ours };
    if is_needed {
        let annotations = json!({ CORDON_ANNOTATION: on.then_some("true") });
        let patch = json!({
            "metadata": { "uid": current["metadata"]["uid"], "annotations": annotations },
            "spec": { "unschedulable": on },
        });
        cluster.patch(nodes, &node.metadata.name, &patch).await?;
    }
    Ok(())
}
