//! Volumes and snapshots, through the CSI driver. None of them ever has an owner.

use std::collections::BTreeMap;

use gpuslice_core::disk::{Disk, Mount, SnapshotSight, Try, fingerprint};
use gpuslice_core::id::ReservationId;
use serde_json::{Value, json};

use super::listing::listing_url;
use crate::objects::{Metadata, slim};
use crate::ports::{Cluster, Collection, Fault, Kind, Result};
use crate::settings::Settings;
use crate::wire::excerpt;

pub const CLAIM: Kind = Kind::new("v1", "persistentvolumeclaims");
pub const SNAPSHOT: Kind = Kind::new("snapshot.storage.k8s.io/v1", "volumesnapshots");
pub const ATTACHMENT: Kind = Kind::new("storage.k8s.io/v1", "volumeattachments");

pub(super) const EBS_DRIVER: &str = "ebs.csi.aws.com";
const DISK_LABEL: &str = "gpuslice/disk";
const SERIAL_LABEL: &str = "gpuslice/serial";
/// On a snapshot until the sweep has seen a disk keep it, so that the sweep lists no older ones.
const UNCHECKED_LABEL: &str = "gpuslice/unchecked";
const USER_ANNOTATION: &str = "gpuslice/user";
const MAX_ERROR_CHARS: usize = 200;

#[derive(Clone, Copy)]
pub struct Volumes<'a> {
    pub cluster: &'a dyn Cluster,
    pub settings: &'a Settings,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum VolumeSight {
    NoClaim,
    Unbound,
    /// The name of its PersistentVolume.
    Bound(String),
}

/// A claim or snapshot, with what its marks say. They only tell which record to ask.
pub struct Marked {
    pub name: String,
    pub user: String,
    pub disk_id: String,
    pub serial: u32,
    pub is_being_deleted: bool,
}

impl Volumes<'_> {
    /// Naming the node has the volume made while the pod is, and not after it is scheduled.
    /// `Fault::Refused` means that the snapshot is gone, and its text is for the user.
    pub async fn restore(&self, user: &str, mount: &Mount, node: &str) -> Result<()> {
        let restoring =
            self.settings.restore_storage_class.as_ref().filter(|_| mount.source.is_some());
        let mut claim = claim(user, mount, restoring.unwrap_or(&self.settings.storage_class));
        claim["metadata"]["annotations"]["volume.kubernetes.io/selected-node"] = node.into();
        if let Some(snapshot) = &mount.source {
            let found = self.cluster.get(self.all(SNAPSHOT), snapshot).await?;
            if found.is_none_or(|found| !found["metadata"]["deletionTimestamp"].is_null()) {
                return Err(Fault::Refused(lost_snapshot(user, mount, snapshot)));
            }
            claim["spec"]["dataSource"] = json!({
                "apiGroup": "snapshot.storage.k8s.io", "kind": "VolumeSnapshot", "name": snapshot,
            });
        }
        self.cluster.ensure(self.all(CLAIM), &claim).await.map(drop)
    }

    /// The name of the user's claim for `/shared-personal`, if the operator offers that.
    pub fn shared_claim(&self, user: &str) -> Option<String> {
        self.settings.shared_storage_class.as_ref()?;
        let readable = user.chars().take_while(char::is_ascii_alphanumeric).take(24);
        let readable = String::from_iter(readable).to_ascii_lowercase();
        Some(format!("shared-{readable}-{}", fingerprint(user)))
    }

    /// Makes that claim, which is never deleted.
    pub async fn share(&self, user: &str) -> Result<()> {
        let Some(name) = self.shared_claim(user) else { return Ok(()) };
        let claim = json!({
            "apiVersion": "v1",
            "kind": "PersistentVolumeClaim",
            "metadata": { "name": name, "annotations": { USER_ANNOTATION: user } },
            "spec": {
                "accessModes": ["ReadWriteMany"],
                "storageClassName": self.settings.shared_storage_class,
                // Kubernetes wants a size, which EFS ignores.
                "resources": { "requests": { "storage": "1Gi" } },
            },
        });
        self.find_or_make(self.all(CLAIM), &claim).await.map(drop)
    }

    pub async fn volume(&self, claim: &str) -> Result<VolumeSight> {
        let found = self.cluster.get(self.all(CLAIM), claim).await?;
        Ok(found.map_or(VolumeSight::NoClaim, |found| match found["spec"]["volumeName"].as_str() {
            Some(volume) if !volume.is_empty() => VolumeSight::Bound(volume.into()),
            _ => VolumeSight::Unbound,
        }))
    }

    /// Whether a pod of this reservation has the claim. After its end, only a stray can.
    pub async fn is_mounted_by(&self, id: &ReservationId, claim: &str) -> Result<bool> {
        // In a group, only rank 0 has a disk.
        for name in [id.pod_name(), id.ranked_pod_name(0)] {
            let pod = self.cluster.get(self.all(Kind::POD), &name).await?.unwrap_or_default();
            let mut volumes = pod["spec"]["volumes"].as_array().into_iter().flatten();
            if volumes.any(|volume| volume["persistentVolumeClaim"]["claimName"] == claim) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// As this PersistentVolume or, under its EBS ID, in-line.
    pub async fn is_attached(&self, volume: &str, ebs_id: Option<&str>) -> Result<bool> {
        let attachments = self.cluster.list(ATTACHMENT.everywhere(), None).await?;
        Ok(attachments.iter().map(|attachment| &attachment["spec"]["source"]).any(|source| {
            source["persistentVolumeName"] == volume
                || ebs_id.is_some_and(|id| source["inlineVolumeSpec"]["csi"]["volumeHandle"] == id)
        }))
    }

    /// How many EBS volumes each node can have attached, where its driver says.
    pub async fn attachment_limits(&self) -> Result<BTreeMap<String, u32>> {
        let limit = |node: &Value| {
            let ebs =
                node["spec"]["drivers"].as_array()?.iter().find(|it| it["name"] == EBS_DRIVER)?;
            let count = ebs["allocatable"]["count"].as_u64()?.try_into().ok()?;
            Some((node["metadata"]["name"].as_str()?.to_owned(), count))
        };
        Ok(self
            .cluster
            .list(Kind::CSI_NODE.everywhere(), None)
            .await?
            .iter()
            .filter_map(limit)
            .collect())
    }

    /// Asks for the snapshot if nobody has, and says how it is getting on.
    pub async fn snapshot(&self, disk: &Disk, current: &Try) -> Result<SnapshotSight> {
        let mut metadata = marks(&current.snapshot, &disk.user, &disk.id, disk.serial);
        metadata["labels"][UNCHECKED_LABEL] = "true".into();
        let wanted = json!({
            "apiVersion": SNAPSHOT.api_version,
            "kind": "VolumeSnapshot",
            "metadata": metadata,
            "spec": {
                "volumeSnapshotClassName": self.settings.snapshot_class,
                "source": { "persistentVolumeClaimName": disk.claim() },
            },
        });
        let failing = |why: &str| SnapshotSight::Failing(excerpt(why, MAX_ERROR_CHARS));
        let found = match self.find_or_make(self.all(SNAPSHOT), &wanted).await {
            Err(Fault::Denied(why) | Fault::Missing(why)) => return Ok(failing(&why)),
            found => found?,
        };
        let status = &found["status"];
        Ok(match status["error"]["message"].as_str() {
            _ if !found["metadata"]["deletionTimestamp"].is_null() => failing("it was deleted"),
            _ if status["readyToUse"] == true => {
                SnapshotSight::Ready(listing_url(self.settings, &disk.user, &current.snapshot))
            }
            // The snapshotter clears an error only once the snapshot is ready. After EBS has taken
            // it, an error is only that of one call that asked how it was getting on.
            Some(_) if !status["creationTime"].is_null() => SnapshotSight::Pending,
            Some(why) => failing(why),
            None => SnapshotSight::Pending,
        })
    }

    pub async fn remove_volume(&self, claim: &str) -> Result<()> {
        self.remove_lister(claim).await?;
        self.remove(CLAIM, claim, None).await
    }

    pub async fn remove_snapshot(&self, name: &str) -> Result<()> {
        self.remove(SNAPSHOT, name, None).await
    }

    pub async fn claims(&self) -> Result<Vec<Marked>> {
        self.marked(CLAIM, DISK_LABEL).await
    }

    pub async fn unchecked_snapshots(&self) -> Result<Vec<Marked>> {
        match self.marked(SNAPSHOT, UNCHECKED_LABEL).await {
            // A cluster where nobody uses disks needs no snapshot controller.
            Err(Fault::Missing(_)) => Ok(Vec::new()),
            listed => listed,
        }
    }

    pub async fn mark_checked(&self, snapshot: &str) -> Result<()> {
        let patch = json!({ "metadata": { "labels": { UNCHECKED_LABEL: null } } });
        match self.cluster.patch(self.all(SNAPSHOT), snapshot, &patch).await {
            Err(Fault::Missing(_)) => Ok(()),
            patched => patched.map(drop),
        }
    }

    pub(super) fn all(&self, kind: Kind) -> Collection<'_> {
        kind.within(&self.settings.namespace)
    }

    /// One call where the object is usually there.
    pub(super) async fn find_or_make(
        &self,
        among: Collection<'_>,
        wanted: &Value,
    ) -> Result<Value> {
        let name = wanted["metadata"]["name"].as_str().unwrap_or_default();
        match self.cluster.get(among, name).await? {
            Some(found) => Ok(found),
            None => self.cluster.ensure(among, wanted).await,
        }
    }

    pub(super) async fn remove(&self, kind: Kind, name: &str, grace: Option<u32>) -> Result<()> {
        let Some(found) = self.cluster.get(self.all(kind), name).await? else { return Ok(()) };
        let metadata: Metadata = slim(&found["metadata"])?;
        self.cluster.delete(self.all(kind), name, &metadata.uid, grace).await
    }

    async fn marked(&self, kind: Kind, label: &str) -> Result<Vec<Marked>> {
        let read = |object: &Value| {
            let Metadata { name, mut labels, mut annotations, deletion_timestamp, .. } =
                slim(&object["metadata"]).ok()?;
            Some(Marked {
                name,
                user: annotations.remove(USER_ANNOTATION)?,
                disk_id: labels.remove(DISK_LABEL)?,
                serial: labels.get(SERIAL_LABEL)?.parse().ok()?,
                is_being_deleted: deletion_timestamp.is_some(),
            })
        };
        Ok(self.cluster.list(self.all(kind), Some(label)).await?.iter().filter_map(read).collect())
    }
}

fn lost_snapshot(user: &str, Mount { name, older, .. }: &Mount, snapshot: &str) -> String {
    let remedy = match older.first() {
        Some(older) => format!(
            "To go back to the one before it, ask the operator to run: gpuslice disk restore {name} {older} --user {user}"
        ),
        None => format!(
            "It has no older one. To free the name, ask the operator to run: gpuslice disk rename {name} {name}-lost --user {user}"
        ),
    };
    format!(
        "Disk '{name}' cannot be restored: its snapshot {snapshot} was deleted. --no-persist starts without it. {remedy}"
    )
}

pub(super) fn claim(user: &str, mount: &Mount, class: &str) -> Value {
    json!({
        "apiVersion": "v1",
        "kind": "PersistentVolumeClaim",
        "metadata": marks(&mount.claim(), user, &mount.disk_id, mount.serial),
        "spec": {
            "accessModes": ["ReadWriteOnce"],
            "storageClassName": class,
            "resources": { "requests": { "storage": format!("{}Gi", mount.size_gib) } },
        },
    })
}

pub(super) fn marks(name: &str, user: &str, disk_id: &str, serial: u32) -> Value {
    json!({
        "name": name,
        "labels": { DISK_LABEL: disk_id, SERIAL_LABEL: serial.to_string() },
        "annotations": { USER_ANNOTATION: user },
    })
}
