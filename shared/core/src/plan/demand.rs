//! Chooses layouts for on-demand nodes: what recent requests suggest, beyond what waiters need.

use std::array;
use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::draft::{Draft, total};
use super::kinds::{LANES, Lanes, WHOLE};
use super::site::{Setting, Site};
use super::{Ask, Waiter};
use crate::catalog::Catalog;
use crate::fleet::Strategy;
use crate::time::{HOUR, Timestamp};

/// The time in which a request's weight in the forecast falls to 1/e.
const MEMORY_SPAN: Duration = Duration::from_hours(6);
/// A request counts for no longer than this, or a single long one would sway the forecast.
const LONGEST_COUNTED: Duration = Duration::from_hours(8);
/// A layout stays at least this long, unless a waiter needs another.
const DAMPING: Duration = Duration::from_hours(1);

/// What the planner keeps of a pool's past demand. The ledger stores it; it stays under 1 KB.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Memory {
    at: Timestamp,
    /// Device-seconds asked for, by profile (the empty name is whole GPUs), faded until `at`.
    asked: BTreeMap<String, u64>,
}

impl Memory {
    pub fn note_arrival(&mut self, catalog: &Catalog, ask: &Ask, at: Timestamp) {
        let Some(sku) = catalog.sku(&ask.sku).filter(|sku| sku.machine.model.is_some()) else {
            return;
        };
        let fading = self.fading(at);
        self.asked.values_mut().for_each(|seconds| *seconds = (*seconds as f64 * fading) as u64);
        self.asked.retain(|_, seconds| *seconds > 0);
        self.at = self.at.max(at);
        let profile = sku.machine.profile(&sku.kind).map_or("", |profile| &profile.name);
        let seconds = self.asked.entry(profile.to_owned()).or_default();
        *seconds = seconds.saturating_add(device_seconds(ask, sku.capacity_per_node));
    }

    fn fading(&self, now: Timestamp) -> f64 {
        (-now.since(self.at).div_duration_f64(MEMORY_SPAN)).exp()
    }
}

fn device_seconds(ask: &Ask, most: u32) -> u64 {
    let devices = u64::from(ask.count.min(most)) * u64::from(ask.nodes);
    devices.saturating_mul(ask.duration.min(LONGEST_COUNTED).as_secs())
}

/// For each kind that is sold, how many requests can only be served by it or something larger.
pub struct Demand {
    tiers: Vec<Tier>,
}

struct Tier {
    lanes: Vec<usize>,
    /// Devices in use at once, if all could have one.
    mean: f32,
    spread: f32,
}

impl Demand {
    pub fn of(memory: &Memory, _queue: &[Waiter<'_>], setting: &Setting<'_>) -> Self {
        let (pool, kinds) = (&setting.pool, &setting.kinds);
        let scale = memory.fading(pool.now) / MEMORY_SPAN.as_secs_f64();
        let means: [f32; LANES] = array::from_fn(|lane| {
            let name = kinds.profile(lane).map_or((lane == WHOLE).then_some(""), |p| Some(&p.name));
            let seconds = name.and_then(|name| memory.asked.get(name)).copied().unwrap_or(0);
            (seconds as f64 * scale) as f32
        });
        let sold = total(setting.patterns().around(&Lanes::default()));
        let tier = |lane: usize| {
            let lanes = kinds.servers(lane).to_vec();
            let mean: f32 = lanes.iter().map(|&lane| means[lane]).sum();
            Tier { lanes, mean, spread: (mean + 2.0 * means[WHOLE] + 1.0).sqrt() }
        };
        Self { tiers: (0..LANES).filter(|&lane| sold[lane] > 0).map(tier).collect() }
    }

    /// Roughly how many requests would be waiting, given this supply.
    fn shortage(&self, supply: &[f32; LANES]) -> f32 {
        let short = |tier: &Tier| {
            let gap = tier.mean - tier.lanes.iter().map(|&lane| supply[lane]).sum::<f32>();
            let excess = (gap + (gap * gap + 4.0 * tier.spread * tier.spread).sqrt()) / 2.0;
            excess * excess / tier.spread
        };
        self.tiers.iter().map(short).sum()
    }
}

/// The pool's supply once every planned re-slice is done, set against its demand.
pub struct Outlook<'o> {
    demand: &'o Demand,
    setting: &'o Setting<'o>,
    supply: [f32; LANES],
    /// Each site's part of it.
    parts: Vec<Lanes>,
}

impl<'o> Outlook<'o> {
    pub fn new(demand: &'o Demand, sites: &[Site<'_>], setting: &'o Setting<'o>) -> Self {
        let settled = |site: &Site<'_>| {
            site.tracks.iter().rfind(|t| t.draft.is_none()).map(|t| t.supply.counts())
        };
        let parts: Vec<_> = sites.iter().filter_map(settled).collect();
        let supply = parts.iter().fold([0.0; LANES], |sum, part| shift(&sum, part, 1.0));
        let mut outlook = Self { demand, setting, supply, parts };
        for (index, site) in sites.iter().enumerate() {
            if let Some(draft) = &site.last().draft {
                let filled = outlook.fill(index, draft);
                outlook.replace(index, total(&filled.cards));
            }
        }
        outlook
    }

    /// The first planned layout of a site, with every card filled.
    pub fn next_layout(&self, index: usize, site: &Site<'_>) -> Option<Draft> {
        Some(self.fill(index, site.tracks.get(1)?.draft.as_ref()?))
    }

    /// The sites whose layouts are so far from demand that emptying them pays.
    pub fn worth_draining(self, sites: &[Site<'_>]) -> Vec<usize> {
        let now = self.setting.pool.now;
        let before = self.demand.shortage(&self.supply);
        let net_gain = |(index, site): (usize, &Site<'_>)| {
            let rested = site.standing.resliced_at.is_none_or(|at| at + DAMPING <= now);
            if site.tracks.len() > 1 || !rested || !site.may_change_layout(now) {
                return None;
            }
            let without = shift(&self.supply, &self.parts[index], -1.0);
            let filled = total(&self.fill(index, &site.blank()?).cards);
            let gain = before - self.demand.shortage(&shift(&without, &filled, 1.0));
            let wait = site.next_reslice().since(now).div_duration_f32(HOUR);
            let loss =
                self.demand.shortage(&shift(&self.supply, &self.parts[index], -0.5)) - before;
            Some((gain * 12.0 - loss * wait - 12.0, index)).filter(|(net, _)| *net > 0.0)
        };
        let best = sites.iter().enumerate().filter_map(net_gain).max_by(|a, b| a.0.total_cmp(&b.0));
        best.map(|(_, index)| index).into_iter().collect()
    }

    fn replace(&mut self, index: usize, part: Lanes) {
        self.supply = shift(&shift(&self.supply, &self.parts[index], -1.0), &part, 1.0);
        self.parts[index] = part;
    }

    /// Completes a site's draft so as to leave the least shortage. Cards stay whole by default.
    fn fill(&self, index: usize, draft: &Draft) -> Draft {
        let patterns = self.setting.patterns();
        let others = shift(&self.supply, &self.parts[index], -1.0);
        let mut filled = draft.clone();
        let cost = |rest: &[f32; LANES], card: &Lanes, times: f32| {
            let sliced = if card[WHOLE] == 0 { 0.02 * times } else { 0.0 };
            self.demand.shortage(&shift(rest, card, times)) + sliced
        };
        let cheapest = |rest: &[f32; LANES], times: f32, cards: &mut dyn Iterator<Item = Lanes>| {
            let costs = cards.map(|card| (cost(rest, &card, times), card));
            costs.min_by(|a, b| a.0.total_cmp(&b.0)).map_or(Lanes::default(), |(_, card)| card)
        };
        if draft.strategy == Strategy::Single {
            if total(&draft.cards) == Lanes::default() {
                filled.cards.fill(cheapest(
                    &others,
                    draft.cards.len() as f32,
                    &mut patterns.pure(),
                ));
            }
            return filled;
        }
        for (card, needs) in filled.cards.iter_mut().zip(&draft.cards) {
            *card = patterns.around(needs).next().copied().unwrap_or(*needs);
        }
        let mut supply = shift(&others, &total(&filled.cards), 1.0);
        for _ in 0..2 {
            for (card, needs) in filled.cards.iter_mut().zip(&draft.cards) {
                let rest = shift(&supply, card, -1.0);
                *card = cheapest(&rest, 1.0, &mut patterns.around(needs).copied());
                supply = shift(&rest, card, 1.0);
            }
        }
        filled
    }
}

fn shift(supply: &[f32; LANES], by: &Lanes, times: f32) -> [f32; LANES] {
    array::from_fn(|lane| supply[lane] + f32::from(by[lane]) * times)
}
