//! Looks at the pods and nodes of the reservations that may have moved.

use std::collections::{BTreeMap, HashMap};

use futures::{StreamExt, stream};
use gpuslice_core::id::ReservationId;
use gpuslice_core::ledger::Ledger;
use gpuslice_core::lifecycle::Chore;
use gpuslice_core::lifecycle::sightings::{MachineSight, PodSight, Sighting};
use gpuslice_core::reservation::{Reservation, State};
use gpuslice_platform::inventory::Inventory;
use gpuslice_platform::objects::{Node, Pod, slim};
use gpuslice_platform::ports::{Collection, Kind, Result};
use gpuslice_platform::sight;
use serde::de::DeserializeOwned;

use super::round::Pass;

pub const CALLS_AT_ONCE: usize = 16;
/// Past this many pods, one list costs less than a read of each.
const MAX_SINGLE_READS: usize = 48;
const LOG_LINES: u32 = 30;
const MAX_LOG_CHARS: usize = 3000;

#[derive(Default)]
pub struct Looked {
    pub sightings: BTreeMap<ReservationId, Sighting>,
    /// The pods behind those sightings that were read after the ledger.
    pub pods: BTreeMap<ReservationId, Pod>,
    /// Read after the ledger, if at all.
    pub inventory: Option<Inventory>,
}

struct Index<'a> {
    pods: HashMap<&'a str, &'a Pod>,
    nodes: HashMap<&'a str, &'a Node>,
}

impl<'a> Index<'a> {
    fn new(inventory: &'a Inventory, namespace: &str) -> Self {
        let ours = inventory.pods.iter().filter(|pod| pod.metadata.namespace == namespace);
        Self {
            pods: ours.map(|pod| (pod.metadata.name.as_str(), pod)).collect(),
            nodes: inventory.nodes.iter().map(|node| (node.metadata.name.as_str(), node)).collect(),
        }
    }

    fn pod(&self, reservation: &Reservation) -> Option<&'a Pod> {
        self.pods.get(reservation.pod_name().as_str()).copied()
    }

    fn is_node_fine(&self, name: &str) -> bool {
        self.nodes.get(name).is_some_and(|node| node.is_ready())
    }
}

impl Pass<'_> {
    /// Good news is taken from the survey or the last round's watch. Anything that could end a
    /// reservation or free a device is read now, after the ledger. A read that fails gives no
    /// sighting.
    pub(super) async fn look(&mut self, ledger: &Ledger) -> Looked {
        let watched = self.watched.take();
        let namespace = &self.invocation.settings.namespace;
        let survey = self.survey.map(|survey| Index::new(survey, namespace));
        let mut looked = Looked::default();
        let mut doubtful = Vec::new();
        for reservation in ledger.reservations.values() {
            let Some(placement) = reservation.state.placement() else { continue };
            let suspect_node = survey
                .as_ref()
                .filter(|survey| !survey.is_node_fine(&placement.node))
                .map(|_| placement.node.as_str());
            let earlier = match (&reservation.state, &survey) {
                (State::Active(_), None) => continue,
                (_, None) if reservation.chore() == Some(Chore::Provision) => continue,
                (State::Active(_), Some(survey)) => survey.pod(reservation),
                (State::Preparing(_), None) => watched.as_ref(),
                _ => None,
            };
            let seen = sighting(reservation, earlier, MachineSight::Fine);
            if suspect_node.is_none() && matches!(seen.pod, PodSight::Ready { .. }) {
                looked.sightings.insert(reservation.id().clone(), seen);
            } else {
                doubtful.push((reservation, suspect_node));
            }
        }

        let inventory =
            if doubtful.len() > MAX_SINGLE_READS { self.inventory().await } else { None };
        let listed = inventory.as_ref().map(|inventory| Index::new(inventory, namespace));
        let mut reads = stream::iter(doubtful)
            .map(async |(reservation, node)| {
                (reservation.id(), self.read(reservation, node, listed.as_ref()).await)
            })
            .buffered(CALLS_AT_ONCE);
        while let Some((id, read)) = reads.next().await {
            match read {
                Ok((seen, pod)) => {
                    looked.sightings.insert(id.clone(), seen);
                    looked.pods.extend(pod.map(|pod| (id.clone(), pod)));
                }
                Err(fault) => {
                    tracing::warn!(reservation_id = %id, %fault, "its pod could not be read")
                }
            }
        }
        drop(reads);
        self.diagnose(ledger, &mut looked).await;
        Looked { inventory, ..looked }
    }

    async fn get<T: DeserializeOwned>(
        &self,
        from: Collection<'_>,
        name: &str,
    ) -> Result<Option<T>> {
        self.invocation.outside.cluster.get(from, name).await?.as_ref().map(slim).transpose()
    }

    async fn read(
        &self,
        reservation: &Reservation,
        suspect_node: Option<&str>,
        listed: Option<&Index<'_>>,
    ) -> Result<(Sighting, Option<Pod>)> {
        let (service, cluster) = (self.invocation, &self.invocation.outside.cluster);
        let pod = match listed {
            Some(listed) => listed.pod(reservation).cloned(),
            None => self.get(service.pods(), &reservation.pod_name()).await?,
        };
        let machine = match suspect_node {
            Some(name) => sight::machine(self.get(Kind::NODE.everywhere(), name).await?.as_ref()),
            None => MachineSight::Fine,
        };
        let mut seen = sighting(reservation, pod.as_ref(), machine);
        // Everyone can read a row, so only what our own start-up printed goes there.
        if let (PodSight::Failing { logs, .. } | PodSight::Dead { logs, .. }, State::Preparing(_)) =
            (&mut seen.pod, &reservation.state)
            && let Some(container) = pod.as_ref().and_then(Pod::failed_container)
            && !reservation.request.options.preserve_entrypoint
        {
            let printed = cluster
                .logs(&service.settings.namespace, &reservation.pod_name(), container, LOG_LINES)
                .await;
            *logs = printed.ok().map(|printed| tail(&printed));
        }
        Ok((seen, pod.filter(|pod| pod.metadata.belongs_to(reservation))))
    }
}

fn sighting(reservation: &Reservation, pod: Option<&Pod>, machine: MachineSight) -> Sighting {
    let pod = pod.filter(|pod| pod.metadata.belongs_to(reservation));
    let sight = |pod: &Pod| match &reservation.pod_uid {
        // A stalled invocation made it after the first was deleted, so the ports are not its own.
        Some(uid) if *uid != pod.metadata.uid => {
            PodSight::Displaced("Its pod was deleted from outside gpuslice.".into())
        }
        _ => pod.sight(),
    };
    Sighting { pod: pod.map_or(PodSight::Gone, sight), machine, oom_at: pod.and_then(Pod::oom_at) }
}

fn tail(log: &str) -> String {
    let printable: Vec<_> =
        log.chars().filter(|character| *character == '\n' || !character.is_control()).collect();
    printable[printable.len().saturating_sub(MAX_LOG_CHARS)..].iter().collect()
}
