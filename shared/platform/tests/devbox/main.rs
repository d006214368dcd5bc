//! The objects of a dev box, made against a cluster in memory.

mod cluster;
mod overlay;
mod pod;
mod steps;

use futures::FutureExt;
use gpuslice_core::id::ReservationId;
use gpuslice_core::plan::Placement;
use gpuslice_core::reservation::{Membership, Ports, Reservation};
use gpuslice_platform::devbox::{Spec, Template};
use gpuslice_platform::ports::Result;
use gpuslice_platform::settings::Settings;
use serde_json::{Value, from_value, json};

use self::cluster::Namespace;

const ID: &str = "aaaaaaaa-1";
const POD: &str = "pods/gpu-dev-aaaaaaaa";
const SECRET: &str = "secrets/gpu-dev-aaaaaaaa-1-1";
const SSH: &str = "services/gpu-dev-aaaaaaaa-ssh";

/// Two H100s for ada, unless a test says otherwise.
#[derive(Clone)]
struct Case {
    settings: Settings,
    overlay: Option<String>,
    reservation: Reservation,
    placement: Placement,
    keys: Vec<String>,
    peers: Vec<ReservationId>,
}

impl Case {
    fn new() -> Self {
        let ask = json!({ "sku": "h100", "count": 2, "nodes": 1, "duration": [7200, 0] });
        let request = json!({
            "id": ID, "user": "ada", "github_user": "ada-gh", "arrived": 0, "recorded": 0,
            "ask": ask, "options": {}, "client": {},
        });
        let placement = json!({
            "node": "gpu-1", "zone": "a", "address": "192.0.2.1", "kind": "gpu", "count": 2,
            "grant": { "resource": "nvidia.com/gpu" },
            "requests": { "cpu_millis": 43_000, "memory_mib": 460_000 },
            "cpu_limit_millis": 72_500, "memory_limit_mib": 500_000, "whole_node": false,
        });
        Self {
            settings: Settings { image: Some("default:1".into()), ..Settings::default() },
            overlay: None,
            reservation: Reservation {
                attempt: 1,
                ..Reservation::queued(from_value(request).unwrap())
            },
            placement: from_value(placement).unwrap(),
            keys: vec!["ssh-ed25519 ADA".into()],
            peers: Vec::new(),
        }
    }

    fn with(mut self, change: impl FnOnce(&mut Self)) -> Self {
        change(&mut self);
        self
    }

    fn in_group(self) -> Self {
        self.with(|case| case.peers = [ID, "bbbbbbbb-1"].map(|id| id.parse().unwrap()).into())
    }

    /// This member of that group, as its request is recorded.
    fn member(rank: u32) -> Self {
        Self::new().in_group().with(|case| {
            let mut request = case.reservation.request.clone();
            request.id = case.peers[rank as usize].clone();
            request.group = Some(Membership { id: "cccccccc-1".parse().unwrap(), rank });
            case.reservation = Reservation { attempt: 1, ..Reservation::queued(request) };
            case.reservation.dev_box.ranked_pods = true;
        })
    }

    fn template(&self) -> Template {
        Template::new(&self.settings, self.overlay.as_deref()).unwrap()
    }

    fn spec(&self) -> Spec<'_> {
        Spec {
            keys: &self.keys,
            home_claim: Some("disk-1"),
            ..Spec::of(&self.reservation, &self.placement, &self.peers)
        }
    }

    fn provision(&self, cluster: &Namespace) -> Result<Ports> {
        self.template()
            .provision(cluster, self.spec())
            .now_or_never()
            .unwrap()
            .map(|(_, ports)| ports)
    }

    fn update(&self, cluster: &Namespace) -> Result<Option<u16>> {
        self.template().update(cluster, self.spec(), 22).now_or_never().unwrap()
    }

    fn made(&self) -> Namespace {
        let cluster = Namespace::default();
        self.provision(&cluster).unwrap();
        cluster
    }

    fn container(&self) -> Value {
        self.made().at(POD)["spec"]["containers"][0].take()
    }
}

/// The entry of a Kubernetes list that has this name, or null.
fn named<'a>(list: &'a Value, name: &str) -> &'a Value {
    list.as_array().unwrap().iter().find(|entry| entry["name"] == name).unwrap_or(&Value::Null)
}
