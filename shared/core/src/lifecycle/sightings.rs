//! What the cluster shows of a reservation, and what follows from it.
//!
//! A reservation with no sighting is left as it is: unknown is neither gone nor free.

use std::collections::BTreeMap;

use super::Rules;
use super::retry::Retry;
use crate::id::ReservationId;
use crate::ledger::{Ledger, Retiring};
use crate::reservation::{Ending, Oom, Ports, Reservation, Running, Setup, Starting, State, Topic};
use crate::time::{Timestamp, spoken};

/// From a consistent read, made after the ledger was read.
#[derive(Clone, Debug, PartialEq)]
pub struct Sighting {
    pub pod: PodSight,
    pub machine: MachineSight,
    /// When its container was last killed for want of memory.
    pub oom_at: Option<Timestamp>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum PodSight {
    /// There is no pod of this reservation and attempt.
    Gone,
    /// The scheduler has found no room, and keeps trying.
    Unschedulable(String),
    /// On its way up, or restarting.
    Starting(String),
    /// It cannot start, and Kubernetes keeps trying.
    Failing {
        why: String,
        logs: Option<String>,
        culprit: Culprit,
    },
    Ready {
        ip: Option<String>,
    },
    /// Taken from its node: evicted, deleted, or turned away for want of room.
    Displaced(String),
    /// Turned away by a kubelet that cannot hand out its devices.
    Rejected(String),
    /// It will never run again, wherever it is placed.
    Dead {
        why: String,
        logs: Option<String>,
    },
}

/// Whose fault it is that a box cannot start. Only the request's own fault fails it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Culprit {
    Request,
    Node,
    /// Such as a quota, which no other node would escape.
    Cluster,
    /// The node, or a volume that only this request has.
    Unclear,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MachineSight {
    /// Ready, or not looked at.
    Fine,
    SilentSince(Timestamp),
    Gone,
}

impl MachineSight {
    pub fn is_lost(self, rules: &Rules, now: Timestamp) -> bool {
        match self {
            Self::Fine => false,
            Self::SilentSince(since) => now >= since + rules.node_loss,
            Self::Gone => true,
        }
    }
}

/// How a chore went.
#[derive(Clone, Debug, PartialEq)]
pub enum Report {
    Provisioned {
        pod_uid: String,
        ports: Ports,
        setup: Setup,
    },
    /// It will be tried again.
    Delayed(String),
    /// The cluster's rules refuse the box for now. If that lasts, it gives its devices back.
    Denied(String),
    /// The request itself is at fault.
    Unbuildable(String),
    Updated {
        jupyter_port: Option<u16>,
        setup: Setup,
    },
    /// This revision can never be applied.
    UpdateRefused {
        revision: u32,
        why: String,
    },
}

pub(super) enum Verdict {
    Stay,
    /// With the reason, as a sentence.
    Requeue(String, Retry),
    End(Ending),
}

impl Ledger {
    /// A report on an attempt that is over is dropped.
    pub fn report(
        &mut self,
        id: &ReservationId,
        attempt: u32,
        report: Report,
        rules: &Rules,
        now: Timestamp,
    ) {
        let Some(reservation) =
            self.reservations.get_mut(id).filter(|found| found.attempt == attempt)
        else {
            return;
        };
        match (&mut reservation.state, report) {
            (State::Preparing(starting), Report::Provisioned { pod_uid, ports, setup })
                if starting.ports.is_none() =>
            {
                (starting.ports, starting.troubled_since) = (Some(ports), None);
                reservation.pod_uid = Some(pod_uid);
                reservation.applied = setup;
            }
            (State::Preparing(starting), Report::Delayed(why)) if starting.ports.is_none() => {
                starting.progress = why
            }
            (State::Preparing(starting), Report::Denied(why)) if starting.ports.is_none() => {
                starting.progress.clone_from(&why);
                if now >= *starting.troubled_since.get_or_insert(now) + rules.unschedulable {
                    self.requeue(id, &why, Retry::Later, rules, now);
                }
            }
            (State::Preparing(_), Report::Unbuildable(why)) => {
                self.end(id, Ending::failed(why, now))
            }
            (State::Active(running), Report::Updated { jupyter_port, setup })
                if setup.revision > reservation.applied.revision =>
            {
                running.ports.jupyter = jupyter_port;
                reservation.applied = setup;
            }
            (State::Active(_), Report::UpdateRefused { revision, why })
                if revision == reservation.wanted.revision =>
            {
                let added_someone =
                    reservation.wanted.collaborators != reservation.applied.collaborators;
                reservation.applied.revision = revision;
                reservation.wanted =
                    Setup { expires: reservation.wanted.expires, ..reservation.applied.clone() };
                reservation.notify(
                    if added_someone { Topic::AddUser } else { Topic::Other },
                    why,
                    now,
                );
            }
            _ => {}
        }
    }

    pub fn observe(
        &mut self,
        sightings: &BTreeMap<ReservationId, Sighting>,
        rules: &Rules,
        now: Timestamp,
    ) {
        for (id, sighting) in sightings {
            let Some(reservation) = self.reservations.get_mut(id) else { continue };
            let record =
                reservation.state.placement().and_then(|placement| self.nodes.get(&placement.node));
            let interrupted = record
                .is_some_and(|record| matches!(record.retiring, Some(Retiring::Interrupted(_))));
            let verdict = reservation.judge(sighting, interrupted, rules, now);
            self.carry_out(id, verdict, rules, now);
        }
        for (id, sighting) in sightings {
            match sighting.pod {
                PodSight::Gone => self.free(id, sightings),
                PodSight::Ready { .. } => self.activate(id, sightings, now),
                _ => {}
            }
        }
        self.restore_lost_time(None, now);
    }

    pub(super) fn carry_out(
        &mut self,
        id: &ReservationId,
        verdict: Verdict,
        rules: &Rules,
        now: Timestamp,
    ) {
        match verdict {
            Verdict::Stay => {}
            Verdict::Requeue(why, retry) => self.requeue(id, &why, retry, rules, now),
            Verdict::End(ending) => self.end(id, ending),
        }
    }

    /// Gives up the claim of a reservation whose pod is gone. A group that is to queue again gives
    /// up its claims together, so that it is never part queued and part placed.
    fn free(&mut self, id: &ReservationId, sightings: &BTreeMap<ReservationId, Sighting>) {
        let Some(State::Releasing { ending, .. }) =
            self.reservations.get(id).map(|found| &found.state)
        else {
            return;
        };
        match ending.clone() {
            Some(ending) => {
                self.reservations
                    .entry(id.clone())
                    .and_modify(|freed| freed.state = State::Ended(ending));
            }
            None => {
                let is_gone =
                    |member| sightings.get(member).is_some_and(|seen| seen.pod == PodSight::Gone);
                if !self.unit_of(id).iter().all(is_gone) {
                    return;
                }
                self.change_unit(id, |member| member.state = State::Queued(Default::default()));
            }
        }
        self.request_review();
    }

    /// Starts the clock of a unit once every box of it answers.
    fn activate(
        &mut self,
        id: &ReservationId,
        sightings: &BTreeMap<ReservationId, Sighting>,
        now: Timestamp,
    ) {
        let running = |member: &Reservation| match (&member.state, &sightings.get(member.id())?.pod)
        {
            (State::Preparing(starting), PodSight::Ready { ip }) => Some(Running {
                placement: starting.placement.clone(),
                ports: starting.ports?,
                pod_ip: ip.clone(),
                claimed: starting.since,
                launched: now,
                expires: (now + member.duration).min(starting.ends_by.unwrap_or(Timestamp::NEVER)),
                lost_time: (now + member.duration)
                    .since(starting.ends_by.unwrap_or(Timestamp::NEVER)),
                warned: None,
                trouble: None,
                oom: None,
                gateway: None,
            }),
            _ => None,
        };
        let is_ready =
            |member: &ReservationId| self.reservations.get(member).and_then(running).is_some();
        if !is_ready(id) || !self.unit_of(id).iter().all(is_ready) {
            return;
        }
        let mut proven = Vec::new();
        self.change_unit(id, |member| {
            if let Some(running) = running(member) {
                proven.push(running.placement.node.clone());
                member.wanted.expires = Some(running.expires);
                member.wanted.revision += 1;
                member.state = State::Active(running);
            }
        });
        for node in proven {
            // During a quarantine, one box may start where the next would not.
            self.nodes
                .entry(node)
                .and_modify(|it| drop(it.quarantine.take_if(|it| it.until <= now)));
        }
    }
}

impl Reservation {
    fn judge(
        &mut self,
        sighting: &Sighting,
        interrupted: bool,
        rules: &Rules,
        now: Timestamp,
    ) -> Verdict {
        let failed = |reason: String, logs: &Option<String>| {
            Verdict::End(Ending { logs: logs.clone(), ..Ending::failed(reason, now) })
        };
        let machine_lost = sighting.machine.is_lost(rules, now);
        match &mut self.state {
            State::Preparing(_) if machine_lost => {
                Verdict::Requeue("Its machine was lost.".into(), Retry::Elsewhere)
            }
            // Until the box is made, only the reports of making it say how it fares.
            State::Preparing(Starting { ports: None, .. })
                if matches!(sighting.pod, PodSight::Gone | PodSight::Starting(_)) =>
            {
                Verdict::Stay
            }
            State::Preparing(starting) => {
                let troubled =
                    matches!(sighting.pod, PodSight::Unschedulable(_) | PodSight::Failing { .. });
                starting.troubled_since = troubled.then(|| starting.troubled_since.unwrap_or(now));
                let has_lasted =
                    |patience| starting.troubled_since.is_some_and(|since| now >= since + patience);
                let requeue = |why: &str, retry| Verdict::Requeue(why.into(), retry);
                match &sighting.pod {
                    PodSight::Gone => return requeue("Its pod was deleted.", Retry::Elsewhere),
                    PodSight::Displaced(why) => return requeue(why, Retry::Elsewhere),
                    PodSight::Rejected(why) => return requeue(why, Retry::WithoutNode),
                    PodSight::Unschedulable(why) if has_lasted(rules.unschedulable) => {
                        let why = format!("The Kubernetes scheduler found no room ({why}).");
                        return requeue(&why, Retry::Elsewhere);
                    }
                    PodSight::Failing { why, logs, culprit } if has_lasted(rules.failing_start) => {
                        return match culprit {
                            Culprit::Request => failed(why.clone(), logs),
                            Culprit::Node => requeue(why, Retry::WithoutNode),
                            Culprit::Unclear => requeue(why, Retry::Elsewhere),
                            Culprit::Cluster => requeue(why, Retry::Later),
                        };
                    }
                    PodSight::Dead { why, logs } => return failed(why.clone(), logs),
                    PodSight::Unschedulable(why) => {
                        starting.progress = format!("Waiting for the Kubernetes scheduler: {why}")
                    }
                    PodSight::Starting(step) | PodSight::Failing { why: step, .. } => {
                        starting.progress.clone_from(step)
                    }
                    PodSight::Ready { .. } if self.request.group.is_some() => {
                        starting.progress = "Ready; waiting for the rest of its group.".into();
                    }
                    PodSight::Ready { .. } => {}
                }
                Verdict::Stay
            }
            State::Active(running) => {
                if let Some(last) = sighting
                    .oom_at
                    .filter(|at| running.oom.as_ref().is_none_or(|oom| oom.last < *at))
                {
                    running.oom = Some(Oom {
                        count: running.oom.as_ref().map_or(0, |oom| oom.count) + 1,
                        last,
                    });
                }
                let node = &running.placement.node;
                let cause = match (&sighting.pod, sighting.machine) {
                    (PodSight::Ready { .. }, machine) if !machine.is_lost(rules, now) => None,
                    (pod, _)
                        if interrupted
                            && (machine_lost || !matches!(pod, PodSight::Starting(_))) =>
                    {
                        Some(format!(
                            "AWS took back its spot machine, {node} (a spot interruption)."
                        ))
                    }
                    (_, MachineSight::Gone) => {
                        Some(format!("Its node, {node}, was lost: it left the cluster."))
                    }
                    _ if machine_lost => Some(format!(
                        "Its node, {node}, was lost: silent for {}.",
                        spoken(rules.node_loss)
                    )),
                    (PodSight::Gone, _) => {
                        Some("Its pod was deleted or evicted from outside gpuslice.".into())
                    }
                    (
                        PodSight::Displaced(why)
                        | PodSight::Rejected(why)
                        | PodSight::Dead { why, .. },
                        _,
                    ) => Some(why.clone()),
                    _ => None,
                };
                if let Some(cause) = cause {
                    return failed(format!("{cause} Reserve again to go on."), &None);
                }
                running.trouble = match (&sighting.pod, sighting.machine) {
                    _ if interrupted => Some("Spot interruption: AWS takes this machine back within two minutes. Save your work.".into()),
                    (_, MachineSight::SilentSince(since)) => Some(format!("Its node has not answered since {since}.")),
                    (PodSight::Starting(why) | PodSight::Failing { why, .. }, _) => Some(format!("The box is not answering. {why}")),
                    _ => None,
                };
                Verdict::Stay
            }
            State::Queued(_) | State::Releasing { .. } | State::Ended(_) => Verdict::Stay,
        }
    }
}
