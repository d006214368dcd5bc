//! `gpuslice catalog check`: reads a catalog as the functions would.

use std::path::PathBuf;

use gpuslice_platform::settings::Settings;
use serde::Serialize;

use crate::output::{Output, cell, figure, table};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Validate a catalog, and list its SKUs
    Check {
        /// [default: $GPUSLICE_CATALOG, or else the built-in catalog]
        file: Option<PathBuf>,
    },
}

#[derive(Serialize)]
struct Entry<'a> {
    sku: &'a str,
    pool: &'a str,
    instance_type: &'a str,
    device: String,
    most_per_node: u32,
    gpu_equivalent: f64,
}

pub fn run(Command::Check { file }: Command, output: Output) -> anyhow::Result<()> {
    let settings = match file {
        Some(file) => Settings { catalog: Some(file), ..Settings::default() },
        None => Settings::from_env()?,
    };
    let catalog = settings.load_catalog()?;
    let entries: Vec<_> = (catalog.skus().iter())
        .map(|sku| Entry {
            sku: &sku.name,
            pool: &sku.machine.name,
            instance_type: &sku.machine.instance_type,
            device: sku.kind.to_string(),
            most_per_node: sku.capacity_per_node,
            gpu_equivalent: sku.gpu_equivalent(),
        })
        .collect();
    Ok(output.show(&entries, |entries| {
        let mut list = table(&["SKU", "POOL", "INSTANCE", "DEVICE", "MOST PER NODE", "GPUS EACH"]);
        list.add_rows(entries.iter().map(|entry| {
            [
                cell(entry.sku),
                cell(entry.pool),
                cell(entry.instance_type),
                cell(&entry.device),
                figure(entry.most_per_node),
                figure(format!("{:.3}", entry.gpu_equivalent)),
            ]
        }));
        format!("{}\n\nThe catalog is valid.", list.trim_fmt())
    })?)
}
