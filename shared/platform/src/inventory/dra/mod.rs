//! Devices that NVIDIA's DRA driver lists, and the claims on them.

mod listing;
mod objects;

use std::collections::{BTreeMap, HashMap, HashSet};

use gpuslice_core::catalog::{DeviceKind, Machine};
use gpuslice_core::fleet::Pick;
use gpuslice_core::plan::{Grant, Placement};
pub use objects::*;
use serde_json::{Value, json};

use self::listing::Listing;
use super::Inventory;
use crate::objects::{Node, Pod, RESERVATION_LABEL};

const DRIVER: &str = "gpu.nvidia.com";
const GPU_CLASS: &str = "gpu.nvidia.com";
const SLICE_CLASS: &str = "mig.nvidia.com";
/// Kubernetes' limit.
const MAX_DEVICES_PER_CLAIM: usize = 32;

/// The `spec` of each ResourceClaim that pins the placement's devices; none unless they are picked.
pub fn claim_specs(placement: &Placement) -> Vec<Value> {
    let Grant::Picked(picks) = &placement.grant else { return Vec::new() };
    let request = |(index, pick): (usize, &Pick)| {
        let class = if placement.kind == DeviceKind::Gpu { GPU_CLASS } else { SLICE_CLASS };
        let expression = match (&pick.uuid, &placement.kind) {
            (None, DeviceKind::Slice(profile)) => {
                format!("{} && {}", has("parentUUID", &pick.card), has("profile", profile))
            }
            (uuid, _) => has("uuid", uuid.as_ref().unwrap_or(&pick.card)),
        };
        json!({
            "name": format!("device-{index}"),
            "exactly": { "deviceClassName": class, "selectors": [{ "cel": { "expression": expression } }] },
        })
    };
    let requests: Vec<Value> = picks.iter().enumerate().map(request).collect();
    let claims = requests.chunks(MAX_DEVICES_PER_CLAIM);
    claims.map(|requests| json!({ "devices": { "requests": requests } })).collect()
}

/// A test in CEL. Reading an attribute that some device lacks would abort the whole allocation.
fn has(attribute: &str, value: &str) -> String {
    let attributes = format!("device.attributes['{DRIVER}']");
    format!("'{attribute}' in {attributes} && {attributes}.{attribute} == {}", Value::from(value))
}

/// The driver's slices and claims, sorted once for look-ups by node.
pub(super) struct Index<'a> {
    /// By node, then by pool: the slices of the pool's latest generation, in order of name.
    pools: HashMap<&'a str, BTreeMap<&'a str, Vec<&'a ResourceSlice>>>,
    /// By pool: the names of the devices in use, with the claim on each.
    held: HashMap<&'a str, Vec<(&'a str, &'a ResourceClaim)>>,
    /// The UIDs of the pods that use those claims.
    consumers: HashSet<&'a str>,
    /// The reservations of which a claim is not allocated yet.
    awaited: HashSet<&'a str>,
}

impl<'a> Index<'a> {
    pub(super) fn new(inventory: &'a Inventory) -> Self {
        let mut slices: Vec<_> =
            inventory.slices.iter().filter(|s| s.spec.driver == DRIVER).collect();
        slices.sort_by_key(|slice| {
            (std::cmp::Reverse(slice.spec.pool.generation), &slice.metadata.name)
        });
        let mut latest = HashMap::new();
        let mut pools = HashMap::<_, BTreeMap<_, Vec<_>>>::new();
        for slice in slices {
            let SliceSpec { node_name, pool, .. } = &slice.spec;
            if *latest.entry(&pool.name).or_insert(pool.generation) == pool.generation {
                pools.entry(&**node_name).or_default().entry(&*pool.name).or_default().push(slice);
            }
        }

        let mut held = HashMap::<_, Vec<_>>::new();
        let (mut consumers, mut awaited) = (HashSet::new(), HashSet::new());
        for claim in &inventory.claims {
            let Some(allocation) = &claim.status.allocation else {
                awaited.extend(claim.metadata.labels.get(RESERVATION_LABEL).map(String::as_str));
                continue;
            };
            for result in &allocation.devices.results {
                if result.driver == DRIVER && result.admin_access != Some(true) {
                    held.entry(&*result.pool).or_default().push((&*result.device, claim));
                    consumers.extend(claim.status.reserved_for.iter().map(|pod| &*pod.uid));
                }
            }
        }
        Self { pools, held, consumers, awaited }
    }

    /// None if the driver lists nothing for this node.
    pub(super) fn listing(&self, node: &Node, machine: &Machine) -> Option<Listing<'a>> {
        Some(Listing::read(node, machine, self.pools.get(&*node.metadata.name)?))
    }

    pub(super) fn serves(&self, pod: &Pod) -> bool {
        self.consumers.contains(&*pod.metadata.uid)
    }

    /// A restarting driver lists nothing while its claims live on. It names each pool for its node.
    pub(super) fn held_nodes(&self) -> impl Iterator<Item = &'a str> {
        let listed = self
            .pools
            .iter()
            .filter(|(_, pools)| pools.keys().any(|pool| self.held.contains_key(pool)));
        listed.map(|(node, _)| node).chain(self.held.keys()).copied()
    }
}
