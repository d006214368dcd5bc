//! The simulated node side of the sandbox: what would run on the nodes, and GitHub's key pages.

mod csi;
mod events;
mod keys;
mod kubelet;
mod mig_manager;

use std::path::PathBuf;

use clap::Parser;
use futures::FutureExt;
use futures::future::{BoxFuture, try_join_all};

/// Reads the cluster named by KUBECONFIG, and listens on loopback only.
#[derive(Parser)]
struct Args {
    /// The sandbox's state directory.
    #[arg(long)]
    state: PathBuf,
    /// Where the API server asks for pod logs and exec.
    #[arg(long)]
    kubelet_port: u16,
    /// Where `/NAME.keys` is served.
    #[arg(long)]
    keys_port: u16,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    let Args { state, kubelet_port, keys_port } = Args::parse();
    tracing_subscriber::fmt().init();
    let client = kube::Client::try_default().await?;

    // Each task runs until it fails, which ends the process.
    let tasks: Vec<BoxFuture<anyhow::Result<()>>> = vec![
        kubelet::nodes::run(client.clone(), kubelet_port).boxed(),
        kubelet::pods::run(client.clone()).boxed(),
        kubelet::server::run(state.join("tls.pem"), kubelet_port).boxed(),
        csi::run(client.clone(), state.join("volumes")).boxed(),
        mig_manager::run(client.clone()).boxed(),
        keys::run(state.join("keys"), keys_port).boxed(),
    ];
    try_join_all(tasks).await?;
    Ok(())
}
