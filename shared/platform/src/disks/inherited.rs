//! Wraps EBS volumes and snapshots that we did not make. Deleting a wrapper deletes nothing in EBS.

use gpuslice_core::disk::{Inherited, InheritedVolume, Mount};
use k8s_openapi::api::core::v1::{
    CSIPersistentVolumeSource, NodeSelector, NodeSelectorTerm, ObjectReference, PersistentVolume,
    PersistentVolumeSpec, VolumeNodeAffinity,
};
use serde_json::json;

use super::volumes::{CLAIM, EBS_DRIVER, SNAPSHOT, Volumes, claim, disk_claim, disk_metadata};
use crate::inventory::ZONE_LABEL;
use crate::manifest::{default, named, requirement, some};
use crate::ports::{Kind, Result};

const VOLUME: Kind = Kind::new("v1", "persistentvolumes");
const SNAPSHOT_CONTENT: Kind = Kind::new(SNAPSHOT.api_version, "volumesnapshotcontents");

impl Volumes<'_> {
    pub async fn wrap(&self, disk: &Inherited) -> Result<()> {
        let mount = disk.mount();
        if let Some((handle, name)) = disk.snapshot.as_ref().zip(mount.source.as_ref()) {
            let content = json!({
                "apiVersion": SNAPSHOT.api_version,
                "kind": "VolumeSnapshotContent",
                "metadata": { "name": self.wrapper_name(name) },
                "spec": {
                    "driver": EBS_DRIVER,
                    "deletionPolicy": "Retain",
                    "source": { "snapshotHandle": handle },
                    "sourceVolumeMode": "Filesystem",
                    "volumeSnapshotRef": { "namespace": self.settings.namespace, "name": name },
                },
            });
            let snapshot = json!({
                "apiVersion": SNAPSHOT.api_version,
                "kind": "VolumeSnapshot",
                "metadata": disk_metadata(name, &disk.user, &mount.disk_id, 0),
                "spec": { "source": { "volumeSnapshotContentName": self.wrapper_name(name) } },
            });
            self.cluster.ensure(SNAPSHOT_CONTENT.everywhere(), &content).await?;
            self.cluster.ensure(self.all(SNAPSHOT), &snapshot).await?;
        }
        match &disk.volume {
            Some(volume) => self.wrap_volume(&disk.user, &mount, volume).await,
            None => Ok(()),
        }
    }

    async fn wrap_volume(&self, user: &str, mount: &Mount, volume: &InheritedVolume) -> Result<()> {
        let name = self.wrapper_name(&mount.claim());
        // With no class, nothing is provisioned for the claim.
        let (metadata, mut spec) = disk_claim(user, mount, "");
        spec.volume_name = Some(name.clone());
        let match_expressions = some([requirement(ZONE_LABEL, "In", Some(&volume.zone))]);
        let node_selector_terms = vec![NodeSelectorTerm { match_expressions, ..default() }];
        let (driver, volume_handle, fs_type) = (EBS_DRIVER.into(), volume.id.clone(), some("ext4"));
        let namespace = some(&self.settings.namespace);
        let wrapper = PersistentVolumeSpec {
            access_modes: spec.access_modes.clone(),
            capacity: spec.resources.clone().and_then(|resources| resources.requests),
            persistent_volume_reclaim_policy: some("Retain"),
            claim_ref: Some(ObjectReference { namespace, name: some(mount.claim()), ..default() }),
            csi: Some(CSIPersistentVolumeSource { driver, volume_handle, fs_type, ..default() }),
            node_affinity: Some(VolumeNodeAffinity {
                required: Some(NodeSelector { node_selector_terms }),
            }),
            ..default()
        };
        let wrapper = PersistentVolume { metadata: named(name), spec: Some(wrapper), status: None };
        self.cluster.ensure(VOLUME.everywhere(), &json!(wrapper)).await?;
        self.cluster.ensure(self.all(CLAIM), &claim(metadata, spec)).await.map(drop)
    }

    /// These kinds have no namespace, and two deployments may share a cluster.
    fn wrapper_name(&self, of: &str) -> String {
        format!("{}-{of}", self.settings.namespace)
    }
}
