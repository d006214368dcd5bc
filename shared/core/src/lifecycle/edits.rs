//! What users ask of the ledger. Each of these can be applied twice with the effect of once.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::schedule::Scene;
use crate::catalog::Catalog;
use crate::id::ReservationId;
use crate::ledger::{Ledger, place_of};
use crate::plan::latest_end;
use crate::reservation::{Ending, Reservation, State, Topic};
use crate::time::{MINUTE, Timestamp, spoken};

pub const MAX_COLLABORATORS: usize = 20;
/// Far more edits than can be made while one message waits for its redelivery.
const EDITS_REMEMBERED: usize = 64;
const INHERITED: &str = "This box was started by the previous backend, so its users and Jupyter \
    cannot be changed from outside. Do it inside the box, or reserve a new one.";

/// A change to a live reservation, from someone already known to own it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Edit {
    pub id: ReservationId,
    /// The ID of the message that asked for it.
    pub message: String,
    pub change: Change,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Change {
    Cancel,
    /// `limit` bounds the reservation's whole length.
    Extend {
        by: Duration,
        limit: Duration,
    },
    AddUser(String),
    Jupyter(bool),
    /// Only tells the user something.
    Notify(Topic, String),
}

/// The edit cannot be judged without the fleet. Nothing was changed.
#[derive(Debug, PartialEq, Eq)]
pub struct NeedsFleet;

impl Ledger {
    /// Takes in a reservation, unless it does not belong in the group that it names.
    pub fn admit(&mut self, mut newcomer: Reservation, catalog: &Catalog, now: Timestamp) {
        let id = newcomer.id().clone();
        if self.reservations.contains_key(&id) {
            return;
        }
        let peers = newcomer
            .request
            .group
            .as_ref()
            .map(|group| self.members(&group.id))
            .unwrap_or_default();
        let mut ending = peers.iter().find_map(|peer| peer.state.ending().cloned());
        if let Some(objection) = peers.iter().find_map(|peer| objection(peer, &newcomer)) {
            newcomer.request.group = None;
            ending = Some(Ending::failed(objection, now));
        } else if peers.is_empty() {
            self.agenda.memory.note_arrival(
                catalog,
                &newcomer.request.ask,
                newcomer.request.recorded,
            );
        }
        // One that was cancelled before it came enters live, so that its ending reaches its group.
        if let State::Ended(cancelled) = &newcomer.state {
            ending = Some(cancelled.clone());
            newcomer.state = State::Queued(Default::default());
        }
        self.reservations.insert(id.clone(), newcomer);
        if let Some(ending) = ending {
            self.end(&id, Ending { at: now, ..ending });
        }
        self.request_review();
    }

    pub fn edit(
        &mut self,
        edit: &Edit,
        scene: Option<&Scene<'_>>,
        now: Timestamp,
    ) -> Result<(), NeedsFleet> {
        let Edit { id, message, change } = edit;
        let is_open = |target: &Reservation| {
            target.state.ending().is_none() && !target.edits_seen.contains(message)
        };
        if !self.reservations.get(id).is_some_and(is_open) {
            return Ok(());
        }
        let is_inherited = self.reservations[id].inherited_pod.is_some();
        let answer = match change {
            Change::AddUser(_) if is_inherited => (Topic::AddUser, Some(INHERITED.into())),
            Change::Jupyter(_) if is_inherited => (Topic::Other, Some(INHERITED.into())),
            Change::Cancel => {
                self.end(id, Ending::cancelled(now));
                return Ok(());
            }
            Change::Extend { by, limit } => {
                (Topic::Extension, self.extend(id, *by, *limit, scene)?.err())
            }
            Change::AddUser(name) => (Topic::AddUser, self.add_user(id, name).err()),
            Change::Jupyter(on) => {
                self.reservations.entry(id.clone()).and_modify(|target| {
                    target.wanted.jupyter = *on;
                    target.wanted.revision += 1;
                });
                (Topic::Other, None)
            }
            Change::Notify(topic, text) => (*topic, Some(text.clone())),
        };
        self.reservations.entry(id.clone()).and_modify(|target| {
            match answer {
                (topic, Some(refusal)) => target.notify(topic, refusal, now),
                (topic, None) => target.withdraw(topic),
            }
            target.edits_seen.push(message.clone());
            if target.edits_seen.len() > EDITS_REMEMBERED {
                target.edits_seen.remove(0);
            }
        });
        Ok(())
    }

    fn add_user(&mut self, id: &ReservationId, name: &str) -> Result<(), String> {
        let present = &self.reservations[id].wanted.collaborators;
        if present.len() >= MAX_COLLABORATORS && !present.iter().any(|known| known == name) {
            return Err(format!(
                "A box takes at most {MAX_COLLABORATORS} collaborators; reserve another for the rest."
            ));
        }
        self.change_unit(id, |member| {
            if !member.wanted.collaborators.iter().any(|known| known == name) {
                member.wanted.collaborators.push(name.to_owned());
            }
            // Adding someone again fetches their keys again.
            member.wanted.revision += 1;
        });
        Ok(())
    }

    fn extend(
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
        let expires = running.expires;
        let within_limit = limit.saturating_sub(target.duration);
        if by > within_limit {
            let why =
                format!("An extension cannot take a reservation past {} in all", spoken(limit));
            return Ok(Err(shortfall(&why, within_limit)));
        }
        let unclaimed = self.room_to_extend(id, expires, by, scene)?;
        if by > unclaimed {
            let why = "This reservation started ahead of an earlier request, which needs its devices next";
            return Ok(Err(shortfall(why, unclaimed)));
        }
        self.change_unit(id, |member| {
            if let State::Active(running) = &mut member.state {
                running.expires = expires + by;
                member.duration += by;
                member.wanted.expires = Some(running.expires);
                member.wanted.revision += 1;
            }
        });
        self.request_review();
        Ok(Ok(()))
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
        let passed = self.queue().iter().take_while(|waiter| place_of(waiter) < place).count();
        if passed == 0 {
            return Ok(by);
        }
        let scene = scene.ok_or(NeedsFleet)?;
        let until = expires + scene.allowances.grace;
        Ok(self.as_pool(scene, |pool| latest_end(pool, &unit, until + by, passed)).since(until))
    }
}

fn objection(peer: &Reservation, newcomer: &Reservation) -> Option<&'static str> {
    let (theirs, ours) = (&peer.request, &newcomer.request);
    if theirs.user != ours.user {
        Some("That multinode group is someone else's; send the request again with a new group ID.")
    } else if theirs.group == ours.group {
        Some(
            "Its multinode group has a part with this node_index already; number the parts from 0, once each.",
        )
    } else if theirs.ask != ours.ask {
        Some(
            "The parts of a multinode group must ask for the same type, count, length and labels; reserve again.",
        )
    } else {
        None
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
