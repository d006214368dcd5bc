//! Takes snapshots, binds those that were made elsewhere, and deletes what no snapshot refers to.

use std::path::PathBuf;

use futures::FutureExt;
use kube::ResourceExt;
use kube::api::{DynamicObject, Patch, PatchParams};
use serde_json::{Value, json};

use super::{Driver, EBS, NAMESPACE, Object, Step, unless_raced};

impl Driver {
    pub(super) fn snapshot_steps(&self) -> Vec<Step<'_>> {
        // As in EBS, a snapshot that could not be taken stays failed.
        let is_open = |snapshot: &Object| {
            let status = &snapshot.data["status"];
            status["readyToUse"] != true
                && (status["error"].is_null() || status["creationTime"].is_string())
        };
        let is_forsaken = |content: &Object| {
            let spec = &content.data["spec"];
            spec["deletionPolicy"] == "Delete"
                && self.snapshots.get(&spec["volumeSnapshotRef"]["name"]).is_none()
        };
        let forsaken = self.contents.live().filter(is_forsaken);
        let deletions = forsaken.map(|content| self.destroy(&self.contents, content));
        let open = self.snapshots.live().filter(is_open);
        open.map(|snapshot| self.advance(snapshot).boxed()).chain(deletions).collect()
    }

    pub(super) fn data_of_ready_snapshot(&self, name: &Value) -> Option<PathBuf> {
        let snapshot = self.snapshots.get(name)?;
        let status =
            Some(&snapshot.data["status"]).filter(|status| status["readyToUse"] == true)?;
        Some(self.data_of_content(&*self.contents.get(&status["boundVolumeSnapshotContentName"])?))
    }

    fn data_of_content(&self, content: &DynamicObject) -> PathBuf {
        let handle = content.data["spec"]["source"]["snapshotHandle"].as_str();
        self.root.join(handle.map_or_else(|| content.name_any(), String::from))
    }

    async fn advance(&self, snapshot: Object) -> anyhow::Result<()> {
        let given = snapshot.data["spec"]["source"]["volumeSnapshotContentName"].as_str();
        let own = format!("snapcontent-{}", snapshot.uid().unwrap_or_default());
        let status = match self.contents.get(&given.unwrap_or(&own).into()) {
            Some(content)
                if self.data_of_content(&content).exists()
                    && !self.is_delayed(&snapshot, "snapshot-delay") =>
            {
                json!({ "readyToUse": true, "error": null, "boundVolumeSnapshotContentName": content.name_any() })
            }
            // The snapshotter keeps the error of one failed poll until the snapshot is ready.
            Some(_) if self.steering("snapshots").as_deref() == Some("throttle") => {
                let error = json!({ "message": "sandbox: RequestLimitExceeded" });
                json!({ "readyToUse": false, "creationTime": snapshot.metadata.creation_timestamp, "error": error })
            }
            None if given.is_none() => match self.cut(&snapshot, &own).await? {
                Some(why) => json!({ "readyToUse": false, "error": { "message": why } }),
                None => return Ok(()),
            },
            _ => return Ok(()),
        };
        let (name, patch) = (snapshot.name_any(), Patch::Merge(json!({ "status": status })));
        unless_raced(self.snapshots.api.patch_status(&name, &PatchParams::default(), &patch).await)
    }

    /// Copies the volume as it is now, or says why not.
    async fn cut(&self, snapshot: &DynamicObject, name: &str) -> anyhow::Result<Option<&str>> {
        let claim = self.claims.get(&snapshot.data["spec"]["source"]["persistentVolumeClaimName"]);
        let volume = claim.and_then(|claim| self.volumes.get(&claim.data["spec"]["volumeName"]));
        let Some(volume) = volume else { return Ok(Some("sandbox: the claim has no volume")) };
        if self.steering("snapshots").as_deref() == Some("fail") {
            return Ok(Some("sandbox: the snapshot was made to fail"));
        }
        self.make_directory(name, Some(&self.data_of_volume(&volume))).await?;
        let content = json!({
            "metadata": { "name": name },
            "spec": {
                "deletionPolicy": "Delete",
                "driver": EBS,
                "source": { "volumeHandle": volume.name_any() },
                "volumeSnapshotRef": { "namespace": NAMESPACE, "name": snapshot.name_any() },
            },
        });
        self.contents.create(content).await.map(|()| None)
    }
}
