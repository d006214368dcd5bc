//! The few fields of ResourceSlices and ResourceClaims that gpuslice reads.

use std::cell::RefCell;
use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use serde::Deserialize;

use crate::objects::{Metadata, Quantity, Taint};

pub(super) const DRIVER: &str = "gpu.nvidia.com";

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct ResourceSlice {
    pub metadata: Metadata,
    pub spec: SliceSpec,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct SliceSpec {
    pub driver: String,
    pub node_name: String,
    pub pool: Pool,
    pub devices: Vec<ListedDevice>,
    pub shared_counters: Vec<CounterSet>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Pool {
    pub name: String,
    pub generation: i64,
    pub resource_slice_count: usize,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ListedDevice {
    pub name: String,
    pub attributes: Attributes,
    pub capacity: Amounts,
    pub consumes_counters: Vec<CounterSet>,
    pub taints: Vec<Taint>,
    pub allow_multiple_allocations: bool,
}

/// A driver may write the names of its own attributes with or without its domain.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Attributes {
    #[serde(alias = "gpu.nvidia.com/type")]
    pub r#type: Attribute,
    #[serde(alias = "gpu.nvidia.com/uuid")]
    pub uuid: Attribute,
    #[serde(rename = "parentUUID", alias = "gpu.nvidia.com/parentUUID")]
    pub parent_uuid: Attribute,
    #[serde(alias = "gpu.nvidia.com/profile")]
    pub profile: Attribute,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Attribute {
    pub string: Option<String>,
}

/// Every card of a model lists the same few of these. A copy for each device would be most of a
/// large fleet's memory, so equal ones are shared.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Deserialize)]
#[serde(from = "BTreeMap<String, Amount>")]
pub struct Amounts(pub Arc<BTreeMap<String, Amount>>);

impl From<BTreeMap<String, Amount>> for Amounts {
    fn from(amounts: BTreeMap<String, Amount>) -> Self {
        const MAX_SHARED: usize = 4096;
        thread_local!(static SHARED: RefCell<HashSet<Amounts>> = RefCell::default());
        let amounts = Self(amounts.into());
        SHARED.with_borrow_mut(|shared| {
            shared.get(&amounts).cloned().unwrap_or_else(|| {
                if shared.len() < MAX_SHARED {
                    shared.insert(amounts.clone());
                }
                amounts
            })
        })
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Deserialize)]
#[serde(default)]
pub struct Amount {
    pub value: Quantity,
}

/// What a card has, or what a device takes of that.
#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct CounterSet {
    #[serde(alias = "counterSet")]
    pub name: String,
    pub counters: Amounts,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct ResourceClaim {
    pub metadata: Metadata,
    pub status: ClaimStatus,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ClaimStatus {
    pub allocation: Option<Allocation>,
    pub reserved_for: Vec<Consumer>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Consumer {
    pub uid: String,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Allocation {
    pub devices: AllocatedDevices,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct AllocatedDevices {
    pub results: Vec<AllocatedDevice>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct AllocatedDevice {
    pub driver: String,
    pub pool: String,
    pub device: String,
    pub admin_access: Option<bool>,
}
