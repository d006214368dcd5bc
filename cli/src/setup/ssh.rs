//! The SSH entries for boxes and for the gateway, and the line that makes ssh read them.

use std::net::Ipv4Addr;
use std::path::Path;

use anyhow::{Context, Result};
use gpuslice_platform::wire::gateway::Gateway;

use super::changes::{Changes, read};

pub const ENTRIES_FILE: &str = ".gpu-dev/gpuslice-sshconfig";
const KEY_FILE: &str = ".gpu-dev/gpuslice-gateway-key";
const USERS_FILE: &str = ".ssh/config";
/// Cursor can be set to read this file instead, and the stock client then maintains both.
const CURSORS_FILE: &str = ".cursor/ssh_config";
/// The stock client takes any `Include ~/.gpu-dev/` as leave to print short commands. Without one
/// it stops to ask, with the box already running.
const INCLUDE: &str = "Include ~/.gpu-dev/gpuslice-sshconfig";
/// The gateway's name in the entries, and for its key.
pub const GATEWAY_ALIAS: &str = "gpuslice-gateway";

pub fn install(changes: &mut Changes, home: &Path, gateway: &Gateway) -> Result<()> {
    changes.write(home.join(KEY_FILE), known_host(gateway))?;
    changes.write(home.join(ENTRIES_FILE), entries(gateway, &home.join(KEY_FILE))?)?;
    for name in [USERS_FILE, CURSORS_FILE] {
        let Some(old) = read(&home.join(name))?.or((name == USERS_FILE).then(Vec::new)) else {
            continue;
        };
        changes.write(home.join(name), with_include(&old))?;
    }
    Ok(())
}

pub fn remove(changes: &mut Changes, home: &Path) -> Result<()> {
    for file in [USERS_FILE, CURSORS_FILE].map(|name| home.join(name)) {
        let Some(old) = read(&file)? else { continue };
        match without_include(&old) {
            rest if rest.is_empty() && !old.is_empty() && !file.is_symlink() => {
                changes.delete(file)?
            }
            rest => changes.write(file, rest)?,
        }
    }
    changes.delete(home.join(ENTRIES_FILE))?;
    changes.delete(home.join(KEY_FILE))
}

/// The line of a `known_hosts` file that pins the gateway's key.
pub fn known_host(gateway: &Gateway) -> String {
    format!("{GATEWAY_ALIAS} {}\n", gateway.host_key)
}

/// A path as the value of an ssh option, in which spaces separate and `%` begins a token.
pub fn quoted(path: &Path) -> Result<String> {
    let is_plain = |text: &&str| !text.contains(['"', '\\', '\n', '\r']) && !text.contains("${");
    let text = path.to_str().filter(is_plain).with_context(|| {
        format!("ssh cannot be given the path {}; set HOME to a plainer one", path.display())
    })?;
    Ok(format!("\"{}\"", text.replace('%', "%%")))
}

fn entries(gateway: &Gateway, key_file: &Path) -> Result<String> {
    let (host, port, key_file) =
        (gateway.address.host(), gateway.address.port(), quoted(key_file)?);
    // A row's command has the gateway's real name. A sandbox's is this machine's, and not ours to take.
    let is_local = host.parse().is_ok_and(|address: Ipv4Addr| address.is_loopback());
    let names = if is_local { GATEWAY_ALIAS.into() } else { format!("{GATEWAY_ALIAS} {host}") };
    Ok(format!(
        "# `gpuslice setup` writes this file, and `gpuslice setup --undo` removes it.
# To add options, write an entry of your own in ~/.ssh/config.

Host gpu-dev-???????? gpu-dev-????????-? gpu-dev-????????-??
    HostName %h
    User dev
    ProxyJump {GATEWAY_ALIAS}
    StrictHostKeyChecking accept-new
    ServerAliveInterval 60
    # Copies are slower with ssh's first choice, ChaCha20.
    Ciphers aes128-gcm@openssh.com,aes256-gcm@openssh.com

Host {names}
    HostName {host}
    Port {port}
    HostKeyAlias {GATEWAY_ALIAS}
    UserKnownHostsFile {key_file}
    StrictHostKeyChecking yes
    CheckHostIP no
    ConnectTimeout 10
    ConnectionAttempts 3
    LogLevel INFO
"
    ))
}

fn lines(config: &[u8]) -> impl Iterator<Item = &[u8]> {
    config.split_inclusive(|byte| *byte == b'\n')
}

fn is_include(line: &[u8]) -> bool {
    line.trim_ascii() == INCLUDE.as_bytes()
}

/// ssh takes the first value that it finds for an option, and a line below a `Host` belongs to that
/// host, so ours must come before anything but comments. All other bytes stay as they are.
fn with_include(config: &[u8]) -> Vec<u8> {
    let is_remark = |line: &&[u8]| matches!(line.trim_ascii(), [] | [b'#', ..]);
    if lines(config).find(|line| !is_remark(line)).is_some_and(is_include) {
        return config.into();
    }
    let is_crlf = lines(config).next().is_some_and(|line| line.ends_with(b"\r\n"));
    let ending: &[u8] = if is_crlf { b"\r\n" } else { b"\n" };
    [INCLUDE.as_bytes(), ending, &without_include(config)].concat()
}

fn without_include(config: &[u8]) -> Vec<u8> {
    lines(config).filter(|line| !is_include(line)).flatten().copied().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_include_is_added_once_and_taken_out_to_the_byte() {
        let configs: [&[u8]; 5] = [
            b"",
            b"Host work\n  User me",
            b"# mine\r\n\r\nHost *\r\n  ForwardAgent no\r\n",
            b"# caf\xe9\n",
            b"Include ~/.gpu-dev/*-sshconfig\n",
        ];
        for config in configs {
            let added = with_include(config);

            assert!(added.starts_with(INCLUDE.as_bytes()) && added.ends_with(config));
            assert_eq!(with_include(&added), added);
            assert_eq!(without_include(&added), config);
        }
    }

    #[test]
    fn an_include_that_has_slipped_below_a_host_moves_back_up() {
        let slipped = format!("Host work\n{INCLUDE}\n");

        assert_eq!(with_include(slipped.as_bytes()), format!("{INCLUDE}\nHost work\n").as_bytes());
    }
}
