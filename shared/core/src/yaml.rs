//! Reads the YAML that people write. Errors are in words for them, not for programmers.

use serde::de::DeserializeOwned;
use serde_saphyr::UserMessageFormatter;

/// The file's one document.
pub fn read<T: DeserializeOwned>(yaml: &str) -> Result<T, String> {
    serde_saphyr::from_str(yaml).map_err(for_people)
}

/// Every document of the file.
pub fn read_all<T: DeserializeOwned>(yaml: &str) -> Result<Vec<T>, String> {
    serde_saphyr::from_multiple(yaml).map_err(for_people)
}

fn for_people(error: serde_saphyr::Error) -> String {
    error.render_with_formatter(&UserMessageFormatter)
}
