//! The ledger table. docs/ledger.md describes its items.

pub mod directory;
pub mod inbox;
pub mod lease;
mod pool;

pub use pool::{Part, Record, Snapshot, Store};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::item;
use crate::ports::{Fault, Item, Key, Result, Table};

/// Of every item that has a `body`. A release reads all formats up to its own.
pub const FORMAT: u64 = 1;

pub fn key(scope: impl Into<String>, item: impl Into<String>) -> Key {
    Table::Ledger.key(scope).and(item)
}

/// An item that holds `body` as JSON text: DynamoDB has no need to look inside.
pub fn encode(body: &impl Serialize) -> Item {
    item! { "format": FORMAT, "body": serde_json::to_string(body).expect("ledger types have string keys") }
}

pub fn decode<T: DeserializeOwned>(item: &Item) -> Result<T> {
    let place = || format!("ledger item {} / {}", text_of(item, "scope"), text_of(item, "item"));
    match number_of(item, "format") {
        FORMAT => serde_json::from_str(text_of(item, "body")).map_err(|error| {
            Fault::Refused(format!("{} is unreadable ({error}); restore it from a backup", place()))
        }),
        other => Err(Fault::Refused(format!(
            "{} has format {other}, and this release reads format {FORMAT}; deploy the release that wrote it",
            place()
        ))),
    }
}

fn text_of<'a>(item: &'a Item, name: &str) -> &'a str {
    item.get(name).and_then(Value::as_str).unwrap_or_default()
}

fn number_of(item: &Item, name: &str) -> u64 {
    item.get(name).and_then(Value::as_u64).unwrap_or_default()
}
