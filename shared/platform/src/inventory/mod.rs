//! Turns what the cluster advertises into the fleet that the planner sees.

pub mod dra;

use gpuslice_core::catalog::{Catalog, Machine};
use gpuslice_core::fleet::Fleet;
use gpuslice_core::id::ReservationId;
use k8s_openapi::api::core::v1::Toleration;

use crate::objects::{Node, Pod};

/// The label that names a node's physical type.
pub const TYPE_LABEL: &str = "GpuType";

#[derive(Clone, Debug, Default)]
pub struct Inventory {
    /// Those with [`TYPE_LABEL`].
    pub nodes: Vec<Node>,
    /// Of all namespaces, in any phase.
    pub pods: Vec<Pod>,
    /// Empty if the cluster has no DRA.
    pub slices: Vec<dra::ResourceSlice>,
    pub claims: Vec<dra::ResourceClaim>,
}

/// Whose view of the cluster it is.
#[derive(Clone, Copy)]
pub struct Viewpoint<'a> {
    pub catalog: &'a Catalog,
    /// Where our pods are.
    pub namespace: &'a str,
    /// What our pods tolerate.
    pub tolerations: &'a [Toleration],
    /// Whether the ledger accounts for this reservation's devices on this node.
    pub is_claimed: &'a dyn Fn(&ReservationId, &str) -> bool,
}

impl Inventory {
    pub fn fleet(&self, _machine: &Machine, _viewpoint: Viewpoint<'_>) -> Fleet {
        todo!()
    }

    /// Whether any pod or claim, ours or anyone's, holds a GPU or a slice of this node.
    pub fn holds_devices(&self, _node: &str) -> bool {
        todo!()
    }
}
