//! The part of the kubelet's HTTPS API that the API server calls: canned logs, and an exec that does nothing.

use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::sync::Arc;

use axum::Router;
use axum::extract::WebSocketUpgrade;
use axum::extract::ws::{CloseFrame, Message, close_code};
use axum::response::Response;
use axum::routing::{any, get};
use axum::serve::Listener;
use rustls::ServerConfig;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio::net::{TcpListener, TcpStream};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;

const LOG: &str = "This pod is simulated.\nServer listening on 0.0.0.0 port 22.\n";
/// The first byte of a frame is its channel, and channel 3 carries the exit status.
const EXIT_SUCCESS: &[u8] = b"\x03{\"metadata\":{},\"status\":\"Success\"}";

/// `pem` holds the certificate and its key.
pub async fn run(pem: PathBuf, port: u16) -> anyhow::Result<()> {
    #[expect(
        deprecated,
        reason = "ring has no post-quantum key exchange, which loopback can do without"
    )]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let config = ServerConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(
            vec![CertificateDer::from_pem_file(&pem)?],
            PrivateKeyDer::from_pem_file(&pem)?,
        )?;
    let listener = TlsListener {
        tcp: TcpListener::bind((Ipv4Addr::LOCALHOST, port)).await?,
        tls: Arc::new(config).into(),
    };
    let routes = Router::new()
        .route("/containerLogs/{*container}", get(async || LOG))
        .route("/exec/{*container}", any(exec));
    Ok(axum::serve(listener, routes).await?)
}

async fn exec(upgrade: WebSocketUpgrade) -> Response {
    upgrade.protocols(["v5.channel.k8s.io", "v4.channel.k8s.io"]).on_upgrade(async |mut socket| {
        // A client that has left needs no answer.
        socket.send(Message::binary(EXIT_SUCCESS)).await.ok();
        let done = CloseFrame { code: close_code::NORMAL, reason: "".into() };
        socket.send(Message::Close(Some(done))).await.ok();
        while let Some(Ok(_)) = socket.recv().await {}
    })
}

struct TlsListener {
    tcp: TcpListener,
    tls: TlsAcceptor,
}

impl Listener for TlsListener {
    type Io = TlsStream<TcpStream>;
    type Addr = SocketAddr;

    async fn accept(&mut self) -> (Self::Io, Self::Addr) {
        loop {
            let (stream, address) = Listener::accept(&mut self.tcp).await;
            if let Ok(stream) = self.tls.accept(stream).await {
                return (stream, address);
            }
        }
    }

    fn local_addr(&self) -> std::io::Result<SocketAddr> {
        self.tcp.local_addr()
    }
}
