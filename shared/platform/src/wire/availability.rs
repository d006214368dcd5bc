//! The rows of the availability table: one for each SKU.

use std::collections::BTreeMap;

use gpuslice_core::catalog::{DeviceKind, Sku};
use gpuslice_core::plan::Offer;
use gpuslice_core::time::Timestamp;
use serde::Deserialize;
use serde_json::Value;

use super::gateway::Gateway;
use super::row::without_nulls;
use super::text;
use crate::item;
use crate::ports::{Condition, Item, Key, Table, Update, Write};

/// When the refresh began to read. `last_updated_timestamp` is too coarse to order refreshes by.
const OBSERVED_AT: &str = "observed_at_ms";

/// A SKU's machines. Unknown figures keep their last value.
#[derive(Clone, Copy, Debug)]
pub struct Instances {
    pub running: Option<u32>,
    pub desired: Option<u32>,
}

pub fn key(sku: &str) -> Key {
    Table::Availability.key(sku)
}

/// Leaves the maintenance fields alone, and fails its condition if a later refresh has written.
pub fn refresh(
    sku: &Sku,
    offer: &Offer,
    instances: Instances,
    gateway: Option<&Gateway>,
    observed_at: Timestamp,
) -> Write {
    let etas: BTreeMap<_, _> =
        offer.size_etas.iter().map(|(size, at)| (size.to_string(), at.secs())).collect();
    let set = item! {
        "total_gpus": offer.total,
        "available_gpus": offer.free,
        "available_by_reslicing": offer.by_reslicing,
        "max_reservable": offer.max_reservable,
        "full_nodes_available": offer.full_nodes,
        "gpus_per_instance": if sku.kind == DeviceKind::Slot { 0 } else { sku.per_node },
        "running_instances": instances.running,
        "desired_capacity": instances.desired,
        "size_etas": etas,
        "gateway": gateway,
        "last_updated_timestamp": observed_at.secs(),
        OBSERVED_AT: observed_at.millis(),
    };
    let is_older =
        vec![Condition::Absent(OBSERVED_AT), Condition::AtMost(OBSERVED_AT, observed_at.millis())];
    key(&sku.name).set(without_nulls(set)).when(Condition::Any(is_older))
}

/// `None` ends the maintenance.
pub fn set_maintenance(sku: &str, reason: Option<&str>) -> Write {
    key(sku).update(match reason {
        Some(reason) => Update {
            set: item! { "maintenance": true, "maintenance_reason": text(reason) },
            ..Update::default()
        },
        None => Update {
            remove: vec!["maintenance".into(), "maintenance_reason".into()],
            ..Update::default()
        },
    })
}

pub struct Row(pub Item);

impl Row {
    pub fn sku(&self) -> &str {
        self.0.get("gpu_type").and_then(Value::as_str).unwrap_or_default()
    }

    pub fn observed_at(&self) -> Option<Timestamp> {
        self.0.get(OBSERVED_AT)?.as_i64().map(Timestamp::from_millis)
    }

    /// The operator's reason, if the SKU is under maintenance.
    pub fn maintenance(&self) -> Option<String> {
        let reason =
            self.0.get("maintenance_reason").and_then(Value::as_str).unwrap_or("no reason given");
        (self.0.get("maintenance") == Some(&Value::Bool(true))).then(|| reason.replace("\\[", "["))
    }

    pub fn gateway(&self) -> Option<Gateway> {
        Gateway::deserialize(self.0.get("gateway")?).ok()
    }

    pub fn max_reservable(&self) -> u64 {
        self.0.get("max_reservable").and_then(Value::as_u64).unwrap_or(0)
    }
}
