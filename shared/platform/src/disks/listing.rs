//! What `gpu-dev disk list-content` shows: a short-lived pod reads it from the saved volume.

use k8s_openapi::api::core::v1::Toleration;
use serde_json::{Value, json};

use super::volumes::{CLAIM, Volumes};
use crate::devbox::{TOOLKIT, no_gpus};
use crate::inventory::TYPE_LABEL;
use crate::objects::{Pod, slim};
use crate::ports::{Kind, Result};
use crate::settings::{HostNetwork, Settings};
use crate::wire::text;

const SCRIPT: &str = include_str!("list.sh");
const CONTAINER: &str = "list";
const MAX_LINES: u32 = 2000;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Listing {
    pub used_kib: Option<u64>,
    /// Safe to show in the client.
    pub text: String,
}

impl Listing {
    pub fn unavailable() -> Self {
        Self { used_kib: None, text: "The disk was saved, but its files were not listed.".into() }
    }

    fn parse(printed: &str) -> Self {
        let mut lines = printed.lines().peekable();
        let used_kib = lines.peek().and_then(|first| first.parse().ok());
        let shown = |line| text(line).as_str().unwrap_or_default().to_owned();
        let names: Vec<_> = lines.skip(used_kib.iter().len()).map(shown).collect();
        let heading = "/home/dev, three levels deep, without hidden files; at most 1000 names:";
        Self { used_kib, text: format!("{heading}\n{}", names.join("\n")) }
    }
}

/// The bucket and key of a snapshot's listing, if listings are kept.
pub fn listing_location<'a>(settings: &'a Settings, snapshot: &str) -> Option<(&'a str, String)> {
    Some((settings.disk_contents_bucket.as_deref()?, format!("{snapshot}.txt")))
}

pub fn listing_url(settings: &Settings, snapshot: &str) -> Option<String> {
    listing_location(settings, snapshot).map(|(bucket, key)| format!("s3://{bucket}/{key}"))
}

impl Volumes<'_> {
    /// Starts the pod if nobody has. `None` until it has finished.
    pub async fn list(&self, claim: &str, tolerations: &[Toleration]) -> Result<Option<Listing>> {
        let Some(owner) = self.cluster.get(self.all(CLAIM), claim).await? else {
            return Ok(Some(Listing::unavailable()));
        };
        let wanted = self.lister(claim, &owner, tolerations);
        let pod: Pod = slim(&self.find_or_make(self.all(Kind::POD), &wanted).await?)?;
        let mut steps = pod.status.init_container_statuses.iter();
        Ok(match steps.find_map(|step| step.state.terminated.as_ref()) {
            Some(exit) if exit.exit_code == 0 => {
                let (namespace, name) = (&self.settings.namespace, lister_name(claim));
                let printed = self.cluster.logs(namespace, &name, CONTAINER, MAX_LINES).await?;
                Some(Listing::parse(&printed))
            }
            _ => (pod.status.phase == "Failed").then(Listing::unavailable),
        })
    }

    /// It only reads, so there is nothing to wait for, even if its node is lost.
    pub(super) async fn remove_lister(&self, claim: &str) -> Result<()> {
        self.remove(Kind::POD, &lister_name(claim), Some(0)).await
    }

    fn lister(&self, claim: &str, owner: &Value, tolerations: &[Toleration]) -> Value {
        let step = |name: &str, script: &str| {
            json!({
                "name": name,
                "image": self.settings.image,
                // Kubernetes turns `$$` into `$`.
                "command": [format!("{TOOLKIT}/bin/sh"), "-c", script.replace('$', "$$")],
                "env": [no_gpus(), { "name": "PATH", "value": format!("{TOOLKIT}/bin") }],
                // It fits on a full node, and takes no box's share.
                "resources": { "requests": { "memory": "0" }, "limits": { "memory": "128Mi" } },
                "securityContext": {
                    "runAsUser": 0,
                    "allowPrivilegeEscalation": false,
                    "capabilities": { "drop": ["ALL"], "add": ["DAC_OVERRIDE"] },
                },
                "volumeMounts": [{ "name": "disk", "mountPath": "/disk", "readOnly": true }],
            })
        };
        json!({
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": {
                "name": lister_name(claim),
                "labels": { "app": "gpuslice-disk-listing" },
                "ownerReferences": [{
                    "apiVersion": "v1",
                    "kind": "PersistentVolumeClaim",
                    "name": claim,
                    "uid": owner["metadata"]["uid"],
                }],
            },
            "spec": {
                "restartPolicy": "Never",
                // The image is too large for the cluster's other nodes.
                "affinity": { "nodeAffinity": { "requiredDuringSchedulingIgnoredDuringExecution": {
                    "nodeSelectorTerms": [{ "matchExpressions": [{ "key": TYPE_LABEL, "operator": "Exists" }] }],
                }}},
                "tolerations": tolerations,
                "hostNetwork": self.settings.host_network == HostNetwork::Always,
                "automountServiceAccountToken": false,
                "enableServiceLinks": false,
                "initContainers": [step(CONTAINER, SCRIPT)],
                "containers": [step("done", "true")],
                "volumes": [{ "name": "disk", "persistentVolumeClaim": { "claimName": claim } }],
            },
        })
    }
}

fn lister_name(claim: &str) -> String {
    format!("list-{claim}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn file_names_stay_text() {
        let listing = Listing::parse("2048\n[/red]\n42\n\u{1b}[2J\n");

        assert_eq!(listing.used_kib, Some(2048));
        assert_eq!(Vec::from_iter(listing.text.lines().skip(1)), [r"\[/red]", "42", r" \[2J"]);
    }
}
