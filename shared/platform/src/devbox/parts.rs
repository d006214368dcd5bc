//! What a pod owns besides its Secret: Services, ResourceClaims and its group's objects.

use std::ops::RangeInclusive;

use serde_json::{Value, json};
use ssh_key::private::Ed25519Keypair;
use ssh_key::{LineEnding, PrivateKey};

use super::{MASTER_PORT, MULTINODE_LABEL, SSH_PORT, Spec};
use crate::ports::{Fault, Kind, Result};

/// Where a group's boxes get their ephemeral ports, which they open to each other.
pub const PEER_PORTS: RangeInclusive<u16> = 61000..=65535;
/// torchrun's default for its `c10d` back end.
const RENDEZVOUS_PORT: u16 = 29400;

/// An object that still lacks its labels and owner.
pub struct Part {
    pub kind: Kind,
    pub object: Value,
}

impl Part {
    pub fn new(kind: Kind, kind_name: &str, name: String, mut object: Value) -> Self {
        object["apiVersion"] = kind.api_version.into();
        object["kind"] = kind_name.into();
        object["metadata"]["name"] = name.into();
        Self { kind, object }
    }
}

/// Only for a box on the host network, which needs a port that no other box on its node has.
/// Kubernetes allots one to this Service, and the gateway reads it there.
pub fn host_port_service(spec: Spec<'_>) -> Part {
    let mut part = service(spec, format!("{}-ssh", spec.pod_name()), "ssh", SSH_PORT);
    part.object["spec"]["type"] = "NodePort".into();
    part.object["spec"]["externalTrafficPolicy"] = "Local".into();
    part
}

/// EKS's policy engine needs a Service's port to equal the container's.
fn service(spec: Spec<'_>, name: String, port_name: &str, port: u16) -> Part {
    let object = json!({ "spec": {
        "selector": spec.labels(),
        "ports": [{ "name": port_name, "port": port, "targetPort": port }],
        // The members of a group must find each other before they are ready.
        "publishNotReadyAddresses": true,
    }});
    Part::new(Kind::SERVICE, "Service", name, object)
}

pub fn headless_name(pod: &str) -> String {
    format!("{pod}-headless")
}

pub fn claim_name(spec: Spec<'_>, index: usize) -> String {
    format!("{}-gpus-{index}", spec.secret_name())
}

pub fn claims(spec: Spec<'_>, claim_specs: Vec<Value>) -> impl Iterator<Item = Part> {
    claim_specs.into_iter().enumerate().map(move |(index, claim)| {
        let object = json!({ "spec": claim });
        Part::new(Kind::RESOURCE_CLAIM, "ResourceClaim", claim_name(spec, index), object)
    })
}

/// A member's own name in DNS and, from rank 0, what the whole group shares.
pub fn of_group(spec: Spec<'_>) -> Result<Vec<Part>> {
    let Some(name) = spec.group_name() else { return Ok(Vec::new()) };
    let mut headless = service(spec, headless_name(&spec.pod_name()), "master", MASTER_PORT);
    headless.object["spec"]["clusterIP"] = "None".into();
    if spec.rank() != Some(0) {
        return Ok(vec![headless]);
    }
    let members = json!({ "matchLabels": { MULTINODE_LABEL: spec.id() } });
    let range = |protocol| json!({ "protocol": protocol, "port": PEER_PORTS.start(), "endPort": PEER_PORTS.end() });
    let single = |port| json!({ "protocol": "TCP", "port": port });
    let ports = [single(MASTER_PORT), single(RENDEZVOUS_PORT), range("TCP"), range("UDP")];
    let policy = json!({ "spec": {
        "podSelector": members,
        "policyTypes": ["Ingress", "Egress"],
        "ingress": [{ "from": [{ "podSelector": members }], "ports": ports }],
        "egress": [{ "to": [{ "podSelector": members }] }],
    }});
    let key = new_key().map_err(|error| Fault::Passing(format!("no group key: {error}")))?;
    Ok(vec![
        headless,
        Part::new(Kind::NETWORK_POLICY, "NetworkPolicy", name.clone(), policy),
        Part::new(Kind::SECRET, "Secret", name, json!({ "stringData": key })),
    ])
}

fn new_key() -> anyhow::Result<Value> {
    let mut seed = [0; 32];
    getrandom::fill(&mut seed)?;
    let key = PrivateKey::from(Ed25519Keypair::from_seed(&seed));
    Ok(json!({
        "key": key.to_openssh(LineEnding::LF)?.as_str(),
        "key.pub": key.public_key().to_openssh()? + "\n",
    }))
}
