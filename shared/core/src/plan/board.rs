//! The pool's future as booked so far, and the search for the next waiter's place in it.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap, HashMap};

use super::demand::{Demand, Outlook};
use super::draft::total;
use super::index::Index;
use super::kinds::Lanes;
use super::request::{Request, Shape};
use super::site::{Query, Seat, Setting, Site};
use super::track::Supply;
use super::{Drain, Pool, Promise, Standing, Waiter};
use crate::fleet::Node;
use crate::layout::NodeLayout;
use crate::time::Timestamp;

/// With more nodes and more waiters than this, an index saves more than it costs.
const INDEX_ABOVE: usize = 16;

static UNREMARKABLE: Standing =
    Standing { fence: None, resliced_at: None, layout_fixed_until: None };

pub struct Board<'a> {
    pub(super) setting: Setting<'a>,
    /// In order of name.
    sites: Vec<Site<'a>>,
    indexes: Option<BTreeMap<Shape<'a>, Index>>,
    /// The site of each booking, for the indexes to catch up with.
    changed: Vec<usize>,
    /// Absent from a pool with no on-demand node.
    demand: Option<Demand>,
    /// The sites to empty for a better layout, until supply or demand changes.
    to_drain: Option<Vec<usize>>,
}

pub struct Booking<'a> {
    pub start: Timestamp,
    pub(super) request: Request<'a>,
    /// One for each node.
    pub(super) seats: Vec<Seat>,
    pub(super) drains: Vec<Drain>,
}

/// What a search must respect besides the bookings.
#[derive(Clone, Copy)]
pub(super) struct Terms<'t> {
    pub not_before: Timestamp,
    pub shunned: &'t [(String, Timestamp)],
    pub drains: &'t [Drain],
}

impl<'a> Board<'a> {
    /// The claims, with no waiter booked.
    pub fn new(pool: &Pool<'a>) -> Self {
        let setting = Setting::new(pool);
        let nodes = &pool.fleet.nodes;
        let by_name: HashMap<_, _> = nodes.iter().map(|node| &*node.name).zip(0..).collect();
        let mut claims = vec![Vec::new(); nodes.len()];
        for claim in pool.claims {
            if let Some(&node) = by_name.get::<str>(&claim.placement.node) {
                Vec::push(&mut claims[node], claim);
            }
        }
        let site = |(node, claims): (&'a Node, Vec<_>)| {
            let standing = pool.standing.get(&node.name).unwrap_or(&UNREMARKABLE);
            Site::new(node, standing, &claims, &setting)
        };
        let mut sites: Vec<_> = nodes.iter().zip(claims).filter_map(site).collect();
        sites.sort_by_key(|site| &site.node.name);

        let indexes = (sites.len().min(pool.queue.len()) > INDEX_ABOVE).then(BTreeMap::new);
        let on_demand = sites.iter().any(|site| site.reslicing.is_some());
        let demand = on_demand.then(|| Demand::of(pool.memory, pool.queue, &setting));
        Self { setting, sites, indexes, changed: Vec::new(), demand, to_drain: None }
    }

    pub(super) fn sites(&self) -> &[Site<'a>] {
        &self.sites
    }

    pub fn starts_now(&self, booking: &Booking<'_>) -> bool {
        booking.start == self.setting.pool.now
    }

    pub fn book_queue(&mut self, queue: &[Waiter<'a>]) -> Vec<Option<Booking<'a>>> {
        queue.iter().map(|waiter| self.book(waiter)).collect()
    }

    /// Books a waiter behind all those booked so far. None if it can be given no start.
    pub fn book(&mut self, waiter: &Waiter<'a>) -> Option<Booking<'a>> {
        let request = Request::of(waiter.ask, &self.setting.pool, &self.setting.kinds).ok()?;
        let drains = match waiter.promise {
            Some(promise) => promise.drains.iter().filter(|d| self.goes_on(d)).cloned().collect(),
            None => self.drains(),
        };
        let terms =
            Terms { not_before: waiter.not_before, shunned: waiter.shunned, drains: &drains };
        let found = self.find(&request, terms)?;
        let kept = waiter.promise.and_then(|promise| self.keep(promise, &request, terms, &found));
        let seats = kept.unwrap_or(found);
        for seat in &seats {
            let site = &mut self.sites[seat.site];
            site.book(seat, &request.shape, request.span, &self.setting);
            if seat.rank.reslices {
                self.to_drain = None;
            }
            self.changed.push(seat.site);
        }
        Some(Booking { start: seats[0].start, request, seats, drains })
    }

    pub fn promise(&self, booking: Booking<'_>) -> Promise {
        let Booking { seats, mut drains, .. } = booking;
        drains.retain(|drain| self.goes_on(drain));
        let site = |seat: &Seat| &self.sites[seat.site];
        let cards = |seat: &Seat| match site(seat).tracks[seat.track].supply {
            Supply::Listed(_) => {
                let used = seat.devices.iter().rposition(|&picked| picked != 0);
                seat.devices[..used.map_or(0, |last| last + 1)].to_vec()
            }
            Supply::Counted(_) => Vec::new(),
        };
        let mut cards: Vec<_> = seats.iter().map(cards).collect();
        if cards.iter().all(Vec::is_empty) {
            cards.clear();
        }
        Promise {
            nodes: seats.iter().map(|seat| site(seat).node.name.clone()).collect(),
            lanes: seats.iter().map(|seat| seat.lane as u8).collect(),
            cards,
            drains,
        }
    }

    /// Settles the layouts of the idle nodes that should be re-sliced now. Nobody can be booked
    /// on their present layouts afterwards.
    pub fn begin_reslices(&mut self) -> Vec<(String, NodeLayout)> {
        let now = self.setting.pool.now;
        let mut begun = Vec::new();
        for site in 0..self.sites.len() {
            if self.sites[site].is_due(now) {
                begun.extend(self.settle_layout(site));
            }
        }
        while self.sites.iter().any(|site| site.is_idle(now)) {
            let drains = self.sites_to_drain().to_vec();
            let Some(site) = drains.into_iter().find(|&site| self.sites[site].is_idle(now)) else {
                break;
            };
            self.sites[site].plan_reslice(&self.setting);
            begun.extend(self.settle_layout(site));
        }
        begun
    }

    fn settle_layout(&mut self, index: usize) -> Option<(String, NodeLayout)> {
        let outlook = Outlook::new(self.demand.as_ref()?, &self.sites, &self.setting);
        let filled = outlook.next_layout(index, &self.sites[index])?;
        let site = &mut self.sites[index];
        (site.tracks[1].supply, site.tracks[1].draft) =
            (Supply::Counted(total(&filled.cards)), None);
        self.changed.push(index);
        self.to_drain = None;
        Some((site.node.name.clone(), filled.layout(&self.setting.kinds)))
    }

    /// The drains that a newcomer has to respect.
    pub(super) fn drains(&mut self) -> Vec<Drain> {
        let sites = self.sites_to_drain().to_vec();
        let drain = |site: &Site<'_>| Drain {
            node: site.node.name.clone(),
            by: site.next_reslice(),
            layout_of: site.standing.resliced_at,
        };
        sites.into_iter().map(|site| drain(&self.sites[site])).collect()
    }

    fn sites_to_drain(&mut self) -> &[usize] {
        let Some(demand) = &self.demand else { return &[] };
        let (sites, setting) = (&self.sites, &self.setting);
        self.to_drain
            .get_or_insert_with(|| Outlook::new(demand, sites, setting).worth_draining(sites))
    }

    pub(super) fn goes_on(&self, drain: &Drain) -> bool {
        self.site_named(&drain.node).is_some_and(|site| {
            let site = &self.sites[site];
            site.may_change_layout(self.setting.pool.now)
                && site.standing.resliced_at == drain.layout_of
        })
    }

    fn site_named(&self, name: &str) -> Option<usize> {
        self.sites.binary_search_by_key(&name, |site| &site.node.name).ok()
    }

    /// The best of the earliest sets of seats, which all start together in one zone.
    pub(super) fn find(&mut self, request: &Request<'a>, terms: Terms<'_>) -> Option<Vec<Seat>> {
        let Self { setting, sites, indexes, changed, .. } = self;
        if request.nodes > sites.len() {
            return None;
        }
        let shape = &request.shape;
        if let Some(indexes) = indexes {
            let build = || Index::new(shape, sites, changed.len(), setting);
            indexes.entry(*shape).or_insert_with(build).catch_up(shape, sites, changed, setting);
        }
        match &self.indexes {
            Some(indexes) => self.gather(request, terms, indexes[shape].candidates(request.span)),
            None => {
                let unknown = Timestamp::from_millis(i64::MIN);
                self.gather(request, terms, (0..self.sites.len()).map(|site| (unknown, site)))
            }
        }
    }

    /// Takes seats from the earliest on until one zone has enough that hold at the same time.
    /// `candidates` gives sites, each with a rising time before which it has no seat.
    fn gather(
        &self,
        request: &Request<'_>,
        terms: Terms<'_>,
        candidates: impl Iterator<Item = (Timestamp, usize)>,
    ) -> Option<Vec<Seat>> {
        let from = terms.not_before.max(self.setting.pool.now);
        let mut candidates = candidates.peekable();
        let mut later = BinaryHeap::<Reverse<Seat>>::new();
        let mut zones = BTreeMap::<&str, Vec<Seat>>::new();
        loop {
            while let Some((_, site)) = candidates.next_if(|&(bound, _)| {
                let bound = if self.indexes.is_some() { bound.max(from) } else { bound };
                later.peek().is_none_or(|Reverse(best)| bound < best.start)
            }) {
                later.extend(self.seat(site, request, terms, from, None).map(Reverse));
            }
            let Reverse(seat) = later.pop()?;
            if request.nodes == 1 {
                return Some(vec![seat]);
            }
            let zone = zones.entry(&self.sites[seat.site].node.zone).or_default();
            zone.push(seat);
            if zone.len() < request.nodes {
                continue;
            }
            for earlier in std::mem::take(zone) {
                match self.seat(earlier.site, request, terms, seat.start, None) {
                    Some(again) if again.start == seat.start => zone.push(again),
                    again => later.extend(again.map(Reverse)),
                }
            }
            if zone.len() == request.nodes {
                zone.sort_by_key(|seat| seat.site);
                return Some(std::mem::take(zone));
            }
        }
    }

    /// The promised seats, if they are as early as those `found` and no more of a loan.
    fn keep(
        &self,
        promise: &Promise,
        request: &Request<'_>,
        terms: Terms<'_>,
        found: &[Seat],
    ) -> Option<Vec<Seat>> {
        let start = found[0].start;
        let seat = |(at, name): (usize, &String)| {
            let lane = promise.lanes.get(at).map_or(request.shape.lane, |&lane| lane.into());
            let mut devices = Lanes::default();
            devices
                .iter_mut()
                .zip(promise.cards.get(at).into_iter().flatten())
                .for_each(|(d, p)| *d = *p);
            let seat =
                self.seat(self.site_named(name)?, request, terms, start, Some((lane, devices)));
            seat.filter(|seat| seat.start == start)
        };
        let seats: Vec<_> = promise.nodes.iter().enumerate().map(seat).collect::<Option<_>>()?;
        let lent = |seats: &[Seat]| seats.iter().any(|seat| seat.rank.lent > 0);
        let zone = |seat: &Seat| &self.sites[seat.site].node.zone;
        let together = seats.is_sorted_by(|a, b| a.site < b.site && zone(a) == zone(b));
        (seats.len() == request.nodes && together && (!lent(&seats) || lent(found)))
            .then_some(seats)
    }

    fn seat(
        &self,
        site: usize,
        request: &Request<'_>,
        terms: Terms<'_>,
        from: Timestamp,
        promised: Option<(usize, Lanes)>,
    ) -> Option<Seat> {
        let name = &self.sites[site].node.name;
        let shunned = terms.shunned.iter().filter(|(node, _)| node == name);
        let from = shunned.fold(from, |from, (_, until)| from.max(*until));
        let drained_by = terms.drained_by(name);
        let query = Query { shape: &request.shape, span: request.span, from, drained_by, promised };
        let seat = self.sites[site].earliest(site, &query, &self.setting);
        seat.filter(|seat| seat.start < Timestamp::NEVER)
    }
}

impl Terms<'_> {
    pub fn drained_by(&self, node: &str) -> Timestamp {
        self.drains
            .iter()
            .find(|drain| drain.node == node)
            .map_or(Timestamp::NEVER, |drain| drain.by)
    }
}
