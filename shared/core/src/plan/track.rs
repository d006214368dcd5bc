//! One node under one layout: what it has, and who holds it when.

use std::array;

use super::cards::{Cards, Choice};
use super::draft::Draft;
use super::kinds::{Kinds, Lanes, WHOLE, only};
use super::request::Shape;
use super::timeline::{Load, Timeline};
use crate::catalog::Policy;
use crate::time::Timestamp;

pub struct Track<'a> {
    pub supply: Supply<'a>,
    pub timeline: Timeline,
    /// When the next re-slice begins.
    pub closes: Timestamp,
    /// Set while the layout is only planned, and can still grow. `supply` is what it could grow to.
    pub draft: Option<Draft>,
}

pub enum Supply<'a> {
    /// How many of each kind are ours to book.
    Counted(Lanes),
    Listed(Box<Cards<'a>>),
}

/// Orders equally early seats, field by field. Lower is better.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rank {
    /// It takes a re-slice that nobody else needs.
    pub reslices: bool,
    /// How many sizes above the one asked for.
    pub lent: u8,
    /// The policy cannot be guaranteed here.
    pub blind: bool,
    pub policy_gap: u16,
    pub loss: u16,
    /// The node's free GPUs, if it takes any: the best fit keeps whole nodes whole.
    pub whole_gpus: u16,
    pub on_demand: bool,
    pub slack: u16,
}

impl Track<'_> {
    /// A layout that the node will have from `ready` on.
    pub fn planned(supply: Lanes, ready: Timestamp, draft: Option<Draft>) -> Self {
        let timeline = Timeline::holding(ready, std::iter::empty(), false);
        Self { supply: Supply::Counted(supply), timeline, closes: Timestamp::NEVER, draft }
    }

    /// Holds what was chosen from `from` until `until`.
    pub fn hold(&mut self, from: Timestamp, until: Timestamp, mut load: Load) {
        if let Supply::Listed(_) = self.supply {
            let cards = load.devices.iter().enumerate();
            load.begins = cards.map(|(card, &picked)| u16::from(picked != 0) << card).sum();
        }
        self.timeline.hold(from, until, &load);
    }
}

impl<'a> Supply<'a> {
    pub fn cards(&self) -> Option<&Cards<'a>> {
        match self {
            Self::Counted(_) => None,
            Self::Listed(cards) => Some(cards),
        }
    }

    /// How many more devices of a lane fit in a window with this peak.
    pub fn room(&self, lane: usize, peak: &Load) -> u16 {
        match self {
            Self::Counted(supply) => supply[lane].saturating_sub(peak.devices[lane]),
            Self::Listed(cards) => cards.room(lane, cards.taken(peak)),
        }
    }

    pub fn counts(&self) -> Lanes {
        match self {
            Self::Counted(supply) => *supply,
            Self::Listed(cards) => cards.supply(),
        }
    }

    /// Chooses devices of `lane` for a request that fits, keeping the `promised` ones if it can.
    pub fn choose(
        &self,
        shape: &Shape<'_>,
        lane: usize,
        peak: &Load,
        promised: Option<&Lanes>,
        kinds: &Kinds,
    ) -> (Lanes, Rank) {
        let whole_gpus = if lane == WHOLE { self.room(WHOLE, peak) } else { 0 };
        let rank = Rank { whole_gpus, ..Rank::default() };
        match self {
            Self::Counted(supply) => {
                let free: Lanes = array::from_fn(|l| supply[l].saturating_sub(peak.devices[l]));
                let sizes =
                    free.iter().zip(kinds.sizes).map(|(free, size)| free.saturating_mul(size));
                let slack = sizes.fold(0, u16::saturating_add);
                let devices = only(lane, shape.count);
                (devices, Rank { blind: shape.policy() != Policy::Packed, slack, ..rank })
            }
            Self::Listed(cards) => {
                let taken = cards.taken(peak);
                let Choice { picked, policy_gap, loss } = match promised {
                    Some(&picked) if cards.can_keep(lane, shape.count, &picked, taken) => {
                        Choice { picked, ..Choice::default() }
                    }
                    _ => cards.choose(lane, shape.count, shape.policy(), taken),
                };
                (picked, Rank { policy_gap, loss, slack: cards.slack(&taken), ..rank })
            }
        }
    }
}
