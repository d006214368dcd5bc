//! Checks the gateway by asking it for a box that does not exist.
//!
//! Only a gateway that can be reached, has the right host key and can read the cluster answers that
//! there is no such box.

use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use gpuslice_platform::objects::{Pod, parse_object};
use gpuslice_platform::ports::Kind;
use gpuslice_platform::wire::excerpt;
use gpuslice_platform::wire::gateway::Gateway;
use tokio::process::Command;

use super::{Check, Finding};
use crate::connect::Deployment;
use crate::setup::ssh::{GATEWAY_ALIAS, known_host, quoted};

/// No reservation has this name, since none has an ID that ends in a hyphen.
pub(super) const NO_SUCH_BOX: &str = "gpu-dev-doctor--";
const EXPECTED: &str = "no live box is named";
const DEADLINE: Duration = Duration::from_secs(45);
const NAMESPACE: &str = "gpuslice-gateway";
const REPLICAS: usize = 2;

/// Runs a command that should be told that there is no such box. The error is what it said instead.
pub(super) async fn probe(command: &mut Command) -> Result<()> {
    let running = command.stdin(Stdio::null()).kill_on_drop(true).output();
    let done = tokio::time::timeout(DEADLINE, running).await.context("it gave no answer")??;
    let said = String::from_utf8_lossy(&done.stderr);
    let words: Vec<_> = said.split_whitespace().filter(|word| !word.starts_with('@')).collect();
    ensure!(said.contains(EXPECTED), "{}", excerpt(&words.join(" "), 300));
    Ok(())
}

/// The operator's checks, which rest on nothing in the operator's own SSH configuration.
pub(super) async fn check(deployment: &Deployment) -> Vec<Finding> {
    let (reached, replicas) = futures::join!(reach(deployment), replicas(deployment));
    vec![reached, replicas]
}

async fn reach(deployment: &Deployment) -> Finding {
    let check = Check("gateway");
    let Some(gateway) = deployment.settings.gateway() else {
        return check.warning(
            "these settings name none; functions that have the same give users no way in",
            "Load the deployment's settings (`make deploy-env`), or run `make deploy`.",
        );
    };
    if which::which("ssh").is_err() {
        return check.warning("not checked: ssh is not installed", "Install OpenSSH.");
    }
    match probe_directly(&gateway).await {
        Ok(()) => check.ok(format!("{} has its key, and can read the cluster", gateway.address)),
        Err(cause) => check.problem(
            format!("{}: {cause:#}", gateway.address),
            format!(
                "Check that this machine is in ssh_cidrs and that the load balancer's targets are \
                 healthy, then read: kubectl logs -n {NAMESPACE} -l app=gpuslice-gateway"
            ),
        ),
    }
}

async fn probe_directly(gateway: &Gateway) -> Result<()> {
    let known_hosts = tempfile::NamedTempFile::new()?;
    std::fs::write(&known_hosts, known_host(gateway))?;
    let options = [
        format!("UserKnownHostsFile={}", quoted(known_hosts.path())?),
        format!("HostKeyAlias={GATEWAY_ALIAS}"),
        format!("Port={}", gateway.address.port()),
        "StrictHostKeyChecking=yes".into(),
        "ConnectTimeout=10".into(),
    ];
    let mut ssh = Command::new("ssh");
    ssh.args(["-F", "/dev/null"]).args(options.iter().flat_map(|option| ["-o", option]));
    probe(ssh.args(["-W", &format!("{NO_SUCH_BOX}:22"), gateway.address.host()])).await
}

async fn replicas(deployment: &Deployment) -> Finding {
    let check = Check("gateway replicas");
    let pods = deployment.clients.cluster.list(Kind::POD.within(NAMESPACE), None).await;
    let pods = match pods
        .and_then(|pods| pods.iter().map(parse_object).collect::<Result<Vec<Pod>, _>>())
    {
        Ok(pods) => pods,
        Err(fault) => return check.unknown(fault),
    };
    let draining = pods.iter().filter(|pod| pod.metadata.deletion_timestamp.is_some()).count();
    let ready = pods.iter().filter(|pod| pod.is_ready()).count();
    let detail = format!("{ready} of {REPLICAS} ready, {draining} draining");
    if ready >= REPLICAS {
        return check.ok(detail);
    }
    check.warning(detail, format!("See why: kubectl describe pods -n {NAMESPACE}"))
}
