//! What the cluster shows of a reservation, and what follows from it.
//!
//! A reservation with no sighting is left as it is: unknown is neither gone nor free.

use std::collections::BTreeMap;

use super::Rules;
use crate::id::ReservationId;
use crate::ledger::{Ledger, Retiring};
use crate::reservation::{Ending, Oom, Ports, Reservation, Running, Setup, State, Topic};
use crate::time::{Timestamp, spoken};

/// After this many claims that came to nothing, the fault is taken to be the request's own.
const MAX_ATTEMPTS: u32 = 10;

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
    /// Its container cannot start, and the kubelet keeps trying.
    Failing {
        why: String,
        logs: Option<String>,
    },
    Ready {
        ip: Option<String>,
    },
    /// Taken from its node: evicted, deleted, or turned away by the kubelet.
    Displaced(String),
    /// It will never run again, wherever it is placed.
    Dead {
        why: String,
        logs: Option<String>,
    },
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

enum Verdict {
    Stay,
    Requeue(String),
    End(Ending),
}

impl Ledger {
    /// A report on an attempt that is over is dropped.
    pub fn report(&mut self, id: &ReservationId, attempt: u32, report: Report, now: Timestamp) {
        let Some(reservation) =
            self.reservations.get_mut(id).filter(|found| found.attempt == attempt)
        else {
            return;
        };
        match (&mut reservation.state, report) {
            (State::Preparing(starting), Report::Provisioned { pod_uid, ports, setup })
                if starting.ports.is_none() =>
            {
                starting.ports = Some(ports);
                reservation.pod_uid = Some(pod_uid);
                reservation.applied = setup;
            }
            (State::Preparing(starting), Report::Delayed(why)) if starting.ports.is_none() => {
                starting.progress = why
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
            match reservation.judge(sighting, interrupted, rules, now) {
                Verdict::Stay => {}
                Verdict::Requeue(why) => self.requeue(id, &why, rules, now),
                Verdict::End(ending) => self.end(id, ending),
            }
        }
        for (id, sighting) in sightings {
            match sighting.pod {
                PodSight::Gone => self.free(id, sightings),
                PodSight::Ready { .. } => self.activate(id, sightings, now),
                _ => {}
            }
        }
    }

    fn requeue(&mut self, id: &ReservationId, why: &str, rules: &Rules, now: Timestamp) {
        let refused = &self.reservations[id];
        let attempt = refused.attempt;
        if attempt >= MAX_ATTEMPTS {
            let reason = format!(
                "Kubernetes turned its pod away {attempt} times, last with: {why}. Tell the operator."
            );
            return self.end(id, Ending::failed(reason, now));
        }
        let shun = refused
            .state
            .placement()
            .map(|placement| (placement.node.clone(), now + rules.unschedulable * attempt));
        self.change_unit(id, |member| {
            member.shunned.retain(|(_, until)| *until > now);
            member.shunned.extend(shun.clone());
            member.release(None, now);
        });
        self.request_review();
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
                expires: now + member.duration,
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
        self.change_unit(id, |member| {
            if let Some(running) = running(member) {
                member.wanted.expires = Some(running.expires);
                member.wanted.revision += 1;
                member.state = State::Active(running);
            }
        });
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
            State::Preparing(starting) => {
                let troubled =
                    matches!(sighting.pod, PodSight::Unschedulable(_) | PodSight::Failing { .. });
                starting.troubled_since = troubled.then(|| starting.troubled_since.unwrap_or(now));
                let has_lasted =
                    |patience| starting.troubled_since.is_some_and(|since| now >= since + patience);
                match &sighting.pod {
                    _ if machine_lost => return Verdict::Requeue("its machine was lost".into()),
                    PodSight::Gone if starting.ports.is_none() => {}
                    PodSight::Gone => return Verdict::Requeue("its pod was deleted".into()),
                    PodSight::Displaced(why) => return Verdict::Requeue(why.clone()),
                    PodSight::Unschedulable(why) if has_lasted(rules.unschedulable) => {
                        return Verdict::Requeue(why.clone());
                    }
                    PodSight::Failing { why, logs } if has_lasted(rules.failing_start) => {
                        return failed(why.clone(), logs);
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
                    (PodSight::Displaced(why) | PodSight::Dead { why, .. }, _) => Some(why.clone()),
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
