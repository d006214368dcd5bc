//! Wraps EBS volumes and snapshots that we did not make. Deleting a wrapper deletes nothing in EBS.

use gpuslice_core::disk::{Inherited, InheritedVolume, Mount};
use serde_json::json;

use super::volumes::{CLAIM, EBS_DRIVER, SNAPSHOT, Volumes, claim, marks};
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
                "metadata": marks(name, &disk.user, &mount.disk_id, 0),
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
        let mut claim = claim(user, mount, "");
        claim["spec"]["volumeName"] = name.as_str().into();
        let zone = json!({
            "key": "topology.kubernetes.io/zone", "operator": "In", "values": [volume.zone],
        });
        let wrapper = json!({
            "apiVersion": "v1",
            "kind": "PersistentVolume",
            "metadata": { "name": name },
            "spec": {
                "accessModes": claim["spec"]["accessModes"],
                "capacity": claim["spec"]["resources"]["requests"],
                "persistentVolumeReclaimPolicy": "Retain",
                "claimRef": { "namespace": self.settings.namespace, "name": mount.claim() },
                "csi": { "driver": EBS_DRIVER, "volumeHandle": volume.id, "fsType": "ext4" },
                "nodeAffinity": {
                    "required": { "nodeSelectorTerms": [{ "matchExpressions": [zone] }] },
                },
            },
        });
        self.cluster.ensure(VOLUME.everywhere(), &wrapper).await?;
        self.cluster.ensure(self.all(CLAIM), &claim).await.map(drop)
    }

    /// These kinds have no namespace, and two deployments may share a cluster.
    fn wrapper_name(&self, of: &str) -> String {
        format!("{}-{of}", self.settings.namespace)
    }
}
