//! The reservation-expiry function: the safety net under every follow-up.
//!
//! Its cost depends on what is live, never on how many reservations have ended.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::time::Duration;

use futures::future::join_all;
use gpuslice_core::id::ReservationId;
use gpuslice_platform::inventory::Inventory;
use gpuslice_platform::objects::{Metadata, Pod};
use gpuslice_platform::ports::{Fault, Queue, Result};
use gpuslice_platform::sight;
use gpuslice_platform::store::{Snapshot, directory};
use gpuslice_platform::wire::row;
use serde_json::{Value, json};

use crate::{Invocation, disks, intake, pool, scaling};

/// Dead letters stay for the operator. Hiding those that were answered lets the next sweep reach others.
const HIDE_DEAD_LETTERS: Duration = Duration::from_secs(15 * 60);
const MAX_DEAD_LETTER_BATCHES: usize = 20;

/// Does all that it can, then returns the first fault, or how many pools there are.
pub async fn handle(invocation: &Invocation<'_>, event: Value) -> Result<Value> {
    let outside = &invocation.outside;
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
    outcomes.into_iter().collect::<Result<()>>().map(|()| json!({ "pools": pools.len() }))
}

async fn tidy(invocation: &Invocation<'_>, survey: &Inventory) -> Result<()> {
    let ledgers = invocation.store.load_all().await?;
    for snapshot in ledgers.values() {
        scaling::forget_departed(invocation, snapshot, survey).await?;
    }
    remove_orphans(invocation, &ledgers, survey).await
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
async fn remove_orphans(
    invocation: &Invocation<'_>,
    ledgers: &BTreeMap<String, Rc<Snapshot>>,
    survey: &Inventory,
) -> Result<()> {
    for pod in &survey.pods {
        let Some(id) = pod.metadata.reservation(&invocation.settings.namespace) else { continue };
        let is_claimed = ledgers
            .values()
            .filter_map(|snapshot| snapshot.ledger.reservations.get(&id))
            .any(|owner| pod.is_claimed_by(owner));
        if is_claimed {
            continue;
        }
        // A lost node's kubelet will never confirm that the pod has stopped.
        let is_leaving = pod.metadata.deletion_timestamp.is_some();
        let node = survey.nodes.iter().find(|node| node.metadata.name == pod.spec.node_name);
        let is_stranded =
            is_leaving && sight::machine(node).is_lost(&invocation.rules(), invocation.now());
        if (!is_leaving || is_stranded) && is_orphan(invocation, &id, pod).await? {
            let Metadata { name, uid, .. } = &pod.metadata;
            tracing::warn!(reservation_id = %id, pod = name, "deleting a pod that has no claim");
            invocation
                .outside
                .cluster
                .delete(invocation.pods(), name, uid, is_stranded.then_some(0))
                .await?;
        }
    }
    Ok(())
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
