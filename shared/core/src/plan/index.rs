//! Finds the sites with the earliest opening for one shape, without looking at the others.
//!
//! A tournament over the sites: each entry keeps the openings beneath it that are longer than every
//! earlier one, so the earliest that is long enough is a binary search away.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};
use std::ops::Range;
use std::time::Duration;

use smallvec::SmallVec;

use super::request::Shape;
use super::setting::Setting;
use super::site::Site;
use super::track::Rank;
use crate::time::Timestamp;

/// Entries that meet lie side by side, so a wide tournament waits for memory less than a deep one.
const WIDTH: usize = 8;
/// The entries of the top two rounds stay empty: their fronts would be long, and always changing.
const UNPLAYED: usize = 1 + WIDTH;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Opening {
    start: Timestamp,
    rank: Rank,
    site: u32,
    length_millis: Reverse<u64>,
}

/// Most entries have one opening.
type Front = SmallVec<[Opening; 1]>;

#[derive(Default)]
pub struct Index {
    /// Entry 0 is the top, and the last are the sites.
    fronts: Vec<Front>,
    first_site: usize,
    /// The entries above sites whose openings have changed.
    stale: BinaryHeap<usize>,
    scratch: Vec<Opening>,
}

impl Index {
    /// One for each shape. They are built together, so that each site is read from memory once.
    pub fn build<'a>(
        shapes: impl Iterator<Item = Shape<'a>>,
        sites: &[Site<'_>],
        setting: &Setting<'_>,
    ) -> BTreeMap<Shape<'a>, Self> {
        let first_site = sites.len().div_ceil(WIDTH - 1).max(UNPLAYED);
        let fronts = || vec![Front::new(); first_site + sites.len()];
        let empty = |shape| (shape, Self { fronts: fronts(), first_site, ..Self::default() });
        let mut indexes: BTreeMap<_, _> = shapes.map(empty).collect();
        for site in 0..sites.len() {
            for (shape, index) in &mut indexes {
                index.read_site(site, shape, sites, setting);
            }
        }
        for index in indexes.values_mut() {
            (UNPLAYED..first_site).rev().for_each(|entry| _ = index.merge_into(entry));
        }
        indexes
    }

    pub fn note_change(
        &mut self,
        site: usize,
        shape: &Shape<'_>,
        sites: &[Site<'_>],
        setting: &Setting<'_>,
    ) {
        if self.read_site(site, shape, sites, setting) {
            self.stale.push(above(self.first_site + site));
        }
    }

    /// From the bottom up, so that the long fronts near the top are merged only once.
    pub fn catch_up(&mut self) {
        while let Some(entry) = self.stale.pop() {
            if entry >= UNPLAYED && self.stale.peek() != Some(&entry) && self.merge_into(entry) {
                self.stale.push(above(entry));
            }
        }
    }

    /// Each site that has an opening of this length, with its start, from the best on.
    pub fn candidates(&self, span: Duration) -> impl Iterator<Item = (Timestamp, usize)> {
        let first_long_enough = move |entry: usize| {
            let front = &self.fronts[entry];
            let short = front.partition_point(|o| u128::from(o.length_millis.0) < span.as_millis());
            front.get(short).map(|opening| Reverse((*opening, entry)))
        };
        let finalists = UNPLAYED..self.beneath(UNPLAYED).start;
        let mut heap = BinaryHeap::from_iter(finalists.filter_map(first_long_enough));
        let (mut entry, mut top) = (0, 0);
        std::iter::from_fn(move || {
            // The rest of the last winner's subtree is what hangs off the path down to it.
            while entry != top {
                let rivals = self.beneath(above(entry)).filter(|&rival| rival != entry);
                heap.extend(rivals.filter_map(first_long_enough));
                entry = above(entry);
            }
            let Reverse((opening, subtree)) = heap.pop()?;
            (entry, top) = (self.first_site + opening.site as usize, subtree);
            Some((opening.start, opening.site as usize))
        })
    }

    /// Whether its entry changed.
    fn read_site(
        &mut self,
        site: usize,
        shape: &Shape<'_>,
        sites: &[Site<'_>],
        setting: &Setting<'_>,
    ) -> bool {
        sites[site].openings(shape, setting, |start, rank, end| {
            let endless = end == Timestamp::NEVER;
            let length = if endless { u64::MAX } else { end.since(start).as_millis() as u64 };
            let length_millis = Reverse(length);
            self.scratch.push(Opening { start, rank, site: site as u32, length_millis });
        });
        self.store_scratch(self.first_site + site)
    }

    /// Whether the entry changed.
    fn merge_into(&mut self, entry: usize) -> bool {
        self.scratch.extend(self.fronts[self.beneath(entry)].iter().flatten());
        self.store_scratch(entry)
    }

    fn store_scratch(&mut self, entry: usize) -> bool {
        let (openings, front) = (&mut self.scratch, &mut self.fronts[entry]);
        openings.sort_unstable();
        openings.dedup_by(|later, earlier| later.length_millis.0 <= earlier.length_millis.0);
        let changed = openings[..] != front[..];
        front.clear();
        front.extend(openings.drain(..));
        changed
    }

    fn beneath(&self, entry: usize) -> Range<usize> {
        let first_beneath = |entry: usize| (entry * WIDTH + 1).min(self.fronts.len());
        first_beneath(entry)..first_beneath(entry + 1)
    }
}

fn above(entry: usize) -> usize {
    (entry - 1) / WIDTH
}
