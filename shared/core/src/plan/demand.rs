//! Chooses layouts for on-demand nodes: what recent requests suggest, beyond what waiters need.

use std::array;
use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::time::Duration;

use super::draft::Draft;
use super::kinds::{LANES, Lanes, WHOLE, only, total};
use super::request::Request;
use super::setting::Setting;
use super::site::Site;
use super::{Memory, Waiter};
use crate::fleet::Strategy;
use crate::time::HOUR;

/// A layout stays at least this long, unless a waiter needs another.
const DAMPING: Duration = Duration::from_hours(1);
/// The forecast is not good enough to keep devices idle for longer than this.
const LONGEST_DRAIN: Duration = Duration::from_hours(12);
/// Behind a queue, a node stays full until about one reservation's length before it is empty.
const RUN_DOWN: Duration = Duration::from_hours(8);
/// For how many hours a better layout is expected to pay.
const PAYS_FOR_HOURS: f32 = 12.0;
/// What a change must save, in shortage times hours. Below it, lending does as well.
const LEAST_SAVING: f32 = 30.0;
/// The shortage that a card must remove to be sliced.
const SLICING_COST: f32 = 0.02;
/// Whole GPUs are often asked for several at a time, so their demand swings more.
const EXTRA_VARIANCE_OF_WHOLE: f32 = 2.0;
/// One node in this many can be draining for a better layout, and `MOST_DRAINS` in all.
const NODES_PER_DRAIN: usize = 8;
const MOST_DRAINS: usize = 4;
/// How many different layouts are weighed for each change.
const MOST_CANDIDATES: usize = 16;

/// The demand on each tier: a kind that is sold, with the larger ones that can stand in for it.
pub struct Demand {
    tiers: Vec<Tier>,
}

struct Tier {
    /// One bit for each.
    lanes: u16,
    /// Devices in use at once, if everyone could have one.
    mean: f32,
    spread: f32,
}

/// A number of devices for each tier.
type Tally = [f32; LANES];

impl Demand {
    pub fn of(memory: &Memory, queue: &[Waiter<'_>], setting: &Setting<'_>) -> Self {
        let (pool, kinds) = (&setting.pool, &setting.kinds);
        let burst = burst(queue, setting);
        let mut means = [0.0; LANES];
        for &lane in &kinds.sold {
            means[lane] =
                memory.devices_wanted(kinds.profile(lane), pool.now).max(burst[lane].into());
        }
        let tier = |lane: usize| {
            let servers = kinds.servers(lane).iter();
            let mean: f32 = servers.clone().map(|&lane| means[lane]).sum();
            let spread = (mean + EXTRA_VARIANCE_OF_WHOLE * means[WHOLE] + 1.0).sqrt();
            Tier { lanes: servers.map(|lane| 1 << lane).sum(), mean, spread }
        };
        Self { tiers: kinds.sold.iter().copied().map(tier).collect() }
    }

    fn tally(&self, devices: &Lanes) -> Tally {
        let mut tally = Tally::default();
        for (lane, &count) in devices.iter().enumerate().filter(|(_, count)| **count > 0) {
            for (sum, tier) in tally.iter_mut().zip(&self.tiers) {
                *sum += f32::from(count * (tier.lanes >> lane & 1));
            }
        }
        tally
    }

    /// Grows with the wait that this supply would bring: near 0 with plenty to spare, and as the
    /// square of what is lacking.
    fn shortage(&self, supply: &Tally) -> f32 {
        let short = |(tier, supply): (&Tier, &f32)| {
            let gap = tier.mean - supply;
            let excess = (gap + (gap * gap + 4.0 * tier.spread * tier.spread).sqrt()) / 2.0;
            excess * excess / tier.spread
        };
        self.tiers.iter().zip(supply).map(short).sum()
    }
}

/// The slices that several newcomers want at once. However brief they are, lending whole GPUs to
/// the first few would hold up the rest.
fn burst(queue: &[Waiter<'_>], setting: &Setting<'_>) -> Lanes {
    let new =
        queue.iter().filter(|waiter| waiter.promise.is_none() && waiter.ask.labels.is_empty());
    let requests = new.filter_map(|waiter| Request::of(waiter, &setting.pool, &setting.kinds).ok());
    let slices: Vec<_> = requests.filter(|r| r.shape.lane != WHOLE && r.nodes == 1).collect();
    let wanted: Vec<_> = slices.iter().map(|r| only(r.shape.lane, r.shape.count)).collect();
    if wanted.len() > 1 { total(&wanted) } else { Lanes::default() }
}

/// The pool's supply once every planned re-slice is done, set against its demand.
pub struct Outlook<'o> {
    demand: &'o Demand,
    setting: &'o Setting<'o>,
    supply: Tally,
    /// Each site's part of it.
    parts: Vec<Tally>,
}

impl<'o> Outlook<'o> {
    pub fn new(demand: &'o Demand, sites: &[Site<'_>], setting: &'o Setting<'o>) -> Self {
        let settled = |site: &Site<'_>| {
            let track = site.tracks.iter().rfind(|track| track.draft.is_none());
            track.map(|track| demand.tally(&track.supply.counts())).unwrap_or_default()
        };
        let parts: Vec<_> = sites.iter().map(settled).collect();
        let supply = parts.iter().fold(Tally::default(), |sum, part| shift(&sum, part, 1.0));
        let mut outlook = Self { demand, setting, supply, parts };
        for (index, site) in sites.iter().enumerate() {
            if let Some(draft) = &site.last().draft {
                outlook.settle(index, draft);
            }
        }
        outlook
    }

    /// Fills a site's draft, and counts on the result from here on.
    pub fn settle(&mut self, index: usize, draft: &Draft) -> Draft {
        let filled = self.fill(index, draft);
        self.replace(index, self.demand.tally(&total(&filled.cards)));
        filled
    }

    /// The sites whose layouts are so far from demand that changing them pays, emptying included.
    pub fn worth_changing(mut self, sites: &[Site<'_>]) -> Vec<usize> {
        let now = self.setting.pool.now;
        if self.demand.shortage(&self.supply) * PAYS_FOR_HOURS <= LEAST_SAVING {
            return Vec::new();
        }
        // Among like sites, only the one that is empty soonest is worth weighing.
        let mut alike = BTreeMap::<Lanes, Vec<usize>>::new();
        for (index, site) in sites.iter().enumerate() {
            let rested = site.resliced_at.is_none_or(|at| at + DAMPING <= now);
            let soon = site.time_to_empty(now) <= LONGEST_DRAIN;
            if site.tracks.len() == 1 && rested && soon && site.may_change_layout(now) {
                alike.entry(site.tracks[0].supply.counts()).or_default().push(index);
            }
        }
        let mut groups: Vec<_> = alike.into_values().collect();
        let empty_at = |&index: &usize| (sites[index].next_reslice(), index);
        groups.iter_mut().for_each(|group| group.sort_by_key(|index| Reverse(empty_at(index))));
        groups.sort_by_key(|group| group.last().map(empty_at));
        groups.truncate(MOST_CANDIDATES);

        let mut drains_left = sites.len().div_ceil(NODES_PER_DRAIN).min(MOST_DRAINS);
        let mut chosen = Vec::new();
        loop {
            let savings = groups.iter_mut().filter_map(|group| {
                let index = *group.last().filter(|&&i| drains_left > 0 || sites[i].is_idle(now))?;
                let (saving, part) = self.saving(index, &sites[index])?;
                (saving > LEAST_SAVING).then_some((saving, part, index, group))
            });
            let Some((_, part, index, group)) = savings.max_by(|a, b| a.0.total_cmp(&b.0)) else {
                return chosen;
            };
            chosen.extend(group.pop());
            drains_left -= usize::from(!sites[index].is_idle(now));
            self.replace(index, part);
        }
    }

    /// What the best layout for a site would save, less the cost of emptying it, and its supply.
    fn saving(&self, index: usize, site: &Site<'_>) -> Option<(f32, Tally)> {
        let without = |share: f32| shift(&self.supply, &self.parts[index], -share);
        let part = self.demand.tally(&total(&self.fill(index, &site.blank()?).cards));
        let before = self.demand.shortage(&self.supply);
        let after = self.demand.shortage(&shift(&without(1.0), &part, 1.0));
        // A draining node is half empty on average.
        let meanwhile = self.demand.shortage(&without(0.5));
        let wait = site.next_reslice().since(self.setting.pool.now);
        let hours = wait.min(RUN_DOWN).div_duration_f32(HOUR);
        Some(((before - after) * PAYS_FOR_HOURS - (meanwhile - before) * hours, part))
    }

    fn replace(&mut self, index: usize, part: Tally) {
        self.supply = shift(&shift(&self.supply, &self.parts[index], -1.0), &part, 1.0);
        self.parts[index] = part;
    }

    /// Completes a site's draft so as to leave the least shortage. Cards stay whole by default.
    fn fill(&self, index: usize, draft: &Draft) -> Draft {
        let patterns = self.setting.patterns();
        let others = shift(&self.supply, &self.parts[index], -1.0);
        let mut filled = draft.clone();
        let cheapest = |rest: &Tally, times: f32, cards: &mut dyn Iterator<Item = Lanes>| {
            let cost = |card: &Lanes| {
                let sliced = if card[WHOLE] == 0 { SLICING_COST * times } else { 0.0 };
                self.demand.shortage(&shift(rest, &self.demand.tally(card), times)) + sliced
            };
            let costs = cards.map(|card| (cost(&card), card));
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
        let mut supply = shift(&others, &self.demand.tally(&total(&filled.cards)), 1.0);
        for _ in 0..2 {
            for (card, needs) in filled.cards.iter_mut().zip(&draft.cards) {
                let rest = shift(&supply, &self.demand.tally(card), -1.0);
                *card = cheapest(&rest, 1.0, &mut patterns.around(needs).copied());
                supply = shift(&rest, &self.demand.tally(card), 1.0);
            }
        }
        filled
    }
}

fn shift(supply: &Tally, by: &Tally, times: f32) -> Tally {
    array::from_fn(|tier| supply[tier] + by[tier] * times)
}
