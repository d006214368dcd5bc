//! Finds a request's earliest place on the board.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};

use super::board::{Board, is_loan};
use super::kinds::Lanes;
use super::request::Request;
use super::site::{Query, Seat};
use super::{Drain, Promise};
use crate::time::Timestamp;

/// The bound of a site that has not been looked at.
const UNKNOWN: Timestamp = Timestamp::from_millis(i64::MIN);

/// What a search must respect besides the bookings.
#[derive(Clone, Copy)]
pub(super) struct Terms<'t> {
    pub not_before: Timestamp,
    pub shunned: &'t [(String, Timestamp)],
    pub drains: &'t [Drain],
}

impl Terms<'_> {
    pub fn drained_by(&self, node: &str) -> Timestamp {
        self.drains
            .iter()
            .find(|drain| drain.node == node)
            .map_or(Timestamp::NEVER, |drain| drain.by)
    }
}

impl<'a> Board<'a> {
    /// The best of the earliest sets of seats, which all start together in one zone.
    pub(super) fn find(&mut self, request: &Request<'a>, terms: Terms<'_>) -> Option<Vec<Seat>> {
        if request.nodes > self.sites.len() {
            return None;
        }
        let (shape, from) = (&request.shape, terms.not_before.max(self.setting.pool.now));
        let Some(index) = self.indexes.get_mut(shape) else {
            return self.gather(
                request,
                terms,
                from,
                (0..self.sites.len()).map(|site| (UNKNOWN, site)),
            );
        };
        index.catch_up();
        let candidates = self.indexes[shape].candidates(request.span);
        self.gather(request, terms, from, candidates.map(|(start, site)| (start.max(from), site)))
    }

    /// Takes seats from the earliest on until one zone has enough that hold at the same time.
    /// `candidates` gives sites, each with a rising time before which it has no seat.
    fn gather(
        &self,
        request: &Request<'_>,
        terms: Terms<'_>,
        from: Timestamp,
        mut candidates: impl Iterator<Item = (Timestamp, usize)>,
    ) -> Option<Vec<Seat>> {
        let mut bound = UNKNOWN;
        let mut later = BinaryHeap::<Reverse<Seat>>::new();
        let mut zones = BTreeMap::<&str, Vec<Seat>>::new();
        loop {
            // No candidate still to come has a seat before `bound`.
            while later.peek().is_none_or(|Reverse(best)| bound < best.start) {
                let Some(candidate) = candidates.next() else { break };
                bound = candidate.0;
                later.extend(self.seat(candidate.1, request, terms, from, None).map(Reverse));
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
    pub(super) fn keep(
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

        let zone = |seat: &Seat| &self.sites[seat.site].node.zone;
        let together = seats.is_sorted_by(|a, b| a.site < b.site && zone(a) == zone(b));
        (seats.len() == request.nodes && together && (!is_loan(&seats) || is_loan(found)))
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
