//! The Secret that a box follows: its scripts, and the files that they read.

use std::net::SocketAddr;

use gpuslice_core::catalog::DeviceKind;
use gpuslice_core::time::spoken;
use serde_json::{Value, json};

use super::parts::{Opened, Part};
use super::{HOST_PEER_PORT, JUPYTER_PORT, SSH_PORT, Spec, Template};
use crate::ports::Kind;

/// On the Secret and the pod: the revision of the `Setup` that was last written.
pub const REVISION: &str = "gpuslice/revision";
/// On the Secret: `true` while it has Jupyter on.
pub const JUPYTER_ON: &str = "gpuslice/jupyter";
/// On the Secret: the UID of the Service that Jupyter has, or last had.
pub const JUPYTER_SERVICE: &str = "gpuslice/jupyter-service";

macro_rules! scripts {
    ($($name:literal),*) => { [$(($name, include_str!(concat!("scripts/", $name)))),*] };
}

const SCRIPTS: [(&str, &str); 11] = scripts!(
    "common.sh",
    "follow.sh",
    "jupyter-url.sh",
    "keep-workspace.sh",
    "login.sh",
    "prepare.sh",
    "prompt.sh",
    "ready.sh",
    "sshd_config",
    "start.sh",
    "sudo.sh"
);

impl Template {
    pub(super) fn secret(&self, spec: Spec<'_>, ssh_port: u16, jupyter: Option<Opened>) -> Part {
        let (ssh_ports, peer_port) = match (self.on_host_network(spec), spec.peers.is_empty()) {
            (false, _) => (SSH_PORT.to_string(), SSH_PORT),
            (true, true) => (ssh_port.to_string(), ssh_port),
            (true, false) => (format!("{ssh_port} {HOST_PEER_PORT}"), HOST_PEER_PORT),
        };
        let mut secret = self.changing_files(spec, jupyter);
        let files = &mut secret["stringData"];
        files["ssh_ports"] = format!("{ssh_ports}\n").into();
        files["peer_port"] = format!("{peer_port}\n").into();
        files["message"] = login_message(spec).into();
        for (name, text) in SCRIPTS {
            files[name] = text.into();
        }
        Part::new(Kind::SECRET, "Secret", spec.secret_name(), secret)
    }

    /// What `reservation.wanted` decides of the Secret, in the form of a patch.
    pub(super) fn changing_files(&self, spec: Spec<'_>, door: Option<Opened>) -> Value {
        let wanted = &spec.reservation.wanted;
        let expires = wanted.expires.map(|end| end.secs().to_string());
        let jupyter = door.as_ref().map(|&Opened { port, .. }| {
            let inside = if self.on_host_network(spec) { port } else { JUPYTER_PORT };
            match spec.placement.address {
                Some(address) => format!("{inside} http://{}", SocketAddr::new(address, port)),
                None => format!("{inside} http://{}:{port}", spec.placement.node),
            }
        });
        let mut patch = json!({
            "metadata": { "annotations": {
                REVISION: wanted.revision.to_string(),
                JUPYTER_ON: jupyter.is_some().to_string(),
            }},
            "stringData": {
                "authorized_keys": spec.keys.join("\n") + "\n",
                "expires": expires.unwrap_or_default() + "\n",
                "jupyter": jupyter.unwrap_or_default() + "\n",
            },
        });
        if let Some(door) = door {
            patch["metadata"]["annotations"][JUPYTER_SERVICE] = door.service_uid;
        }
        patch
    }
}

/// The box adds the end time. None of this is a user's text, which could drive a terminal.
fn login_message(spec: Spec<'_>) -> String {
    let (ask, placement) = (&spec.reservation.request.ask, spec.placement);
    let devices = match &placement.kind {
        DeviceKind::Gpu => format!("{} x {}", placement.count, ask.sku),
        DeviceKind::Slice(profile) => format!("{} x {} (MIG {profile})", placement.count, ask.sku),
        DeviceKind::Slot => format!("{}, no GPU", ask.sku),
    };
    let mut lines = vec![format!(
        "Reservation {}, made for {}: {devices}, up to {:.1} vCPUs and {:.1} GiB of memory.",
        spec.id().short(),
        spoken(ask.duration),
        placement.cpu_limit_millis as f64 / 1000.0,
        placement.memory_limit_mib as f64 / 1024.0,
    )];
    lines.extend(placement.notes.iter().cloned());
    if let Some(rank) = spec.rank() {
        lines.push(format!("This is rank {rank} of {} nodes; see ~/hostfile.", spec.peers.len()));
    }
    lines.push(match spec.home_claim {
        Some(_) => "/home/dev is kept on your disk; /workspace is lost at the end.".into(),
        None => "This box has no disk: /home/dev and /workspace are lost at the end.".into(),
    });
    lines.join("\n") + "\n"
}
