//! Takes nodes out of service: those that idle, and those that AWS takes back.
//!
//! An idle node is fenced in the ledger, so that no reservation gets it, and cordoned, so that no
//! other pod does. Only if a list made after both shows it empty is its instance terminated.

use std::collections::BTreeSet;
use std::rc::Rc;
use std::time::Duration;

use gpuslice_core::ledger::{Ledger, Retiring};
use gpuslice_core::time::{HOUR, MINUTE, SECOND};
use gpuslice_platform::inventory::Inventory;
use gpuslice_platform::objects::{Node, Pod};
use gpuslice_platform::ports::{Fault, Kind, Result};
use gpuslice_platform::store::Snapshot;
use serde_json::{Value, json};

use super::{Scalable, instance_of};
use crate::Service;
use crate::commit::Extras;

const CORDON_ANNOTATION: &str = "gpuslice/cordoned-to-retire";
/// Longer than an invocation, so that whoever fenced a node is done with it before another takes over.
const TAKE_OVER_AFTER: Duration = MINUTE;

pub(super) async fn idle_nodes(
    service: &Service,
    pool: &str,
    scalables: &[Scalable<'_>],
    needed: &BTreeSet<String>,
    survey: &Inventory,
) -> Result<()> {
    let before = service.store.load(pool).await?;
    let (mut ledger, now) = (before.ledger.clone(), service.now());
    let standing = ledger.standing(service.rules().allowances, now);
    let claimed: BTreeSet<_> = before
        .ledger
        .reservations
        .values()
        .filter_map(|holder| holder.state.placement())
        .map(|held| &held.node)
        .collect();
    let mut chosen = Vec::new();
    for Scalable { group, nodes, .. } in scalables {
        let mut spare = group.desired.saturating_sub(group.min);
        for node in nodes {
            let name = &node.metadata.name;
            let record = ledger.nodes.entry(name.clone()).or_default();
            // A node that its operator cordoned is being looked at.
            let is_idle =
                !(needed.contains(name) || claimed.contains(name) || node.spec.unschedulable)
                    && standing.get(name).is_none_or(|standing| standing.fence.is_none())
                    && !is_in_use(service, survey, name);
            let is_due = match record.retiring {
                Some(Retiring::Idle(since)) => now >= since + TAKE_OVER_AFTER,
                Some(Retiring::Interrupted(_)) => false,
                None => {
                    record.idle_since = is_idle.then(|| record.idle_since.unwrap_or(now));
                    spare > 0
                        && record
                            .idle_since
                            .is_some_and(|since| now >= since + service.settings.idle_node)
                }
            };
            if is_due {
                record.retiring = Some(Retiring::Idle(now));
                chosen.push((*node, spare > 0));
            }
            spare = spare.saturating_sub(record.retiring.is_some().into());
        }
    }
    if !service.try_commit(&before, ledger, Extras::default()).await? || chosen.is_empty() {
        return Ok(());
    }

    for (node, _) in &chosen {
        set_cordon(service, node, true).await?;
    }
    // The scheduler may have chosen the node just before it heard of the cordon.
    service.outside.clock.pause(SECOND).await;
    let inventory = service.outside.cluster.inventory().await?;
    for (node, is_spare) in chosen {
        let name = &node.metadata.name;
        if is_spare && !is_in_use(service, &inventory, name) {
            tracing::info!(node = name, instance = instance_of(node), "terminating an idle node");
            service.outside.groups.terminate(instance_of(node)).await?;
        } else {
            set_cordon(service, node, false).await?;
            change(service, pool, |ledger| reinstate(ledger, name)).await?;
        }
    }
    Ok(())
}

/// Fences the node that a spot interruption warning names, if it is one of ours.
pub async fn note_interruption(service: &Service, event: &Value, survey: &Inventory) -> Result<()> {
    let warned = event["detail"]["instance-id"]
        .as_str()
        .filter(|_| event["detail-type"] == "EC2 Spot Instance Interruption Warning");
    for machine in service.catalog.machines() {
        for node in survey.nodes_of(machine).filter(|node| Some(instance_of(node)) == warned) {
            let (name, now) = (&node.metadata.name, service.now());
            tracing::warn!(node = name, "a spot interruption is coming");
            change(service, &machine.name, |ledger| {
                ledger.nodes.entry(name.clone()).or_default().retiring =
                    Some(Retiring::Interrupted(now))
            })
            .await?;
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
        departed.extend((is_stale && !before.ledger.has_claim_on(name)).then_some(name));
    }
    if !departed.is_empty() {
        let mut ledger = before.ledger.clone();
        departed.into_iter().for_each(|name| reinstate(&mut ledger, name));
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
fn is_in_use(service: &Service, inventory: &Inventory, node: &str) -> bool {
    let mut boxes =
        inventory.pods.iter().filter(|pod| pod.metadata.namespace == service.settings.namespace);
    let is_daemon =
        |pod: &Pod| pod.metadata.owner_references.iter().any(|owner| owner.kind == "DaemonSet");
    boxes.any(|pod| pod.spec.node_name == node && !is_daemon(pod)) || inventory.holds_devices(node)
}

/// Touches no cordon but our own.
async fn set_cordon(service: &Service, node: &Node, on: bool) -> Result<()> {
    let (cluster, nodes) = (&service.outside.cluster, Kind::NODE.everywhere());
    let Some(current) = cluster.get(nodes, &node.metadata.name).await? else { return Ok(()) };
    let is_ours = !current["metadata"]["annotations"][CORDON_ANNOTATION].is_null();
    let is_needed = if on { current["spec"]["unschedulable"] != true } else { is_ours };
    if is_needed {
        let metadata = json!({ "annotations": { CORDON_ANNOTATION: on.then_some("true") }, "uid": current["metadata"]["uid"] });
        cluster
            .patch(
                nodes,
                &node.metadata.name,
                &json!({ "metadata": metadata, "spec": { "unschedulable": on } }),
            )
            .await?;
    }
    Ok(())
}

async fn change(service: &Service, pool: &str, change: impl Fn(&mut Ledger)) -> Result<()> {
    for _ in 0..5 {
        let before = service.store.load(pool).await?;
        let mut ledger = before.ledger.clone();
        change(&mut ledger);
        ledger.request_review();
        if service.try_commit(&before, ledger, Extras::default()).await? {
            return Ok(());
        }
    }
    Err(Fault::Passing(format!("the ledger of {pool} keeps changing")))
}
