//! `gpuslice maintenance`: refuses new requests for a SKU. What runs or waits is left alone.

use anyhow::Result;
use gpuslice_control::availability::pass_on_maintenance;
use gpuslice_platform::ports::{Result as Reached, Table};
use gpuslice_platform::wire::availability::{Row, set_maintenance};
use serde::Serialize;

use crate::connect::Deployment;
use crate::output::{Color, Output, cell, table};

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    switch: Option<Switch>,
}

#[derive(clap::Subcommand)]
enum Switch {
    /// Refuse new requests for a SKU; a physical type includes its slices
    On {
        sku: String,
        /// What users are told
        #[arg(long, short, value_parser = clap::builder::NonEmptyStringValueParser::new())]
        reason: String,
    },
    /// Take requests for a SKU again
    Off { sku: String },
}

#[derive(Serialize)]
pub struct Closure {
    pub sku: String,
    pub reason: String,
}

pub async fn run(args: Args, deployment: &Deployment, output: Output) -> Result<()> {
    if let Some(switch) = &args.switch {
        let (sku, reason) = match switch {
            Switch::On { sku, reason } => (sku, Some(reason.as_str())),
            Switch::Off { sku } => (sku, None),
        };
        let write = set_maintenance(&deployment.sku(sku)?.name, reason);
        deployment.outside.tables.write(vec![write]).await?;
        pass_on_maintenance(deployment, &rows(deployment).await?).await?;
    }
    Ok(output.show(&closures(deployment).await?, |closures| {
        if closures.is_empty() {
            return "Nothing is under maintenance.".into();
        }
        let mut list = table(&["UNDER MAINTENANCE", "REASON"]);
        for Closure { sku, reason } in closures {
            list.add_row([cell(sku).fg(Color::Yellow), cell(reason)]);
        }
        list.trim_fmt()
    })?)
}

/// Every SKU that takes no requests, in the catalog's order.
pub async fn closures(deployment: &Deployment) -> Reached<Vec<Closure>> {
    let rows = rows(deployment).await?;
    let reason = |name: &str| rows.iter().find(|row| row.sku() == name)?.maintenance();
    let closures = deployment.catalog.skus().iter().filter_map(|sku| {
        let pool = &sku.machine.name;
        let of_pool = || reason(pool).map(|reason| format!("{reason} (set on {pool})"));
        Some(Closure { sku: sku.name.clone(), reason: reason(&sku.name).or_else(of_pool)? })
    });
    Ok(closures.collect())
}

async fn rows(deployment: &Deployment) -> Reached<Vec<Row>> {
    Ok(deployment.outside.tables.scan(Table::Availability).await?.into_iter().map(Row).collect())
}
