//! The stock client's own settings.

use std::path::Path;

use anyhow::Result;
use serde_json::Value;

use super::{Changes, Record};
use crate::stock_client::{Config, config_file, read_config};

/// In `prod`, its default, the client also uses its makers' second region. It gives a name that it
/// does not know no meaning.
const ENVIRONMENT: &str = "gpuslice";

pub fn install(
    changes: &mut Changes,
    home: &Path,
    region: &str,
    record: &mut Record,
) -> Result<()> {
    let mut config = read_config(home)?;
    for (name, value) in [("region", region), ("environment", ENVIRONMENT)] {
        let old = config.insert(name.into(), value.into());
        record.client_before.entry(name).or_insert(old.unwrap_or_default());
        record.client_after.insert(name.into(), value.into());
    }
    save(changes, home, &config)
}

/// A setting that its user has changed since is left as it is.
pub fn restore(changes: &mut Changes, home: &Path, record: &Record) -> Result<()> {
    if record.client_after.is_empty() || !config_file(home).exists() {
        return Ok(());
    }
    let mut config = read_config(home)?;
    for (name, before) in &record.client_before {
        if config.get(name) == record.client_after.get(name) {
            match before {
                Value::Null => config.remove(name),
                value => config.insert(name.clone(), value.clone()),
            };
        }
    }
    if config.is_empty() { changes.delete(config_file(home)) } else { save(changes, home, &config) }
}

/// Leaves alone a file that means this already, however the client has laid it out since.
fn save(changes: &mut Changes, home: &Path, config: &Config) -> Result<()> {
    let file = config_file(home);
    let stored = std::fs::read(&file).ok().and_then(|bytes| serde_json::from_slice(&bytes).ok());
    if stored.as_ref() == Some(config) {
        return Ok(());
    }
    changes.write(file, serde_json::to_string_pretty(config)?)
}
