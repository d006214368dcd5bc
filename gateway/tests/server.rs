//! The gateway on loopback, with an echo server as its one box. `make test-box` uses real ones.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use gpuslice_gateway::boxes::{BoxName, Boxes};
use gpuslice_gateway::limits::Limits;
use gpuslice_gateway::server::serve;
use russh::client::{self, Handle, Msg};
use russh::keys::ssh_key::private::Ed25519Keypair;
use russh::keys::{PrivateKey, PublicKeyOrCertificate};
use russh::{ChannelOpenFailure, ChannelStream};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::sync::oneshot;
use tokio::task::JoinHandle;
use tokio::time::sleep;

const LIVE: &str = "gpu-dev-1a2b3c4d";
const UNREADABLE: &str = "gpu-dev-ffffffff";
const MOMENT: Duration = Duration::from_millis(20);

struct OneBox(SocketAddr);

#[async_trait]
impl Boxes for OneBox {
    async fn find(&self, name: &BoxName) -> anyhow::Result<Option<SocketAddr>> {
        anyhow::ensure!(name.as_str() != UNREADABLE, "the API server is down");
        Ok((name.as_str() == LIVE).then_some(self.0))
    }
}

struct Trusting;

impl client::Handler for Trusting {
    type Error = russh::Error;

    async fn check_server_key(&mut self, _: &PublicKeyOrCertificate) -> Result<bool, Self::Error> {
        Ok(true)
    }
}

struct Running {
    address: SocketAddr,
    stop: oneshot::Sender<()>,
    task: JoinHandle<std::io::Result<()>>,
}

async fn start(limits: Limits) -> Running {
    let echo = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let boxes = OneBox(echo.local_addr().unwrap());
    tokio::spawn(async move {
        while let Ok((stream, _)) = echo.accept().await {
            let (mut from, mut to) = stream.into_split();
            tokio::spawn(async move { tokio::io::copy(&mut from, &mut to).await });
        }
    });
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let (address, (stop, stopped)) = (listener.local_addr().unwrap(), oneshot::channel());
    let key = PrivateKey::from(Ed25519Keypair::from_seed(&[7; 32]));
    let limits = Limits { after_refusal: Duration::ZERO, ..limits };
    let task = tokio::spawn(serve(listener, key, boxes, limits, async { _ = stopped.await }));
    Running { address, stop, task }
}

impl Running {
    async fn connect(&self) -> Handle<Trusting> {
        let mut user = client::connect(Arc::default(), self.address, Trusting).await.unwrap();
        assert!(user.authenticate_none("anyone").await.unwrap().success());
        user
    }

    /// A bare connection from this loopback address, and the first line that it is sent.
    async fn knock_from(&self, host: u8) -> (BufReader<TcpStream>, String) {
        let socket = TcpSocket::new_v4().unwrap();
        socket.bind(([127, 0, 0, host], 0).into()).unwrap();
        let mut stream = BufReader::new(socket.connect(self.address).await.unwrap());
        let mut line = String::new();
        stream.read_line(&mut line).await.unwrap();
        (stream, line)
    }
}

async fn open(user: &Handle<Trusting>, host: &str, port: u32) -> Result<ChannelStream<Msg>, u32> {
    match user.channel_open_direct_tcpip(host, port, "", 0).await {
        Ok(channel) => Ok(channel.into_stream()),
        Err(russh::Error::ChannelOpenFailure(failure)) => Err(failure.code()),
        Err(error) => panic!("{error}"),
    }
}

async fn assert_echoes(tunnel: &mut ChannelStream<Msg>) {
    tunnel.write_u32(42).await.unwrap();
    assert_eq!(tunnel.read_u32().await.unwrap(), 42);
}

#[tokio::test]
async fn more_than_a_window_of_data_passes_both_ways_at_once_and_so_does_its_end() {
    let gateway = start(Limits::default()).await;
    let user = gateway.connect().await;
    let (mut from, mut to) = tokio::io::split(open(&user, LIVE, 22).await.unwrap());
    let sent: Vec<u8> = (0..6_000_000_u32).map(|index| (index % 251) as u8).collect();

    let mut received = Vec::new();
    let send = async { to.write_all(&sent).await.and(to.shutdown().await) };
    tokio::try_join!(send, from.read_to_end(&mut received)).unwrap();

    assert!(received == sent);
}

#[tokio::test]
async fn nothing_but_port_22_of_a_live_box_is_served() {
    let gateway = start(Limits::default()).await;
    let user = gateway.connect().await;
    let prohibited = ChannelOpenFailure::AdministrativelyProhibited.code();
    let failed = ChannelOpenFailure::ConnectFailed.code();

    for (host, port, code) in [
        (LIVE, 8888, prohibited),
        (LIVE, 65536 + 22, prohibited),
        ("127.0.0.1", 22, prohibited),
        ("gpu-dev-00000000", 22, failed),
        (UNREADABLE, 22, failed),
    ] {
        assert_eq!(open(&user, host, port).await.err(), Some(code), "{host}:{port}");
    }
    assert!(user.channel_open_session().await.is_err());
    assert!(user.channel_open_direct_streamlocal("/nonexistent").await.is_err());
    assert!(user.tcpip_forward("127.0.0.1", 0).await.is_err());
    assert_echoes(&mut open(&user, LIVE, 22).await.unwrap()).await;
}

#[tokio::test]
async fn one_address_cannot_take_every_handshake_and_a_login_is_no_handshake() {
    let gateway =
        start(Limits { handshakes: 2, handshakes_per_address: 1, ..Limits::default() }).await;
    let user = gateway.connect().await;
    let mut tunnel = open(&user, LIVE, 22).await.unwrap();

    let mut knocks = Vec::new();
    for host in [1, 1, 2, 3] {
        knocks.push(gateway.knock_from(host).await);
    }

    let greeted = knocks.iter().map(|(_, line)| line.starts_with("SSH-2.0-"));
    assert_eq!(Vec::from_iter(greeted), [true, false, true, false]);
    assert!(knocks[1].1.contains("too many handshakes"));
    assert_echoes(&mut tunnel).await;
    drop(knocks);
    while !gateway.knock_from(1).await.1.starts_with("SSH-2.0-") {
        sleep(MOMENT).await;
    }
}

#[tokio::test]
async fn connections_and_tunnels_past_their_limits_are_refused_until_one_ends() {
    let limits =
        Limits { connections: 2, tunnels: 3, tunnels_per_connection: 2, ..Limits::default() };
    let gateway = start(limits).await;
    let (first, second) = (gateway.connect().await, gateway.connect().await);
    let shortage = Some(ChannelOpenFailure::ResourceShortage.code());

    let _two = (open(&first, LIVE, 22).await.unwrap(), open(&first, LIVE, 22).await.unwrap());
    assert_eq!(open(&first, LIVE, 22).await.err(), shortage);
    let _third = open(&second, LIVE, 22).await.unwrap();
    assert_eq!(open(&second, LIVE, 22).await.err(), shortage);
    assert!(gateway.knock_from(1).await.1.contains("too many connections"));

    first.disconnect(russh::Disconnect::ByApplication, "", "").await.unwrap();
    while open(&second, LIVE, 22).await.is_err() {
        sleep(MOMENT).await;
    }
}

#[tokio::test]
async fn a_connection_is_closed_only_while_it_has_no_tunnel() {
    let gateway = start(Limits { unused: Duration::from_secs(2), ..Limits::default() }).await;
    let user = gateway.connect().await;
    let mut tunnel = open(&user, LIVE, 22).await.unwrap();

    let (mut silent, _) = gateway.knock_from(1).await;
    assert_eq!(silent.read_to_end(&mut Vec::new()).await.unwrap(), 0);
    assert_echoes(&mut tunnel).await;

    drop(tunnel);
    while !user.is_closed() {
        sleep(MOMENT).await;
    }
}

#[tokio::test]
async fn a_stopped_gateway_takes_no_new_login_and_waits_for_the_last_one() {
    let gateway = start(Limits::default()).await;
    let user = gateway.connect().await;
    let mut tunnel = open(&user, LIVE, 22).await.unwrap();

    gateway.stop.send(()).unwrap();
    while TcpStream::connect(gateway.address).await.is_ok() {
        sleep(MOMENT).await;
    }

    assert_echoes(&mut tunnel).await;
    assert!(!gateway.task.is_finished());
    user.disconnect(russh::Disconnect::ByApplication, "", "").await.unwrap();
    gateway.task.await.unwrap().unwrap();
}
