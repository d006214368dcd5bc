//! What one replica allows, and how much of that is in use.

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::{Arc, Mutex};
use std::time::Duration;

/// The limits of one replica. docs/gateway.md states the defaults.
#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub connections: usize,
    /// Connections that have not reached a box yet.
    pub handshakes: usize,
    /// High enough for a whole office behind one address.
    pub handshakes_per_address: usize,
    /// Connections to boxes. One SSH connection has several only if its client multiplexes.
    pub tunnels: usize,
    pub tunnels_per_connection: usize,
    /// How long a connection may be without a tunnel. A person may be checking the host key.
    pub unused: Duration,
    /// How long a connection waits for its next answer after a refusal, so that guessing names
    /// cannot load the Kubernetes API.
    pub after_refusal: Duration,
    /// How often a silent connection is probed. A load balancer forgets one after 350 seconds.
    pub keepalive: Duration,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            connections: 4096,
            handshakes: 1024,
            handshakes_per_address: 256,
            tunnels: 4096,
            tunnels_per_connection: 64,
            unused: Duration::from_secs(60),
            after_refusal: Duration::from_secs(1),
            keepalive: Duration::from_secs(60),
        }
    }
}

/// Counts the connections that have not reached a box yet.
#[derive(Clone, Default)]
pub(crate) struct Handshakes(Arc<Mutex<Counts>>);

#[derive(Default)]
struct Counts {
    total: usize,
    by_address: HashMap<IpAddr, usize>,
}

/// Counts as one handshake until it is dropped.
pub(crate) struct Handshake {
    counts: Arc<Mutex<Counts>>,
    address: IpAddr,
}

impl Handshakes {
    /// Returns `None` if one more would pass a limit.
    pub fn begin(&self, address: IpAddr, limits: &Limits) -> Option<Handshake> {
        let mut counts = self.0.lock().expect("no holder panics");
        let from_address = counts.by_address.get(&address).copied().unwrap_or(0);
        if counts.total >= limits.handshakes || from_address >= limits.handshakes_per_address {
            return None;
        }
        counts.total += 1;
        counts.by_address.insert(address, from_address + 1);
        Some(Handshake { counts: self.0.clone(), address })
    }
}

impl Drop for Handshake {
    fn drop(&mut self) {
        let mut counts = self.counts.lock().expect("no holder panics");
        counts.total -= 1;
        if let Some(count @ 2..) = counts.by_address.remove(&self.address) {
            counts.by_address.insert(self.address, count - 1);
        }
    }
}
