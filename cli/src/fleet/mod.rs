//! `gpuslice fleet`: every node and device, who holds each, and why anything is withheld.

mod draw;
mod survey;

use anyhow::{Result, ensure};
use gpuslice_core::id::ReservationId;
use gpuslice_platform::inventory::TYPE_LABEL;
use serde::Serialize;

use crate::connect::Deployment;
use crate::maintenance::closures;
use crate::output::{Moment, Output};

#[derive(clap::Args)]
pub struct Args {
    /// Only the pool of this SKU
    sku: Option<String>,
    /// Only nodes whose name has this text in it
    #[arg(long)]
    node: Option<String>,
    /// Only nodes on which this user holds something
    #[arg(long)]
    user: Option<String>,
    /// A row for every node, however many there are
    #[arg(long)]
    all: bool,
}

#[derive(Serialize)]
struct Report {
    pools: Vec<Pool>,
    /// Nodes whose type is not in the catalog.
    uncatalogued: Vec<Stranger>,
}

#[derive(Serialize)]
struct Stranger {
    node: String,
    gpu_type: String,
}

#[derive(Serialize)]
struct Pool {
    name: String,
    /// Of the whole pool, whichever nodes are shown.
    skus: Vec<Supply>,
    nodes: Vec<Node>,
}

/// As `gpu-dev avail` would have it.
#[derive(Serialize)]
struct Supply {
    sku: String,
    total: u32,
    free: u32,
    by_reslicing: u32,
    max_reservable: u32,
    waiting: usize,
    maintenance: Option<String>,
}

#[derive(Default, Serialize)]
struct Node {
    name: String,
    zone: String,
    /// Why nothing may start here.
    withheld: Option<String>,
    notes: Vec<String>,
    devices: Vec<Strip>,
    holders: Vec<Holder>,
}

/// The devices of one kind or, under DRA, the memory slices of one card.
#[derive(Serialize)]
struct Strip {
    kind: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    card: Option<String>,
    units: Vec<Unit>,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
enum Unit {
    Free,
    Withheld,
    /// Held by a pod or claim that is not ours.
    Foreign,
    /// Held by a pod of ours that the sweep is about to remove.
    Leaving,
    /// By this entry of the node's holders.
    #[serde(untagged)]
    Held(usize),
}

#[derive(Serialize)]
struct Holder {
    reservation_id: ReservationId,
    user: String,
    name: Option<String>,
    sku: String,
    device: String,
    count: u32,
    state: &'static str,
    until: Option<Moment>,
}

pub async fn run(args: Args, deployment: &Deployment, output: Output) -> Result<()> {
    let (ledgers, closures, inventory) = futures::try_join!(
        deployment.ledgers(args.sku.as_deref()),
        async { Ok(closures(deployment).await?) },
        async { Ok(deployment.outside.cluster.inventory().await?) },
    )?;
    let mut pools = Vec::new();
    for (machine, ledger) in &ledgers {
        pools.push(survey::pool(deployment, machine, ledger, &inventory, &closures).await);
    }
    let is_shown = |node: &Node| {
        let has = |user: &String| node.holders.iter().any(|holder| holder.user == *user);
        args.node.as_ref().is_none_or(|part| node.name.contains(part))
            && args.user.as_ref().is_none_or(has)
    };
    let is_narrowed = args.node.is_some() || args.user.is_some();
    pools.retain_mut(|pool| {
        pool.nodes.retain(is_shown);
        let is_notable = |supply: &Supply| supply.waiting > 0 || supply.maintenance.is_some();
        !pool.nodes.is_empty()
            || !is_narrowed && (args.sku.is_some() || pool.skus.iter().any(is_notable))
    });
    ensure!(!pools.is_empty() || !is_narrowed, "no node matches");

    let strangers = inventory.nodes.iter().filter(|_| !is_narrowed && args.sku.is_none());
    let strangers = strangers.filter_map(|node| {
        let gpu_type = node.metadata.labels.get(TYPE_LABEL)?;
        let stranger = || Stranger { node: node.metadata.name.clone(), gpu_type: gpu_type.clone() };
        deployment.catalog.machine(gpu_type).is_none().then(stranger)
    });
    let report = Report { pools, uncatalogued: strangers.collect() };
    Ok(output.show(&report, |report| draw::report(report, args.all, deployment.now()))?)
}
