//! Stands in for the EBS and EFS CSI drivers, the snapshot controller and the attach controller.
//!
//! A volume or a snapshot is a real directory, and volumes are bound as `hostPath`, so that a real
//! kubelet can mount them. Each round works from caches that may lag, so every step can be repeated.
//! Errors are reported as external-provisioner and external-snapshotter report them.

mod attachments;
mod snapshots;
mod volumes;

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::time::{Duration, Instant};

use anyhow::ensure;
use futures::future::{BoxFuture, join_all};
use futures::stream::{BoxStream, select_all};
use futures::{FutureExt, StreamExt};
use kube::api::{ApiResource, DeleteParams, DynamicObject, GroupVersionKind, PostParams};
use kube::runtime::reflector::store::Writer;
use kube::runtime::reflector::{ObjectRef, Store};
use kube::runtime::{WatchStreamExt, watcher};
use kube::{Api, Client, ResourceExt};
use serde_json::Value;
use tokio::sync::Notify;

const NAMESPACE: &str = "gpu-dev";
const EBS: &str = "ebs.csi.aws.com";
/// The VolumeSnapshotClass whose annotations steer the driver.
const STEERED_CLASS: &str = "gpuslice-disk";
/// Rounds also run this often, for delays and retries.
const TICK: Duration = Duration::from_millis(250);

type Object = std::sync::Arc<DynamicObject>;
type Step<'a> = BoxFuture<'a, anyhow::Result<()>>;

/// One kind of object, as last seen.
struct Watched {
    api: Api<DynamicObject>,
    resource: ApiResource,
    store: Store<DynamicObject>,
    namespace: Option<&'static str>,
}

struct Driver {
    client: Client,
    root: PathBuf,
    pods: Watched,
    nodes: Watched,
    claims: Watched,
    volumes: Watched,
    classes: Watched,
    attachments: Watched,
    snapshots: Watched,
    contents: Watched,
    snapshot_classes: Watched,
    /// When each object, by UID, began to sit out a delay.
    delayed_since: Mutex<HashMap<String, Instant>>,
}

/// Serves the boxes' namespace, and keeps the data under `root`.
pub async fn run(client: Client, root: PathBuf) -> anyhow::Result<()> {
    std::fs::create_dir_all(&root)?;
    let (driver, mut changes) = Driver::new(&client, root);
    let changed = Notify::new();
    let follow = async {
        while changes.next().await.is_some() {
            changed.notify_one()
        }
    };
    let act = async {
        // Their absence from a cache that is still filling would undo what depends on them.
        for watched in [&driver.pods, &driver.claims, &driver.volumes, &driver.snapshots] {
            watched.store.wait_until_ready().await.ok();
        }
        loop {
            let mut steps = driver.volume_steps();
            steps.extend(driver.attachment_steps());
            steps.extend(driver.snapshot_steps());
            let outcomes = join_all(steps).await;
            for error in outcomes.into_iter().filter_map(Result::err) {
                tracing::warn!("the CSI driver will try again: {error:#}");
            }
            tokio::time::timeout(TICK, changed.notified()).await.ok();
        }
    };
    tokio::join!(follow, act);
    Ok(())
}

impl Driver {
    fn new(client: &Client, root: PathBuf) -> (Self, BoxStream<'static, ()>) {
        let mut streams = Vec::new();
        let mut watch = |group, kind, namespace: Option<&'static str>| {
            let resource = ApiResource::from_gvk(&GroupVersionKind::gvk(group, "v1", kind));
            let api = match namespace {
                Some(namespace) => Api::namespaced_with(client.clone(), namespace, &resource),
                None => Api::all_with(client.clone(), &resource),
            };
            let writer = Writer::new(resource.clone());
            let store = writer.as_reader();
            let events = watcher(api.clone(), watcher::Config::default()).default_backoff();
            streams.push(events.reflect(writer).map(drop).boxed());
            Watched { api, resource, store, namespace }
        };
        let (storage, snapshot) = ("storage.k8s.io", "snapshot.storage.k8s.io");
        let driver = Self {
            client: client.clone(),
            root,
            pods: watch("", "Pod", Some(NAMESPACE)),
            nodes: watch("", "Node", None),
            claims: watch("", "PersistentVolumeClaim", Some(NAMESPACE)),
            volumes: watch("", "PersistentVolume", None),
            classes: watch(storage, "StorageClass", None),
            attachments: watch(storage, "VolumeAttachment", None),
            snapshots: watch(snapshot, "VolumeSnapshot", Some(NAMESPACE)),
            contents: watch(snapshot, "VolumeSnapshotContent", None),
            snapshot_classes: watch(snapshot, "VolumeSnapshotClass", None),
            delayed_since: Mutex::default(),
        };
        (driver, select_all(streams).boxed())
    }

    fn steering(&self, key: &str) -> Option<String> {
        steering(&*self.snapshot_classes.get(&STEERED_CLASS.into())?, key)
    }

    /// Whether the object has yet to sit out the delay with this name.
    fn is_delayed(&self, object: &DynamicObject, key: &str) -> bool {
        let seconds = self.steering(key).and_then(|seconds| seconds.parse().ok()).unwrap_or(0.0);
        if seconds == 0.0 {
            return false;
        }
        let mut delayed_since = self.delayed_since.lock().expect("nothing panics under this lock");
        let since = delayed_since.entry(object.uid().unwrap_or_default()).or_insert(Instant::now());
        since.elapsed().as_secs_f64() < seconds
    }

    /// Makes the directory, empty or as a copy, unless it is there. It appears whole or not at all.
    async fn make_directory(&self, handle: &str, source: Option<&Path>) -> anyhow::Result<()> {
        let (target, partial) =
            (self.root.join(handle), self.root.join(format!("{handle}.partial")));
        match source {
            _ if target.exists() => Ok(()),
            None => Ok(std::fs::create_dir(target)?),
            Some(source) => {
                let mut copy = tokio::process::Command::new("cp");
                let status = copy.arg("-aT").args([source, &partial]).status().await?;
                ensure!(status.success(), "cannot copy {}", source.display());
                Ok(std::fs::rename(partial, target)?)
            }
        }
    }

    /// Deletes a PersistentVolume or a VolumeSnapshotContent, with the data named after it.
    fn destroy<'a>(&'a self, among: &'a Watched, object: Object) -> Step<'a> {
        async move {
            let data = self.root.join(object.name_any());
            if data.exists() {
                tokio::fs::remove_dir_all(data).await?;
            }
            among.delete(&object).await
        }
        .boxed()
    }
}

impl Watched {
    fn get(&self, name: &Value) -> Option<Object> {
        let mut reference = ObjectRef::new_with(name.as_str()?, self.resource.clone());
        reference.namespace = self.namespace.map(String::from);
        self.store.get(&reference)
    }

    /// Those that are not being deleted.
    fn live(&self) -> impl Iterator<Item = Object> {
        self.store.state().into_iter().filter(|object| object.metadata.deletion_timestamp.is_none())
    }

    async fn create(&self, mut object: Value) -> anyhow::Result<()> {
        object["apiVersion"] = self.resource.api_version.as_str().into();
        object["kind"] = self.resource.kind.as_str().into();
        unless_raced(
            self.api.create(&PostParams::default(), &serde_json::from_value(object)?).await,
        )
    }

    async fn delete(&self, object: &DynamicObject) -> anyhow::Result<()> {
        unless_raced(self.api.delete(&object.name_any(), &DeleteParams::default()).await)
    }
}

fn steering(object: &DynamicObject, key: &str) -> Option<String> {
    object.annotations().get(&format!("sandbox.gpuslice/{key}")).cloned()
}

fn unless_raced<T>(outcome: kube::Result<T>) -> anyhow::Result<()> {
    match outcome {
        Err(kube::Error::Api(status)) if matches!(status.code, 404 | 409) => Ok(()),
        outcome => Ok(outcome.map(drop)?),
    }
}
