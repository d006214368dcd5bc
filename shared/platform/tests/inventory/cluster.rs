//! Builds an inventory from the JSON that an API server would send.

use std::collections::BTreeMap;

use gpuslice_core::catalog::Catalog;
use gpuslice_core::fleet::{Fleet, Node};
use gpuslice_platform::inventory::{Inventory, Viewpoint};
use gpuslice_platform::objects::parse_object;
use serde_json::{Value, json};

pub const GPU: &str = "nvidia.com/gpu";
/// The one reservation that the ledger accounts for.
pub const CLAIMED: &str = "aaaaaaaa";
pub const UNCLAIMED: &str = "bbbbbbbb";
/// Another pool's ledger has it, or its entry is set aside.
pub const KEPT_ELSEWHERE: &str = "cccccccc";

pub type Pairs<'a> = &'a [(&'a str, &'a str)];

pub struct Cluster {
    pub inventory: Inventory,
    pub catalog: Catalog,
}

pub fn map(pairs: Pairs<'_>) -> Value {
    json!(pairs.iter().copied().collect::<BTreeMap<_, _>>())
}

/// A Ready node named `node`, with 100 CPUs and 1000 GiB.
pub fn node(pool: &str, labels: Pairs<'_>, resources: Pairs<'_>) -> Value {
    let basics = [("cpu", "100"), ("memory", "1000Gi"), ("pods", "110")];
    let resources = map(&[&basics, resources].concat());
    json!({
        "metadata": { "name": "node", "labels": map(&[&[("GpuType", pool)], labels].concat()) },
        "status": {
            "capacity": resources,
            "allocatable": resources,
            "conditions": [{ "type": "Ready", "status": "True" }],
        },
    })
}

pub fn container(requests: Pairs<'_>) -> Value {
    json!({ "resources": { "requests": map(requests) } })
}

pub fn pod(requests: Pairs<'_>) -> Value {
    json!({
        "metadata": { "namespace": "ci" },
        "spec": { "nodeName": "node", "containers": [container(requests)] },
        "status": { "phase": "Running" },
    })
}

pub fn with(mut object: Value, pointer: &str, value: Value) -> Value {
    *pointer.split('/').fold(&mut object, |object, key| &mut object[key]) = value;
    object
}

pub fn ours(reservation: &str, object: Value) -> Value {
    let labels = json!({ "gpuslice/reservation": reservation });
    with(object, "metadata", json!({ "namespace": "gpu-dev", "labels": labels }))
}

impl Cluster {
    pub fn of(node: Value) -> Self {
        let inventory =
            Inventory { nodes: vec![parse_object(&node).unwrap()], ..Inventory::default() };
        Self { inventory, catalog: Catalog::builtin() }
    }

    pub fn pod(mut self, pod: Value) -> Self {
        self.inventory.pods.push(parse_object(&pod).unwrap());
        self
    }

    pub fn slice(mut self, slice: Value) -> Self {
        self.inventory.slices.push(parse_object(&slice).unwrap());
        self
    }

    pub fn claim(mut self, claim: Value) -> Self {
        self.inventory.claims.push(parse_object(&claim).unwrap());
        self
    }

    pub fn fleet(&self) -> Fleet {
        let tolerations = json!([
            { "key": GPU, "operator": "Exists", "effect": "NoSchedule" },
            { "key": "team", "value": "ml" },
            { "key": "brief", "operator": "Exists", "tolerationSeconds": 60 },
        ]);
        let viewpoint = Viewpoint {
            catalog: &self.catalog,
            namespace: "gpu-dev",
            tolerations: &parse_object::<Vec<_>>(&tolerations).unwrap(),
            is_claimed: &|id, node| id.as_str() == CLAIMED && node == "node",
            is_kept_elsewhere: &|id| id.as_str() == KEPT_ELSEWHERE,
        };
        let pool = &self.inventory.nodes[0].metadata.labels["GpuType"];
        self.inventory.fleet(self.catalog.machine(pool).unwrap(), viewpoint)
    }

    pub fn node(&self) -> Node {
        self.fleet().nodes.remove(0)
    }

    #[track_caller]
    pub fn assert_withheld(&self, cause: &str) {
        let reason = self.node().withheld.expect("the node is withheld");
        assert!(reason.contains(cause), "{reason}");
    }

    #[track_caller]
    pub fn assert_noted(&self, cause: &str) {
        let notes = self.node().notes;
        assert!(notes.iter().any(|note| note.contains(cause)), "{notes:?}");
    }
}
