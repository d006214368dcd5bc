//! One node's future: its present layout, then each that is planned, with their bookings.

use std::time::Duration;

use super::cards::Cards;
use super::claims::{self, Held};
use super::draft::Draft;
use super::kinds::{Kinds, Lanes, WHOLE, narrow, only};
use super::request::Shape;
use super::setting::Setting;
use super::timeline::{Load, Window};
use super::track::{Rank, Supply, Track};
use super::{Fence, MOMENT, Standing};
use crate::catalog::Policy;
use crate::fleet::{Devices, Node, Strategy};
use crate::time::Timestamp;

/// A node that is in service, or will be once it has been re-sliced.
pub struct Site<'a> {
    pub node: &'a Node,
    standing: &'a Standing,
    pub resliced_at: Option<Timestamp>,
    /// In order of time; never empty.
    pub tracks: Vec<Track<'a>>,
    /// Set if the planner may give it another layout once its bookings have ended.
    pub reslicing: Option<Strategy>,
    pub has_leaving: bool,
    /// The latest start that is booked on it.
    last_start: Timestamp,
}

/// What to look for on a site.
#[derive(Clone, Copy)]
pub struct Query<'q> {
    pub shape: &'q Shape<'q>,
    pub span: Duration,
    pub from: Timestamp,
    /// It must have left the present layout by then.
    pub drained_by: Timestamp,
    /// Only this lane will do, and these devices are preferred.
    pub promised: Option<(usize, Lanes)>,
}

/// A place for one request on one site. Seats sort from the best to the worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Seat {
    pub start: Timestamp,
    pub rank: Rank,
    pub site: usize,
    /// One past the last if the site has to be re-sliced for it.
    pub track: usize,
    pub lane: usize,
    pub devices: Lanes,
}

impl<'a> Site<'a> {
    /// None if nothing can be planned on the node.
    pub fn new(
        node: &'a Node,
        standing: &'a Standing,
        claims: &[Held<'_>],
        setting: &Setting<'_>,
    ) -> Option<Self> {
        let (kinds, now) = (&setting.kinds, setting.pool.now);
        let (supply, leaving) = match &node.devices {
            Devices::Slots(slots) => {
                (Supply::Counted(only(WHOLE, narrow(*slots))), Lanes::default())
            }
            Devices::Counted(stock) => {
                let ours = stock.iter().map(|s| (&s.kind, s.usable.saturating_sub(s.foreign)));
                let leaving = stock.iter().map(|s| (&s.kind, s.leaving));
                (Supply::Counted(kinds.tally(ours)), kinds.tally(leaving))
            }
            Devices::Listed(cards) => {
                let cards = Cards::new(cards, kinds);
                let leaving = cards.leaving();
                (Supply::Listed(Box::new(cards)), leaving)
            }
        };
        let timeline = claims::timeline(claims, supply.cards(), now);
        let mut track = Track { supply, timeline, closes: Timestamp::NEVER, draft: None };
        let has_leaving = leaving != Lanes::default();
        if has_leaving {
            track.timeline.hold(now, now + MOMENT, &Load { devices: leaving, ..Load::default() });
        }

        let shared = has_foreign(node);
        match &standing.fence {
            None if node.withheld.is_none() => {}
            Some(Fence::Reslicing { layout, ready_at }) if !shared => {
                let tail = track.timeline.tail();
                let ready = if tail > now { tail + setting.reslice_time() } else { now + MOMENT };
                let supply = kinds.tally(layout.devices().iter().map(|(kind, n)| (kind, *n)));
                track = Track::planned(supply, ready.max(*ready_at), None);
            }
            _ => return None,
        }
        let can_slice = !shared && setting.pool.machine.model.is_some();
        let reslicing = node.on_demand.filter(|_| can_slice);
        Some(Self {
            node,
            standing,
            resliced_at: standing.resliced_at,
            tracks: vec![track],
            reslicing,
            last_start: now,
            has_leaving,
        })
    }

    /// Moves on to a later time, as if every re-slice so far had gone as planned.
    pub fn advance(&mut self, now: Timestamp) {
        while self.tracks.get(1).is_some_and(|next| next.timeline.start() <= now) {
            self.tracks.remove(0);
            self.resliced_at = Some(self.tracks[0].timeline.start());
        }
        self.tracks[0].timeline.advance(now);
    }

    /// The layout that the node has now, unless it is being re-sliced.
    pub fn present(&self) -> Option<&Track<'a>> {
        let settled = self.tracks.get(1).is_some_and(|next| next.draft.is_none());
        (self.standing.fence.is_none() && !settled).then(|| &self.tracks[0])
    }

    pub fn last(&self) -> &Track<'a> {
        &self.tracks[self.tracks.len() - 1]
    }

    /// The earliest that one more re-slice could begin.
    pub fn next_reslice(&self) -> Timestamp {
        self.last().timeline.tail().max(self.standing.layout_fixed_until.unwrap_or_default())
    }

    /// For how long it would be running down, if nothing more started on it.
    pub fn time_to_empty(&self, now: Timestamp) -> Duration {
        self.next_reslice().since(self.last_start.max(now))
    }

    /// Whether the planner is free to replace the present layout.
    pub fn may_change_layout(&self, now: Timestamp) -> bool {
        self.reslicing.is_some()
            && self.present().is_some()
            && self.standing.layout_fixed_until.is_none_or(|until| until <= now)
    }

    /// Whether it could be re-sliced now, and nobody is booked on it.
    pub fn is_idle(&self, now: Timestamp) -> bool {
        self.may_change_layout(now) && self.next_reslice() == now
    }

    /// Whether a planned re-slice should begin now.
    pub fn is_due(&self, now: Timestamp) -> bool {
        self.present().is_some_and(|track| track.closes == now)
    }

    /// When re-slices begin and end.
    pub fn layout_times(&self) -> impl Iterator<Item = Timestamp> {
        self.tracks.iter().flat_map(|track| [track.timeline.start(), track.closes])
    }

    /// The best of the earliest seats.
    pub fn earliest(&self, site: usize, query: &Query<'_>, setting: &Setting<'_>) -> Option<Seat> {
        let shape = query.shape;
        if !shape.selects(self.node) {
            return None;
        }
        let pod = setting.pod(shape, self.node);
        let on_track = |(index, track): (usize, &Track<'_>)| {
            let closes = if index == 0 { track.closes.min(query.drained_by) } else { track.closes };
            let promised = query.promised.as_ref();
            let lanes = self.lanes(track, shape, &setting.kinds);
            let seats = lanes.filter(|(_, lane)| promised.is_none_or(|(only, _)| only == lane));
            let seats = seats.filter_map(|(lent, lane)| {
                let fits = self.fits(track, lane, shape, &pod);
                let end_of = |start| start + query.span;
                let window = track.timeline.first_window(query.from, closes, end_of, fits)?;
                let promised = promised.map(|(_, devices)| devices);
                let (devices, rank) =
                    track.supply.choose(shape, lane, &window.peak, promised, &setting.kinds);
                let rank = self.complete(rank, lent);
                Some(Seat { start: window.start, rank, site, track: index, lane, devices })
            });
            seats.min()
        };
        self.tracks.iter().enumerate().find_map(on_track).or_else(|| {
            let (ready, rank) = self.after_reslice(shape, &pod, setting)?;
            let devices = only(shape.lane, shape.count);
            let (start, track) = (ready.max(query.from), self.tracks.len());
            Some(Seat { start, rank, site, track, lane: shape.lane, devices })
        })
    }

    /// Reports the start, rank and end of every window in which a request of this shape fits.
    pub fn openings(
        &self,
        shape: &Shape<'_>,
        setting: &Setting<'_>,
        mut report: impl FnMut(Timestamp, Rank, Timestamp),
    ) {
        if !shape.selects(self.node) {
            return;
        }
        let pod = setting.pod(shape, self.node);
        for track in &self.tracks {
            for (lent, lane) in self.lanes(track, shape, &setting.kinds) {
                let mut reached = Timestamp::from_millis(i64::MIN);
                let windows = track.timeline.windows(self.fits(track, lane, shape, &pod));
                for Window { start, end, peak } in windows {
                    if end > reached {
                        let (_, rank) =
                            track.supply.choose(shape, lane, &peak, None, &setting.kinds);
                        report(start, self.complete(rank, lent), end.min(track.closes));
                        reached = end;
                    }
                }
            }
        }
        if let Some((ready, rank)) = self.after_reslice(shape, &pod, setting) {
            report(ready, rank, Timestamp::NEVER);
        }
    }

    /// Whether the shape would fit on the present layout beside `load`.
    pub fn fits_now(&self, shape: &Shape<'_>, load: &Load, setting: &Setting<'_>) -> bool {
        let pod = setting.pod(shape, self.node);
        self.present().filter(|_| shape.selects(self.node)).is_some_and(|track| {
            let mut lanes = self.lanes(track, shape, &setting.kinds);
            lanes.any(|(_, lane)| self.fits(track, lane, shape, &pod)(load))
        })
    }

    pub fn book(&mut self, seat: &Seat, shape: &Shape<'_>, span: Duration, setting: &Setting<'_>) {
        if seat.track == self.tracks.len() {
            self.plan_reslice(setting);
        }
        self.last_start = self.last_start.max(seat.start);
        let load = Load { devices: seat.devices, ..setting.pod(shape, self.node) };
        let track = &mut self.tracks[seat.track];
        track.hold(seat.start, seat.start + span, load);
        if let Some(draft) = &mut track.draft {
            let needed = track.timeline.peak_until(Timestamp::NEVER).devices[seat.lane];
            draft.require(seat.lane, needed, setting.patterns(), &setting.kinds);
            track.supply = Supply::Counted(draft.reach(setting.patterns()));
        }
    }

    /// Ends the last layout with its last booking, and adds a blank one.
    pub fn plan_reslice(&mut self, setting: &Setting<'_>) {
        let (Some(draft), begins) = (self.blank(), self.next_reslice()) else { return };
        let last = self.tracks.len() - 1;
        self.tracks[last].closes = begins;
        let ready = begins + setting.reslice_time();
        self.tracks.push(Track::planned(draft.reach(setting.patterns()), ready, Some(draft)));
    }

    pub fn blank(&self) -> Option<Draft> {
        self.reslicing.map(|strategy| Draft::blank(self.node.gpus, strategy))
    }

    /// The most devices of a lane that a re-slice could give.
    pub fn most_by_reslicing(&self, lane: usize, setting: &Setting<'_>) -> u16 {
        let usable = match (&self.node.devices, self.present()) {
            (Devices::Counted(stock), Some(_)) => {
                setting.kinds.tally(stock.iter().map(|s| (&s.kind, s.usable)))
            }
            _ => Lanes::default(),
        };
        let gpus = narrow(self.node.gpus);
        match setting.kinds.profile(lane) {
            _ if self.node.on_demand.is_none() => 0,
            Some(profile) => narrow(profile.max_instances).saturating_mul(gpus),
            // A GPU that an unsliced node lacks is broken, and no layout brings it back.
            None if usable[1..].iter().all(|&slices| slices == 0) && usable[WHOLE] > 0 => {
                usable[WHOLE]
            }
            None => gpus,
        }
    }

    fn after_reslice(
        &self,
        shape: &Shape<'_>,
        pod: &Load,
        setting: &Setting<'_>,
    ) -> Option<(Timestamp, Rank)> {
        self.reslicing?;
        let ready = self.next_reslice() + setting.reslice_time();
        let fits = ready < Timestamp::NEVER
            && shape.count <= self.most_by_reslicing(shape.lane, setting)
            && Load::default().admits(pod, self.node);
        let blind = shape.policy() != Policy::Packed;
        fits.then_some((ready, Rank { reslices: true, blind, on_demand: true, ..Rank::default() }))
    }

    /// The lanes of a track that could serve the shape, each with how many sizes larger it is.
    fn lanes<'s>(
        &self,
        track: &'s Track<'_>,
        shape: &Shape<'_>,
        kinds: &'s Kinds,
    ) -> impl Iterator<Item = (usize, usize)> + use<'s> {
        let servers = kinds.servers(shape.lane);
        let may_substitute = self.node.on_demand.is_some() && !shape.exact;
        let servers = if may_substitute { servers } else { &servers[..1] };
        let count = shape.count;
        let stocked = match &track.supply {
            Supply::Counted(supply) => Some(supply),
            Supply::Listed(_) => None,
        };
        let enough = move |&(_, lane): &(usize, usize)| stocked.is_none_or(|s| s[lane] >= count);
        servers.iter().copied().enumerate().filter(enough)
    }

    fn fits(
        &self,
        track: &Track<'_>,
        lane: usize,
        shape: &Shape<'_>,
        pod: &Load,
    ) -> impl Fn(&Load) -> bool {
        move |peak| track.supply.room(lane, peak) >= shape.count && peak.admits(pod, self.node)
    }

    fn complete(&self, rank: Rank, lent: usize) -> Rank {
        Rank { lent: lent as u8, on_demand: self.node.on_demand.is_some(), ..rank }
    }
}

fn has_foreign(node: &Node) -> bool {
    match &node.devices {
        Devices::Slots(_) => false,
        Devices::Counted(stock) => stock.iter().any(|stock| stock.foreign > 0),
        Devices::Listed(cards) => cards.iter().any(|card| card.foreign != 0),
    }
}
