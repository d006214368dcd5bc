//! Says why a request does not start now. It runs once everyone is booked, so that the reason
//! is still true after the plan's own starts.

use std::collections::BTreeMap;

use super::board::{Board, Booking};
use super::kinds::WHOLE;
use super::request::{Request, Shape};
use super::site::Site;

use super::{Decision, Pool, WaitReason, Waiter};
use crate::fleet::Node;
use crate::time::Timestamp;

/// Enough to tell whether a waiter's shunned and draining nodes are the only ones with room.
const FREE_SITES_KEPT: usize = 64;

pub struct Explainer<'e, 'a> {
    pool: &'e Pool<'a>,
    board: &'e Board<'a>,
    /// Some of the sites that have room for each shape at this instant, and the most in one zone.
    free: BTreeMap<Shape<'a>, (Vec<&'e Site<'a>>, usize)>,
    unbooked: BTreeMap<(Shape<'a>, usize), Result<WaitReason, u16>>,
}

impl<'e, 'a> Explainer<'e, 'a> {
    pub fn new(pool: &'e Pool<'a>, board: &'e Board<'a>) -> Self {
        Self { pool, board, free: BTreeMap::new(), unbooked: BTreeMap::new() }
    }

    pub fn why_later(&mut self, waiter: &Waiter<'_>, booking: &Booking<'a>) -> WaitReason {
        let Request { shape, nodes, .. } = booking.request;
        let board = self.board;
        let sites = &board.sites;
        if booking.seats.iter().any(|s| s.track > 0 || sites[s.site].present().is_none()) {
            return WaitReason::Reslice;
        }
        if self.lacks_only_volumes(shape, nodes) {
            return WaitReason::Volumes;
        }
        let now = self.pool.now;
        let (free, most_in_a_zone) = self.sites_with_room(shape);
        let shunned = |site: &&Site<'_>| {
            waiter.shunned.iter().any(|(node, until)| *node == site.node.name && *until > now)
        };
        let draining = |site: &&Site<'_>| {
            booking.drains.iter().any(|d| d.node == site.node.name && board.goes_on(d))
        };
        if *most_in_a_zone < nodes {
            WaitReason::Busy
        } else if waiter.not_before > now || free.iter().any(shunned) {
            WaitReason::Retry
        } else if free.iter().all(draining) {
            WaitReason::Draining
        } else {
            WaitReason::Earlier
        }
    }

    fn sites_with_room(&mut self, shape: Shape<'a>) -> &(Vec<&'e Site<'a>>, usize) {
        let (board, now) = (self.board, self.pool.now);
        self.free.entry(shape).or_insert_with(|| {
            let has_room = |site: &&Site<'_>| {
                site.fits_now(&shape, &site.tracks[0].timeline.peak_until(now), &board.setting)
            };
            let mut free: Vec<_> = board.sites.iter().filter(has_room).collect();
            let most = most_in_one_zone(free.iter().map(|site| site.node));
            free.truncate(FREE_SITES_KEPT);
            (free, most)
        })
    }

    /// Whether the request would fit now if it had no disk, and does not fit with one.
    fn lacks_only_volumes(&mut self, shape: Shape<'a>, nodes: usize) -> bool {
        shape.has_disk
            && self.sites_with_room(shape).1 < nodes
            && self.sites_with_room(Shape { has_disk: false, ..shape }).1 >= nodes
    }

    pub fn why_unbooked(&mut self, waiter: &Waiter<'a>) -> Decision {
        let ask = waiter.ask;
        let request = match Request::of(waiter, self.pool, &self.board.setting.kinds) {
            Ok(request) => request,
            Err(why) => return Decision::Impossible(why),
        };
        let key = (request.shape, request.nodes);
        let diagnosis = self.unbooked.entry(key).or_insert_with(|| diagnose(&request, self.board));
        match diagnosis.clone() {
            Ok(_) if waiter.not_before == Timestamp::NEVER => {
                Decision::Wait { start: None, reason: WaitReason::Retry, promise: None }
            }
            Ok(_) if self.lacks_only_volumes(request.shape, request.nodes) => {
                Decision::Wait { start: None, reason: WaitReason::Volumes, promise: None }
            }
            Ok(reason) => Decision::Wait { start: None, reason, promise: None },
            Err(most) => Decision::Impossible(format!(
                "no node is sliced into more than {most} of {}, and none can be re-sliced; ask \
                 for {most} or fewer, not {}",
                ask.sku, ask.count
            )),
        }
    }
}

/// Why a request has no start time or, if it never will, the most slices that a node has.
fn diagnose(request: &Request<'_>, board: &Board<'_>) -> Result<WaitReason, u16> {
    let (pool, shape) = (&board.setting.pool, &request.shape);
    let nodes = &pool.fleet.nodes;
    let holds = |node: &Node| board.setting.devices_on(node, shape.lane);
    let reslices = |node: &Node| node.on_demand.is_some();
    let settled = |node: &Node| {
        let standing = pool.standing.get(&node.name);
        let changing = standing.is_some_and(|standing| {
            standing.fence.is_some() || standing.layout_fixed_until.is_some_and(|at| at > pool.now)
        });
        !changing && !reslices(node) && node.withheld.is_none() && node.notes.is_empty()
    };

    // With no such slice at all, the sliced nodes may only be absent, and their size is unknown.
    let most = nodes.iter().map(holds).max().unwrap_or(0);
    if shape.lane != WHOLE && (1..shape.count).contains(&most) && nodes.iter().all(settled) {
        return Err(most);
    }
    if !nodes.is_empty() && !nodes.iter().any(|node| shape.selects(node)) {
        return Ok(WaitReason::Labels);
    }

    let but_for_others = |site: &&Site<'_>| {
        let has = match site.present() {
            Some(_) => holds(site.node),
            None => site.tracks[0].supply.counts()[shape.lane],
        };
        has.max(site.most_by_reslicing(shape.lane, &board.setting)) >= shape.count
    };
    let serving = || board.sites.iter().filter(|site| shape.selects(site.node));
    let unsliced = shape.lane != WHOLE && most == 0 && !nodes.iter().any(reslices);
    Ok(match most_in_one_zone(serving().filter(but_for_others).map(|site| site.node)) {
        0 if unsliced && serving().next().is_some() => WaitReason::NoProfile,
        0 => WaitReason::NoMachine,
        able if able < request.nodes => WaitReason::TooFewMachines,
        _ => WaitReason::Foreign,
    })
}

fn most_in_one_zone<'n>(nodes: impl Iterator<Item = &'n Node>) -> usize {
    let mut zones = BTreeMap::<&str, usize>::new();
    nodes.for_each(|node| *zones.entry(&node.zone).or_default() += 1);
    zones.into_values().max().unwrap_or(0)
}
