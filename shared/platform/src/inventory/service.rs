//! Whether a box could start on a node, its devices apart, and what its address is.

use std::net::IpAddr;

use k8s_openapi::api::core::v1::Toleration;

use super::mig;
use crate::objects::{Node, Taint};

pub(super) fn obstacle(node: &Node, tolerations: &[Toleration]) -> Option<String> {
    if node.metadata.deletion_timestamp.is_some() {
        return Some("it is being deleted".into());
    }
    if !node.is_ready() {
        return Some("it is not Ready".into());
    }
    if node.spec.unschedulable {
        let is_ours = mig::has_our_cordon(node);
        return Some(format!(
            "it is cordoned{}",
            if is_ours { " to change its layout" } else { "" }
        ));
    }
    let is_tolerated = |taint| tolerations.iter().any(|toleration| tolerates(toleration, taint));
    let taint = node.spec.taints.iter().find(|taint| repels(taint) && !is_tolerated(taint))?;
    Some(format!("it has the taint {}, which dev boxes do not tolerate", spell(taint)))
}

pub(super) fn repels(taint: &Taint) -> bool {
    matches!(&*taint.effect, "NoSchedule" | "NoExecute")
}

pub(super) fn spell(Taint { key, value, effect }: &Taint) -> String {
    if value.is_empty() { format!("{key}:{effect}") } else { format!("{key}={value}:{effect}") }
}

fn tolerates(toleration: &Toleration, taint: &Taint) -> bool {
    let covers = |field: &Option<String>, actual: &str| {
        field.as_deref().is_none_or(|wanted| wanted.is_empty() || wanted == actual)
    };
    // The scheduler would place the box, and it would be evicted when the seconds ran out.
    let runs_out = taint.effect == "NoExecute" && toleration.toleration_seconds.is_some();
    !runs_out
        && covers(&toleration.effect, &taint.effect)
        && covers(&toleration.key, &taint.key)
        && (toleration.operator.as_deref() == Some("Exists")
            || toleration.value.as_deref().unwrap_or_default() == taint.value)
}

pub(super) fn address(node: &Node) -> Option<IpAddr> {
    ["ExternalIP", "InternalIP"].into_iter().find_map(|kind| {
        let addresses = node.status.addresses.iter().filter(|address| address.r#type == kind);
        addresses.filter_map(|address| address.address.parse().ok()).min_by_key(IpAddr::is_ipv6)
    })
}
