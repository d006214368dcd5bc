//! Stands in for `https://github.com/NAME.keys`.

use std::net::Ipv4Addr;
use std::path::PathBuf;

use axum::Router;
use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::routing::get;
use base64::prelude::{BASE64_STANDARD, Engine};
use sha2::{Digest, Sha256};
use tokio::net::TcpListener;

/// A file `NAME.keys` in `directory` replaces the made-up key, for tests that really log in.
pub async fn run(directory: PathBuf, port: u16) -> anyhow::Result<()> {
    let routes = Router::new().route("/{file}", get(keys)).with_state(directory);
    Ok(axum::serve(TcpListener::bind((Ipv4Addr::LOCALHOST, port)).await?, routes).await?)
}

async fn keys(
    State(directory): State<PathBuf>,
    Path(file): Path<String>,
) -> Result<String, StatusCode> {
    let name = file
        .strip_suffix(".keys")
        .filter(|name| !name.contains('/'))
        .ok_or(StatusCode::NOT_FOUND)?;
    Ok(match tokio::fs::read_to_string(directory.join(&file)).await {
        Ok(keys) => keys,
        // GitHub answers 200 with an empty page for an account that has no keys.
        Err(_) if name == "nokeys" => String::new(),
        Err(_) => made_up_key(name),
    })
}

/// A well-formed public key whose private half nobody has.
fn made_up_key(name: &str) -> String {
    let blob = [b"\0\0\0\x0bssh-ed25519\0\0\0\x20".as_slice(), &Sha256::digest(name)].concat();
    format!("ssh-ed25519 {}\n", BASE64_STANDARD.encode(blob))
}
