//! Attaches each EBS volume to the node of the pod that uses it, and detaches it afterwards.

use std::collections::BTreeMap;

use futures::FutureExt;
use kube::ResourceExt;
use kube::api::DynamicObject;
use serde_json::{Value, json};

use super::{Driver, EBS, Step, steering};

impl Driver {
    pub(super) fn attachment_steps(&self) -> Vec<Step<'_>> {
        let mut wanted = BTreeMap::new();
        for pod in self.pods.store.state() {
            let spec = &pod.data["spec"];
            let Some(node) = spec["nodeName"].as_str() else { continue };
            if matches!(pod.data["status"]["phase"].as_str(), Some("Succeeded" | "Failed")) {
                continue;
            }
            let volumes = spec["volumes"].as_array().into_iter().flatten();
            for (volume, source) in volumes.filter_map(|volume| self.source_of(volume)) {
                let spec = json!({ "attacher": EBS, "nodeName": node, "source": source });
                wanted.insert(format!("csi-{volume}-{node}"), spec);
            }
        }
        let mut steps = Vec::new();
        for attachment in self.attachments.live() {
            // A lost node never reports that it has unmounted the volume.
            let node = self.nodes.get(&attachment.data["spec"]["nodeName"]);
            let is_stuck =
                node.and_then(|node| steering(&node, "kubelet")).as_deref() == Some("lost");
            if wanted.remove(&attachment.name_any()).is_none()
                && !is_stuck
                && !self.is_delayed(&attachment, "detach-delay")
            {
                steps.push(async move { self.attachments.delete(&attachment).await }.boxed());
            }
        }
        let attach = |(name, spec)| {
            self.attachments.create(json!({ "metadata": { "name": name }, "spec": spec })).boxed()
        };
        steps.extend(wanted.into_iter().map(attach));
        steps
    }

    pub(super) fn is_attached(&self, volume: &DynamicObject) -> bool {
        let handle = &volume.data["spec"]["csi"]["volumeHandle"];
        self.attachments.live().any(|attachment| {
            let source = &attachment.data["spec"]["source"];
            source["persistentVolumeName"] == volume.name_any()
                || handle.is_string()
                    && source["inlineVolumeSpec"]["csi"]["volumeHandle"] == *handle
        })
    }

    /// A name for a pod's volume, and how an attachment refers to it.
    fn source_of(&self, volume: &Value) -> Option<(String, Value)> {
        if let Some(id) = volume["awsElasticBlockStore"]["volumeID"].as_str() {
            let inline = json!({
                "accessModes": ["ReadWriteOnce"], "csi": { "driver": EBS, "volumeHandle": id },
            });
            return Some((id.into(), json!({ "inlineVolumeSpec": inline })));
        }
        let claim = self.claims.get(&volume["persistentVolumeClaim"]["claimName"])?;
        let spec = &claim.data["spec"];
        let name =
            spec["volumeName"].as_str().filter(|_| spec["accessModes"][0] == "ReadWriteOnce")?;
        Some((name.into(), json!({ "persistentVolumeName": name })))
    }
}
