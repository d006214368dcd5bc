//! The SKU table: what can be reserved, and the hardware behind it.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::geometry::GpuModel;

#[derive(Clone, Debug)]
pub struct Catalog {
    skus: Vec<Sku>,
}

/// A physical type. It and its MIG SKUs form a pool, which goes by its name.
#[derive(Debug, PartialEq, Eq)]
pub struct Machine {
    /// The value of its nodes' `GpuType` label.
    pub name: String,
    pub instance_type: String,
    pub gpus_per_node: u32,
    pub vcpus: u32,
    pub memory_gib: u32,
    pub efa_cards: u32,
    /// Known only for cards that can be sliced.
    pub model: Option<&'static GpuModel>,
}

#[derive(Clone, Debug)]
pub struct Sku {
    pub name: String,
    pub machine: Arc<Machine>,
    pub kind: DeviceKind,
    /// The most that one node can hold under any layout: the largest valid count.
    pub capacity_per_node: u32,
    /// The count per node that clients are shown.
    pub per_node: u32,
    /// Replaces the Kubernetes resource that would follow from the kind.
    pub resource_override: Option<String>,
    pub policy: Policy,
}

/// The unit in which a SKU is counted.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum DeviceKind {
    Gpu,
    /// A MIG slice of this profile.
    Slice(String),
    /// A share of a node that has no GPU.
    Slot,
}

/// How the slices of one request are dealt over a node's cards.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Policy {
    /// Fewest cards, busiest first.
    #[default]
    Packed,
    /// Least-loaded cards first.
    Distributed,
    /// As many distinct cards as possible.
    Spread,
}

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct CatalogError(String);

impl Catalog {
    pub fn builtin() -> Self {
        todo!()
    }

    pub fn parse(_yaml: &str) -> Result<Self, CatalogError> {
        todo!()
    }

    pub fn skus(&self) -> &[Sku] {
        &self.skus
    }

    pub fn sku(&self, name: &str) -> Option<&Sku> {
        self.skus.iter().find(|sku| sku.name == name)
    }

    pub fn machines(&self) -> impl Iterator<Item = &Machine> {
        self.skus.iter().filter(|sku| !sku.is_virtual()).map(|sku| &*sku.machine)
    }

    pub fn skus_of<'a>(&'a self, pool: &'a str) -> impl Iterator<Item = &'a Sku> {
        self.skus.iter().filter(move |sku| sku.machine.name == pool)
    }
}

impl Sku {
    pub fn is_virtual(&self) -> bool {
        matches!(self.kind, DeviceKind::Slice(_))
    }

    /// What one unit is worth in whole GPUs: 1/7 for a 1g slice of an H100, 0 for a slot.
    pub fn gpu_equivalent(&self) -> f64 {
        todo!()
    }
}
