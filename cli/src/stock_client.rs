//! Where the stock `gpu-dev` client keeps its settings, and how it signs in.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use gpuslice_platform::settings::read_text;
use serde_json::{Map, Value};

/// The AWS profile that the client uses, if there is one of this name.
pub const PROFILE: &str = "gpu-dev";
pub const DEFAULT_REGION: &str = "us-east-2";
/// The program through which `submit` connects.
pub const PROXY: &str = "gpu-dev-ssh-proxy";
/// The client merges these into its configuration, but only if it has none yet.
const LEGACY_FILES: [&str; 2] = [".gpu-dev-config", ".gpu-dev-environment.json"];

pub type Config = Map<String, Value>;

pub fn home() -> Result<PathBuf> {
    std::env::home_dir().context("your home directory is unknown; set HOME")
}

pub fn config_file(home: &Path) -> PathBuf {
    home.join(".config/gpu-dev/config.json")
}

/// The settings that the client would use. They are empty if it has never run.
pub fn read_config(home: &Path) -> Result<Config> {
    let files = match config_file(home) {
        file if file.exists() => vec![file],
        _ => LEGACY_FILES.iter().map(|name| home.join(name)).filter(|file| file.exists()).collect(),
    };
    let mut config = Config::new();
    for file in files {
        let settings: Config = serde_json::from_str(&read_text(&file)?).with_context(|| {
            format!("{} is not a JSON object; mend it or delete it", file.display())
        })?;
        config.extend(settings);
    }
    Ok(config)
}

/// One of the client's settings, unless it is missing or empty.
pub fn setting(name: &str) -> Result<Option<String>> {
    let config = read_config(&home()?)?;
    Ok(config.get(name).and_then(Value::as_str).filter(|text| !text.is_empty()).map(String::from))
}

/// The region in the environment, which the client puts before its own setting.
pub fn exported_region() -> Option<String> {
    let variable = |name| std::env::var(name).ok().filter(|value| !value.is_empty());
    variable("AWS_REGION").or_else(|| variable("AWS_DEFAULT_REGION"))
}
