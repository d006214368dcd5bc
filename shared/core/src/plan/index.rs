//! Finds the sites with the earliest opening for one shape, without looking at the others.
//!
//! A tournament over the sites: each entry keeps the openings beneath it that are longer than every
//! earlier one, so the earliest that is long enough is a binary search away.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::mem;
use std::time::Duration;

use super::request::Shape;
use super::site::{Setting, Site};
use super::track::Rank;
use crate::time::Timestamp;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Opening {
    start: Timestamp,
    rank: Rank,
    site: u32,
    length_millis: Reverse<u64>,
}

pub struct Index {
    /// Entry `n` is above `2n` and `2n + 1`; the second half are the sites.
    fronts: Vec<Vec<Opening>>,
    /// How many of the board's changes it has seen.
    seen: usize,
}

impl Index {
    pub fn new(shape: &Shape<'_>, sites: &[Site<'_>], seen: usize, setting: &Setting<'_>) -> Self {
        let mut index = Self { fronts: vec![Vec::new(); 2 * sites.len()], seen };
        for site in 0..sites.len() {
            index.read_site(site, shape, sites, setting);
        }
        for entry in (1..sites.len()).rev() {
            index.merge_into(entry);
        }
        index
    }

    /// `changed` lists every site that has been booked, in order.
    pub fn catch_up(
        &mut self,
        shape: &Shape<'_>,
        sites: &[Site<'_>],
        changed: &[usize],
        setting: &Setting<'_>,
    ) {
        for &site in &changed[self.seen..] {
            self.read_site(site, shape, sites, setting);
            let mut entry = (sites.len() + site) / 2;
            while entry > 0 && self.merge_into(entry) {
                entry /= 2;
            }
        }
        self.seen = changed.len();
    }

    /// Each site that has an opening of this length, with its start, from the best on.
    pub fn candidates(&self, span: Duration) -> impl Iterator<Item = (Timestamp, usize)> {
        let first_long_enough = move |entry: usize| {
            let front = &self.fronts[entry];
            let short = front.partition_point(|o| u128::from(o.length_millis.0) < span.as_millis());
            front.get(short).map(|opening| Reverse((*opening, entry)))
        };
        let sites = self.fronts.len() / 2;
        let mut heap = BinaryHeap::from_iter(first_long_enough(1));
        std::iter::from_fn(move || {
            let Reverse((opening, top)) = heap.pop()?;
            // The rest of this subtree is what hangs off the path down to the winner.
            let mut entry = sites + opening.site as usize;
            while entry != top {
                heap.extend(first_long_enough(entry ^ 1));
                entry /= 2;
            }
            Some((opening.start, opening.site as usize))
        })
    }

    fn read_site(
        &mut self,
        site: usize,
        shape: &Shape<'_>,
        sites: &[Site<'_>],
        setting: &Setting<'_>,
    ) {
        let front = &mut self.fronts[sites.len() + site];
        front.clear();
        sites[site].openings(shape, setting, |start, rank, end| {
            let endless = end == Timestamp::NEVER;
            let length = if endless { u64::MAX } else { end.since(start).as_millis() as u64 };
            front.push(Opening { start, rank, site: site as u32, length_millis: Reverse(length) });
        });
        keep_front(front);
    }

    /// Whether the entry changed.
    fn merge_into(&mut self, entry: usize) -> bool {
        // Entry 0 is above nothing, and serves as scratch space.
        let mut merged = mem::take(&mut self.fronts[0]);
        merged.clear();
        merged.extend(&self.fronts[2 * entry]);
        merged.extend(&self.fronts[2 * entry + 1]);
        keep_front(&mut merged);
        let changed = merged != self.fronts[entry];
        self.fronts[entry].clone_from(&merged);
        self.fronts[0] = merged;
        changed
    }
}

fn keep_front(openings: &mut Vec<Opening>) {
    openings.sort_unstable();
    let mut longest = 0;
    openings.retain(|opening| {
        let longer = opening.length_millis.0 > longest;
        longest = longest.max(opening.length_millis.0);
        longer
    });
}
