//! Devices that NVIDIA's DRA driver lists, and the claims on them.

use gpuslice_core::plan::Placement;
use serde::Deserialize;
use serde_json::Value;

use crate::objects::Metadata;

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct ResourceSlice {
    pub metadata: Metadata,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct ResourceClaim {
    pub metadata: Metadata,
}

/// The `spec` of each ResourceClaim that pins the placement's devices; none unless they are picked.
pub fn claim_specs(_placement: &Placement) -> Vec<Value> {
    Vec::new()
}
