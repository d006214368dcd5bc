//! The reservation-expiry function: the safety net under every follow-up.
//!
//! Its cost depends on what is live, never on how many reservations have ended.

use std::collections::BTreeSet;
use std::time::Duration;

use futures::future::join_all;
use gpuslice_core::id::ReservationId;
use gpuslice_core::reservation::State;
use gpuslice_platform::devbox::Spec;
use gpuslice_platform::inventory::Inventory;
use gpuslice_platform::objects::{Metadata, Pod};
use gpuslice_platform::ports::{Fault, Queue, Result};
use gpuslice_platform::sight;
use gpuslice_platform::store::{Ledgers, directory};
use gpuslice_platform::wire::row;
use serde_json::{Value, json};

use crate::{Invocation, disks, health, intake, pool, scaling};

/// Dead letters stay for the operator. Hiding those that were answered lets the next sweep reach others.
const HIDE_DEAD_LETTERS: Duration = Duration::from_secs(15 * 60);
const MAX_DEAD_LETTER_BATCHES: usize = 20;

/// Does all that it can, then returns the first fault, or how many pools there are.
pub async fn handle(invocation: &Invocation<'_>, event: Value) -> Result<Value> {
    let outside = &invocation.outside;
    invocation.stalled.set(0);
    let (survey, groups, known, answered) = futures::join!(
        outside.cluster.inventory(),
        outside.groups.list(),
        invocation.store.pools(),
        answer_dead_letters(invocation)
    );
    let mut outcomes = vec![
        answered,
        survey.as_ref().map(drop).map_err(Fault::clone),
        groups.as_ref().map(drop).map_err(Fault::clone),
    ];
    let (survey, groups) = (survey.ok(), groups.ok());
    if let Some(survey) = &survey {
        outcomes.push(scaling::note_interruption(invocation, &event, survey).await);
    }

    // A type that has left the catalog still has reservations to end.
    let pools: BTreeSet<_> =
        invocation.catalog.machines().map(|machine| machine.name.clone()).chain(known?).collect();
    let tend = async |pool: &String| {
        let mut outcomes = Vec::new();
        // First, so that the pass tells waiters of the machines launched for them.
        if let (Some(machine), Some(groups), Some(survey)) =
            (invocation.catalog.machine(pool), &groups, &survey)
        {
            outcomes.push(scaling::tend(invocation, machine, groups, survey).await);
        }
        outcomes.push(pool::sweep(invocation, pool, survey.as_ref()).await);
        outcomes
    };
    outcomes.extend(join_all(pools.iter().map(tend)).await.concat());
    if let Some(survey) = &survey {
        outcomes.push(tidy(invocation, survey).await);
    }
    outcomes.push(disks::sweep(invocation).await);
    outside.events.measure("StalledWork", None, invocation.stalled.get().into());
    outcomes.into_iter().collect::<Result<()>>().map(|()| json!({ "pools": pools.len() }))
}

async fn tidy(invocation: &Invocation<'_>, survey: &Inventory) -> Result<()> {
    let ledgers = invocation.store.load_all().await?;
    health::report(invocation, &ledgers, survey);
    remove_orphans(invocation, &ledgers, survey).await;
    for snapshot in ledgers.pools.values() {
        scaling::forget_departed(invocation, snapshot, survey).await?;
    }
    mend_routes(invocation, &ledgers).await
}

async fn mend_routes(invocation: &Invocation<'_>, ledgers: &Ledgers) -> Result<()> {
    let (template, cluster) = (&invocation.template, &*invocation.outside.cluster);
    let mut routes = None;
    for ledger in ledgers.pools.values().map(|snapshot| &snapshot.ledger) {
        for reservation in ledger.reservations.values().filter(|it| it.inherited_pod.is_none()) {
            let State::Active(running) = &reservation.state else { continue };
            let (placement, peers) = (&running.placement, &ledger.peers_of(reservation));
            let spec = Spec {
                reservation,
                placement,
                peers,
                keys: &[],
                home_claim: None,
                shared_claim: None,
            };
            let is_whole =
                peers.len() >= reservation.request.ask.nodes as usize || peers.is_empty();
            if template.has_routes(spec) && is_whole {
                let routes = match &routes {
                    Some(routes) => routes,
                    None => routes.insert(template.routes(cluster).await?),
                };
                if let Err(fault) = template.mend(cluster, spec, running.ports.ssh, routes).await {
                    invocation.note_stalled(format_args!(
                        "{} cannot be reached: {fault}",
                        reservation.id()
                    ));
                }
            }
        }
    }
    Ok(())
}

async fn answer_dead_letters(invocation: &Invocation<'_>) -> Result<()> {
    for _ in 0..MAX_DEAD_LETTER_BATCHES {
        let letters =
            invocation.outside.queues.peek(Queue::DeadRequests, HIDE_DEAD_LETTERS).await?;
        if letters.is_empty() {
            break;
        }
        for letter in letters {
            intake::answer_dead(invocation, &letter).await?;
        }
    }
    Ok(())
}

/// Deletes the pods that a stalled invocation made after their claims had ended.
async fn remove_orphans(invocation: &Invocation<'_>, ledgers: &Ledgers, survey: &Inventory) {
    for pod in &survey.pods {
        let Some(id) = pod.metadata.reservation(&invocation.settings.namespace) else { continue };
        let is_kept = ledgers.pools.values().map(|snapshot| &snapshot.ledger).any(|ledger| {
            ledger.reservations.get(&id).is_some_and(|owner| pod.is_claimed_by(owner))
                || ledger.set_aside.reservations.contains_key(id.short())
        });
        if is_kept {
            continue;
        }
        // A lost node's kubelet will never confirm that the pod has stopped.
        let is_leaving = pod.metadata.deletion_timestamp.is_some();
        let node = survey.nodes.iter().find(|node| node.metadata.name == pod.spec.node_name);
        let is_stranded =
            is_leaving && sight::machine(node).is_lost(&invocation.rules(), invocation.now());
        let Metadata { name, uid, .. } = &pod.metadata;
        let remove = async {
            if (!is_leaving || is_stranded) && is_orphan(invocation, &id, pod).await? {
                tracing::warn!(reservation_id = %id, pod = name, "deleting a pod that has no claim");
                let cluster = &invocation.outside.cluster;
                cluster.delete(invocation.pods(), name, uid, is_stranded.then_some(0)).await?;
            }
            Ok::<_, Fault>(())
        };
        if let Err(fault) = remove.await {
            invocation.note_stalled(format_args!("pod {name} has no claim, and stays: {fault}"));
        }
    }
}

/// Deleting a pod loses someone's work, so each step of the proof is a read of its own.
async fn is_orphan(invocation: &Invocation<'_>, id: &ReservationId, pod: &Pod) -> Result<bool> {
    let tables = &*invocation.outside.tables;
    // With no row of ours, it is another deployment's, or is about to be adopted.
    if !tables.get(row::key(id)).await?.is_some_and(|row| row::is_ours(&row)) {
        return Ok(false);
    }
    let Some(holder) = directory::name_holder(tables, id).await?.filter(|holder| holder.id == *id)
    else {
        return Ok(true);
    };
    Ok(invocation
        .store
        .reservation(&holder.pool, id)
        .await?
        .is_some_and(|owner| !pod.is_claimed_by(&owner)))
}
