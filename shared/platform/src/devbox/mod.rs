//! The Kubernetes objects that make up one dev box.
//!
//! The pod owns all the others, so deleting it is all that ends a box. Nothing runs commands in a
//! box: it follows its Secret, which also carries its start-up scripts.

mod apply;
mod mend;
mod overlay;
mod parts;
mod pod;
mod secret;

use std::time::Duration;

use anyhow::Context;
use gpuslice_core::id::ReservationId;
use gpuslice_core::plan::Placement;
use gpuslice_core::reservation::{Ports, Reservation};
use k8s_openapi::api::core::v1::Toleration;
use serde_json::{Value, json};

use self::overlay::Overlay;
pub use self::pod::{TOOLKIT, TOOLKIT_CONTAINER, WORKSPACE_CONTAINER, no_gpus};
use crate::objects::{ATTEMPT_LABEL, RESERVATION_LABEL};
use crate::settings::{HostNetwork, Settings};

/// Where a box with a network of its own listens. Jupyter listens only on loopback.
const SSH_PORT: u16 = 22;
const JUPYTER_PORT: u16 = 8888;
/// On the host network, Jupyter's port lies this far below the box's SSH port. That makes it unique
/// too, and keeps it out of the NodePorts, which kube-proxy takes over even on loopback.
const HOST_JUPYTER_OFFSET: u16 = 10_000;
/// Where the members of a group reach each other's sshd on the host network.
const HOST_PEER_PORT: u16 = 2222;
const MASTER_PORT: u16 = 29500;
/// On the pods of a multinode group: the ID of its rank 0, which no other user can take.
const MULTINODE_LABEL: &str = "gpuslice/multinode";

/// How every box of this deployment is built: the settings, with the operator's overlay.
#[derive(Clone, Debug)]
pub struct Template {
    namespace: String,
    image: Option<String>,
    host_network: HostNetwork,
    grace: Duration,
    overlay: Overlay,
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
    pub fn new(settings: &Settings, overlay: Option<&str>) -> anyhow::Result<Self> {
        let overlay = overlay.map(Overlay::parse).transpose().context("bad pod overlay")?;
        let overlay = overlay.unwrap_or_default();
        let gpu_taint = Toleration {
            key: Some("nvidia.com/gpu".into()),
            operator: Some("Exists".into()),
            effect: Some("NoSchedule".into()),
            ..Toleration::default()
        };
        Ok(Self {
            namespace: settings.namespace.clone(),
            image: settings.image.clone(),
            host_network: settings.host_network,
            grace: settings.grace,
            tolerations: [gpu_taint].into_iter().chain(overlay.tolerations.clone()).collect(),
            overlay,
        })
    }

    pub fn tolerations(&self) -> &[Toleration] {
        &self.tolerations
    }

    /// The ports of a box whose sshd has this one.
    fn ports(&self, spec: Spec<'_>, ssh: u16) -> Ports {
        let jupyter = match self.on_host_network(spec) {
            true => ssh.checked_sub(HOST_JUPYTER_OFFSET).unwrap_or(JUPYTER_PORT),
            false => JUPYTER_PORT,
        };
        Ports { ssh, jupyter: spec.reservation.wanted.jupyter.then_some(jupyter) }
    }

    fn on_host_network(&self, spec: Spec<'_>) -> bool {
        match self.host_network {
            HostNetwork::Never => false,
            HostNetwork::WholeNode => spec.placement.whole_node,
            HostNetwork::Always => true,
        }
    }
}

impl Spec<'_> {
    fn id(&self) -> &ReservationId {
        self.reservation.id()
    }

    fn pod_name(&self) -> String {
        self.reservation.pod_name()
    }

    /// In order of rank.
    fn peer_pod_names(&self) -> Vec<String> {
        let name = |(peer, rank)| self.reservation.peer_pod_name(peer, rank);
        self.peers.iter().zip(0..).map(name).collect()
    }

    /// Has the full ID and the attempt, so that no pod ever mounts the keys of an earlier one.
    fn secret_name(&self) -> String {
        format!("gpu-dev-{}-{}", self.id(), self.reservation.attempt)
    }

    /// The name of the Secret and the NetworkPolicy that its group shares.
    fn group_name(&self) -> Option<String> {
        self.peers.first().map(|leader| format!("gpu-dev-{leader}-group"))
    }

    fn rank(&self) -> Option<usize> {
        self.peers.iter().position(|peer| peer == self.id())
    }

    /// On each of its objects; as a selector, they match its pod alone.
    fn labels(&self) -> Value {
        json!({
            "app": "gpu-dev-pod",
            "reservation": self.pod_name(),
            RESERVATION_LABEL: self.id(),
            ATTEMPT_LABEL: self.reservation.attempt.to_string(),
        })
    }
}
