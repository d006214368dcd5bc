//! Why a request waits. The ledger stores these values, and they become text only when shown.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::time::Timestamp;

/// The text of each reason is a clause. The stock client hides the queue position if that text has
/// "spot", "node", "instance" or "capacity" in it, so none does.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[serde(rename_all = "snake_case")]
pub enum WaitReason {
    #[error("the devices are in use")]
    Busy,
    #[error("the free devices are set aside for an earlier request")]
    Earlier,
    #[error("a machine has to be re-sliced first")]
    Reslice,
    #[error("other workloads hold the devices, with no known end")]
    Foreign,
    #[error("no machine that could hold it is in service")]
    NoMachine,
    #[error("no machine has the labels that were asked for")]
    Labels,
    #[error("no machine is sliced into this profile")]
    NoProfile,
    #[error("too few machines that could hold it are in service in any one zone")]
    TooFewMachines,
    #[error("the free devices are on a machine that is being emptied to be re-sliced")]
    Draining,
    #[error(
        "the free devices are on machines that can attach no more disks; --no-persist needs none"
    )]
    Volumes,
    #[error("it could not start just now, and will be tried again shortly")]
    Retry,
    #[error("disk '{0}' is being saved")]
    DiskSaving(String),
    #[error("the disk that '{0}' copies is being saved")]
    DiskCloning(String),
    #[error(
        "saving disk '{disk}' failed ({cause}) and is being tried again. Its files are safe; --no-persist starts without them"
    )]
    DiskSaveFailed { disk: String, cause: String },
    #[error("disk '{disk}' cannot be read ({cause})")]
    DiskUnreadable { disk: String, cause: String },
    /// The text that ledger format 1 stored. The next plan replaces it.
    #[error("{0}")]
    Worded(String),
}

/// Something besides devices that a request needs before it can start.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum AdmissionCheck {
    /// The request's disk can be attached.
    Disk,
    /// The request's image exists.
    Image,
}

/// An admission check that has not passed. The request keeps its place in the queue meanwhile.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PendingCheck {
    /// When the check is expected to pass. Without an estimate, no devices are set aside.
    pub until: Option<Timestamp>,
    pub why: WaitReason,
}

/// What a waiter is told of its place in the queue.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct QueueStatus {
    /// The place among the waiters for the same SKU, counted from 1.
    pub position: u32,
    /// Rounded to the minute, so that a plan made a second later rewrites nothing.
    pub start: Option<Timestamp>,
    pub wait_minutes: Option<u32>,
    pub reason: WaitReason,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub launch: Option<Launch>,
    /// Another SKU on which the same request would start at once.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub free_now: Option<String>,
}

/// How the launch of new nodes for a pool's waiters is going.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Launch {
    Starting(u32),
    /// Has the cause that Auto Scaling gave.
    Failing(String),
    /// The text that ledger format 1 stored. The next sweep replaces it.
    Worded(String),
}

impl fmt::Display for Launch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Starting(1) => f.write_str("A new node is starting."),
            Self::Starting(count) => write!(f, "{count} new nodes are starting."),
            Self::Failing(why) => write!(f, "Launching a node failed, and is being retried: {why}"),
            Self::Worded(text) => f.write_str(text),
        }
    }
}
