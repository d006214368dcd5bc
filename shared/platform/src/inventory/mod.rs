//! Turns what the cluster advertises into the fleet that the planner sees.
//!
//! A node is withheld when what it says of itself disagrees, never because a label is absent.

pub mod dra;
pub mod mig;
mod plugin;
mod service;
mod usage;

use std::collections::{HashMap, HashSet};

use gpuslice_core::catalog::{Catalog, Machine};
use gpuslice_core::fleet::{self, Devices, Fleet};
use gpuslice_core::id::ReservationId;
use gpuslice_core::reslice::Sight;
use gpuslice_core::time::Timestamp;
use k8s_openapi::api::core::v1::Toleration;

use self::usage::{Tenant, Usage};
use crate::objects::{Node, Pod};

/// The label that names a node's physical type.
pub const TYPE_LABEL: &str = "GpuType";
pub const ZONE_LABEL: &str = "topology.kubernetes.io/zone";

#[derive(Clone, Debug, Default)]
pub struct Inventory {
    /// Those with [`TYPE_LABEL`].
    pub nodes: Vec<Node>,
    /// In any phase. Those of other namespaces than ours may lack labels and conditions.
    pub pods: Vec<Pod>,
    /// Empty if the cluster has no DRA.
    pub slices: Vec<dra::ResourceSlice>,
    pub claims: Vec<dra::ResourceClaim>,
}

/// Whose view of the cluster it is.
#[derive(Clone, Copy)]
pub struct Viewpoint<'a> {
    pub catalog: &'a Catalog,
    /// Where our pods are.
    pub namespace: &'a str,
    /// What our pods tolerate.
    pub tolerations: &'a [Toleration],
    /// Whether the ledger accounts for this reservation's devices on this node.
    pub is_claimed: &'a dyn Fn(&ReservationId, &str) -> bool,
    /// Whether a reservation that this ledger does not account for lives on all the same.
    pub is_kept_elsewhere: &'a dyn Fn(&ReservationId) -> bool,
}

/// What is wrong with a node's devices.
#[derive(Debug, Default)]
struct Findings {
    /// Why none of them can be trusted.
    doubt: Option<String>,
    /// Why some of them are left out.
    notes: Vec<String>,
}

impl Inventory {
    pub fn fleet(&self, machine: &Machine, viewpoint: Viewpoint<'_>) -> Fleet {
        let mut pods: HashMap<&str, Vec<&Pod>> =
            self.nodes_of(machine).map(|node| (&*node.metadata.name, Vec::new())).collect();
        if pods.is_empty() {
            return Fleet::default();
        }
        for pod in self.pods.iter().filter(|pod| usage::occupies_node(pod)) {
            if let Some(neighbours) = pods.get_mut(&*pod.spec.node_name) {
                neighbours.push(pod);
            }
        }
        let index = dra::Index::new(self);

        let mut fleet = Fleet::default();
        for node in self.nodes_of(machine) {
            let name = &*node.metadata.name;
            let listing = index.listing(node, machine).filter(|_| machine.gpus_per_node > 0);
            let usage = Usage::of(node, machine, &pods[name], &index, viewpoint);
            let mut gpus = mig::cards(node, machine);
            let mut on_demand = None;
            let (devices, findings) = if machine.gpus_per_node == 0 {
                (Devices::Slots(machine.slots), Findings::default())
            } else if let Some(listing) = listing {
                let tenant =
                    |claim: &dra::ResourceClaim| Tenant::of(&claim.metadata, name, viewpoint);
                let cards = listing.cards(&index, tenant, &mut fleet.allocated);
                gpus = gpus.max(cards.len() as u32);
                (Devices::Listed(cards), listing.findings)
            } else {
                let mut offer = plugin::Offer::read(node, machine, viewpoint.catalog);
                let stock = offer.stock(&usage);
                match offer.on_demand(node, machine, &usage) {
                    Ok(strategy) => on_demand = strategy,
                    Err(why) => offer.findings.notes.push(format!("it is not re-sliced: {why}")),
                }
                (Devices::Counted(stock), offer.findings)
            };
            fleet.nodes.push(fleet::Node {
                name: name.to_owned(),
                zone: label(node, ZONE_LABEL).unwrap_or_default().to_owned(),
                address: service::address(node),
                labels: node.metadata.labels.clone(),
                withheld: service::obstacle(node, viewpoint.tolerations)
                    .or_else(|| mig::unsettled(node))
                    .or(findings.doubt),
                notes: findings.notes,
                gpus,
                shareable: usage.shareable,
                room: usage.room,
                devices,
                max_volumes: None,
                on_demand,
            });
        }
        fleet.nodes.sort_by(|a, b| a.name.cmp(&b.name));
        fleet
    }

    /// The nodes of a fleet that are out of service, though nobody has cordoned or tainted them.
    /// Those that joined after `joined_before` may still be starting their drivers.
    pub fn broken_nodes<'a>(
        &'a self,
        fleet: &'a Fleet,
        tolerations: &'a [Toleration],
        joined_before: Timestamp,
    ) -> impl Iterator<Item = &'a fleet::Node> {
        let is_due = move |node: &&Node| {
            node.metadata.creation_timestamp.is_some_and(|at| Timestamp::from(at) < joined_before)
                && !service::is_set_apart(node, tolerations)
        };
        let due = self.nodes.iter().filter(is_due);
        due.filter_map(|node| fleet.node(&node.metadata.name)).filter(|it| it.withheld.is_some())
    }

    pub fn nodes_of<'a>(&'a self, machine: &'a Machine) -> impl Iterator<Item = &'a Node> {
        self.nodes.iter().filter(|node| label(node, TYPE_LABEL) == Some(&machine.name))
    }

    /// The nodes of which any pod or claim, ours or anyone's, holds a GPU or a slice.
    pub fn held_nodes(&self) -> HashSet<&str> {
        self.held_nodes_by(&dra::Index::new(self))
    }

    fn held_nodes_by<'a>(&'a self, index: &dra::Index<'a>) -> HashSet<&'a str> {
        let holders = self.pods.iter().filter(|pod| !pod.devices().is_empty());
        holders.map(|pod| &*pod.spec.node_name).chain(index.held_nodes()).collect()
    }

    /// How each node whose type is in the catalog is sliced.
    pub fn sights<'a>(&'a self, catalog: &Catalog) -> Vec<(&'a Node, Sight)> {
        let index = dra::Index::new(self);
        let held = self.held_nodes_by(&index);
        let sight = |node: &'a Node| {
            let machine = catalog.machine(label(node, TYPE_LABEL)?)?;
            let mut hardware = mig::hardware(node, machine);
            let (devices, findings) = match index.listing(node, machine) {
                Some(listing) => {
                    if listing.is_dynamic() {
                        hardware = Err("its DRA driver makes slices as they are claimed".into());
                    }
                    (listing.counts(), listing.findings)
                }
                None => {
                    let offer = plugin::Offer::read(node, machine, catalog);
                    (offer.counts(), offer.findings)
                }
            };
            let sight = Sight {
                pool: machine.name.clone(),
                gpus: mig::cards(node, machine),
                hardware,
                is_ready: node.is_ready(),
                is_on_demand: mig::is_on_demand(node),
                allows_reset: mig::allows_reset(node),
                is_cordoned: node.spec.unschedulable,
                is_marked: mig::is_marked(node),
                is_held: held.contains(&*node.metadata.name),
                config: label(node, mig::CONFIG_LABEL).map(String::from),
                named: mig::named_layout(node, machine),
                run: mig::run(node),
                is_paused: mig::paused_labels(node).next().is_some(),
                devices,
                doubt: findings.doubt,
            };
            Some((node, sight))
        };
        self.nodes.iter().filter_map(sight).collect()
    }
}

fn label<'a>(node: &'a Node, name: &str) -> Option<&'a str> {
    node.metadata.labels.get(name).map(String::as_str)
}
