//! What a node's labels say of its cards and how they are sliced, and how those are changed.

use gpuslice_core::catalog::Machine;
use gpuslice_core::fleet::Strategy;
use gpuslice_core::geometry::GpuModel;
use gpuslice_core::layout::NodeLayout;
use gpuslice_core::reslice::{ManagerRun, Patch};
use serde_json::{Value, json};

use crate::objects::Node;

/// Names the entry of its ConfigMap that mig-manager is to apply.
pub const CONFIG_LABEL: &str = "nvidia.com/mig.config";
/// How mig-manager's last run went. It does not say which entry that run was for.
pub const STATE_LABEL: &str = "nvidia.com/mig.config.state";
/// With the value [`ON_DEMAND`], lets the planner choose the node's layout.
pub const SLICING_LABEL: &str = "gpuslice/slicing";
pub const ON_DEMAND: &str = "on-demand";
/// With the value `true`, allows changes that reset the node's GPUs.
pub const ALLOW_RESET_LABEL: &str = "gpuslice/allow-reset";
/// On a node whose layout is being changed. Its value says whether the reconciler cordoned the
/// node, or found it cordoned and must leave it so.
const CORDON_ANNOTATION: &str = "gpuslice/layout-cordon";
const OURS: &str = "ours";
const THEIRS: &str = "theirs";
/// The layout that [`CONFIG_LABEL`] names, as JSON, if the reconciler set that label.
const LAYOUT_ANNOTATION: &str = "gpuslice/layout";

pub(super) const STRATEGY_LABEL: &str = "nvidia.com/mig.strategy";
pub(super) const PRODUCT_LABEL: &str = "nvidia.com/gpu.product";
const COUNT_LABEL: &str = "nvidia.com/gpu.count";
const CAPABLE_LABEL: &str = "nvidia.com/mig.capable";
const MANAGER_LABEL: &str = "nvidia.com/gpu.deploy.mig-manager";
/// The GPU Operator runs each of its daemons where that daemon's label is `true`.
const DEPLOY_LABEL_PREFIX: &str = "nvidia.com/gpu.deploy.";
const PLUGIN_LABEL: &str = "nvidia.com/gpu.deploy.device-plugin";
const PAUSED: &str = "paused-for-mig-change";

/// Physical cards: as many as the type has, unless feature discovery found fewer.
pub fn cards(node: &Node, machine: &Machine) -> u32 {
    let found = node.label(COUNT_LABEL).filter(|_| product_profile(node).is_none());
    let found = found.and_then(|count| count.parse().ok()).filter(|count| *count > 0);
    found.unwrap_or(u32::MAX).min(machine.gpus_per_node)
}

/// What follows `-MIG-` in the product's name: only the single strategy puts anything there.
pub(super) fn product_profile(node: &Node) -> Option<&str> {
    let (_, profile) = node.label(PRODUCT_LABEL)?.split_once("-MIG-")?;
    Some(profile.trim_end_matches("-SHARED"))
}

/// The node's cards and the strategy under which it would offer slices, or why it cannot be sliced.
pub(super) fn hardware(
    node: &Node,
    machine: &Machine,
) -> Result<(&'static GpuModel, Strategy), String> {
    let pool = &machine.name;
    let model = machine
        .model
        .ok_or_else(|| format!("the catalog gives {pool} no gpu_model, so it has no MIG"))?;
    Ok((model, strategy(node)?))
}

fn strategy(node: &Node) -> Result<Strategy, String> {
    if let Some(off) =
        [CAPABLE_LABEL, MANAGER_LABEL].iter().find(|l| node.label(l) == Some("false"))
    {
        return Err(format!("it has the label {off}=false"));
    }
    // One that is installed without the GPU Operator shows itself only by its state label.
    if node.label(MANAGER_LABEL).or(node.label(STATE_LABEL)).is_none() {
        return Err(format!(
            "it runs no mig-manager, having neither {MANAGER_LABEL} nor {STATE_LABEL}; turn on \
             the GPU Operator's migManager"
        ));
    }
    match node.label(STRATEGY_LABEL) {
        Some("single") => Ok(Strategy::Single),
        None if product_profile(node).is_some() => Ok(Strategy::Single),
        Some("mixed") | None => Ok(Strategy::Mixed),
        Some(other) => Err(format!(
            "its device plugin has the MIG strategy '{other}', which offers no slices; use 'mixed'"
        )),
    }
}

pub(super) fn is_on_demand(node: &Node) -> bool {
    node.label(SLICING_LABEL) == Some(ON_DEMAND)
}

pub(super) fn is_marked(node: &Node) -> bool {
    node.metadata.annotations.contains_key(CORDON_ANNOTATION)
}

pub(super) fn has_our_cordon(node: &Node) -> bool {
    node.metadata.annotations.get(CORDON_ANNOTATION).is_some_and(|whose| whose == OURS)
}

pub(super) fn allows_reset(node: &Node) -> bool {
    node.label(ALLOW_RESET_LABEL) == Some("true")
}

/// The layout that the node's config label names, if that is a preset or one of ours.
pub fn named_layout(node: &Node, machine: &Machine) -> Option<NodeLayout> {
    let name = node.label(CONFIG_LABEL)?;
    let noted = node.metadata.annotations.get(LAYOUT_ANNOTATION);
    let ours = noted.and_then(|json| serde_json::from_str::<NodeLayout>(json).ok());
    ours.filter(|layout| layout.is_named(name))
        .or_else(|| NodeLayout::preset(name, machine.model?, cards(node, machine)))
}

pub(super) fn run(node: &Node) -> ManagerRun {
    match node.label(STATE_LABEL) {
        None => ManagerRun::Unreported,
        Some("success") => ManagerRun::Succeeded,
        Some("failed") => ManagerRun::Failed,
        Some(_) => ManagerRun::InFlight,
    }
}

pub(super) fn paused_labels(node: &Node) -> impl Iterator<Item = &String> {
    let labels = node.metadata.labels.iter();
    labels
        .filter(|(name, value)| name.starts_with(DEPLOY_LABEL_PREFIX) && *value == PAUSED)
        .map(|(name, _)| name)
}

/// Why mig-manager's state says that the node's devices may be about to vanish, or half made.
pub(super) fn unsettled(node: &Node) -> Option<String> {
    let config = node.label(CONFIG_LABEL).unwrap_or("(none)");
    let state = node.label(STATE_LABEL)?;
    match run(node) {
        ManagerRun::Succeeded if node.label(PLUGIN_LABEL) == Some(PAUSED) => {
            Some(format!("its device plugin is paused, by the label {PLUGIN_LABEL}={PAUSED}"))
        }
        ManagerRun::Succeeded | ManagerRun::Unreported => None,
        ManagerRun::Failed => {
            Some(format!("mig-manager failed to apply its layout {config}; see its log"))
        }
        ManagerRun::InFlight => {
            Some(format!("mig-manager is applying its layout {config} (state: {state})"))
        }
    }
}

/// A merge patch that is refused if the node has changed at all since it was read. So a stalled
/// invocation cannot relabel a node whose cordon has been lifted.
pub fn merge_patch(node: &Node, patch: &Patch) -> Value {
    let mut merge = json!({ "metadata": { "resourceVersion": node.metadata.resource_version } });
    match patch {
        Patch::Cordon => {
            let whose = if node.spec.unschedulable { THEIRS } else { OURS };
            merge["metadata"]["annotations"] = json!({ CORDON_ANNOTATION: whose });
            merge["spec"] = json!({ "unschedulable": true });
        }
        Patch::Relabel { config, layout } => {
            merge["metadata"]["labels"] = json!({ CONFIG_LABEL: config, STATE_LABEL: null });
            merge["metadata"]["annotations"] =
                json!({ LAYOUT_ANNOTATION: json!(layout).to_string() });
        }
        // Any other value is somebody's choice, and `Resume` would not put it back.
        Patch::Pause if node.label(PLUGIN_LABEL) != Some("true") => {}
        Patch::Pause => merge["metadata"]["labels"] = json!({ PLUGIN_LABEL: PAUSED }),
        Patch::Resume => {
            merge["metadata"]["labels"] = paused_labels(node).map(|name| (name, "true")).collect()
        }
        Patch::Release => {
            merge["metadata"]["annotations"] = json!({ CORDON_ANNOTATION: null });
            if has_our_cordon(node) {
                merge["spec"] = json!({ "unschedulable": null });
            }
        }
    }
    merge
}
