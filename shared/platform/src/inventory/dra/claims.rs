//! The ResourceClaims that pin a box to the devices that were planned for it.

use gpuslice_core::catalog::DeviceKind;
use gpuslice_core::fleet::Pick;
use gpuslice_core::plan::{Grant, Placement};
use k8s_openapi::api::resource::v1::{
    CELDeviceSelector, DeviceClaim, DeviceRequest, DeviceSelector, ExactDeviceRequest,
    ResourceClaimSpec,
};
use serde_json::Value;

use super::objects::DRIVER;
use crate::manifest::{default, some};

const GPU_CLASS: &str = "gpu.nvidia.com";
const SLICE_CLASS: &str = "mig.nvidia.com";
/// Kubernetes' limit.
const MAX_DEVICES_PER_CLAIM: usize = 32;

/// The `spec` of each ResourceClaim that pins the placement's devices; none unless they are picked.
pub fn claim_specs(placement: &Placement) -> Vec<ResourceClaimSpec> {
    let Grant::Picked(picks) = &placement.grant else { return Vec::new() };
    let request = |(index, pick): (usize, &Pick)| {
        let class = if placement.kind == DeviceKind::Gpu { GPU_CLASS } else { SLICE_CLASS };
        let expression = match (&pick.uuid, &placement.kind) {
            (None, DeviceKind::Slice(profile)) => {
                format!("{} && {}", has("parentUUID", &pick.card), has("profile", profile))
            }
            (uuid, _) => has("uuid", uuid.as_ref().unwrap_or(&pick.card)),
        };
        let selectors = some([DeviceSelector { cel: Some(CELDeviceSelector { expression }) }]);
        let exactly =
            ExactDeviceRequest { device_class_name: class.into(), selectors, ..default() };
        DeviceRequest { name: format!("device-{index}"), exactly: Some(exactly), ..default() }
    };
    let requests: Vec<_> = picks.iter().enumerate().map(request).collect();
    let claims = requests.chunks(MAX_DEVICES_PER_CLAIM);
    let claims = claims.map(|requests| DeviceClaim { requests: some(requests), ..default() });
    claims.map(|devices| ResourceClaimSpec { devices: Some(devices) }).collect()
}

/// A test in CEL. Reading an attribute that some device lacks would abort the whole allocation.
fn has(attribute: &str, value: &str) -> String {
    let attributes = format!("device.attributes['{DRIVER}']");
    format!("'{attribute}' in {attributes} && {attributes}.{attribute} == {}", Value::from(value))
}
