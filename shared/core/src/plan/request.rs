//! A waiter's ask in the planner's terms, and the CPU and memory that go with it.

use std::collections::BTreeMap;
use std::time::Duration;

use super::kinds::{Kinds, WHOLE, narrow};
use super::{Allowances, MOMENT, Pool, Waiter};
use crate::catalog::{Machine, Policy, Sku};
use crate::fleet::{Compute, Node};

/// All that decides whether a request fits on a node at one instant.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Shape<'a> {
    pub lane: usize,
    pub count: u16,
    pub(super) policy: u8,
    pub labels: &'a BTreeMap<String, String>,
    pub has_disk: bool,
    /// No larger device may stand in.
    pub exact: bool,
}

const POLICIES: [Policy; 3] = [Policy::Packed, Policy::Distributed, Policy::Spread];

#[derive(Clone, Copy, Debug)]
pub struct Request<'a> {
    pub shape: Shape<'a>,
    pub nodes: usize,
    /// For how long it occupies its devices.
    pub span: Duration,
}

impl<'a> Request<'a> {
    /// Fails, with the text for the user, if no node of the type could hold it under any layout.
    pub fn of(waiter: &Waiter<'a>, pool: &Pool<'_>, kinds: &Kinds) -> Result<Self, String> {
        let ask = waiter.ask;
        let sold = pool.catalog.sku(&ask.sku).filter(|sku| sku.machine.name == pool.machine.name);
        let Some(sku) = sold else {
            return Err(format!("{} is not offered here; `gpu-dev avail` lists what is", ask.sku));
        };
        let most = sku.capacity_per_node;
        if ask.count == 0 || ask.nodes == 0 || ask.count > most {
            let asked = ask.count.min(ask.count.saturating_mul(ask.nodes));
            return Err(format!(
                "one node holds from 1 to {most} of {}, not {asked}; ask for a count in that range",
                sku.name
            ));
        }
        let shape = Shape::new(sku, ask.count, ask.policy, &ask.labels, kinds);
        let shape =
            Shape { has_disk: waiter.has_disk, exact: ask.exact && shape.lane != WHOLE, ..shape };
        Ok(Self { shape, nodes: ask.nodes as usize, span: pool.allowances.span(ask.duration) })
    }
}

impl Allowances {
    pub(super) fn span(&self, duration: Duration) -> Duration {
        self.startup.saturating_add(duration).saturating_add(self.grace).max(MOMENT)
    }
}

impl<'a> Shape<'a> {
    pub fn new(
        sku: &Sku,
        count: u32,
        policy: Option<Policy>,
        labels: &'a BTreeMap<String, String>,
        kinds: &Kinds,
    ) -> Self {
        let lane = kinds.lane(&sku.kind).expect("the catalog has checked its profiles");
        let policy = match policy.unwrap_or(sku.policy) {
            _ if lane == WHOLE => Policy::Packed,
            Policy::Spread if count == 1 => Policy::Packed,
            policy => policy,
        };
        Self {
            lane,
            count: narrow(count),
            policy: policy as u8,
            labels,
            has_disk: false,
            exact: false,
        }
    }

    /// `Packed` wherever no other policy could make a difference.
    pub fn policy(&self) -> Policy {
        POLICIES[usize::from(self.policy)]
    }

    pub fn selects(&self, node: &Node) -> bool {
        self.labels.iter().all(|(key, value)| node.labels.get(key) == Some(value))
    }

    pub fn share(&self, node: &Node, machine: &Machine, kinds: &Kinds) -> Share {
        let slots = machine.gpus_per_node == 0;
        let units = match node.gpus {
            _ if slots => machine.slots,
            0 => machine.gpus_per_node,
            gpus => gpus,
        };
        let of = u64::from(units.max(1)) * u64::from(kinds.sizes[WHOLE]);
        let parts = (u64::from(self.count) * u64::from(kinds.sizes[self.lane])).min(of);
        Share { parts, of, slots, node: node.shareable }
    }
}

/// A request's part of one node.
pub struct Share {
    parts: u64,
    of: u64,
    slots: bool,
    node: Compute,
}

impl Share {
    /// Less than the share, which leaves room for daemons that come later.
    pub fn requests(&self) -> Compute {
        let (cpu, memory) = if self.slots { (85, 80) } else { (90, 90) };
        Compute {
            cpu_millis: self.percent(self.node.cpu_millis, cpu),
            memory_mib: self.percent(self.node.memory_mib, memory),
            pods: 1,
            // The rest holds images, and keeps the node above the kubelet's eviction threshold.
            scratch_mib: self.percent(self.node.scratch_mib, 75),
            ..Compute::default()
        }
    }

    pub fn cpu_limit_millis(&self) -> u64 {
        self.percent(self.node.cpu_millis, 150).min(self.node.cpu_millis)
    }

    /// NVIDIA's daemons request no memory, so some is kept for them. The kubelet would otherwise
    /// evict a box that is still below its limit.
    pub fn memory_limit_mib(&self) -> u64 {
        let for_daemons = (self.node.memory_mib / 20).clamp(1024, 16 * 1024);
        let usable = self.node.memory_mib.saturating_sub(if self.slots { 0 } else { for_daemons });
        self.percent(usable, 100).max(self.requests().memory_mib)
    }

    pub fn is_all_gpus(&self) -> bool {
        !self.slots && self.parts == self.of
    }

    fn percent(&self, amount: u64, percent: u64) -> u64 {
        amount.saturating_mul(self.parts * percent) / (self.of * 100)
    }
}
