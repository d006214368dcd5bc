//! What the planner is asked, and what it answers.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Memory;
use crate::catalog::{Catalog, DeviceKind, Machine, Policy};
use crate::fleet::{Compute, Fleet, Pick};
use crate::geometry::Footprint;
use crate::id::ReservationId;
use crate::layout::NodeLayout;
use crate::time::Timestamp;

/// One pool at one instant.
#[derive(Clone, Copy, Debug)]
pub struct Pool<'a> {
    pub catalog: &'a Catalog,
    pub machine: &'a Machine,
    pub fleet: &'a Fleet,
    pub claims: &'a [Claim<'a>],
    /// In order of arrival. A multinode group is one waiter.
    pub queue: &'a [Waiter<'a>],
    /// By node name; nodes that the ledger says nothing of are left out.
    pub standing: &'a BTreeMap<String, Standing>,
    pub memory: &'a Memory,
    pub allowances: Allowances,
    pub now: Timestamp,
}

/// Time that a plan sets aside. A request occupies its devices for start-up, duration and grace.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Allowances {
    pub startup: Duration,
    pub grace: Duration,
    pub reslice: Duration,
}

/// Devices that one of our reservations holds.
#[derive(Clone, Copy, Debug)]
pub struct Claim<'a> {
    pub id: &'a ReservationId,
    pub placement: &'a Placement,
    /// When they should be free, grace included. They are held now even if that has passed.
    pub until: Timestamp,
    pub has_disk: bool,
}

/// What a user asks for.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Ask {
    pub sku: String,
    /// For each node; 1 for a CPU SKU.
    pub count: u32,
    /// All start together, on distinct nodes of one zone.
    pub nodes: u32,
    pub duration: Duration,
    /// Labels that a node must carry.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub labels: BTreeMap<String, String>,
    /// Overrides the SKU's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub policy: Option<Policy>,
    /// It may not be given larger devices than it asks for, since its user has a limit.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub exact: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct Waiter<'a> {
    pub ask: &'a Ask,
    pub arrived: Timestamp,
    /// It needs one of a node's volume attachments.
    pub has_disk: bool,
    /// What the last plan set aside for it.
    pub promise: Option<&'a Promise>,
    /// It keeps its place, but cannot start before this.
    pub not_before: Timestamp,
    /// Nodes whose scheduler or kubelet refused it, and when each may be tried again.
    pub shunned: &'a [(String, Timestamp)],
}

/// Where a waiter is booked. Handed back, it keeps later plans from moving the waiter without
/// need, which could push those behind it past their own ETAs.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Promise {
    pub nodes: Vec<String>,
    /// For each node, the kind of device.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(super) lanes: Vec<u8>,
    /// For each node, the memory slices on each card, where DRA shows them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(super) cards: Vec<Vec<Footprint>>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(super) drains: Vec<Drain>,
}

/// A node that was being emptied for a new layout when a waiter was first booked. The waiter
/// goes on respecting that, whatever demand does next, so that its ETA holds.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Drain {
    pub node: String,
    /// When the node's present layout is to be out of use.
    pub by: Timestamp,
    /// The node's [`Standing::resliced_at`]. Once that changes, the drain is over.
    pub layout_of: Option<Timestamp>,
}

/// What the ledger knows of a node.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Standing {
    pub fence: Option<Fence>,
    /// When its layout last changed.
    pub resliced_at: Option<Timestamp>,
    /// The planner may not choose its layout before this: a change failed, or one is declared.
    pub layout_fixed_until: Option<Timestamp>,
}

/// Nothing starts on a fenced node.
#[derive(Clone, Debug, PartialEq)]
pub enum Fence {
    /// It will have this layout, by about `ready_at`. Meanwhile the cluster shows it cordoned.
    Reslicing { layout: NodeLayout, ready_at: Timestamp },
    /// It is not expected back.
    Closed,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Plan {
    /// One for each waiter, in the queue's order.
    pub decisions: Vec<Decision>,
    /// Idle on-demand nodes to fence and re-slice now.
    pub reslices: Vec<(String, NodeLayout)>,
    /// When planning again could decide otherwise though no claim ended and nobody arrived.
    pub review_at: Option<Timestamp>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Decision {
    /// One placement for each node asked for.
    Start(Vec<Placement>),
    /// With no `start`, it has no promise and blocks nobody.
    Wait { start: Option<Timestamp>, reason: WaitReason, promise: Option<Promise> },
    /// No node of the type could ever hold it. The text says why, and what to ask for instead.
    Impossible(String),
}

/// Its text follows "Waiting: ". The stock client hides the queue position if that text has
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
}

/// What a reservation gets on one node.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Placement {
    pub node: String,
    pub zone: String,
    pub address: Option<IpAddr>,
    /// In an on-demand pool this can be larger than what was asked for.
    pub kind: DeviceKind,
    pub count: u32,
    pub grant: Grant,
    /// With every EFA card and huge pages if `whole_node`.
    pub requests: Compute,
    pub cpu_limit_millis: u64,
    pub memory_limit_mib: u64,
    /// It holds all the node's GPUs, unsliced.
    pub whole_node: bool,
    /// What the user should know of it, each a sentence.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub notes: Vec<String>,
}

/// How the pod asks Kubernetes for its devices.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Grant {
    Slot,
    /// `count` of this extended resource.
    Resource(String),
    /// A ResourceClaim for these devices.
    Picked(Vec<Pick>),
}

/// What a newcomer at the back of the queue could have of one SKU.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Offer {
    pub sku: String,
    /// Devices in service, held or not.
    pub total: u32,
    /// Devices on which the shortest request would start now.
    pub free: u32,
    /// Further devices that re-slicing idle nodes would give.
    pub by_reslicing: u32,
    /// The largest request of the client's default length that would start now.
    pub max_reservable: u32,
    /// Nodes on which all of this SKU's devices are free.
    pub full_nodes: u32,
    /// Nodes in service that have this SKU's devices.
    pub nodes: u32,
    /// When a request of each usual size and the default length would start, where that is known.
    pub size_etas: BTreeMap<u32, Timestamp>,
}
