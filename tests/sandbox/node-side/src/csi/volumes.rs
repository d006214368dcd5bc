//! Makes a volume for each claim, and deletes those that are released.

use std::path::PathBuf;

use futures::FutureExt;
use kube::ResourceExt;
use kube::api::DynamicObject;
use serde_json::{Value, json};

use super::{Driver, EBS, NAMESPACE, Object, Step};
use crate::events;

const ZONE_LABEL: &str = "topology.kubernetes.io/zone";
const SELECTED_NODE: &str = "volume.kubernetes.io/selected-node";
/// It also keeps the volume controller from deleting the volume itself.
const PROVISIONED_BY: &str = "pv.kubernetes.io/provisioned-by";

impl Driver {
    pub(super) fn volume_steps(&self) -> Vec<Step<'_>> {
        let is_released = |volume: &Object| {
            volume.data["status"]["phase"] == "Released"
                && volume.data["spec"]["persistentVolumeReclaimPolicy"] == "Delete"
                && !self.is_attached(volume)
        };
        let released = self.volumes.live().filter(is_released);
        let deletions = released.map(|volume| self.destroy(&self.volumes, volume));
        self.claims.live().filter_map(|claim| self.provision(&claim)).chain(deletions).collect()
    }

    /// A volume that someone else wrapped has its data under its handle.
    pub(super) fn data_of_volume(&self, volume: &DynamicObject) -> PathBuf {
        let handle = volume.data["spec"]["csi"]["volumeHandle"].as_str();
        self.root.join(handle.map_or_else(|| volume.name_any(), String::from))
    }

    /// `None` if the claim has a volume, or has to wait for a node or a snapshot.
    fn provision(&self, claim: &DynamicObject) -> Option<Step<'_>> {
        let (spec, name) = (&claim.data["spec"], format!("pvc-{}", claim.uid()?));
        if spec["volumeName"].is_string() || self.volumes.get(&name.as_str().into()).is_some() {
            return None;
        }
        let class = self.classes.get(&spec["storageClassName"])?;
        if self.steering("volumes").as_deref() == Some("over-quota") {
            let (metadata, message) = (
                claim.metadata.clone(),
                "failed to provision volume: sandbox: VolumeLimitExceeded",
            );
            let warn = async move {
                Ok(events::warn(
                    &self.client,
                    "PersistentVolumeClaim",
                    &metadata,
                    "ProvisioningFailed",
                    message,
                )
                .await?)
            };
            return Some(warn.boxed());
        }
        let mut affinity = Value::Null;
        if class.data["provisioner"] == EBS {
            let node = self.nodes.get(&json!(claim.annotations().get(SELECTED_NODE)))?;
            if let Some(zone) = node.labels().get(ZONE_LABEL) {
                let term = json!({ "key": ZONE_LABEL, "operator": "In", "values": [zone] });
                affinity = json!({ "required": { "nodeSelectorTerms": [{ "matchExpressions": [term] }] } });
            }
        }
        let source = match &spec["dataSource"]["name"] {
            Value::Null => None,
            snapshot => Some(self.data_of_ready_snapshot(snapshot)?),
        };
        let volume = json!({
            "metadata": { "name": name, "annotations": { PROVISIONED_BY: class.data["provisioner"] } },
            "spec": {
                "accessModes": spec["accessModes"],
                "capacity": spec["resources"]["requests"],
                "claimRef": { "namespace": NAMESPACE, "name": claim.name_any(), "uid": claim.uid() },
                "hostPath": { "path": self.root.join(&name), "type": "Directory" },
                "nodeAffinity": affinity,
                "persistentVolumeReclaimPolicy": class.data["reclaimPolicy"],
                "storageClassName": spec["storageClassName"],
            },
        });
        let step = async move {
            self.make_directory(&name, source.as_deref()).await?;
            self.volumes.create(volume).await
        };
        Some(step.boxed())
    }
}
