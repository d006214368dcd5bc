//! What a newcomer could have, found by the same search that would book it.

use std::collections::BTreeMap;
use std::time::Duration;

use super::board::Board;
use super::kinds::Lanes;
use super::request::{Request, Shape};
use super::search::Terms;
use super::site::Site;
use super::timeline::Load;
use super::track::Track;
use super::{Offer, Pool};
use crate::catalog::{DeviceKind, Sku};
use crate::time::Timestamp;

/// The shortest reservation that the client allows, and the one that it suggests.
const SHORTEST: Duration = Duration::from_mins(5);
pub const DEFAULT_LENGTH: Duration = Duration::from_hours(8);
/// The counts in the client's menu.
const USUAL_SIZES: [u32; 11] = [1, 2, 4, 8, 12, 16, 20, 24, 32, 40, 48];

static NO_LABELS: BTreeMap<String, String> = BTreeMap::new();

/// One offer for each SKU of the pool, once the queue has been served.
pub fn offers(pool: &Pool<'_>) -> Vec<Offer> {
    let mut board = Board::new(pool);
    board.book_queue(pool.queue);
    board.begin_reslices();
    let drains = board.drains();
    let terms = Terms { not_before: pool.now, shunned: &[], drains: &drains };
    let offer = |sku| {
        let mut offer = count_devices(sku, &board, terms);
        find_starts(&mut offer, sku, &mut board, terms);
        offer
    };
    pool.catalog.skus_of(&pool.machine.name).map(offer).collect()
}

fn count_devices(sku: &Sku, board: &Board<'_>, terms: Terms<'_>) -> Offer {
    let setting = &board.setting;
    let pool = &setting.pool;
    let one = Shape::new(sku, 1, None, &NO_LABELS, &setting.kinds);
    let end = pool.now + pool.allowances.span(SHORTEST);
    let mut offer = Offer { sku: sku.name.clone(), ..Offer::default() };
    for site in &board.sites {
        let Some(track) = site.present() else { continue };
        let pod = setting.pod(&one, site.node);
        let total = u32::from(in_service(site, track, one.lane, board));
        let open = end <= track.closes.min(terms.drained_by(&site.node.name));
        let peak = track.timeline.peak_until(end);
        let room = if open { track.supply.room(one.lane, &peak) } else { 0 };
        let free = pods_that_fit(site, &peak, &pod, room);

        offer.total += total;
        offer.free += free;
        offer.nodes += u32::from(total > 0);
        offer.full_nodes += u32::from(total > 0 && free == total);
        if site.is_idle(pool.now) {
            let most = site.most_by_reslicing(one.lane, setting);
            let after = pods_that_fit(site, &Load::default(), &pod, most);
            offer.by_reslicing += after.saturating_sub(free);
        }
    }
    offer
}

/// A site's devices of a lane, whoever holds them.
fn in_service(site: &Site<'_>, track: &Track<'_>, lane: usize, board: &Board<'_>) -> u16 {
    match track.supply.cards() {
        Some(cards) => cards.room(lane, Lanes::default()),
        None => board.setting.devices_on(site.node, lane),
    }
}

/// How many of `devices` could each have a pod.
fn pods_that_fit(site: &Site<'_>, held: &Load, pod: &Load, devices: u16) -> u32 {
    let room = &site.node.room;
    let times = |room: u64, held: u32, each: u32| {
        room.saturating_sub(held.into()).checked_div(each.into()).unwrap_or(u64::MAX)
    };
    let fit = times(room.cpu_millis, held.cpu_millis, pod.cpu_millis)
        .min(times(room.memory_mib, held.memory_mib, pod.memory_mib))
        .min(times(room.pods.into(), held.pods.into(), 1));
    fit.min(devices.into()) as u32
}

fn find_starts(offer: &mut Offer, sku: &Sku, board: &mut Board<'_>, terms: Terms<'_>) {
    let pool = board.setting.pool;
    let (per_node, sites) = (sku.capacity_per_node, board.sites.len() as u32);
    let span = pool.allowances.span(DEFAULT_LENGTH);
    let mut start_of = |count: u32, nodes: u32| -> Option<Timestamp> {
        let shape = Shape::new(sku, count, None, &NO_LABELS, &board.setting.kinds);
        let request = Request { shape, nodes: nodes as usize, span };
        board.find(&request, terms).map(|seats| seats[0].start)
    };

    // Above one node, clients ask for whole nodes, and only of whole GPUs.
    let multinode = sku.kind == DeviceKind::Gpu;
    for size in USUAL_SIZES {
        let start = match size <= per_node {
            true => start_of(size, 1),
            false if multinode && size % per_node == 0 => start_of(per_node, size / per_node),
            false => None,
        };
        offer.size_etas.extend(start.map(|start| (size, start)));
    }
    offer.max_reservable = largest(per_node, |count| start_of(count, 1) == Some(pool.now));
    if multinode && offer.max_reservable == per_node {
        offer.max_reservable *= largest(sites, |nodes| start_of(per_node, nodes) == Some(pool.now));
    }
}

/// The largest number up to `most` that `holds` for, given that it holds for all below it.
pub fn largest(most: u32, mut holds: impl FnMut(u32) -> bool) -> u32 {
    let (mut low, mut high) = (0, most);
    while low < high {
        let middle = high - (high - low) / 2;
        if holds(middle) { low = middle } else { high = middle - 1 }
    }
    low
}
