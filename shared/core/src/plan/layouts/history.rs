//! A fading record of what a pool has been asked for.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::catalog::Catalog;
use crate::geometry::Profile;
use crate::plan::Ask;
use crate::time::Timestamp;

/// The time in which a request's weight falls to 1/e.
const FADING_TIME: Duration = Duration::from_hours(6);
/// A request counts for no longer than this, or a single long one would sway the forecast.
const LONGEST_COUNTED: Duration = Duration::from_hours(8);

/// What the planner keeps of a pool's past demand. The ledger stores it; it stays under 1 KB.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct DemandHistory {
    at: Timestamp,
    /// Device-seconds asked for, by profile, faded until `at`.
    asked: BTreeMap<String, u64>,
}

impl DemandHistory {
    /// Adds a request to the history, unless its type cannot be sliced.
    pub fn note_arrival(&mut self, catalog: &Catalog, ask: &Ask, at: Timestamp) {
        let Some(sku) = catalog.sku(&ask.sku).filter(|sku| sku.machine.model.is_some()) else {
            return;
        };
        let fading = self.fading(at);
        self.asked.values_mut().for_each(|seconds| *seconds = (*seconds as f64 * fading) as u64);
        self.asked.retain(|_, seconds| *seconds > 0);
        self.at = self.at.max(at);
        let profile = key(sku.machine.profile(&sku.kind));
        let seconds = self.asked.entry(profile.to_owned()).or_default();
        *seconds = seconds.saturating_add(device_seconds(ask, sku.capacity_per_node));
    }

    /// How many slices of a profile, or whole GPUs, would be in use if requests went on like this.
    pub(crate) fn devices_wanted(&self, profile: Option<&Profile>, now: Timestamp) -> f32 {
        let seconds = self.asked.get(key(profile)).copied().unwrap_or(0);
        (seconds as f64 * self.fading(now) / FADING_TIME.as_secs_f64()) as f32
    }

    fn fading(&self, now: Timestamp) -> f64 {
        (-now.since(self.at).div_duration_f64(FADING_TIME)).exp()
    }
}

fn device_seconds(ask: &Ask, most: u32) -> u64 {
    let devices = u64::from(ask.count.min(most)) * u64::from(ask.nodes);
    devices.saturating_mul(ask.duration.min(LONGEST_COUNTED).as_secs())
}

fn key(profile: Option<&Profile>) -> &str {
    profile.map_or("gpu", |profile| &profile.name)
}
