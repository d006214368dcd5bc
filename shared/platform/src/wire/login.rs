//! What a row tells its user about getting into the box.

use gpuslice_core::reservation::{Reservation, Running};

use crate::item;
use crate::ports::Item;

/// `submit` connects to a row's `fqdn` through the client's proxy, which refuses our boxes until
/// `gpuslice config` has run. The proxy then prints only the name, so the name gives the remedy.
const SUBMIT_DOMAIN: &str = "run-gpuslice-setup-first.invalid";
/// A script has no terminal at which to accept a new host key. A changed key is still refused.
const ACCEPT_NEW_KEY: &str = "-o StrictHostKeyChecking=accept-new";

/// The attributes of an active row. A box that runs no sshd has none.
pub(super) fn attributes(reservation: &Reservation, running: &Running) -> Item {
    if running.ports.ssh == 0 {
        return Item::new();
    }
    let pod = reservation.pod_name();
    // The client runs this in a shell, and takes the box's name from the first word with an @ in
    // it. `-J` would be shorter, but ssh passes no option on to a jump host.
    let ssh_command = match &running.gateway {
        Some(gateway) => format!(
            "ssh {ACCEPT_NEW_KEY} -o 'ProxyCommand=ssh {ACCEPT_NEW_KEY} -W %h:%p {}' dev@{pod}",
            gateway.ssh_arguments()
        ),
        None => format!("ssh dev@{pod}"),
    };
    let jupyter_port = running.ports.jupyter.filter(|_| reservation.dev_box.applied.jupyter);
    item! {
        "ssh_command": ssh_command,
        // With an fqdn, `connect` would need the proxy too, so only `submit` gets one.
        "fqdn": is_submitted(reservation).then(|| format!("{pod}.{SUBMIT_DOMAIN}")),
        // Jupyter has no URL outside its box, and this is all that the client prints about it.
        "jupyter_url": jupyter_port.map(|_| match reservation.dev_box.inherited_pod {
            None => jupyter_command(reservation),
            Some(_) => format!("ssh -L 8888:localhost:8888 {pod} (the token is in /tmp/jupyter_token)"),
        }),
    }
}

/// Sentences for the status line, for those who need more than `ssh_command`.
pub(super) fn advice(reservation: &Reservation) -> impl Iterator<Item = String> {
    let submit = is_submitted(reservation)
        .then(|| "submit works only where gpuslice setup has been run.".to_owned());
    let jupyter = (reservation.dev_box.wanted.jupyter
        && reservation.dev_box.inherited_pod.is_none())
    .then(|| format!("To open Jupyter, run {}.", jupyter_command(reservation)));
    submit.into_iter().chain(jupyter)
}

fn jupyter_command(reservation: &Reservation) -> String {
    format!("gpuslice jupyter {}", reservation.id().short())
}

fn is_submitted(reservation: &Reservation) -> bool {
    reservation.request.client.command.as_deref() == Some("submit")
}
