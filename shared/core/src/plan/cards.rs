//! Chooses devices on a DRA node, where each one's card is known.

use std::array;
use std::cmp::Reverse;

use super::kinds::{Kinds, LANES, Lanes, WHOLE, narrow};
use super::timeline::Load;
use crate::catalog::Policy;
use crate::fleet::{Card, Pick};
use crate::geometry::Footprint;

/// A node's devices in a form that is quick to search. Its `Lanes` are footprints by card.
pub struct Cards<'a> {
    cards: &'a [Card],
    /// By lane, then card, then the scheduler's order.
    spots: Vec<Spot>,
    /// Where each lane's spots begin.
    lane_starts: [u16; LANES + 1],
    /// The cards whose slices are made on allocation, one bit each.
    partitionable: u16,
    /// All that each card's devices cover. Kinds that have no SKU are left out throughout.
    extent: Lanes,
    pub foreign: Lanes,
}

#[derive(Clone, Copy)]
struct Spot {
    lane: u8,
    card: u8,
    device: u16,
    footprint: Footprint,
}

/// The devices for one request, and how good they are for it. Lower is better.
#[derive(Default)]
pub struct Choice {
    pub picked: Lanes,
    /// How far it falls short of what the policy wants.
    pub policy_gap: u16,
    /// The worth of the other placements that it rules out.
    pub loss: u16,
}

impl<'a> Cards<'a> {
    pub fn new(cards: &'a [Card], kinds: &Kinds) -> Self {
        let cards = &cards[..cards.len().min(LANES)];
        let mut spots = Vec::with_capacity(cards.len() * LANES);
        let (mut partitionable, mut extent, mut foreign) = (0, Lanes::default(), Lanes::default());
        for (at, card) in cards.iter().enumerate() {
            foreign[at] = card.foreign;
            for (index, device) in card.devices.iter().enumerate() {
                let Some(lane) = kinds.sold_lane(&device.kind) else { continue };
                let footprint = device.footprint;
                spots.push(Spot {
                    lane: lane as u8,
                    card: at as u8,
                    device: narrow(index),
                    footprint,
                });
                extent[at] |= footprint;
                partitionable |= u16::from(lane != WHOLE && device.uuid.is_none()) << at;
            }
        }
        spots.sort_by_key(|spot| spot.lane);
        let lane_starts =
            array::from_fn(|lane| narrow(spots.partition_point(|s| usize::from(s.lane) < lane)));
        Self { cards, spots, lane_starts, partitionable, extent, foreign }
    }

    pub fn leaving(&self) -> Lanes {
        array::from_fn(|card| self.cards.get(card).map_or(0, |card| card.leaving))
    }

    /// What a newcomer cannot have in a window with this peak.
    ///
    /// The scheduler picks the start of a partitionable slice from what is free at that moment, so
    /// a booking on such a card is sure of its place only if nothing that starts sooner outlasts it.
    pub fn taken(&self, peak: &Load) -> Lanes {
        let closed = peak.begins & self.partitionable;
        array::from_fn(|card| match closed >> card & 1 {
            0 => peak.devices[card] | self.foreign[card],
            _ => Footprint::MAX,
        })
    }

    /// How many devices of a lane can be held at once beside `taken`.
    pub fn room(&self, lane: usize, taken: Lanes) -> u16 {
        let full = self
            .extent
            .iter()
            .zip(taken)
            .fold(true, |full, (all, taken)| full & (all & !taken == 0));
        if full { 0 } else { narrow(self.free(lane, taken).count()) }
    }

    /// What the cards give if each is used as whole as it can be.
    pub fn supply(&self) -> Lanes {
        let mut taken = self.foreign;
        let mut supply = Lanes::default();
        for lane in [WHOLE].into_iter().chain((1..LANES).rev()) {
            for spot in self.free(lane, taken) {
                taken[usize::from(spot.card)] |= spot.footprint;
                supply[lane] += 1;
            }
        }
        supply
    }

    /// The memory slices that are left.
    pub fn slack(&self, taken: &Lanes) -> u16 {
        self.extent.iter().zip(taken).map(|(all, taken)| (all & !taken).count_ones() as u16).sum()
    }

    /// Deals `count` devices over the cards, or as many as there is room for.
    pub fn choose(&self, lane: usize, count: u16, policy: Policy, mut taken: Lanes) -> Choice {
        let mut choice = Choice::default();
        let mut dealt = Lanes::default();
        let mut left = count;
        while left > 0 {
            let (mut room, mut next) = (Lanes::default(), Lanes::default());
            for spot in self.free(lane, taken) {
                let card = usize::from(spot.card);
                next[card] = if room[card] == 0 { spot.footprint } else { next[card] };
                room[card] += 1;
            }
            let loss = if lane == WHOLE { Lanes::default() } else { self.losses(&next, &taken) };
            let load = |card: usize| taken[card].count_ones() as u16;
            let open = (0..self.cards.len()).filter(|&card| room[card] > 0);
            let best = match policy {
                Policy::Packed => open.min_by_key(|&card| {
                    (left.saturating_sub(room[card]), loss[card], Reverse(load(card)))
                }),
                Policy::Distributed => {
                    open.min_by_key(|&card| (load(card), dealt[card], loss[card]))
                }
                Policy::Spread => open.min_by_key(|&card| (dealt[card], load(card), loss[card])),
            };
            let Some(card) = best else { break };
            choice.policy_gap += match policy {
                _ if lane == WHOLE => 0,
                Policy::Packed => u16::from(left < count),
                Policy::Distributed => load(card),
                Policy::Spread => u16::from(dealt[card] > 0),
            };
            choice.loss = choice.loss.saturating_add(loss[card]);
            let run = if policy == Policy::Packed { room[card].min(left) } else { 1 };
            for spot in self.free_on(card, lane, taken).take(run.into()) {
                choice.picked[card] |= spot.footprint;
            }
            taken[card] |= choice.picked[card];
            dealt[card] += run;
            left -= run;
        }
        choice
    }

    /// Whether exactly these devices can still be had.
    pub fn can_keep(&self, lane: usize, count: u16, picked: &Lanes, mut taken: Lanes) -> bool {
        for card in (0..LANES).filter(|card| self.partitionable >> card & 1 == 0) {
            taken[card] |= !picked[card];
        }
        let (mut got, mut found) = (Lanes::default(), 0);
        for spot in self.free(lane, taken) {
            let card = usize::from(spot.card);
            if got[card] != picked[card] {
                got[card] |= spot.footprint;
                found += 1;
            }
        }
        got == *picked && found == count
    }

    pub fn picks(&self, lane: usize, picked: &Lanes) -> Vec<Pick> {
        let pick = |spot: &Spot| {
            let card = &self.cards[usize::from(spot.card)];
            let uuid = card.devices[usize::from(spot.device)].uuid.clone();
            Pick { card: card.uuid.clone(), uuid, footprint: spot.footprint }
        };
        self.free(lane, picked.map(|footprints| !footprints)).map(pick).collect()
    }

    /// Where `picks` sit. Given their `lane` they are only a forecast: a partitionable slice whose
    /// place is `taken` moves to the next.
    pub fn locate(&self, picks: &[Pick], lane: Option<usize>, mut taken: Lanes) -> Lanes {
        let mut held = Lanes::default();
        for pick in picks {
            let Some(card) = self.cards.iter().position(|card| card.uuid == pick.card) else {
                continue;
            };
            let displaced = pick.uuid.is_none() && taken[card] & pick.footprint != 0;
            let moved =
                lane.filter(|_| displaced).and_then(|lane| self.free_on(card, lane, taken).next());
            held[card] |= moved.map_or(pick.footprint, |spot| spot.footprint);
            taken[card] |= held[card];
        }
        held
    }

    /// The devices of a lane that the scheduler would hand out one after another.
    fn free(&self, lane: usize, mut taken: Lanes) -> impl Iterator<Item = &Spot> {
        let spots = usize::from(self.lane_starts[lane])..usize::from(self.lane_starts[lane + 1]);
        self.spots[spots].iter().filter(move |spot| {
            let taken = &mut taken[usize::from(spot.card)];
            let free = *taken & spot.footprint == 0;
            *taken |= if free { spot.footprint } else { 0 };
            free
        })
    }

    fn free_on(&self, card: usize, lane: usize, taken: Lanes) -> impl Iterator<Item = &Spot> {
        self.free(lane, taken).filter(move |spot| usize::from(spot.card) == card)
    }

    /// For each partitionable card, the size of the open placements that `next` would rule out.
    fn losses(&self, next: &Lanes, taken: &Lanes) -> Lanes {
        let mut losses = Lanes::default();
        if self.partitionable == 0 {
            return losses;
        }
        for spot in &self.spots {
            let card = usize::from(spot.card);
            let lost = spot.footprint & taken[card] == 0 && spot.footprint & next[card] != 0;
            if lost && self.partitionable >> card & 1 == 1 {
                losses[card] += spot.footprint.count_ones() as u16;
            }
        }
        losses
    }
}
