//! The Kubernetes objects that make up one dev box.

use gpuslice_core::id::ReservationId;
use gpuslice_core::plan::Placement;
use gpuslice_core::reservation::{Ports, Reservation};
use k8s_openapi::api::core::v1::Toleration;

use crate::ports::{Cluster, Kind, Result};
use crate::settings::Settings;

/// How every box of this deployment is built: the settings, with the operator's overlay.
#[derive(Clone, Debug)]
pub struct Template {
    tolerations: Vec<Toleration>,
}

/// One box, as it should be now.
#[derive(Clone, Copy, Debug)]
pub struct Spec<'a> {
    pub reservation: &'a Reservation,
    pub placement: &'a Placement,
    /// The public keys of the owner and of every collaborator.
    pub keys: &'a [String],
    /// Its multinode group in order of rank, itself included; empty if it has none.
    pub peers: &'a [ReservationId],
    /// The PersistentVolumeClaims for `/home/dev` and `/shared-personal`.
    pub home_claim: Option<&'a str>,
    pub shared_claim: Option<&'a str>,
}

impl Template {
    /// `overlay` is the text of the operator's pod template.
    pub fn new(_settings: &Settings, _overlay: Option<&str>) -> anyhow::Result<Self> {
        todo!()
    }

    pub fn tolerations(&self) -> &[Toleration] {
        &self.tolerations
    }

    /// Makes whatever of the box is missing, set up as `reservation.wanted`; it can be repeated
    /// after a crash at any step. `Fault::Refused` means that this box can never be made, and its
    /// text is shown to the user. Objects left by an earlier attempt give `Fault::Passing`.
    pub async fn provision(&self, _cluster: &dyn Cluster, _spec: Spec<'_>) -> Result<Ports> {
        todo!()
    }

    /// Brings a running box to `reservation.wanted`, unless it has a later revision already.
    /// Returns Jupyter's port, if Jupyter is on.
    pub async fn update(&self, _cluster: &dyn Cluster, _spec: Spec<'_>) -> Result<Option<u16>> {
        todo!()
    }
}

/// The kinds of which a box has an object that its pod does not own. Each carries the reservation
/// and attempt labels, and the sweep deletes those whose reservation has no claim.
pub const UNOWNED_KINDS: &[Kind] = &[];
