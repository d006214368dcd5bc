//! A persistent disk: who has it, and where its newest data is.
//!
//! An idle disk is a snapshot. Each use restores that into a new volume, and the disk cannot be
//! used again until a snapshot of that volume is ready. No volume or snapshot name is ever reused,
//! so an invocation that acts late can leave an unused object behind, but cannot touch newer data.

mod access;
mod inherit;
mod save;

use std::time::Duration;

pub use access::{Access, ClaimPhase, Denial};
pub use inherit::{Inherited, InheritedVolume};
pub use save::{Save, SnapshotAttempt, SnapshotState, SpentVolume, Trouble};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::id::ReservationId;
use crate::time::{HOUR, Timestamp};

/// The disk of a request that names none.
pub const DEFAULT_NAME: &str = "default";
pub const SNAPSHOTS_KEPT: usize = 3;
pub const MAX_DISKS: usize = 200;
const DAY: Duration = HOUR.saturating_mul(24);
const DAYS_UNTIL_PURGE: u32 = 30;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Disk {
    pub user: String,
    pub name: String,
    /// Its name before the last rename, so that a repeated rename message changes nothing.
    pub former_name: Option<String>,
    /// Outlasts a rename. The names of its Kubernetes objects derive from it.
    pub id: String,
    pub size_gib: u32,
    pub created: Timestamp,
    pub last_used: Option<Timestamp>,
    /// When it was last created or attached. A delete that was sent before then is stale.
    pub wanted_at: Timestamp,
    /// How many volumes it has had.
    pub serial: u32,
    pub state: State,
    /// Its ready snapshots. The next box starts from the last one. A clone shares its first with
    /// its source.
    pub snapshots: Vec<Snapshot>,
    /// When its last box ended with no volume left to save, until a later box has been saved.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rolled_back_at: Option<Timestamp>,
    /// Set by a soft delete.
    pub purge_at: Option<Timestamp>,
    /// What it no longer needs, and has yet to delete.
    pub spent: Vec<SpentVolume>,
    pub discarded: Vec<Snapshot>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    Idle,
    /// A clone that waits until this volume of the source disk has been saved.
    Cloning {
        source: String,
        serial: u32,
        since: Timestamp,
    },
    Held {
        holder: Holder,
        inherited_volume: Option<String>,
    },
    Saving(Save),
}

/// One claim of one reservation.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Holder {
    pub pool: String,
    pub id: ReservationId,
    pub attempt: u32,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Snapshot {
    /// The name of its VolumeSnapshot.
    pub name: String,
    /// The S3 URL of the list of its files.
    pub listing: Option<String>,
    pub used_kib: Option<u64>,
}

/// What a reservation needs to know to give its box the disk.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mount {
    pub name: String,
    pub disk_id: String,
    pub serial: u32,
    pub size_gib: u32,
    /// The VolumeSnapshot to restore; none for an empty disk.
    pub source: Option<String>,
    /// The disk's other snapshots, newest first, to offer if the source is gone.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub older: Vec<String>,
}

impl Mount {
    pub fn claim(&self) -> String {
        claim_name(&self.disk_id, self.serial)
    }
}

impl Disk {
    pub fn new(user: &str, name: &str, size_gib: u32, now: Timestamp) -> Self {
        Self {
            user: user.into(),
            name: name.into(),
            former_name: None,
            id: fingerprint(&format!("{user}/{name}/{}", now.millis())),
            size_gib,
            created: now,
            last_used: None,
            wanted_at: now,
            serial: 0,
            state: State::Idle,
            snapshots: Vec::new(),
            rolled_back_at: None,
            purge_at: None,
            spent: Vec::new(),
            discarded: Vec::new(),
        }
    }

    /// The PersistentVolumeClaim of its latest volume.
    pub fn claim(&self) -> String {
        claim_name(&self.id, self.serial)
    }

    pub fn holder(&self) -> Option<&Holder> {
        match &self.state {
            State::Held { holder, .. } => Some(holder),
            State::Saving(save) => save.holder.as_ref(),
            State::Idle | State::Cloning { .. } => None,
        }
    }

    /// Gives an idle disk to a reservation, which also undoes a soft delete.
    pub fn attach(&mut self, holder: Holder, now: Timestamp) -> Mount {
        assert_eq!(self.state, State::Idle, "only an idle disk has its newest data in a snapshot");
        self.serial += 1;
        self.state = State::Held { holder, inherited_volume: None };
        self.last_used = Some(now);
        self.wanted_at = now;
        self.purge_at = None;
        self.mount()
    }

    /// Has the next box start from this kept snapshot. The others stay kept, so it can be undone.
    pub fn restore(&mut self, snapshot: &str) {
        self.snapshots.sort_by_key(|kept| kept.name == snapshot);
    }

    /// Makes this new disk a copy of the source's last snapshot, or of the one being taken.
    pub fn copy(&mut self, source: &Self, now: Timestamp) {
        self.size_gib = source.size_gib;
        self.state = match &source.state {
            State::Cloning { .. } => source.state.clone(),
            _ => State::Cloning { source: source.id.clone(), serial: source.serial, since: now },
        };
        self.catch_up(source);
    }

    /// Completes a pending clone, if `from` is its source and the awaited save has ended.
    pub fn catch_up(&mut self, from: &Self) {
        let State::Cloning { source, serial, .. } = &self.state else { return };
        let is_saving = matches!(from.state, State::Saving(_)) && from.serial == *serial;
        if from.id == *source && !is_saving {
            self.snapshots = Vec::from_iter(from.snapshots.last().cloned());
            self.state = State::Idle;
        }
    }

    /// Clients hide a deleted disk from the start of its last day, so that is when it goes.
    pub fn delete(&mut self, now: Timestamp) {
        self.purge_at.get_or_insert(start_of_day(now) + DAY * DAYS_UNTIL_PURGE);
    }

    pub fn is_due_for_purge(&self, now: Timestamp) -> bool {
        self.state == State::Idle && self.purge_at.is_some_and(|at| at <= now)
    }

    /// Marks its snapshots for deletion if its purge time has come.
    pub fn purge(&mut self, now: Timestamp) {
        if self.is_due_for_purge(now) {
            self.discarded.append(&mut self.snapshots);
        }
    }

    pub fn has_garbage(&self) -> bool {
        !self.spent.is_empty() || !self.discarded.is_empty()
    }

    pub fn kept(&self, snapshot: &str) -> Option<&Snapshot> {
        self.snapshots.iter().find(|kept| kept.name == snapshot)
    }

    pub fn keeps(&self, snapshot: &str) -> bool {
        self.kept(snapshot).is_some()
    }

    /// Whether the disk had this volume once, and is done with it.
    pub fn is_done_with(&self, serial: u32) -> bool {
        let is_in_use = matches!(self.state, State::Held { .. } | State::Saving(_));
        let is_past = serial < self.serial || serial == self.serial && !is_in_use;
        is_past && !self.spent.iter().any(|spent| spent.claim == claim_name(&self.id, serial))
    }

    fn mount(&self) -> Mount {
        Mount {
            name: self.name.clone(),
            disk_id: self.id.clone(),
            serial: self.serial,
            size_gib: self.size_gib,
            source: self.snapshots.last().map(|snapshot| snapshot.name.clone()),
            older: self.snapshots.iter().rev().skip(1).map(|it| it.name.clone()).collect(),
        }
    }
}

/// Stands for any text in a Kubernetes name.
pub fn fingerprint(text: &str) -> String {
    Sha256::digest(text)[..10].iter().map(|byte| format!("{byte:02x}")).collect()
}

/// In UTC.
pub fn start_of_day(at: Timestamp) -> Timestamp {
    Timestamp::from_secs(at.secs() - at.secs().rem_euclid(DAY.as_secs().cast_signed()))
}

fn claim_name(disk_id: &str, serial: u32) -> String {
    format!("disk-{disk_id}-{serial}")
}
