//! Finds a box from its `fqdn`, on a user's own machine, as the stock client would find its row.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use gpuslice_core::id::ReservationId;
use serde::Deserialize;
use serde_json::Value;

use crate::aws::Aws;
use crate::aws::tables::Dynamo;
use crate::ports::{Item, Table, Tables};
use crate::settings::{Settings, read_text};

/// What the stock client uses if it can, and its region if none is set.
const CLIENT_PROFILE: &str = "gpu-dev";
const CLIENT_REGION: &str = "us-east-2";

#[derive(Default, Deserialize)]
struct ClientConfig {
    region: Option<String>,
}

/// The host and port of the box's sshd.
pub async fn locate(fqdn: &str) -> Result<(String, u16)> {
    let id = reservation_in(fqdn)?;
    let settings = Settings::from_env()?;
    let regions = regions()?;
    for region in &regions {
        let tables = Dynamo::new(&sign_in(region).await, &settings);
        let row = tables.get(Table::Reservations.key(id.as_str())).await;
        match row {
            Ok(Some(row)) => return address_in(&id, &row),
            Err(fault) if Some(region) == regions.last() => {
                bail!(
                    "cannot read reservations in {region}; check that `gpu-dev list` works: {fault}"
                )
            }
            Ok(None) | Err(_) => {}
        }
    }
    bail!("there is no reservation {id} in {}; see `gpu-dev list`", regions.join(" or "))
}

fn reservation_in(fqdn: &str) -> Result<ReservationId> {
    let label = fqdn.split('.').next().unwrap_or_default().to_ascii_lowercase();
    label.parse().ok().with_context(|| {
        format!(
            "'{fqdn}' does not start with a reservation ID. If it is an address, the operator has \
             not set GPUSLICE_FQDN_DOMAIN: delete the box's file in ~/.gpu-dev and use the SSH \
             command that `gpu-dev show` prints"
        )
    })
}

/// Newer clients put the environment first and older ones ignore it, so both are tried.
fn regions() -> Result<Vec<String>> {
    let variable = |name| std::env::var(name).ok().filter(|value| !value.is_empty());
    let file = std::env::home_dir().map(|home| home.join(".config/gpu-dev/config.json"));
    let config = file.filter(|file| file.exists()).map(|file| read_config(&file)).transpose()?;
    let configured = config.unwrap_or_default().region.unwrap_or_else(|| CLIENT_REGION.into());
    let exported = variable("AWS_REGION").or_else(|| variable("AWS_DEFAULT_REGION"));
    Ok(exported.filter(|region| *region != configured).into_iter().chain([configured]).collect())
}

fn read_config(file: &Path) -> Result<ClientConfig> {
    serde_json::from_str(&read_text(file)?).with_context(|| format!("bad {}", file.display()))
}

async fn sign_in(region: &str) -> Aws {
    let mut loader = aws_config::from_env().region(aws_config::Region::new(region.to_owned()));
    let (files, variables, paths) = Default::default();
    let profiles = aws_config::profile::load(&files, &variables, &paths, None).await;
    if profiles.is_ok_and(|profiles| profiles.get_profile(CLIENT_PROFILE).is_some()) {
        loader = loader.profile_name(CLIENT_PROFILE);
    }
    Aws::load_with(loader).await
}

fn address_in(id: &ReservationId, row: &Item) -> Result<(String, u16)> {
    let text = |name| row.get(name).and_then(Value::as_str);
    let (short, status) = (id.short(), text("status").unwrap_or("unknown"));
    // An ended reservation's port may be somebody else's by now.
    ensure!(
        status == "active",
        "reservation {short} is {status}, not active; see `gpu-dev show {short}`"
    );
    let port = row.get("ssh_port").and_then(Value::as_u64).and_then(|port| port.try_into().ok());
    let address = text("node_ip").map(String::from).zip(port);
    address
        .with_context(|| format!("reservation {short} has no address: gpuslice did not start it"))
}
