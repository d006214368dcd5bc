//! Reports bound pods as Running and Ready, and removes deleted ones.

use std::collections::{HashMap, HashSet};
use std::net::Ipv4Addr;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use futures::StreamExt;
use k8s_openapi::api::core::v1::{Container, Node, Pod, PodCondition, PodSpec};
use kube::api::{DeleteParams, Patch, PatchParams, Preconditions};
use kube::runtime::controller::{Action, Config, Controller};
use kube::runtime::reflector::{self, ObjectRef, Store};
use kube::runtime::{WatchStreamExt, watcher};
use kube::{Api, Client, ResourceExt};
use serde_json::{Value, json};

use super::{LOOPBACK, Steering, now, retry};
use crate::events;

/// No node can pull an image that has this in its name.
const MISSING_IMAGE: &str = "/missing";
const FIRST_POD_ADDRESS: Ipv4Addr = Ipv4Addr::new(10, 128, 0, 1);

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Creating,
    PullFailing,
    NotReady,
    NodeLost,
    Ready,
}

impl Stage {
    /// The message of the pod's Ready condition, by which we know a status as our own.
    fn message(self) -> Option<&'static str> {
        match self {
            Self::Creating => Some("sandbox: containers are being created"),
            Self::PullFailing => Some("sandbox: the image cannot be pulled"),
            Self::NotReady => Some("sandbox: the readiness probe fails"),
            Self::NodeLost => Some("sandbox: the node is lost"),
            Self::Ready => None,
        }
    }
}

struct Context {
    client: Client,
    nodes: Store<Node>,
    /// When each pod (by UID, and whether it is being deleted) began to sit out a delay.
    delayed_since: Mutex<HashMap<(Option<String>, bool), Instant>>,
    next_address: AtomicU32,
}

pub async fn run(client: Client) -> anyhow::Result<()> {
    let (nodes, writer) = reflector::store();
    let (steered, steering_changes) = futures::channel::mpsc::unbounded();
    let mut ever_steered = HashSet::new();
    let follow_nodes = watcher(Api::<Node>::all(client.clone()), watcher::Config::default())
        .default_backoff()
        .reflect(writer)
        .touched_objects()
        .for_each(|node| {
            if let Ok(node) = node {
                if Steering(&node).is_set() {
                    ever_steered.insert(node.name_any());
                }
                if ever_steered.contains(&node.name_any()) {
                    steered.unbounded_send(()).ok();
                }
            }
            async {}
        });

    let next_address = AtomicU32::new(FIRST_POD_ADDRESS.into());
    let follow_pods = Controller::new(
        Api::all(client.clone()),
        watcher::Config::default().fields("spec.nodeName!="),
    )
    .with_config(Config::default().concurrency(16))
    .reconcile_all_on(steering_changes)
    .run(
        reconcile,
        retry,
        Arc::new(Context { client, nodes, delayed_since: Mutex::default(), next_address }),
    )
    .for_each(|_| async {});
    tokio::join!(follow_nodes, follow_pods);
    Ok(())
}

fn node_name(pod: &Pod) -> &str {
    pod.spec.as_ref().and_then(|spec| spec.node_name.as_deref()).unwrap_or_default()
}

fn ready_condition(pod: &Pod) -> Option<&PodCondition> {
    pod.status.as_ref()?.conditions.as_ref()?.iter().find(|condition| condition.type_ == "Ready")
}

async fn reconcile(pod: Arc<Pod>, context: Arc<Context>) -> kube::Result<Action> {
    let pods = Api::<Pod>::namespaced(context.client.clone(), &pod.namespace().unwrap_or_default());
    let deleted = pod.metadata.deletion_timestamp.is_some();
    let Some(node) = context.nodes.get(&ObjectRef::new(node_name(&pod))) else {
        if deleted {
            remove(&pods, &pod).await?;
        }
        return Ok(Action::requeue(Duration::from_millis(500)));
    };
    let steering = Steering(&node);
    if steering.has_real_kubelet() {
        return Ok(Action::await_change());
    }
    let delay =
        context.time_left(&pod, steering.delay(if deleted { "stop-delay" } else { "start-delay" }));
    if deleted && !steering.is_lost() {
        if delay.is_zero() {
            remove(&pods, &pod).await?;
        }
    } else if let Some(status) = context.next_status(&pod, &node, delay) {
        if steering.get("pods") == Some("network-failure") {
            let message = "Failed to create pod sandbox: sandbox: no address is left";
            events::warn(&context.client, "Pod", &pod.metadata, "FailedCreatePodSandBox", message)
                .await?;
        }
        let patch =
            json!({ "metadata": { "resourceVersion": pod.resource_version() }, "status": status });
        pods.patch_status(&pod.name_any(), &PatchParams::default(), &Patch::Strategic(patch))
            .await?;
    }
    Ok(if delay.is_zero() { Action::await_change() } else { Action::requeue(delay) })
}

async fn remove(pods: &Api<Pod>, pod: &Pod) -> kube::Result<()> {
    // At zero, only finalizers are left to wait for.
    if pod.metadata.deletion_grace_period_seconds != Some(0) {
        let same_pod = Preconditions { uid: pod.uid(), resource_version: None };
        pods.delete(
            &pod.name_any(),
            &DeleteParams::default().grace_period(0).preconditions(same_pod),
        )
        .await?;
    }
    Ok(())
}

impl Context {
    fn time_left(&self, pod: &Pod, delay: Duration) -> Duration {
        if delay.is_zero() {
            return delay;
        }
        let mut delayed_since = self.delayed_since.lock().expect("nothing panics under this lock");
        let key = (pod.uid(), pod.metadata.deletion_timestamp.is_some());
        delay.saturating_sub(delayed_since.entry(key).or_insert_with(Instant::now).elapsed())
    }

    fn next_status(&self, pod: &Pod, node: &Node, start_delay: Duration) -> Option<Value> {
        let (spec, status, steering) = (pod.spec.as_ref()?, pod.status.as_ref()?, Steering(node));
        let ready = ready_condition(pod);
        let is_at =
            |stage: Stage| ready.is_some_and(|ready| ready.message.as_deref() == stage.message());
        if steering.is_lost() {
            let is_ready = ready.is_some_and(|ready| ready.status == "True");
            return is_ready
                .then(|| json!({ "conditions": [readiness("Ready", Stage::NodeLost)] }));
        }
        let pulls_nothing = steering.get("pods") == Some("image-pull-failure");
        let mut containers = spec.init_containers.iter().flatten().chain(&spec.containers);
        let unpulled = containers.position(|it| {
            pulls_nothing || it.image.as_ref().is_some_and(|image| image.contains(MISSING_IMAGE))
        });
        let stage = match (status.phase.as_deref()?, steering.get("pods")) {
            ("Running", _) if is_at(Stage::NodeLost) => Stage::Ready,
            ("Running", fault) if is_at(Stage::NotReady) && fault != Some("never-ready") => {
                Stage::Ready
            }
            ("Pending", _) if !start_delay.is_zero() => Stage::Creating,
            ("Pending", Some("admission-failure")) => {
                let message = "Pod was rejected: Allocate failed due to sandbox: a GPU is lost";
                return Some(
                    json!({ "phase": "Failed", "reason": "UnexpectedAdmissionError", "message": message }),
                );
            }
            ("Pending", Some("network-failure")) => Stage::Creating,
            ("Pending", _) if unpulled.is_some() => Stage::PullFailing,
            ("Pending", Some("never-ready")) => Stage::NotReady,
            ("Pending", _) => Stage::Ready,
            _ => return None,
        };
        if stage != Stage::Ready && is_at(stage) {
            return None;
        }
        let mut addresses = node.status.iter().flat_map(|status| status.addresses.iter().flatten());
        let host_ip = addresses
            .find(|found| found.type_ == "InternalIP")
            .map_or(LOOPBACK, |found| &found.address);
        let mut next = status_at(stage, spec, unpulled);
        next["hostIP"] = json!(host_ip);
        if stage != Stage::Creating && status.pod_ip.is_none() {
            next["podIP"] = match spec.host_network {
                Some(true) => json!(host_ip),
                _ => json!(Ipv4Addr::from(self.next_address.fetch_add(1, Ordering::Relaxed))),
            };
        }
        Some(next)
    }
}

fn readiness(kind: &str, stage: Stage) -> Value {
    let ready = stage == Stage::Ready;
    json!({
        "type": kind, "status": if ready { "True" } else { "False" }, "lastTransitionTime": now(),
        "reason": (!ready).then_some("ContainersNotReady"), "message": stage.message(),
    })
}

/// Containers start in order. `unpulled` is the index of the first whose image cannot be pulled.
fn status_at(stage: Stage, spec: &PodSpec, unpulled: Option<usize>) -> Value {
    let init = spec.init_containers.as_deref().unwrap_or_default();
    let report = |(index, container): (usize, &Container)| {
        let state = match (stage, unpulled) {
            (Stage::Creating, _) => json!({ "waiting": { "reason": "ContainerCreating" } }),
            (Stage::PullFailing, Some(first)) if index == first => {
                let image = container.image.as_deref().unwrap_or_default();
                let message = format!("Back-off pulling image {image:?}");
                json!({ "waiting": { "reason": "ImagePullBackOff", "message": message } })
            }
            (Stage::PullFailing, Some(first)) if index > first => {
                json!({ "waiting": { "reason": "PodInitializing" } })
            }
            _ if index < init.len() && container.restart_policy.is_none() => {
                json!({ "terminated": { "exitCode": 0, "reason": "Completed", "finishedAt": now() } })
            }
            _ => json!({ "running": { "startedAt": now() } }),
        };
        json!({
            "name": container.name, "image": container.image, "imageID": "", "restartCount": 0,
            "ready": stage == Stage::Ready, "started": state.get("running").is_some(), "state": state,
        })
    };
    let statuses: Vec<_> = init.iter().chain(&spec.containers).enumerate().map(report).collect();
    json!({
        "phase": if matches!(stage, Stage::Creating | Stage::PullFailing) { "Pending" } else { "Running" },
        "startTime": now(),
        "conditions": [readiness("ContainersReady", stage), readiness("Ready", stage)],
        "initContainerStatuses": statuses[..init.len()],
        "containerStatuses": statuses[init.len()..],
    })
}
