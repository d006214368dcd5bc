//! Runs one replica of the gateway. infra/schema/gateway.yaml deploys it.

use std::net::SocketAddrV4;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use clap::Parser;
use gpuslice_gateway::boxes::Cluster;
use gpuslice_gateway::limits::Limits;
use gpuslice_gateway::server::serve;
use tokio::net::{TcpListener, TcpSocket};
use tokio::signal::unix::{SignalKind, signal};

/// The SSH jump host through which users reach their boxes
#[derive(Parser)]
#[command(version)]
struct Args {
    /// The address and port to listen on
    #[arg(long)]
    listen: SocketAddrV4,
    /// A port for health checks, which accepts connections until SIGTERM
    #[arg(long)]
    health_port: u16,
    /// A file with the private host key, in OpenSSH's format
    #[arg(long)]
    host_key: PathBuf,
    /// Where boxes run
    #[arg(long)]
    namespace: String,
    /// How often to probe a silent connection
    #[arg(long, default_value_t = Limits::default().keepalive.as_secs(), value_parser = clap::value_parser!(u64).range(1..=3600))]
    keepalive_seconds: u64,
    /// How long to go on accepting after SIGTERM, while the load balancer notices
    #[arg(long, default_value_t = 30)]
    linger_seconds: u64,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let args = Args::parse();
    tracing_subscriber::fmt().json().flatten_event(true).with_target(false).init();
    let limits =
        Limits { keepalive: Duration::from_secs(args.keepalive_seconds), ..Limits::default() };
    // A container may start with a limit of 1,024 open files.
    rlimit::increase_nofile_limit(2 * (limits.connections + limits.tunnels) as u64)?;

    let host_key = russh::keys::load_secret_key(&args.host_key, None)
        .with_context(|| format!("cannot read the host key in {}", args.host_key.display()))?;
    let client = kube::Client::try_default().await.context("cannot find the cluster")?;
    let mut terminate = signal(SignalKind::terminate())?;
    let socket = TcpSocket::new_v4()?;
    socket.set_reuseaddr(true)?;
    socket.bind(args.listen.into()).with_context(|| format!("cannot listen on {}", args.listen))?;
    let listener = socket.listen(limits.handshakes.try_into()?)?;
    let health = TcpListener::bind((*args.listen.ip(), args.health_port)).await?;
    let stop = async {
        tokio::select! {
            _ = terminate.recv() => {}
            () = answer_health_checks(health) => {}
        }
        tokio::time::sleep(Duration::from_secs(args.linger_seconds)).await;
    };
    tracing::info!(address = %args.listen, "listening");
    Ok(serve(listener, host_key, Cluster::new(client, &args.namespace), limits, stop).await?)
}

/// Accepting is the whole answer. This never returns.
async fn answer_health_checks(listener: TcpListener) {
    loop {
        if listener.accept().await.is_err() {
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    }
}
