//! What users ask of the ledger. Each of these can be applied twice with the effect of once.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::schedule::Scene;
use crate::catalog::Catalog;
use crate::id::ReservationId;
use crate::ledger::Ledger;
use crate::plan::Ask;
use crate::reservation::{Ending, Outcome, Request, Reservation, State, Topic};
use crate::time::Timestamp;

pub const MAX_COLLABORATORS: usize = 20;
/// Far more edits than can be made while one message waits for its redelivery.
const EDITS_REMEMBERED: usize = 64;
/// Requests that are sent within this time of each other may be recorded in either order.
const USUAL_DELIVERY: Duration = Duration::from_secs(2);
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
    /// By someone who may act for the owner.
    CancelBy {
        operator: String,
        reason: Option<String>,
    },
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

impl Change {
    /// How it ends its reservation, if it is a cancel.
    pub fn ending(&self, now: Timestamp) -> Option<Ending> {
        match self {
            Self::Cancel => Some(Ending::cancelled(now)),
            Self::CancelBy { operator, reason } => {
                let text = match reason {
                    Some(reason) => format!("Cancelled by {operator}: {reason}"),
                    None => format!("Cancelled by {operator}, who gave no reason."),
                };
                Some(Ending::new(Outcome::Cancelled, text, now))
            }
            Self::Extend { .. } | Self::AddUser(_) | Self::Jupyter(_) | Self::Notify(..) => None,
        }
    }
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
        // One that was cancelled or refused enters live, so that its ending reaches its group.
        if let State::Ended(its_own) = &newcomer.state {
            ending = Some(its_own.clone());
            newcomer.state = State::Queued(Default::default());
        }
        self.place_behind_promises(&mut newcomer.request, now);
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
            Change::Cancel | Change::CancelBy { .. } => {
                self.end(id, change.ending(now).expect("it is a cancel"));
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

    /// A request that was delivered late goes behind those who were promised a start meanwhile.
    fn place_behind_promises(&self, request: &mut Request, now: Timestamp) {
        if now < request.arrived + USUAL_DELIVERY {
            return;
        }
        let is_promised = |waiter: &&Reservation| {
            matches!(&waiter.state, State::Queued(waiting) if waiting.promise.is_some())
                && now >= waiter.request.recorded + USUAL_DELIVERY
        };
        let promised = self.reservations.values().filter(is_promised);
        if let Some(last) = promised.map(|waiter| waiter.request.arrived).max() {
            request.arrived = request.arrived.max(last + Duration::from_millis(1));
        }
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
    } else if (Ask { exact: ours.ask.exact, ..theirs.ask.clone() }) != ours.ask {
        Some(
            "The parts of a multinode group must ask for the same type, count, length and labels; reserve again.",
        )
    } else {
        None
    }
}
