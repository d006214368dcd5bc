//! Replaces the stock client's SSH `ProxyCommand`, which serves only its makers' domain.

use std::time::Duration;

use anyhow::{Context, Result};
use clap::Parser;
use gpuslice_platform::devbox::locate;
use tokio::io::{AsyncWriteExt, copy, stdin, stdout};
use tokio::net::TcpStream;
use tokio::time::timeout;

const CONNECT_DEADLINE: Duration = Duration::from_secs(15);

/// Connects ssh to a dev box. gpu-dev runs it as `ProxyCommand gpu-dev-ssh-proxy %h %p`.
#[derive(Parser)]
#[command(name = "gpu-dev-ssh-proxy", version)]
struct Arguments {
    /// The box's fqdn: its reservation ID, a dot and any domain
    host: String,
    /// Ignored: the reservation has the port
    port: Option<u16>,
}

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let outcome = relay(&Arguments::parse().host).await;
    if let Err(error) = &outcome {
        eprintln!("gpu-dev-ssh-proxy: {error:#}");
    }
    // Returning would wait for a read of standard input, which cannot be cancelled.
    std::process::exit(outcome.is_err().into());
}

async fn relay(fqdn: &str) -> Result<()> {
    let (host, port) = locate(fqdn).await?;
    let connect = async { timeout(CONNECT_DEADLINE, TcpStream::connect((&*host, port))).await? };
    let stream = connect.await.with_context(|| {
        format!("cannot reach the box at {host} port {port}; check your VPN or firewall")
    })?;
    stream.set_nodelay(true)?;
    let (mut from_box, mut to_box) = stream.into_split();
    tokio::spawn(async move {
        copy(&mut stdin(), &mut to_box).await?;
        to_box.shutdown().await
    });
    copy(&mut from_box, &mut stdout()).await.context("the connection broke")?;
    Ok(())
}
