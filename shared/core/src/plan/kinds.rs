//! Numbers the kinds of device in a pool, so that a node's state is a small array.

use std::array;

use crate::catalog::{Catalog, DeviceKind, Machine};
use crate::geometry::Profile;

/// More than any model has profiles, and as many as a node can have cards.
pub const LANES: usize = 16;
/// The lane of whole GPUs, or of slots in a CPU pool. Profiles follow, smallest first.
pub const WHOLE: usize = 0;

/// A number for each kind of device, or for each card.
pub type Lanes = [u16; LANES];

pub struct Kinds {
    profiles: &'static [Profile],
    /// In compute slices.
    pub sizes: Lanes,
    /// The lanes that have a SKU, in order.
    pub sold: Vec<usize>,
    /// For each lane, itself and then those that can stand in for it, smallest first.
    servers: [Vec<usize>; LANES],
}

impl Kinds {
    pub fn of(catalog: &Catalog, machine: &Machine) -> Self {
        let profiles = machine.model.map_or(&[][..], |model| &model.profiles);
        let profile = |lane: usize| profiles.get(lane.checked_sub(1)?);
        let whole = machine.model.map_or(1, |model| model.compute_slices);
        let sizes =
            array::from_fn(|lane| narrow(profile(lane).map_or(whole, |p| p.compute_slices)));
        let servers = array::from_fn(|lane| match profile(lane) {
            None => vec![lane],
            Some(asked) => (lane..=profiles.len())
                .filter(|&other| other == lane || stands_in(&profiles[other - 1], asked))
                .chain([WHOLE])
                .collect(),
        });
        let mut kinds = Self { profiles, sizes, servers, sold: Vec::new() };
        let is_sold = |&lane: &usize| {
            catalog.skus_of(&machine.name).any(|sku| kinds.lane(&sku.kind) == Some(lane))
        };
        kinds.sold = (0..=profiles.len()).filter(is_sold).collect();
        kinds
    }

    pub fn lane(&self, kind: &DeviceKind) -> Option<usize> {
        match kind {
            DeviceKind::Gpu | DeviceKind::Slot => Some(WHOLE),
            DeviceKind::Slice(name) => {
                self.profiles.iter().position(|profile| profile.name == *name).map(|at| at + 1)
            }
        }
    }

    /// As [`Self::lane`], among the kinds that have a SKU.
    pub fn sold_lane(&self, kind: &DeviceKind) -> Option<usize> {
        let DeviceKind::Slice(name) = kind else { return Some(WHOLE) };
        self.sold.iter().copied().find(|&lane| self.profile(lane).is_some_and(|p| p.name == *name))
    }

    pub fn profile(&self, lane: usize) -> Option<&'static Profile> {
        self.profiles.get(lane.checked_sub(1)?)
    }

    /// The kind of GPU or slice in a lane.
    pub fn kind(&self, lane: usize) -> DeviceKind {
        self.profile(lane).map_or(DeviceKind::Gpu, |p| DeviceKind::Slice(p.name.clone()))
    }

    pub fn servers(&self, lane: usize) -> &[usize] {
        &self.servers[lane]
    }

    pub fn tally<'k>(&self, counts: impl IntoIterator<Item = (&'k DeviceKind, u32)>) -> Lanes {
        let mut lanes = Lanes::default();
        for (kind, count) in counts {
            if let Some(lane) = self.lane(kind) {
                lanes[lane] = lanes[lane].saturating_add(narrow(count));
            }
        }
        lanes
    }
}

/// Variants such as `+me` and `-me` differ in their engines, so only a whole GPU replaces one.
fn stands_in(offered: &Profile, asked: &Profile) -> bool {
    let plain = |profile: &Profile| !profile.name.contains(['+', '-']);
    plain(offered)
        && plain(asked)
        && offered.compute_slices >= asked.compute_slices
        && offered.memory_slices() >= asked.memory_slices()
}

pub fn narrow(count: impl TryInto<u16>) -> u16 {
    count.try_into().unwrap_or(u16::MAX)
}

pub fn only(lane: usize, count: u16) -> Lanes {
    array::from_fn(|other| if other == lane { count } else { 0 })
}

pub fn total<'l>(cards: impl IntoIterator<Item = &'l Lanes>) -> Lanes {
    let add = |sum: Lanes, card: &Lanes| array::from_fn(|l| sum[l].saturating_add(card[l]));
    cards.into_iter().fold(Lanes::default(), add)
}
