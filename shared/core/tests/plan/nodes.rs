//! Nodes of each sort, with only the facts that a test needs to state.

use gpuslice_core::catalog::DeviceKind;
use gpuslice_core::fleet::{Card, Compute, Device, Devices, Node, Stock, Strategy};
use gpuslice_core::geometry::{Footprint, GpuModel, footprint};

pub const G1: &str = "1g.10gb";
pub const G2: &str = "2g.20gb";
pub const G3: &str = "3g.40gb";
pub const GPU: &str = "";

pub fn h100() -> &'static GpuModel {
    GpuModel::named("h100-80gb").unwrap()
}

pub fn kind(profile: &str) -> DeviceKind {
    if profile == GPU { DeviceKind::Gpu } else { DeviceKind::Slice(profile.into()) }
}

pub fn node(name: &str, devices: Devices) -> Node {
    let compute = Compute {
        cpu_millis: 190_000,
        memory_mib: 2_000_000,
        pods: 100,
        efa_cards: 32,
        hugepages_mib: 10_000,
        scratch_mib: 800_000,
    };
    Node {
        name: name.into(),
        zone: "a".into(),
        address: None,
        labels: [("host".into(), name.into())].into(),
        withheld: None,
        notes: Vec::new(),
        gpus: 8,
        shareable: compute,
        room: compute,
        devices,
        max_volumes: None,
        on_demand: None,
    }
}

pub fn counted(name: &str, counts: &[(&str, u32)]) -> Node {
    let stock = |&(profile, usable): &(&str, u32)| Stock {
        resource: kind(profile).resource(Strategy::Mixed),
        kind: kind(profile),
        usable,
        foreign: 0,
        leaving: 0,
    };
    node(name, Devices::Counted(counts.iter().map(stock).collect()))
}

pub fn whole(name: &str) -> Node {
    counted(name, &[(GPU, 8)])
}

pub fn balanced(name: &str) -> Node {
    counted(name, &[(G1, 16), (G2, 8), (G3, 8)])
}

pub fn on_demand(node: Node) -> Node {
    Node { on_demand: Some(Strategy::Mixed), ..node }
}

pub fn in_zone(zone: &str, node: Node) -> Node {
    Node { zone: zone.into(), ..node }
}

/// Changes a device-plugin node's first stock.
pub fn with_stock(mut node: Node, change: impl FnOnce(&mut Stock)) -> Node {
    let Devices::Counted(stock) = &mut node.devices else { panic!("not a device-plugin node") };
    change(&mut stock[0]);
    node
}

/// A DRA node, with its cards named `<name>/<index>`.
pub fn listed(name: &str, cards: impl IntoIterator<Item = Card>) -> Node {
    let named = |(index, card)| Card { uuid: format!("{name}/{index}"), ..card };
    node(name, Devices::Listed(cards.into_iter().enumerate().map(named).collect()))
}

/// A card with these slices, each at its start.
pub fn sliced_card(slices: &[(&str, u32)], foreign: Footprint) -> Card {
    let device = |&(profile, start): &(&str, u32)| Device {
        kind: kind(profile),
        uuid: Some(format!("MIG-{start}")),
        footprint: footprint(start, h100().profile(profile).unwrap().memory_slices()),
    };
    Card { uuid: String::new(), devices: slices.iter().map(device).collect(), foreign, leaving: 0 }
}

pub fn balanced_card() -> Card {
    sliced_card(&[(G1, 0), (G1, 1), (G2, 2), (G3, 4)], 0)
}

pub fn partitionable_card(foreign: Footprint) -> Card {
    let gpu = Device { kind: kind(GPU), uuid: Some("GPU".into()), footprint: h100().whole() };
    let slices = h100().profiles.iter().flat_map(|profile| {
        let kind = kind(&profile.name);
        profile.placements.iter().map(move |&footprint| Device {
            kind: kind.clone(),
            uuid: None,
            footprint,
        })
    });
    Card {
        uuid: String::new(),
        devices: [gpu].into_iter().chain(slices).collect(),
        foreign,
        leaving: 0,
    }
}

pub fn partitionable(name: &str, cards: usize) -> Node {
    listed(name, vec![partitionable_card(0); cards])
}
