//! Finds out why boxes are slow to start. A pod's status says nothing of a network or a volume
//! that cannot be had: only events do.

use std::time::Duration;

use gpuslice_core::ledger::Ledger;
use gpuslice_core::lifecycle::sightings::PodSight;
use gpuslice_core::reservation::{Reservation, State};
use gpuslice_platform::disks::VolumeSight;
use gpuslice_platform::objects::{ObjectEvent, Pod};
use gpuslice_platform::ports::Result;
use gpuslice_platform::sight::{is_past_obstacles, obstacle};

use super::look::Looked;
use super::round::Pass;

/// Most boxes are up by then, and cost no look at the events.
const SLOW_AFTER: Duration = Duration::from_secs(5);

impl Pass<'_> {
    /// Replaces the sighting of each slow box by its obstacle, if it has one.
    pub(super) async fn diagnose(&self, ledger: &Ledger, looked: &mut Looked) {
        let service = self.invocation;
        let is_slow = |reservation: &&Reservation| {
            let (State::Preparing(starting), Some(seen)) =
                (&reservation.state, looked.sightings.get(reservation.id()))
            else {
                return false;
            };
            matches!(seen.pod, PodSight::Starting(_) | PodSight::Unschedulable(_))
                && service.now() >= starting.since + SLOW_AFTER
        };
        let slow: Vec<_> = ledger.reservations.values().filter(is_slow).collect();
        if slow.is_empty() {
            return;
        }
        let listed = service.outside.cluster.events(&service.settings.namespace, "type", "Warning");
        let warnings = listed.await;
        for reservation in slow {
            let id = reservation.id();
            let Some(pod) = looked.pods.get(id).filter(|pod| pod.status.phase != "Running") else {
                continue;
            };
            let found = match &warnings {
                Ok(warnings) => self.obstacle_of(reservation, pod, warnings).await,
                Err(fault) => Err(fault.clone()),
            };
            match found {
                Ok(Some(obstacle)) => {
                    drop(looked.sightings.entry(id.clone()).and_modify(|it| it.pod = obstacle))
                }
                Ok(None) => {}
                Err(fault) => {
                    service.note_stalled(format_args!("the events of {id} cannot be read: {fault}"))
                }
            }
        }
    }

    /// A warning outlasts its cause, so each is checked against what has happened since.
    async fn obstacle_of(
        &self,
        reservation: &Reservation,
        pod: &Pod,
        warnings: &[ObjectEvent],
    ) -> Result<Option<PodSight>> {
        let service = self.invocation;
        let latest = |is_its: &dyn Fn(&ObjectEvent) -> bool| {
            let obstacles = warnings.iter().filter(|it| is_its(it) && obstacle(it).is_some());
            obstacles.max_by_key(|warning| warning.last_timestamp).and_then(obstacle)
        };
        let volumes = service.volumes();
        let home = reservation.disk.as_ref().map(|mount| mount.claim());
        for claim in home.into_iter().chain(volumes.shared_claim(&reservation.request.user)) {
            if let Some(obstacle) = latest(&|warning| warning.involved_object.name == claim)
                && volumes.volume(&claim).await? == VolumeSight::Unbound
            {
                return Ok(Some(obstacle));
            }
        }
        let (namespace, uid) = (&service.settings.namespace, &pod.metadata.uid);
        let Some(obstacle) = latest(&|warning| warning.involved_object.uid == *uid) else {
            return Ok(None);
        };
        let history = service.outside.cluster.events(namespace, "involvedObject.uid", uid).await?;
        Ok((!history.iter().any(is_past_obstacles)).then_some(obstacle))
    }
}
