//! One user's SSH connection. It can open tunnels to boxes; russh refuses whatever else it asks.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use russh::server::{Auth, ChannelOpenHandle, Handler, Msg, Session};
use russh::{Channel, ChannelOpenFailure};
use tokio::io::copy_bidirectional_with_sizes;
use tokio::net::{TcpSocket, TcpStream};
use tokio::sync::{Mutex, watch};
use tokio::time::{sleep, timeout};

use crate::boxes::{BoxName, SSH_PORT};
use crate::limits::Handshake;
use crate::server::Gateway;

/// For finding a box, and again for connecting to it.
const STEP_DEADLINE: Duration = Duration::from_secs(10);
/// One SSH packet. A tunnel has a buffer of this size for each direction.
const BUFFER_BYTES: usize = 32 * 1024;

/// ssh shows the text to its user.
#[derive(Debug, thiserror::Error)]
enum Refusal {
    #[error(
        "this gateway has no shell; log in to a box with the command that `gpu-dev show` prints"
    )]
    Session,
    #[error("this gateway connects only to boxes, by names such as gpu-dev-1a2b3c4d")]
    NotABox,
    #[error("this gateway connects only to port 22; to reach another port, give ssh -L to the box")]
    NotSsh,
    #[error("no live box is named {}; `gpu-dev list` shows whether it has ended", .0.as_str())]
    NotLive(BoxName),
    #[error("the gateway is at its limit of logins; try again, and tell the operator if it lasts")]
    Full,
    #[error("the gateway cannot read the cluster; try again, and tell the operator if it lasts")]
    ClusterUnreadable,
    #[error("{} does not answer; it may be restarting, and `gpu-dev show` says more", .0.as_str())]
    Silent(BoxName),
}

impl From<Refusal> for ChannelOpenFailure {
    fn from(refusal: Refusal) -> Self {
        let kind = match refusal {
            Refusal::Session | Refusal::NotABox | Refusal::NotSsh => {
                Self::AdministrativelyProhibited
            }
            Refusal::Full => Self::ResourceShortage,
            Refusal::NotLive(_) | Refusal::ClusterUnreadable | Refusal::Silent(_) => {
                Self::ConnectFailed
            }
        };
        Self::Other { code: kind.code(), reason: refusal.to_string() }
    }
}

/// What a connection's tunnels share.
struct Connection {
    gateway: Arc<Gateway>,
    peer: SocketAddr,
    /// Holds the connection's handshake until its first tunnel opens. Tunnels open one at a time,
    /// under this lock, so that a refusal can delay the next.
    opening: Mutex<Option<Handshake>>,
    open_tunnels: watch::Sender<usize>,
}

/// Returns when the connection has ended, or has been without a tunnel for too long.
pub(crate) async fn serve(
    gateway: Arc<Gateway>,
    stream: TcpStream,
    peer: SocketAddr,
    handshake: Handshake,
) {
    let (config, patience) = (gateway.ssh.clone(), gateway.limits.unused);
    let (open_tunnels, mut tunnels) = watch::channel(0);
    let connection =
        Arc::new(Connection { gateway, peer, opening: Mutex::new(Some(handshake)), open_tunnels });
    let session = async {
        stream.set_nodelay(true)?;
        let (_, session) =
            russh::server::start_stream(config, stream, Requests(connection)).await?;
        session.await
    };
    let unused = async {
        while let Ok(Ok(_)) = timeout(patience, wait_for(&mut tunnels, |open| open > 0)).await {
            let _ = wait_for(&mut tunnels, |open| open == 0).await;
        }
    };
    // Health checks and clients that just hang up end in errors, so none is worth a log line.
    tokio::select! {
        _ = session => {}
        () = unused => {}
    }
}

async fn wait_for(
    count: &mut watch::Receiver<usize>,
    holds: impl Fn(usize) -> bool,
) -> Result<(), watch::error::RecvError> {
    count.wait_for(|count| holds(*count)).await.map(drop)
}

struct Requests(Arc<Connection>);

impl Handler for Requests {
    type Error = russh::Error;

    async fn auth_none(&mut self, _user: &str) -> Result<Auth, Self::Error> {
        Ok(Auth::Accept)
    }

    async fn channel_open_session(
        &mut self,
        _: Channel<Msg>,
        reply: ChannelOpenHandle,
        _: &mut Session,
    ) -> Result<(), Self::Error> {
        reply.reject(Refusal::Session.into()).await;
        Ok(())
    }

    async fn channel_open_direct_tcpip(
        &mut self,
        channel: Channel<Msg>,
        host: &str,
        port: u32,
        _originator_host: &str,
        _originator_port: u32,
        reply: ChannelOpenHandle,
        _: &mut Session,
    ) -> Result<(), Self::Error> {
        match BoxName::parse(host) {
            None => reply.reject(Refusal::NotABox.into()).await,
            Some(_) if port != u32::from(SSH_PORT) => reply.reject(Refusal::NotSsh.into()).await,
            Some(name) => drop(tokio::spawn(self.0.clone().tunnel(name, channel, reply))),
        }
        Ok(())
    }
}

impl Connection {
    async fn tunnel(
        self: Arc<Self>,
        name: BoxName,
        channel: Channel<Msg>,
        reply: ChannelOpenHandle,
    ) {
        let Ok(_slot) = self.gateway.tunnels.try_acquire() else {
            tracing::warn!(peer = %self.peer, "refused: too many tunnels");
            return reply.reject(Refusal::Full.into()).await;
        };
        tokio::select! {
            () = self.relay(name, channel, reply) => {}
            // The session has ended. A box that has stopped reading would otherwise hold the slot.
            () = self.open_tunnels.closed() => {}
        }
    }

    async fn relay(&self, name: BoxName, channel: Channel<Msg>, reply: ChannelOpenHandle) {
        let (peer, started) = (self.peer, Instant::now());
        let mut handshake = self.opening.lock().await;
        let mut sshd = match self.connect(&name).await {
            Ok(sshd) => sshd,
            Err(refusal) => {
                tracing::info!(%peer, r#box = name.as_str(), "refused: {refusal}");
                reply.reject(refusal.into()).await;
                return sleep(self.gateway.limits.after_refusal).await;
            }
        };
        *handshake = None;
        drop(handshake);

        self.open_tunnels.send_modify(|open| *open += 1);
        reply.accept().await;
        let setup_ms = started.elapsed().as_millis();
        tracing::info!(%peer, r#box = name.as_str(), setup_ms, "connected");
        let mut user = channel.into_stream();
        // Either side may hang up without a goodbye, and the other side's SSH reports that.
        let _ =
            copy_bidirectional_with_sizes(&mut user, &mut sshd, BUFFER_BYTES, BUFFER_BYTES).await;
        self.open_tunnels.send_modify(|open| *open -= 1);
    }

    async fn connect(&self, name: &BoxName) -> Result<TcpStream, Refusal> {
        let found = timeout(STEP_DEADLINE, self.gateway.boxes.find(name)).await;
        let address = found.unwrap_or_else(|late| Err(late.into())).map_err(|error| {
            tracing::warn!("cannot read the cluster: {error:#}");
            Refusal::ClusterUnreadable
        })?;
        let address = address.ok_or_else(|| Refusal::NotLive(name.clone()))?;
        let connect = async {
            let socket = TcpSocket::new_v4()?;
            socket.bind((self.gateway.own_address, 0).into())?;
            socket.set_nodelay(true)?;
            socket.set_keepalive(true)?;
            timeout(STEP_DEADLINE, socket.connect(address)).await?
        };
        connect.await.map_err(|error| {
            tracing::warn!(r#box = name.as_str(), %address, "cannot connect: {error}");
            Refusal::Silent(name.clone())
        })
    }
}
