//! The pool's future as booked so far.

use std::collections::{BTreeMap, HashMap};

use super::claims;
use super::demand::Demand;
use super::index::Index;
use super::request::{Request, Shape};
use super::search::Terms;
use super::setting::Setting;
use super::site::{Seat, Site};
use super::{Drain, Memory, Pool, Promise, Standing, Waiter};
use crate::fleet::Node;
use crate::time::Timestamp;

/// An index saves more than it costs with more nodes than this, and more waiters of one shape.
const INDEX_ABOVE_NODES: usize = 16;
const INDEX_ABOVE_WAITERS: usize = 3;

static UNREMARKABLE: Standing =
    Standing { fence: None, resliced_at: None, layout_fixed_until: None };

pub struct Board<'a> {
    pub(super) setting: Setting<'a>,
    /// In order of name.
    pub(super) sites: Vec<Site<'a>>,
    site_numbers: HashMap<&'a str, usize>,
    pub(super) indexes: BTreeMap<Shape<'a>, Index>,
    /// Absent from a pool with no on-demand node.
    pub(super) demand: Option<Demand>,
    /// The busy sites to empty for a better layout, once that has been worked out.
    pub(super) to_drain: Option<Vec<usize>>,
}

pub struct Booking<'a> {
    pub start: Timestamp,
    pub(super) request: Request<'a>,
    /// One for each node.
    pub(super) seats: Vec<Seat>,
    pub(super) drains: Vec<Drain>,
}

impl Booking<'_> {
    pub fn is_loan(&self) -> bool {
        is_loan(&self.seats)
    }
}

pub(super) fn is_loan(seats: &[Seat]) -> bool {
    seats.iter().any(|seat| seat.rank.lent > 0)
}

impl<'a> Board<'a> {
    /// The claims, with no waiter booked.
    pub fn new(pool: &Pool<'a>) -> Self {
        let setting = Setting::new(pool);
        let held = claims::by_node(&setting);
        let mut by_node = held.chunk_by(|a, b| a.node == b.node).peekable();
        let site = |(index, node): (usize, &'a Node)| {
            let claims = by_node.next_if(|claims| claims[0].node == index).unwrap_or_default();
            Site::new(
                node,
                pool.standing.get(&node.name).unwrap_or(&UNREMARKABLE),
                claims,
                &setting,
            )
        };
        let sites: Vec<_> = pool.fleet.nodes.iter().enumerate().filter_map(site).collect();
        let on_demand = sites.iter().any(|site| site.reslicing.is_some());
        let demand = on_demand.then(|| Demand::of(pool.memory, pool.queue, &setting));
        Self {
            setting,
            site_numbers: sites.iter().map(|site| &*site.node.name).zip(0..).collect(),
            sites,
            indexes: BTreeMap::new(),
            demand,
            to_drain: None,
        }
    }

    /// Moves on to a later time, as if everything booked so far had gone as planned.
    pub fn advance(&mut self, now: Timestamp, memory: &Memory) {
        self.setting.pool.now = now;
        self.sites.iter_mut().for_each(|site| site.advance(now));
        self.indexes.clear();
        self.to_drain = None;
        if let Some(demand) = &mut self.demand {
            *demand = Demand::of(memory, &[], &self.setting);
        }
    }

    /// The next end of a booking or a re-slice, if one could lead to a re-slice.
    pub fn next_layout_event(&self) -> Option<Timestamp> {
        self.demand.as_ref()?;
        let tracks = self.sites.iter().flat_map(|site| &site.tracks);
        let steps = tracks.flat_map(|track| track.timeline.steps().iter().take(2));
        steps.map(|step| step.at).filter(|&at| at > self.setting.pool.now).min()
    }

    pub fn starts_now(&self, booking: &Booking<'_>) -> bool {
        booking.start == self.setting.pool.now
    }

    pub fn book_queue(&mut self, queue: &[Waiter<'a>]) -> Vec<Option<Booking<'a>>> {
        if self.sites.len() > INDEX_ABOVE_NODES {
            let Setting { pool, kinds, .. } = &self.setting;
            let mut waiters = BTreeMap::<_, usize>::new();
            for request in queue.iter().filter_map(|waiter| Request::of(waiter, pool, kinds).ok()) {
                *waiters.entry(request.shape).or_default() += 1;
            }
            waiters.retain(|_, waiters| *waiters > INDEX_ABOVE_WAITERS);
            self.indexes = Index::build(waiters.into_keys(), &self.sites, &self.setting);
        }
        // Layouts follow demand only once every promise has been honoured.
        let promised =
            queue.iter().rposition(|waiter| waiter.promise.is_some()).map_or(0, |last| last + 1);
        self.to_drain = Some(Vec::new());
        let mut bookings: Vec<_> =
            queue[..promised].iter().map(|waiter| self.book(waiter)).collect();
        self.to_drain = None;
        bookings.extend(queue[promised..].iter().map(|waiter| self.book(waiter)));
        bookings
    }

    /// Books a waiter behind all those booked so far. None if it can be given no start.
    pub fn book(&mut self, waiter: &Waiter<'a>) -> Option<Booking<'a>> {
        let request = Request::of(waiter, &self.setting.pool, &self.setting.kinds).ok()?;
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
            self.sites[seat.site].book(seat, &request.shape, request.span, &self.setting);
            self.note_change(seat.site);
        }
        Some(Booking { start: seats[0].start, request, seats, drains })
    }

    pub fn promise(&self, booking: Booking<'_>) -> Promise {
        let Booking { seats, mut drains, .. } = booking;
        drains.retain(|drain| self.goes_on(drain));
        let site = |seat: &Seat| &self.sites[seat.site];
        let cards = |seat: &Seat| {
            let used =
                seat.devices.iter().rposition(|&picked| picked != 0).map_or(0, |last| last + 1);
            let listed = site(seat).tracks[seat.track].supply.cards().is_some();
            seat.devices[..if listed { used } else { 0 }].to_vec()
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

    pub(super) fn note_change(&mut self, site: usize) {
        for (shape, index) in &mut self.indexes {
            index.note_change(site, shape, &self.sites, &self.setting);
        }
    }

    pub(super) fn site_named(&self, name: &str) -> Option<usize> {
        self.site_numbers.get(name).copied()
    }
}
