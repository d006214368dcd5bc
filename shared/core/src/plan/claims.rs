//! Sorts a pool's claims by node, and lays each node's out on a timeline.

use std::collections::HashMap;

use super::cards::Cards;
use super::kinds::{Lanes, narrow, only};
use super::setting::Setting;
use super::timeline::{Load, Timeline};
use super::{Grant, MOMENT};
use crate::catalog::Policy;
use crate::fleet::Pick;
use crate::time::Timestamp;

/// All that the planner needs of a claim, read in one visit.
pub struct Held<'a> {
    pub node: usize,
    until: Timestamp,
    pod: Load,
    lane: Option<usize>,
    count: u16,
    picks: &'a [Pick],
    /// The picks are the scheduler's, not our forecast.
    allocated: bool,
}

/// In the order of the fleet's nodes. A claim on a node that is gone holds nothing.
pub fn by_node<'a>(setting: &Setting<'a>) -> Vec<Held<'a>> {
    let pool = &setting.pool;
    let nodes: HashMap<_, _> = pool.fleet.nodes.iter().map(|node| &*node.name).zip(0..).collect();
    let allocated: HashMap<_, _> = pool.fleet.allocated.iter().collect();
    let held = pool.claims.iter().filter_map(|claim| {
        let placement = claim.placement;
        let actual = allocated.get(claim.id).filter(|picks| !picks.is_empty());
        Some(Held {
            node: *nodes.get(&*placement.node)?,
            until: if claim.until > pool.now { claim.until } else { pool.now + MOMENT },
            pod: Load::pod(&placement.requests, claim.has_disk),
            lane: setting.kinds.lane(&placement.kind),
            count: narrow(placement.count),
            picks: match (actual, &placement.grant) {
                (Some(&picks), _) | (None, Grant::Picked(picks)) => picks,
                (None, Grant::Resource(_) | Grant::Slot) => &[],
            },
            allocated: actual.is_some(),
        })
    });
    let mut held: Vec<_> = held.collect();
    // What the scheduler has allocated comes first, since the other picks must make way for it.
    held.sort_by_cached_key(|held| (held.node, !held.allocated));
    held
}

pub fn timeline(claims: &[Held<'_>], cards: Option<&Cards<'_>>, now: Timestamp) -> Timeline {
    let mut taken = cards.map_or_else(Lanes::default, |cards| cards.foreign);
    let load = |claim: &Held<'_>| {
        let devices = match (cards, claim.lane) {
            (Some(cards), _) if claim.allocated => cards.locate(claim.picks, None, taken),
            (Some(cards), Some(lane)) if claim.picks.is_empty() => {
                cards.choose(lane, claim.count, Policy::Packed, taken).picked
            }
            (Some(cards), lane) => cards.locate(claim.picks, lane, taken),
            (None, Some(lane)) => only(lane, claim.count),
            (None, None) => Lanes::default(),
        };
        taken.iter_mut().zip(devices).for_each(|(taken, held)| *taken |= held);
        (claim.until, Load { devices, ..claim.pod })
    };
    Timeline::holding(now, claims.iter().map(load), cards.is_some())
}
