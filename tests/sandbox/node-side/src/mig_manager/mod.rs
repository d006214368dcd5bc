//! Stands in for NVIDIA's mig-manager, and for the device plugin that it restarts.
//!
//! It keeps the awkward ways of mig-parted v0.15.0's `pkg/mig/reconfigure`: only a new label value
//! starts a run, the ConfigMap arrives late, the old state stays until the run is under way, the
//! cards alone say whether there is anything to do, only a run that succeeds unpauses the plugin,
//! `success` comes before the devices do, and slices are destroyed whether or not they are in use.

mod plugin;

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use futures::StreamExt;
use gpuslice_core::catalog::{Catalog, RESOURCE_PREFIX};
use gpuslice_core::fleet::Strategy;
use gpuslice_core::layout::parted::{Config, Entry, FILE_NAME};
use gpuslice_core::layout::{NodeLayout, declared};
use k8s_openapi::api::core::v1::{ConfigMap, Node, Pod};
use kube::api::{ListParams, Patch, PatchParams};
use kube::runtime::controller::{Action, Controller};
use kube::runtime::{WatchStreamExt, watcher};
use kube::{Api, Client, ResourceExt};
use serde_json::{Value, json};
use tokio::time::sleep;

use self::plugin::Plugin;
use crate::kubelet::{Steering, retry};

const SELECTOR: &str = "nvidia.com/gpu.deploy.mig-manager=true";
const CONFIG_LABEL: &str = "nvidia.com/mig.config";
const STATE_LABEL: &str = "nvidia.com/mig.config.state";
const PLUGIN_LABEL: &str = "nvidia.com/gpu.deploy.device-plugin";
const PAUSED: &str = "paused-for-mig-change";
const NAMESPACE: &str = "gpu-operator";
const CONFIG_MAP: &str = "gpuslice-mig-config";
/// Lists the pods whose devices a run took away.
const VICTIMS_ANNOTATION: &str = "sandbox.gpuslice/mig-victims";
/// How long each stage of a run takes, besides `mig-delay`.
const STAGE: Duration = Duration::from_millis(600);

struct Context {
    client: Client,
    catalog: Catalog,
    /// Each text that the ConfigMap has had, and since when.
    texts: Mutex<Vec<(Instant, Option<String>)>>,
    /// By the node's UID.
    memories: Mutex<HashMap<String, Memory>>,
}

#[derive(Clone, Default)]
struct Memory {
    label: Option<String>,
    /// The resources of the last layout that was in service.
    good: Option<plugin::Resources>,
    failures: u32,
    /// What the cards hold, where that is known. A failed run leaves them with nothing.
    cards: Option<NodeLayout>,
    /// The plugin's pod has gone because of its label.
    is_paused: bool,
}

pub async fn run(client: Client) -> anyhow::Result<()> {
    let context = Arc::new(Context {
        client: client.clone(),
        catalog: Catalog::builtin(),
        texts: Mutex::default(),
        memories: Mutex::default(),
    });
    let named = watcher::Config::default().fields(&format!("metadata.name={CONFIG_MAP}"));
    let maps =
        watcher(Api::<ConfigMap>::namespaced(client.clone(), NAMESPACE), named).default_backoff();
    let mounting = maps.for_each(|event| {
        let mut texts = context.texts.lock().unwrap();
        match event {
            Ok(watcher::Event::Apply(map) | watcher::Event::InitApply(map)) => {
                texts.push((Instant::now(), map.data.unwrap_or_default().remove(FILE_NAME)));
            }
            Ok(watcher::Event::Delete(_)) => texts.push((Instant::now(), None)),
            _ => {}
        }
        std::future::ready(())
    });
    let managing =
        Controller::new(Api::<Node>::all(client), watcher::Config::default().labels(SELECTOR))
            .run(notice, retry, context.clone())
            .for_each(|_| async {});
    futures::join!(mounting, managing);
    Ok(())
}

/// The controller never has two of these under way for one node.
async fn notice(node: Arc<Node>, context: Arc<Context>) -> kube::Result<Action> {
    // The controller's copy can lack what the last run wrote.
    let nodes = Api::<Node>::all(context.client.clone());
    let node = nodes.get(&node.name_any()).await?;
    let (uid, label) = (node.uid().unwrap_or_default(), node.labels().get(CONFIG_LABEL));
    let known = context.memories.lock().unwrap().get(&uid).cloned();
    // A node that arrives with a state was set up before the sandbox began.
    let is_set_up = known.is_none() && node.labels().contains_key(STATE_LABEL);
    let mut memory = known.unwrap_or_default();
    let run = Run { context: &context, nodes, node: &node };
    if let Ok(plugin) = Plugin::of(&node, &context.catalog) {
        if is_set_up {
            memory.cards = label.and_then(|name| run.read(name, &plugin).ok());
        }
        run.follow_plugin_label(&plugin, &mut memory).await?;
    }
    if let Some(name) = label.filter(|name| !is_set_up && memory.label.as_ref() != Some(name)) {
        let outcome = run.apply(name, &mut memory).await?;
        tracing::info!(node = node.name_any(), config = name, ?outcome, "mig-manager ran");
        if outcome.is_err() {
            run.report("failed").await?;
        }
    }
    memory.label = label.cloned().or(memory.label);
    context.memories.lock().unwrap().insert(uid, memory);
    Ok(Action::await_change())
}

struct Run<'a> {
    context: &'a Context,
    nodes: Api<Node>,
    node: &'a Node,
}

impl Run<'_> {
    async fn apply(&self, name: &str, memory: &mut Memory) -> kube::Result<Result<(), String>> {
        let steering = Steering(self.node);
        let read = Plugin::of(self.node, &self.context.catalog)
            .and_then(|plugin| Ok((self.read(name, &plugin)?, plugin)));
        sleep(STAGE).await;
        let (layout, plugin) = match read {
            Ok(read) => read,
            Err(cause) => return Ok(Err(cause)),
        };
        let (present, wanted) = (plugin.advertised(), plugin.resources(&layout));
        if memory.cards.as_ref().map_or_else(|| plugin.shows(&layout), |cards| *cards == layout) {
            return self.report("success").await.map(Ok);
        }

        self.report("pending").await?;
        self.set_plugin_label(PAUSED).await?;
        self.patch_status(plugin.stopped()).await?;
        if steering.get("mig") == Some("time-out") {
            return Ok(Ok(()));
        }
        memory.cards = Some(NodeLayout(Vec::new()));
        self.note_victims().await?;
        sleep(STAGE + steering.delay("mig-delay")).await;
        while self.hangs().await? {
            sleep(STAGE).await;
        }
        let is_way_back = *memory.good.get_or_insert(present) == wanted;
        let is_doomed = match steering.get("mig") {
            Some("fail") => !is_way_back,
            Some("fail-once") => memory.failures == 0,
            Some("fail-always") => true,
            _ => false,
        };
        if is_doomed {
            memory.failures += 1;
            return Ok(Err("it was asked to fail".into()));
        }
        if let Err(misfit) = layout.check(plugin.model, Strategy::Mixed) {
            return Ok(Err(misfit.to_string()));
        }

        self.set_plugin_label("true").await?;
        self.report("success").await?;
        sleep(STAGE).await;
        self.patch(json!({ "labels": plugin.labels(&layout) })).await?;
        self.patch_status(plugin.started(&wanted)).await?;
        (memory.good, memory.cards, memory.is_paused) = (Some(wanted), Some(layout), false);
        Ok(Ok(()))
    }

    /// The GPU Operator runs the plugin where its label is `true`. A new one reads the cards afresh.
    async fn follow_plugin_label(
        &self,
        plugin: &Plugin<'_>,
        memory: &mut Memory,
    ) -> kube::Result<()> {
        let is_paused = self.node.labels().get(PLUGIN_LABEL).is_some_and(|value| value == PAUSED);
        match (std::mem::replace(&mut memory.is_paused, is_paused), &memory.cards) {
            (false, _) if is_paused => self.patch_status(plugin.stopped()).await,
            (true, Some(cards)) if !is_paused => {
                self.patch_status(plugin.started(&plugin.resources(cards))).await
            }
            _ => Ok(()),
        }
    }

    async fn set_plugin_label(&self, value: &str) -> kube::Result<()> {
        self.patch(json!({ "labels": { PLUGIN_LABEL: value } })).await
    }

    /// From the file as the kubelet has it now. A deployment's ConfigMap starts with the presets.
    fn read(&self, name: &str, plugin: &Plugin<'_>) -> Result<NodeLayout, String> {
        let lag = Steering(self.node).delay("mig-lag").max(STAGE);
        let texts = self.context.texts.lock().unwrap();
        let mounted = texts
            .iter()
            .rfind(|(since, _)| since.elapsed() >= lag)
            .and_then(|(_, text)| text.as_deref());
        match mounted.map(Config::parse).transpose()?.unwrap_or_default().mig_configs.get(name) {
            Some(entries) => {
                let rules: Vec<_> = entries.iter().filter_map(Entry::rule).collect();
                declared::resolve(&rules, plugin.model, plugin.cards)
            }
            None => NodeLayout::preset(name, plugin.model, plugin.cards)
                .ok_or_else(|| "the mounted file has no such entry".into()),
        }
    }

    async fn hangs(&self) -> kube::Result<bool> {
        let node = self.nodes.get(&self.node.name_any()).await?;
        Ok(node.uid() == self.node.uid() && Steering(&node).get("mig") == Some("hang"))
    }

    async fn note_victims(&self) -> kube::Result<()> {
        let here = format!(
            "spec.nodeName={},status.phase!=Succeeded,status.phase!=Failed",
            self.node.name_any()
        );
        let pods = Api::<Pod>::all(self.context.client.clone())
            .list(&ListParams::default().fields(&here))
            .await?;
        let holds_devices = |pod: &&Pod| {
            let containers = pod.spec.iter().flat_map(|spec| &spec.containers);
            let limits =
                containers.filter_map(|container| container.resources.as_ref()?.limits.as_ref());
            limits.flatten().any(|(resource, _)| resource.starts_with(RESOURCE_PREFIX))
        };
        let victims: Vec<_> = pods.iter().filter(holds_devices).map(Pod::name_any).collect();
        if victims.is_empty() {
            return Ok(());
        }
        self.patch(json!({ "annotations": { VICTIMS_ANNOTATION: victims.join(",") } })).await
    }

    async fn report(&self, state: &str) -> kube::Result<()> {
        self.patch(json!({ "labels": { STATE_LABEL: state } })).await
    }

    /// The UID keeps a run from writing to a later node of the same name.
    async fn patch(&self, mut metadata: Value) -> kube::Result<()> {
        metadata["uid"] = json!(self.node.uid());
        let patch = Patch::Merge(json!({ "metadata": metadata }));
        self.nodes.patch(&self.node.name_any(), &PatchParams::default(), &patch).await.map(drop)
    }

    async fn patch_status(&self, status: Value) -> kube::Result<()> {
        let patch =
            Patch::Merge(json!({ "metadata": { "uid": self.node.uid() }, "status": status }));
        self.nodes
            .patch_status(&self.node.name_any(), &PatchParams::default(), &patch)
            .await
            .map(drop)
    }
}
