//! What the passing of time does, and when it next does something.

use std::time::Duration;

use super::Rules;
use crate::ledger::{Ledger, place_of};
use crate::reservation::{Ending, Outcome, Reservation, State};
use crate::time::{MINUTE, SECOND, Timestamp, spoken};

/// Minutes before the end, latest last.
const WARNINGS: [u32; 3] = [30, 15, 5];

impl Ledger {
    pub fn tick(&mut self, rules: &Rules, now: Timestamp) {
        let overdue = |unit: Vec<&Reservation>| {
            let is_due =
                |member: &&&Reservation| deadline(member, &unit, rules).is_some_and(|at| at <= now);
            unit.iter()
                .find(is_due)
                .map(|member| (member.id().clone(), overdue_ending(member, &unit, rules, now)))
        };
        let endings: Vec<_> = self.units().into_iter().filter_map(overdue).collect();
        for (id, ending) in endings {
            self.end(&id, ending);
        }
        for reservation in self.reservations.values_mut() {
            reservation.notices.retain(|notice| notice.until > now);
            if let State::Active(running) = &mut reservation.state {
                running.warned = WARNINGS
                    .into_iter()
                    .rfind(|&minutes| running.expires - MINUTE * minutes <= now);
            }
        }
    }

    /// When a pass should next look at the pool, if nothing else calls for one.
    pub fn next_look(&self, rules: &Rules, now: Timestamp) -> Option<Timestamp> {
        let mut looks = Vec::from_iter(self.agenda.review_at);
        for unit in self.units() {
            for member in &unit {
                looks.extend(deadline(member, &unit, rules));
                looks.extend(member.notices.iter().map(|notice| notice.until));
                looks.extend(member.chore().map(|_| now + SECOND * 5));
                match &member.state {
                    State::Preparing(starting) => {
                        looks.push(now + poll_interval(now.since(starting.since)))
                    }
                    State::Releasing { since, .. } => {
                        looks.push(now + poll_interval(now.since(*since)))
                    }
                    State::Active(running) => {
                        let warnings =
                            WARNINGS.into_iter().map(|minutes| running.expires - MINUTE * minutes);
                        looks.extend(warnings.filter(|at| *at > now));
                    }
                    State::Queued(_) | State::Ended(_) => {}
                }
            }
        }
        looks.into_iter().min()
    }

    /// Whether nothing more can happen to it. A member of a group that ended incomplete is kept for
    /// a while, to pass its ending on to members that come late.
    pub fn is_finished(&self, reservation: &Reservation, rules: &Rules, now: Timestamp) -> bool {
        let request = &reservation.request;
        let awaits_peers = request.group.as_ref().is_some_and(|group| {
            reservation.attempt == 0
                && now < request.recorded + rules.incomplete_group
                && self.members(&group.id).len() < request.ask.nodes as usize
        });
        matches!(reservation.state, State::Ended(_)) && !awaits_peers
    }
}

pub(super) fn is_complete(unit: &[&Reservation]) -> bool {
    unit.len() >= unit[0].request.ask.nodes as usize
}

/// Most pods come up or go within two minutes; one that has not is asked after less often.
fn poll_interval(waited: Duration) -> Duration {
    match waited.as_secs() {
        0..120 => SECOND,
        120..600 => SECOND * 5,
        _ => SECOND * 30,
    }
}

fn deadline(member: &Reservation, unit: &[&Reservation], rules: &Rules) -> Option<Timestamp> {
    match &member.state {
        State::Queued(_) if is_complete(unit) => Some(place_of(unit).recorded + rules.queued),
        State::Queued(_) => Some(place_of(unit).recorded + rules.incomplete_group),
        State::Preparing(starting) => Some(starting.since + rules.preparing),
        State::Active(running) => Some(running.expires),
        State::Releasing { .. } | State::Ended(_) => None,
    }
}

fn overdue_ending(
    member: &Reservation,
    unit: &[&Reservation],
    rules: &Rules,
    now: Timestamp,
) -> Ending {
    match &member.state {
        State::Queued(_) if is_complete(unit) => {
            let waited = spoken(rules.queued);
            let reason = format!(
                "It waited {waited} in the queue, which is the limit. Reserve again, or ask for less."
            );
            Ending::new(Outcome::Cancelled, reason, now)
        }
        State::Queued(_) => {
            let (arrived, wanted, waited) =
                (unit.len(), member.request.ask.nodes, spoken(rules.incomplete_group));
            let reason = format!(
                "Its multinode group is incomplete: {arrived} of {wanted} parts came within {waited}. Reserve again."
            );
            Ending::failed(reason, now)
        }
        State::Preparing(starting) => {
            let (waited, step) = (spoken(rules.preparing), &starting.progress);
            Ending::failed(
                format!(
                    "The box was not ready after {waited}. Its last step: {step} Reserve again, or tell the operator."
                ),
                now,
            )
        }
        _ => Ending::new(Outcome::Expired, "Its time ran out.", now),
    }
}
