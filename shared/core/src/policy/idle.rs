//! Decides which nodes of an Auto Scaling group to retire.

use std::time::Duration;

use crate::ledger::{NodeRecord, Retiring};
use crate::time::{MINUTE, Timestamp};

/// Longer than an invocation, so whoever fenced a node is done with it before another takes over.
pub const TAKE_OVER_AFTER: Duration = MINUTE;

/// What becomes of a group's desired capacity when one of its instances is terminated.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Capacity {
    Lowered,
    /// The group launches another, unless it had more instances than it desires.
    Kept,
}

/// The rule for one group. It counts down as the group's nodes are considered, one after another.
pub struct Retirement {
    /// How long a node must have idled.
    pub after: Duration,
    /// Whether the group grows on demand, so that a broken node can be replaced.
    pub scales: bool,
    /// The instances above the group's maximum. These go as soon as they are idle.
    pub surplus: u32,
    /// The instances by which the group may shrink before it reaches its minimum.
    pub spare: u32,
}

/// What the cluster and the ledger show of a node's use.
pub struct NodeUse {
    /// Whether a pod, a claim or a waiter needs the node.
    pub is_busy: bool,
    pub is_cordoned: bool,
    pub is_lost: bool,
}

impl Retirement {
    /// What retiring this node would do to its group's capacity, or `None` if the group needs it.
    pub fn capacity(&self, record: &NodeRecord, node: &NodeUse) -> Option<Capacity> {
        let is_broken = record.slicing.is_stuck() || node.is_lost;
        match (self.surplus, self.spare) {
            (0, 0) => (is_broken && self.scales).then_some(Capacity::Kept),
            (0, _) => Some(Capacity::Lowered),
            _ => Some(Capacity::Kept),
        }
    }

    /// Records since when the node has idled, and returns whether it should be fenced now. That
    /// includes a node that another invocation fenced and then left.
    pub fn is_due(&self, record: &mut NodeRecord, node: &NodeUse, now: Timestamp) -> bool {
        match record.retiring {
            Some(Retiring::Idle(since)) => now >= since + TAKE_OVER_AFTER,
            Some(Retiring::Interrupted(_)) => false,
            None => {
                // An operator who has cordoned a node is working on it.
                let is_attended = node.is_cordoned || record.slicing.is_changing();
                let is_idle = !node.is_busy && (record.slicing.is_stuck() || !is_attended);
                record.idle_since = is_idle.then(|| record.idle_since.unwrap_or(now));
                let is_long = |since| self.surplus > 0 || now >= since + self.after;
                self.capacity(record, node).is_some() && record.idle_since.is_some_and(is_long)
            }
        }
    }

    /// Counts one more of the group's nodes as being on its way out.
    pub fn count_retiring(&mut self) {
        let room = if self.surplus > 0 { &mut self.surplus } else { &mut self.spare };
        *room = room.saturating_sub(1);
    }
}
