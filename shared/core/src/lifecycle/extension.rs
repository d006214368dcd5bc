//! Lengthens a running reservation, but never at the cost of an earlier request that it passed.

use std::time::Duration;

use super::edits::NeedsFleet;
use super::schedule::Scene;
use crate::id::ReservationId;
use crate::ledger::{Ledger, place_of};
use crate::plan::latest_end;
use crate::reservation::{Reservation, State, SuspendedPromise, Topic, Waiting};
use crate::time::{MINUTE, SECOND, Timestamp, spoken};

const PASSED: &str =
    "This reservation started ahead of an earlier request, which needs its devices next";

impl Ledger {
    /// The inner error is the refusal, in words for the user.
    pub(super) fn extend(
        &mut self,
        id: &ReservationId,
        by: Duration,
        limit: Duration,
        scene: Option<&Scene<'_>>,
    ) -> Result<Result<(), String>, NeedsFleet> {
        let target = &self.reservations[id];
        let State::Active(running) = &target.state else {
            return Ok(Err("It has not started yet, and its time runs only from then; extend it once it is active.".into()));
        };
        let within_limit = limit.saturating_sub(target.duration);
        if by > within_limit {
            let why =
                format!("An extension cannot take a reservation past {} in all", spoken(limit));
            return Ok(Err(shortfall(&why, within_limit)));
        }
        let unclaimed = self.room_to_extend(id, running.expires, by, scene)?;
        if by > unclaimed {
            return Ok(Err(shortfall(PASSED, unclaimed)));
        }
        self.change_unit(id, |member| {
            member.postpone_end(by);
            member.duration += by;
        });
        self.request_review();
        Ok(Ok(()))
    }

    /// Gives each box that was slow to start as much of its lost time as delays nobody it passed.
    /// Without a scene, that is done only for those who have passed nobody.
    pub(super) fn restore_lost_time(&mut self, scene: Option<&Scene<'_>>, now: Timestamp) {
        let loss_of = |holder: &Reservation| match &holder.state {
            State::Active(running) if !running.lost_time.is_zero() => {
                Some((holder.id().clone(), running.expires, running.lost_time))
            }
            _ => None,
        };
        while let Some((id, expires, lost)) = self.reservations.values().find_map(loss_of) {
            self.request_review();
            let Ok(restored) = self.room_to_extend(&id, expires, lost, scene) else { return };
            let cut = lost - restored;
            self.change_unit(&id, |member| {
                member.postpone_end(restored);
                member.duration = member.duration.saturating_sub(cut);
                let State::Active(running) = &mut member.state else { return };
                running.lost_time = Duration::ZERO;
                if cut >= SECOND {
                    let cut = spoken(cut);
                    let note =
                        format!("It was slow to start, and is {cut} shorter for that. {PASSED}.");
                    running.placement.notes.push(note.clone());
                    member.notify(Topic::Other, note, now);
                }
            });
        }
    }

    /// Remembers the promises that the plan which follows cannot keep, and forgets those whose
    /// nodes are back or gone.
    pub(super) fn note_suspended_promises(&mut self, scene: &Scene<'_>) {
        let suspended = |waiter: &Reservation| match &waiter.state {
            State::Queued(waiting) => Some((waiter.id().clone(), self.suspended(waiting, scene))),
            _ => None,
        };
        for (id, promise) in Vec::from_iter(self.reservations.values().filter_map(suspended)) {
            if let Some(Reservation { state: State::Queued(waiting), .. }) =
                self.reservations.get_mut(&id)
            {
                waiting.suspended = promise;
            }
        }
    }

    fn suspended(&self, waiting: &Waiting, scene: &Scene<'_>) -> Option<SuspendedPromise> {
        let is_out_of_service = |name: &String| {
            scene.fleet.node(name).is_some_and(|node| node.withheld.is_some())
                || self.nodes.get(name).is_some_and(|it| it.quarantine_at(scene.now).is_some())
        };
        let noted = waiting.suspended.clone().filter(|it| it.nodes.iter().any(is_out_of_service));
        noted.or_else(|| {
            let nodes = &waiting.promise.as_ref()?.nodes;
            // The outlook has the start to the nearest minute.
            let start = waiting.outlook.as_ref()?.start? - MINUTE / 2;
            nodes
                .iter()
                .any(is_out_of_service)
                .then(|| SuspendedPromise { nodes: nodes.clone(), start })
        })
    }

    /// How much of `by` delays none of the requests that this one passed: those that came before
    /// it and still wait.
    fn room_to_extend(
        &self,
        id: &ReservationId,
        expires: Timestamp,
        by: Duration,
        scene: Option<&Scene<'_>>,
    ) -> Result<Duration, NeedsFleet> {
        let unit = self.unit_of(id);
        let members: Vec<_> = unit.iter().map(|member| &self.reservations[member]).collect();
        let place = place_of(&members);
        let mut passed = self.queue();
        passed.retain(|waiter| place_of(waiter) < place);
        if passed.is_empty() {
            return Ok(by);
        }
        let scene = scene.ok_or(NeedsFleet)?;
        let suspended = passed.iter().filter_map(|waiter| match &waiter[0].state {
            State::Queued(waiting) => self.suspended(waiting, scene),
            _ => None,
        });
        let is_ours = |node: &String| unit.iter().any(|member| self.is_claimed(member, node));
        let starts = suspended.filter(|it| it.nodes.iter().any(is_ours)).map(|it| it.start);
        let until = expires + scene.allowances.grace;
        let wanted = starts.fold(until + by, Timestamp::min);
        Ok(self.as_pool(scene, |pool| latest_end(pool, &unit, wanted, passed.len())).since(until))
    }
}

impl Reservation {
    fn postpone_end(&mut self, by: Duration) {
        if let State::Active(running) = &mut self.state {
            running.expires = running.expires + by;
            self.wanted.expires = Some(running.expires);
            self.wanted.revision += 1;
        }
    }
}

fn shortfall(why: &str, room: Duration) -> String {
    // Rounded down, so that asking for exactly the figure shown succeeds.
    let hours = (room.as_secs_f64() / 36.0).floor() / 100.0;
    if room < MINUTE {
        format!("{why}. It cannot be extended; make a new reservation for the time after it.")
    } else {
        let minutes = Duration::from_secs(room.as_secs() / 60 * 60);
        format!(
            "{why}. It can have at most {hours} more hours ({}); ask for that or less.",
            spoken(minutes)
        )
    }
}
