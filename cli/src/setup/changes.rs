//! Changes to a user's files, which can be shown before they are made.

use std::fs::{self, DirBuilder};
use std::io::{self, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use serde::Serialize;
use similar::TextDiff;
use tempfile::NamedTempFile;

use crate::output::plain;

#[derive(Default, Serialize)]
pub struct Changes(Vec<Change>);

#[derive(Serialize)]
struct Change {
    path: PathBuf,
    action: Action,
    /// A unified diff, with no lines of context.
    diff: String,
    #[serde(skip)]
    content: Vec<u8>,
}

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
enum Action {
    Create,
    Change,
    Delete,
}

impl Changes {
    /// Does nothing if the file has this content already.
    pub fn write(&mut self, path: PathBuf, content: impl Into<Vec<u8>>) -> Result<()> {
        let content = content.into();
        match read(&path)? {
            None => self.push(path, Action::Create, &[], content),
            Some(old) if old != content => self.push(path, Action::Change, &old, content),
            Some(_) => {}
        }
        Ok(())
    }

    /// Does nothing if there is no such file.
    pub fn delete(&mut self, path: PathBuf) -> Result<()> {
        if let Some(old) = read(&path)? {
            self.push(path, Action::Delete, &old, Vec::new());
        }
        Ok(())
    }

    pub fn extend(&mut self, later: Self) {
        self.0.extend(later.0);
    }

    pub fn paths(&self) -> impl Iterator<Item = &Path> {
        self.0.iter().map(|change| &*change.path)
    }

    pub fn describe(&self) -> String {
        if self.0.is_empty() {
            return "Nothing to change.".into();
        }
        let mut text = String::new();
        for Change { path, action, diff, .. } in &self.0 {
            let verb = match action {
                Action::Create => "Create",
                Action::Change => "Change",
                Action::Delete => "Delete",
            };
            text += &format!("{verb} {}\n", plain(&path.to_string_lossy()));
            // Only the files that are the user's own are shown line by line.
            let is_ours = path
                .file_name()
                .is_some_and(|name| name.as_encoded_bytes().starts_with(b"gpuslice"));
            for line in diff.lines().filter(|line| !is_ours && line.starts_with(['+', '-'])) {
                text += &format!("    {}\n", plain(line).trim_end());
            }
        }
        text
    }

    /// Each file is replaced in one step, so none is ever left half written.
    pub fn apply(&self) -> Result<()> {
        for Change { path, action, content, .. } in &self.0 {
            let done = match action {
                Action::Delete => fs::remove_file(path),
                Action::Create | Action::Change => replace(path, content),
            };
            done.with_context(|| {
                format!(
                    "cannot change {}; make it and its folder writable, or make that change by \
                     hand, and run this again",
                    path.display()
                )
            })?;
        }
        Ok(())
    }

    fn push(&mut self, path: PathBuf, action: Action, old: &[u8], content: Vec<u8>) {
        let (old, new) = (String::from_utf8_lossy(old), String::from_utf8_lossy(&content));
        let diff = TextDiff::from_lines(&*old, &*new).unified_diff().context_radius(0).to_string();
        self.0.push(Change { path, action, diff, content });
    }
}

/// Returns `None` if there is no such file.
pub fn read(path: &Path) -> Result<Option<Vec<u8>>> {
    match fs::read(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        read => read.map(Some).with_context(|| format!("cannot read {}", path.display())),
    }
}

/// Keeps the file's mode, and any link that leads to it. A new file is private, as ssh requires.
fn replace(path: &Path, content: &[u8]) -> io::Result<()> {
    let target = fs::canonicalize(path).unwrap_or_else(|_| path.into());
    let folder = target.parent().unwrap_or(&target);
    DirBuilder::new().recursive(true).mode(0o700).create(folder)?;
    let mut file = NamedTempFile::new_in(folder)?;
    file.write_all(content)?;
    if let Ok(old) = fs::metadata(&target) {
        file.as_file().set_permissions(old.permissions())?;
    }
    file.as_file().sync_all()?;
    file.persist(&target)?;
    Ok(())
}
