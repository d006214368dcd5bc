//! Makes the stock client's `gpu-dev-ssh-proxy` reach our boxes, which `submit` depends on.
//!
//! That program serves only its makers' domain. One of ours under the same name would be replaced
//! by the next upgrade of gpu-dev, or be hidden by it on `PATH`. So each Python environment that
//! has the client gets a `.pth` file, which Python runs as it starts and which no installer removes.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::Result;

use super::Changes;
use crate::stock_client::PROXY;

const SCRIPT_FILE: &str = ".gpu-dev/gpuslice-proxy.py";
const HOOK_FILE: &str = "gpuslice-proxy.pth";
/// Prints the folder whose `.pth` files this Python runs, and that its user may write to.
const FIND_SITE: &str = "\
import os, site, sysconfig
own = sysconfig.get_path('purelib')
print(own if os.access(own, os.W_OK) or not site.ENABLE_USER_SITE else site.getusersitepackages())";

/// `hooked` gains the folders that are to get the hook, and loses those that have gone.
pub fn install(changes: &mut Changes, home: &Path, hooked: &mut BTreeSet<PathBuf>) -> Result<()> {
    changes.write(home.join(SCRIPT_FILE), include_str!("gpuslice-proxy.py"))?;
    hooked.retain(|folder| folder.exists());
    hooked.extend(pythons().iter().filter_map(|python| site_folder(python)));
    let hook = include_str!("gpuslice-proxy.pth");
    hooked.iter().try_for_each(|folder| changes.write(folder.join(HOOK_FILE), hook))
}

pub fn remove(changes: &mut Changes, home: &Path, hooked: &BTreeSet<PathBuf>) -> Result<()> {
    hooked.iter().try_for_each(|folder| changes.delete(folder.join(HOOK_FILE)))?;
    changes.delete(home.join(SCRIPT_FILE))
}

/// The Python of the client that `PATH` leads to, and that of our own virtual environment, where
/// the client may be installed later.
fn pythons() -> BTreeSet<PathBuf> {
    let of_client = which::which(PROXY).ok().and_then(|proxy| python_of(&proxy));
    let program = std::env::current_exe().and_then(std::fs::canonicalize).unwrap_or_default();
    let environment = program.ancestors().nth(2).filter(|root| root.join("pyvenv.cfg").exists());
    of_client.into_iter().chain(environment.map(|root| root.join("bin/python"))).collect()
}

/// Installers write the interpreter into a script's first line. Where they wrap it in a shell
/// script instead, as pyenv does and pip does for a long path, it is in the same folder.
fn python_of(script: &Path) -> Option<PathBuf> {
    let script = std::fs::canonicalize(script).ok()?;
    let text = std::fs::read_to_string(&script).ok()?;
    let named =
        text.lines().next()?.strip_prefix("#!")?.split_whitespace().next().map(Path::new)?;
    let is_python = named.file_name()?.as_encoded_bytes().starts_with(b"python");
    Some(if is_python { named.into() } else { script.with_file_name("python") })
}

fn site_folder(python: &Path) -> Option<PathBuf> {
    // From the root, so that no file in the user's folder is imported in place of Python's own.
    let mut command = Command::new(python);
    let done =
        command.args(["-c", FIND_SITE]).current_dir("/").stdin(Stdio::null()).output().ok()?;
    let folder = String::from_utf8(done.stdout).ok().filter(|_| done.status.success())?;
    Some(folder.lines().last()?.into())
}
