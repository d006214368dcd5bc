//! Finds the sites with the earliest opening for one shape, without looking at the others.
//!
//! A tournament over the sites: each entry keeps the openings beneath it that are longer than every
//! earlier one, so the earliest that is long enough is a binary search away.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};
use std::mem;
use std::time::Duration;

use super::request::Shape;
use super::setting::Setting;
use super::site::Site;
use super::track::Rank;
use crate::time::Timestamp;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Opening {
    start: Timestamp,
    rank: Rank,
    site: u32,
    length_millis: Reverse<u64>,
}

impl Opening {
    fn outlasts(&self, other: &Self) -> bool {
        self.length_millis.0 > other.length_millis.0
    }
}

pub struct Index {
    /// Entry `n` is above `2n` and `2n + 1`; the second half are the sites.
    fronts: Vec<Vec<Opening>>,
    /// How many of the board's changes it has seen.
    seen: usize,
}

impl Index {
    /// One for each shape. They are built together, so that each site is read from memory once.
    pub fn build<'a>(
        shapes: impl Iterator<Item = Shape<'a>>,
        sites: &[Site<'_>],
        seen: usize,
        setting: &Setting<'_>,
    ) -> BTreeMap<Shape<'a>, Self> {
        let empty = |shape| (shape, Self { fronts: vec![Vec::new(); 2 * sites.len()], seen });
        let mut indexes: BTreeMap<_, _> = shapes.map(empty).collect();
        for site in 0..sites.len() {
            indexes
                .iter_mut()
                .for_each(|(shape, index)| index.read_site(site, shape, sites, setting));
        }
        for index in indexes.values_mut() {
            (1..sites.len()).rev().for_each(|entry| _ = index.merge_into(entry));
        }
        indexes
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
        let (mut entry, mut top) = (0, 0);
        std::iter::from_fn(move || {
            // The rest of the last winner's subtree is what hangs off the path down to it.
            while entry != top {
                heap.extend(first_long_enough(entry ^ 1));
                entry /= 2;
            }
            let Reverse((opening, subtree)) = heap.pop()?;
            (entry, top) = (sites + opening.site as usize, subtree);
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
        front.sort_unstable();
        front.dedup_by(|later, earlier| !later.outlasts(earlier));
    }

    /// Whether the entry changed.
    fn merge_into(&mut self, entry: usize) -> bool {
        // Entry 0 is above nothing, and serves as scratch space.
        let mut merged = mem::take(&mut self.fronts[0]);
        merged.clear();
        let (mut left, mut right) = (&self.fronts[2 * entry][..], &self.fronts[2 * entry + 1][..]);
        while !left.is_empty() || !right.is_empty() {
            if left.is_empty() || right.first().is_some_and(|first| *first < left[0]) {
                mem::swap(&mut left, &mut right);
            }
            if merged.last().is_none_or(|last| left[0].outlasts(last)) {
                merged.push(left[0]);
            }
            left = &left[1..];
        }
        let changed = merged != self.fronts[entry];
        if changed {
            self.fronts[entry].clone_from(&merged);
        }
        self.fronts[0] = merged;
        changed
    }
}
