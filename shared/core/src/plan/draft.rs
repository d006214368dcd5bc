//! A layout that is planned but not yet begun. It grows a device at a time, as waiters need them.

use std::array;

use super::kinds::{Kinds, LANES, Lanes, WHOLE, narrow, only, total};
use crate::catalog::{Catalog, Machine};
use crate::fleet::Strategy;
use crate::layout::{CardLayout, NodeLayout};

/// The fullest ways to fill a card with what a pool sells, the whole GPU first.
pub fn fullest_cards(catalog: &Catalog, machine: &Machine) -> Vec<CardLayout> {
    let kinds = Kinds::of(catalog, machine);
    Patterns::of(machine, &kinds).0.iter().map(|card| card_layout(card, &kinds)).collect()
}

/// As [`fullest_cards`].
pub struct Patterns(Vec<Lanes>);

impl Patterns {
    pub fn of(machine: &Machine, kinds: &Kinds) -> Self {
        let sold = kinds.sold.iter().filter_map(|&lane| kinds.profile(lane));
        let sold: Vec<_> = sold.map(|profile| profile.name.as_str()).collect();
        let sliced = machine.model.map(|model| CardLayout::all_of(model, &sold));
        let all: Vec<_> = [CardLayout::Whole]
            .into_iter()
            .chain(sliced.into_iter().flatten())
            .map(|card| kinds.tally(card.devices().iter().map(|(kind, count)| (kind, *count))))
            .collect();
        let fullest =
            |card: &&Lanes| !all.iter().any(|other| other != *card && covers(other, card));
        Self(all.iter().filter(fullest).copied().collect())
    }

    /// Those that have all that `card` has.
    pub fn around(&self, card: &Lanes) -> impl Iterator<Item = &Lanes> {
        self.0.iter().filter(move |pattern| covers(pattern, card))
    }

    /// The most of each lane that `card` could come to have.
    fn reach(&self, card: &Lanes) -> Lanes {
        self.around(card).fold(*card, |most, pattern| array::from_fn(|l| most[l].max(pattern[l])))
    }

    /// For each lane, a card that holds as many of it as it can and nothing else.
    pub fn pure(&self) -> impl Iterator<Item = Lanes> {
        let most = self.reach(&Lanes::default());
        (0..LANES).filter(move |&lane| most[lane] > 0).map(move |lane| only(lane, most[lane]))
    }
}

fn covers(pattern: &Lanes, card: &Lanes) -> bool {
    pattern.iter().zip(card).fold(true, |all, (has, needs)| all & (has >= needs))
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Draft {
    pub strategy: Strategy,
    /// What each card must hold.
    pub cards: Vec<Lanes>,
}

impl Draft {
    pub fn blank(gpus: u32, strategy: Strategy) -> Self {
        Self { strategy, cards: vec![Lanes::default(); gpus as usize] }
    }

    /// The most of each lane that it could come to have.
    pub fn reach(&self, patterns: &Patterns) -> Lanes {
        let blank = self.cards.iter().all(|card| *card == Lanes::default());
        match self.strategy {
            _ if blank => {
                let gpus = narrow(self.cards.len());
                patterns.reach(&Lanes::default()).map(|most| most.saturating_mul(gpus))
            }
            Strategy::Single => total(&self.cards),
            Strategy::Mixed => {
                total(&self.cards.iter().map(|card| patterns.reach(card)).collect::<Vec<_>>())
            }
        }
    }

    /// Grows to have `count` devices of a lane, which must be within its reach.
    pub fn require(&mut self, lane: usize, count: u16, patterns: &Patterns, kinds: &Kinds) {
        if self.strategy == Strategy::Single {
            let most = patterns.reach(&Lanes::default())[lane];
            return self.cards.fill(only(lane, most));
        }
        let used =
            |card: &Lanes| card.iter().zip(kinds.sizes).map(|(n, size)| n * size).sum::<u16>();
        for _ in total(&self.cards)[lane]..count {
            let open = self.cards.iter_mut().filter(|card| patterns.reach(card)[lane] > card[lane]);
            if let Some(fullest) = open.max_by_key(|card| used(card)) {
                fullest[lane] += 1;
            }
        }
    }

    /// Its cards, the whole ones first.
    pub fn layout(&self, kinds: &Kinds) -> NodeLayout {
        let mut cards: Vec<_> = self.cards.iter().map(|card| card_layout(card, kinds)).collect();
        cards.sort();
        NodeLayout(cards)
    }
}

fn card_layout(card: &Lanes, kinds: &Kinds) -> CardLayout {
    let slices =
        (0..LANES).filter_map(|lane| Some((&kinds.profile(lane)?.name, card[lane].into())));
    if card[WHOLE] == 0 { CardLayout::sliced(slices) } else { CardLayout::Whole }
}
