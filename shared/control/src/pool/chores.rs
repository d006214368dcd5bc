//! Makes, updates and removes boxes, as the committed ledger says.

use std::time::Duration;

use futures::future::try_join_all;
use futures::{StreamExt, stream};
use gpuslice_core::disk::Mount;
use gpuslice_core::ledger::Ledger;
use gpuslice_core::lifecycle::Chore;
use gpuslice_core::lifecycle::sightings::{PodSight, Report};
use gpuslice_core::reservation::{Reservation, State};
use gpuslice_platform::devbox::Spec;
use gpuslice_platform::objects::Pod;
use gpuslice_platform::ports::{Fault, Result};

use super::look::{CALLS_AT_ONCE, Looked};
use super::round::Pass;
use crate::disks;
use crate::intake::no_keys;

/// So that what was done is committed every second or two.
const MAX_CHORES_A_ROUND: usize = 128;
/// A pod that comes up or goes within this time saves a follow-up message, which takes a second.
const LINGER: Duration = Duration::from_millis(400);

impl Pass<'_> {
    /// Whether another round would learn something.
    pub(super) async fn do_chores(&mut self, ledger: &Ledger, looked: &Looked) -> bool {
        let due = ledger
            .reservations
            .values()
            .filter(|reservation| !self.stalled.contains(reservation.id()))
            .filter_map(|reservation| {
                let chore = reservation.chore()?;
                (chore != Chore::Remove || self.deletion(reservation, looked).is_some())
                    .then_some((reservation, chore))
            });
        let mut due: Vec<_> = due.collect();
        // Users wait for boxes to come and go; nobody waits for one to learn of its end.
        due.sort_by_key(|(reservation, chore)| {
            (*chore == Chore::Update, reservation.request.arrived)
        });
        due.truncate(MAX_CHORES_A_ROUND);
        let was_cut = due.len() == MAX_CHORES_A_ROUND;

        let chores = stream::iter(due).map(async |(reservation, chore)| {
            (reservation, chore, self.do_chore(reservation, chore, ledger, looked).await)
        });
        let outcomes: Vec<_> = chores.buffered(CALLS_AT_ONCE).collect().await;
        let mut last_moved = None;
        for (reservation, chore, outcome) in outcomes {
            let id = reservation.id();
            if chore != Chore::Update && outcome.is_ok() {
                last_moved = Some(reservation);
            }
            let report = outcome.unwrap_or_else(|fault| {
                self.invocation.note_stalled(format_args!("{chore:?} failed for {id}: {fault}"));
                self.stalled.insert(id.clone());
                report_of(reservation, chore, fault)
            });
            self.reports.extend(report.map(|report| (id.clone(), reservation.attempt, report)));
        }
        if let Some(reservation) = last_moved.filter(|_| !was_cut) {
            self.watched = self.linger(reservation).await;
        }
        last_moved.is_some() || !self.reports.is_empty()
    }

    async fn do_chore(
        &self,
        reservation: &Reservation,
        chore: Chore,
        ledger: &Ledger,
        looked: &Looked,
    ) -> Result<Option<Report>> {
        let service = self.invocation;
        let cluster = &*service.outside.cluster;
        if chore == Chore::Remove {
            let Some((pod, grace)) = self.deletion(reservation, looked) else { return Ok(None) };
            return cluster
                .delete(service.pods(), &pod.metadata.name, &pod.metadata.uid, grace)
                .await
                .map(|()| None);
        }
        let Some(placement) = reservation.state.placement() else { return Ok(None) };
        let make_claims = async {
            match chore {
                Chore::Provision => disks::make_claims(service, reservation, &placement.node).await,
                _ => Ok(()),
            }
        };
        let (keys, ()) = futures::try_join!(self.keys(reservation, chore), make_claims)?;
        let home_claim = reservation.disk.as_ref().map(Mount::claim);
        let shared_claim = service.volumes().shared_claim(&reservation.request.user);
        let peers = ledger.peers_of(reservation);
        let spec = Spec {
            reservation,
            placement,
            keys: &keys,
            peers: &peers,
            home_claim: home_claim.as_deref(),
            shared_claim: shared_claim.as_deref(),
        };
        let setup = reservation.wanted.clone();
        Ok(Some(match &reservation.state {
            State::Active(running) => Report::Updated {
                jupyter_port: service.template.update(cluster, spec, running.ports.ssh).await?,
                setup,
            },
            _ => {
                let (pod_uid, ports) = service.template.provision(cluster, spec).await?;
                Report::Provisioned { pod_uid, ports, setup }
            }
        }))
    }

    /// The pod to delete, and its grace if not the pod's own. A lost node's kubelet will never
    /// confirm that the pod has stopped, so there we do not wait for it.
    fn deletion<'l>(
        &self,
        reservation: &Reservation,
        looked: &'l Looked,
    ) -> Option<(&'l Pod, Option<u32>)> {
        let (pod, seen) =
            looked.pods.get(reservation.id()).zip(looked.sightings.get(reservation.id()))?;
        let is_lost = seen.machine.is_lost(&self.invocation.rules(), self.invocation.now());
        (is_lost || pod.metadata.deletion_timestamp.is_none())
            .then_some((pod, is_lost.then_some(0)))
    }

    async fn keys(&self, reservation: &Reservation, chore: Chore) -> Result<Vec<String>> {
        let owner = &reservation.request.github_user;
        let names = [owner].into_iter().chain(&reservation.wanted.collaborators);
        let keys = try_join_all(names.map(|name| self.invocation.outside.keys.of(name))).await?;
        if keys[0].is_empty() && chore == Chore::Provision {
            return Err(Fault::Refused(no_keys(owner)));
        }
        Ok(keys.concat())
    }

    async fn linger(&self, reservation: &Reservation) -> Option<Pod> {
        let is_leaving = reservation.chore() == Some(Chore::Remove);
        let has_moved =
            |pod: Option<&Pod>| match pod.filter(|pod| pod.metadata.belongs_to(reservation)) {
                Some(pod) => !is_leaving && !matches!(pod.sight(), PodSight::Starting(_)),
                None => is_leaving,
            };
        let cluster = &self.invocation.outside.cluster;
        cluster.await_pod(&reservation.pod_name(), LINGER, &has_moved).await
    }
}

fn report_of(reservation: &Reservation, chore: Chore, fault: Fault) -> Option<Report> {
    match (chore, fault) {
        (Chore::Provision, Fault::Refused(why)) => Some(Report::Unbuildable(why)),
        (Chore::Provision, Fault::Denied(why)) => {
            Some(Report::Denied(format!("The cluster refuses the box for now ({why}).")))
        }
        (Chore::Provision, fault) => {
            Some(Report::Delayed(format!("Still creating the box: {fault}.")))
        }
        (Chore::Update, Fault::Refused(why) | Fault::Missing(why)) => Some(Report::UpdateRefused {
            revision: reservation.wanted.revision,
            why: format!("The box could not be changed: {why}"),
        }),
        _ => None,
    }
}
