//! What a node's labels say of its cards and how they are sliced.

use gpuslice_core::catalog::Machine;
use gpuslice_core::fleet::Strategy;
use gpuslice_core::layout::NodeLayout;

use super::label;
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
/// Marks a cordon as the reconciler's, which alone it lifts.
pub const CORDON_ANNOTATION: &str = "gpuslice/cordoned-for-layout";
/// The layout that [`CONFIG_LABEL`] names, as JSON, if the reconciler set that label.
pub const LAYOUT_ANNOTATION: &str = "gpuslice/layout";

pub(super) const STRATEGY_LABEL: &str = "nvidia.com/mig.strategy";
pub(super) const PRODUCT_LABEL: &str = "nvidia.com/gpu.product";
const COUNT_LABEL: &str = "nvidia.com/gpu.count";
const CAPABLE_LABEL: &str = "nvidia.com/mig.capable";
const MANAGER_LABEL: &str = "nvidia.com/gpu.deploy.mig-manager";

/// Physical cards: as many as the type has, unless feature discovery found fewer.
pub fn cards(node: &Node, machine: &Machine) -> u32 {
    let found = label(node, COUNT_LABEL).filter(|_| product_profile(node).is_none());
    let found = found.and_then(|count| count.parse().ok()).filter(|count| *count > 0);
    found.unwrap_or(u32::MAX).min(machine.gpus_per_node)
}

/// What follows `-MIG-` in the product's name: only the single strategy puts anything there.
pub(super) fn product_profile(node: &Node) -> Option<&str> {
    let (_, profile) = label(node, PRODUCT_LABEL)?.split_once("-MIG-")?;
    Some(profile.trim_end_matches("-SHARED"))
}

/// The strategy under which the node would offer slices, or why it cannot be sliced.
pub fn strategy(node: &Node) -> Result<Strategy, String> {
    if let Some(off) =
        [CAPABLE_LABEL, MANAGER_LABEL].iter().find(|l| label(node, l) == Some("false"))
    {
        return Err(format!("it has the label {off}=false"));
    }
    match label(node, STRATEGY_LABEL) {
        Some("single") => Ok(Strategy::Single),
        None if product_profile(node).is_some() => Ok(Strategy::Single),
        Some("mixed") | None => Ok(Strategy::Mixed),
        Some(other) => Err(format!(
            "its device plugin has the MIG strategy '{other}', which offers no slices; use 'mixed'"
        )),
    }
}

pub fn allows_reset(node: &Node) -> bool {
    label(node, ALLOW_RESET_LABEL) == Some("true")
}

/// The layout that the node's config label names, if that is a preset or one of ours.
pub fn named_layout(node: &Node, machine: &Machine) -> Option<NodeLayout> {
    let name = label(node, CONFIG_LABEL)?;
    let noted = node.metadata.annotations.get(LAYOUT_ANNOTATION);
    let ours = noted.and_then(|json| serde_json::from_str::<NodeLayout>(json).ok());
    ours.filter(|layout| layout.is_named(name))
        .or_else(|| NodeLayout::preset(name, machine.model?, cards(node, machine)))
}

/// Why mig-manager's state says that the node's devices may be about to vanish, or half made.
pub(super) fn unsettled(node: &Node) -> Option<String> {
    let config = label(node, CONFIG_LABEL).unwrap_or("(none)");
    match label(node, STATE_LABEL)? {
        "success" => None,
        "failed" => Some(format!("mig-manager failed to apply its layout {config}; see its log")),
        state => Some(format!("mig-manager is applying its layout {config} (state: {state})")),
    }
}
