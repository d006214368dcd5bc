//! Turns new Nodes Ready, and marks lost ones as the node controller would.

use std::sync::Arc;

use futures::StreamExt;
use k8s_openapi::api::core::v1::{Node, NodeAddress, Taint};
use kube::api::{Patch, PatchParams};
use kube::runtime::controller::{Action, Config, Controller};
use kube::runtime::watcher;
use kube::{Api, Client, ResourceExt};
use serde_json::{Value, json};

use super::{LOOPBACK, Steering, now, retry};

const UNREACHABLE: &str = "node.kubernetes.io/unreachable";
const LOST_MESSAGE: &str = "The sandbox's kubelet stopped posting node status.";

struct Context {
    nodes: Api<Node>,
    kubelet_port: u16,
}

pub async fn run(client: Client, kubelet_port: u16) -> anyhow::Result<()> {
    let nodes = Api::all(client);
    Controller::new(nodes.clone(), watcher::Config::default())
        .with_config(Config::default().concurrency(16))
        .run(reconcile, retry, Arc::new(Context { nodes, kubelet_port }))
        .for_each(|_| async {})
        .await;
    Ok(())
}

async fn reconcile(node: Arc<Node>, context: Arc<Context>) -> kube::Result<Action> {
    let steering = Steering(&node);
    if steering.has_real_kubelet() {
        return Ok(Action::await_change());
    }
    let (name, params, lost) = (node.name_any(), PatchParams::default(), steering.is_lost());
    let metadata = json!({ "resourceVersion": node.resource_version() });
    let conditions =
        node.status.as_ref().and_then(|status| status.conditions.as_deref()).unwrap_or_default();
    let ready = conditions.iter().find(|condition| condition.type_ == "Ready");
    let marked_lost = ready.is_some_and(|ready| ready.message.as_deref() == Some(LOST_MESSAGE));

    // One write a pass; each write brings the next pass.
    if lost != marked_lost
        && let Some(taints) = changed_taints(&node, lost)
    {
        let patch = json!({ "metadata": metadata, "spec": { "taints": taints } });
        context.nodes.patch(&name, &params, &Patch::Merge(patch)).await?;
    } else if lost != marked_lost || ready.is_none() {
        let patch =
            json!({ "metadata": metadata, "status": { "conditions": [ready_condition(lost)] } });
        context.nodes.patch_status(&name, &params, &Patch::Strategic(patch)).await?;
    } else if let Some(status) = missing_registration(&node, context.kubelet_port) {
        let patch = json!({ "metadata": metadata, "status": status });
        context.nodes.patch_status(&name, &params, &Patch::Merge(patch)).await?;
    }
    Ok(Action::await_change())
}

fn ready_condition(lost: bool) -> Value {
    let (status, reason, message) = if lost {
        ("Unknown", "NodeStatusUnknown", LOST_MESSAGE)
    } else {
        ("True", "KubeletReady", "The sandbox's kubelet is posting ready status.")
    };
    json!({
        "type": "Ready", "status": status, "reason": reason, "message": message,
        "lastHeartbeatTime": now(), "lastTransitionTime": now(),
    })
}

fn changed_taints(node: &Node, lost: bool) -> Option<Vec<Taint>> {
    let mut taints = node.spec.as_ref().and_then(|spec| spec.taints.clone()).unwrap_or_default();
    if taints.iter().any(|taint| taint.key == UNREACHABLE) == lost {
        return None;
    }
    taints.retain(|taint| taint.key != UNREACHABLE);
    if lost {
        let taint = |effect: &str| Taint {
            key: UNREACHABLE.into(),
            effect: effect.into(),
            ..Taint::default()
        };
        taints.extend(["NoSchedule", "NoExecute"].map(taint));
    }
    Some(taints)
}

/// What a kubelet always reports. The API server dials the `Hostname` address, so that is loopback.
fn missing_registration(node: &Node, kubelet_port: u16) -> Option<Value> {
    let status = node.status.as_ref()?;
    let port =
        status.daemon_endpoints.as_ref().and_then(|endpoints| endpoints.kubelet_endpoint.as_ref());
    let loopback = |kind: &str| NodeAddress { type_: kind.into(), address: LOOPBACK.into() };
    let mut addresses = status.addresses.clone().unwrap_or_default();
    if port.is_some_and(|endpoint| endpoint.port == i32::from(kubelet_port))
        && addresses.contains(&loopback("Hostname"))
    {
        return None;
    }
    addresses.retain(|address| address.type_ != "Hostname");
    if addresses.is_empty() {
        addresses.push(loopback("InternalIP"));
    }
    addresses.push(loopback("Hostname"));
    let mut patch = json!({ "addresses": addresses, "daemonEndpoints": { "kubeletEndpoint": { "Port": kubelet_port } } });
    if !status.allocatable.as_ref().is_some_and(|resources| resources.contains_key("pods")) {
        patch["capacity"] = json!({ "pods": "110" });
        patch["allocatable"] = json!({ "pods": "110" });
    }
    Some(patch)
}
