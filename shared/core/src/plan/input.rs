//! What the planner is asked.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::layouts::history::DemandHistory;
use super::output::{Placement, Promise};
use crate::catalog::{Catalog, Machine, PlacementPolicy};
use crate::fleet::Fleet;
use crate::id::ReservationId;
use crate::layout::NodeLayout;
use crate::time::{SECOND, Timestamp};

/// How much longer devices are expected to stay held once they should have been free.
pub(super) const MOMENT: Duration = SECOND;

/// One pool at one instant. The planner reads nothing else, and changes none of this.
#[derive(Clone, Copy, Debug)]
pub struct PlanningInput<'a> {
    pub catalog: &'a Catalog,
    pub machine: &'a Machine,
    pub fleet: &'a Fleet,
    /// Every claim of the pool. A device that no claim or foreign pod holds is taken to be free.
    pub claims: &'a [Claim<'a>],
    /// The waiters, in the order in which they are to be booked. A multinode group is one waiter.
    pub queue: &'a [Waiter<'a>],
    /// By node name. A node that has no entry has no constraints.
    pub constraints: &'a BTreeMap<String, NodeConstraints>,
    pub history: &'a DemandHistory,
    pub allowances: Allowances,
    pub now: Timestamp,
}

/// The time that a plan sets aside for a box to start, for it to stop, and for a re-slice.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Allowances {
    pub startup: Duration,
    pub grace: Duration,
    pub reslice: Duration,
}

impl Allowances {
    /// For how long a reservation of this duration occupies its devices. It is never zero.
    pub(super) fn span(&self, duration: Duration) -> Duration {
        self.startup.saturating_add(duration).saturating_add(self.grace).max(MOMENT)
    }
}

/// Devices that one of our boxes holds.
#[derive(Clone, Copy, Debug)]
pub struct Claim<'a> {
    pub id: &'a ReservationId,
    /// The user whose box it is.
    pub owner: &'a str,
    pub placement: &'a Placement,
    /// When the devices should be free, grace included. They count as held even if that has passed.
    pub until: Timestamp,
    pub has_disk: bool,
}

/// The devices and the time that a user asks for.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Ask {
    pub sku: String,
    /// The number of devices on each node. It is 1 for a CPU SKU.
    pub count: u32,
    /// The number of boxes. They start together, on distinct nodes of one zone.
    pub nodes: u32,
    pub duration: Duration,
    /// Labels that a node must carry.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub labels: BTreeMap<String, String>,
    /// Overrides the SKU's placement policy.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub policy: Option<PlacementPolicy>,
    /// Forbids substituting larger devices, which would count for more against a user's limit.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub exact: bool,
}

impl Ask {
    /// An ask with no labels, for which larger devices may be substituted.
    pub fn new(sku: &str, count: u32, nodes: u32, duration: Duration) -> Self {
        let labels = BTreeMap::new();
        Self { sku: sku.into(), count, nodes, duration, labels, policy: None, exact: false }
    }
}

/// A request that has a place in the queue.
#[derive(Clone, Copy, Debug)]
pub struct Waiter<'a> {
    /// The user who sent the request.
    pub owner: &'a str,
    pub ask: &'a Ask,
    pub arrived: Timestamp,
    /// Whether the box needs one of its node's volume attachments.
    pub has_disk: bool,
    /// Where the last plan booked the waiter.
    pub promise: Option<&'a Promise>,
    /// The waiter cannot start before this. With [`Timestamp::NEVER`] it is not booked at all.
    pub not_before: Timestamp,
    /// Nodes on which its box failed to start, each with the time when it may be tried again.
    pub avoided_nodes: &'a [(String, Timestamp)],
}

impl<'a> Waiter<'a> {
    /// A waiter that has no disk and no promise, and can start at once.
    pub fn new(owner: &'a str, ask: &'a Ask, arrived: Timestamp) -> Self {
        let (promise, not_before) = (None, Timestamp::default());
        Self { owner, ask, arrived, has_disk: false, promise, not_before, avoided_nodes: &[] }
    }
}

/// What the ledger requires of a node, on top of what the cluster shows.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct NodeConstraints {
    pub fence: Option<Fence>,
    /// When the node's layout last changed.
    pub resliced_at: Option<Timestamp>,
    /// The planner may not choose a layout before this, because one is declared or a change failed.
    pub layout_fixed_until: Option<Timestamp>,
}

/// Why nothing may start on a node now.
#[derive(Clone, Debug, PartialEq)]
pub enum Fence {
    /// The node will have this layout by about `ready_at`, and waiters can be booked on it then.
    Reslicing { layout: NodeLayout, ready_at: Timestamp },
    /// The node is not expected back.
    Closed,
}
