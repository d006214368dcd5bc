//! Accepts connections within the limits, and lets them finish when it is told to stop.

use std::borrow::Cow;
use std::io::{self, Write};
use std::net::{IpAddr, SocketAddr};
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use russh::keys::PrivateKey;
use russh::server::Config;
use russh::{MethodKind, SshId, cipher};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
use tokio::task::JoinSet;

use crate::boxes::Boxes;
use crate::connection;
use crate::limits::{Handshakes, Limits};

/// A client that misses this many keepalives in a row has gone.
const MISSED_KEEPALIVES: u32 = 5;

/// What all connections share.
pub(crate) struct Gateway {
    pub ssh: Arc<Config>,
    pub limits: Limits,
    pub boxes: Box<dyn Boxes>,
    pub tunnels: Semaphore,
    /// Tunnels start from the address that the gateway listens on, so a gateway that listens on
    /// loopback sends nothing to another machine.
    pub own_address: IpAddr,
}

/// Accepts connections until `stop` completes, and returns once the last of them has ended.
pub async fn serve(
    listener: TcpListener,
    host_key: PrivateKey,
    boxes: impl Boxes + 'static,
    limits: Limits,
    stop: impl Future<Output = ()>,
) -> io::Result<()> {
    let gateway = Arc::new(Gateway {
        ssh: Arc::new(ssh_config(host_key, &limits)),
        limits,
        boxes: Box::new(boxes),
        tunnels: Semaphore::new(limits.tunnels),
        own_address: listener.local_addr()?.ip(),
    });
    let (mut connections, handshakes) = (JoinSet::new(), Handshakes::default());
    let mut stop = pin!(stop);
    loop {
        let accepted = tokio::select! {
            biased;
            () = &mut stop => break,
            Some(_) = connections.join_next() => continue,
            accepted = listener.accept() => accepted,
        };
        match accepted {
            Ok((stream, peer)) => match handshakes.begin(peer.ip(), &limits) {
                Some(handshake) if connections.len() < limits.connections => {
                    connections.spawn(connection::serve(gateway.clone(), stream, peer, handshake));
                }
                Some(_) => turn_away(stream, peer, "too many connections"),
                None => turn_away(stream, peer, "too many handshakes at once"),
            },
            // The usual cause is a want of file descriptors, which takes a moment to pass.
            Err(error) => {
                tracing::warn!("cannot accept: {error}");
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
        }
    }
    drop(listener);
    tracing::info!(connections = connections.len(), "draining");
    while connections.join_next().await.is_some() {}
    Ok(())
}

fn ssh_config(host_key: PrivateKey, limits: &Limits) -> Config {
    let mut config = Config::default();
    config.server_id =
        SshId::Standard(concat!("SSH-2.0-gpuslice_", env!("CARGO_PKG_VERSION")).into());
    config.methods = [MethodKind::None][..].into();
    config.keys = vec![host_key];
    // ssh would choose ChaCha20, which costs both sides several times the processor time.
    config.preferred.cipher = Cow::Borrowed(&[cipher::AES_128_GCM, cipher::AES_256_GCM]);
    config.max_channels = limits.tunnels_per_connection;
    config.keepalive_interval = Some(limits.keepalive);
    config.keepalive_max = MISSED_KEEPALIVES as usize;
    // This also ends a connection whose client has stopped reading.
    config.inactivity_timeout = Some(limits.keepalive * (MISSED_KEEPALIVES + 1));
    config
}

/// SSH allows lines of text before a server's version. `ssh -v` shows them.
fn turn_away(stream: TcpStream, peer: SocketAddr, why: &str) {
    tracing::warn!(%peer, "refused: {why}");
    let line = format!("gpuslice gateway: {why}; try again\r\n");
    let _ = stream.into_std().and_then(|mut stream| stream.write_all(line.as_bytes()));
}
