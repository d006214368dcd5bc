//! Checks the tables and queues, and whether the functions are at work on them.

use std::time::Duration;

use futures::future::join_all;
use gpuslice_control::queries::Partial;
use gpuslice_core::reservation::State;
use gpuslice_core::time::MINUTE;
use gpuslice_migration::predecessor;
use gpuslice_platform::ports::{Queue, Table};
use gpuslice_platform::wire::availability::Row;

use super::{Check, Finding};
use crate::connect::Deployment;
use crate::output::{some_of, span};

/// Five turns of a schedule, as in the stale-availability alarm.
const LATE: Duration = MINUTE.saturating_mul(5);
const DEPLOY: &str =
    "Check AWS_REGION, GPUSLICE_PREFIX and your role; if they are right, run `make deploy`.";

pub(super) async fn check(deployment: &Deployment) -> Vec<Finding> {
    let queues = [Queue::Requests, Queue::Internal, Queue::Reconciler];
    let (tables, queues, dead, availability, ledgers, rival) = futures::join!(
        join_all(Table::ALL.map(|name| table(deployment, name))),
        join_all(queues.map(|name| queue(deployment, name))),
        join_all(
            [Queue::DeadRequests, Queue::DeadInternal].map(|name| dead_letters(deployment, name))
        ),
        availability(deployment),
        ledgers(deployment),
        old_backend(deployment),
    );
    let whole = [senders(deployment), availability, ledgers, rival];
    tables.into_iter().chain(queues).chain(dead).chain(whole).collect()
}

async fn table(deployment: &Deployment, table: Table) -> Finding {
    let name = deployment.settings.name_of(table.suffix());
    let key = table.key("doctor");
    let key = if table.key_names().1.is_some() { key.and("doctor") } else { key };
    match deployment.clients.tables.get(key).await {
        Ok(_) => Check("table").ok(name),
        Err(fault) => Check("table").problem(format!("{name}: {fault}"), DEPLOY),
    }
}

async fn queue(deployment: &Deployment, queue: Queue) -> Finding {
    let name = deployment.settings.name_of(queue.suffix());
    match deployment.clients.queues.depth(queue).await {
        Ok(depth) => Check("queue").ok(format!("{name} holds {depth}")),
        Err(fault) => Check("queue").problem(format!("{name}: {fault}"), DEPLOY),
    }
}

async fn dead_letters(deployment: &Deployment, queue: Queue) -> Finding {
    let (check, name) = (Check("dead letters"), deployment.settings.name_of(queue.suffix()));
    match deployment.clients.queues.depth(queue).await {
        Ok(0) => check.ok(format!("none in {name}")),
        Ok(depth) => check.problem(
            format!("{depth} in {name}"),
            "Find why they failed in the functions' logs, mend that, then purge the queue.",
        ),
        Err(fault) => check.problem(format!("{name}: {fault}"), DEPLOY),
    }
}

fn senders(deployment: &Deployment) -> Finding {
    let (check, settings) = (Check("trusted senders"), &deployment.settings);
    match (settings.user_roles.len(), settings.iam_users.len(), settings.delegates.len()) {
        (0, 0, 0) => check.warning(
            "these settings trust nobody; functions that have the same refuse every request",
            "Load the deployment's settings (`make deploy-env`), or set user_roles and deploy.",
        ),
        (roles, users, delegates) => {
            check.ok(format!("roles: {roles}, IAM users: {users}, delegates: {delegates}"))
        }
    }
}

async fn availability(deployment: &Deployment) -> Finding {
    let check = Check("availability");
    let remedy = "Unless the deployment is meant to be paused, read availability-updater's log.";
    let rows = match deployment.clients.tables.scan(Table::Availability).await {
        Ok(rows) => rows,
        Err(fault) => return check.unknown(fault),
    };
    let latest = rows.into_iter().filter_map(|row| Row(row).observed_at()).max();
    match latest.map(|at| deployment.now().since(at)) {
        Some(age) if age < LATE => check.ok(format!("refreshed {} ago", span(age))),
        Some(age) => check.problem(format!("last refreshed {} ago", span(age)), remedy),
        None => check.problem("gpuslice has never refreshed it", remedy),
    }
}

async fn ledgers(deployment: &Deployment) -> Finding {
    let check = Check("reservations");
    let Partial { value: ledgers, left_out } = match deployment.ledgers(None).await {
        Ok(read) => read,
        Err(failure) => return check.problem(failure, DEPLOY),
    };
    if !left_out.is_empty() {
        let remedy = "Restore the item from a backup of the ledger table, or end its reservation with `gpuslice cancel`.";
        return check.problem(some_of(left_out), remedy);
    }
    let live: Vec<_> = ledgers.iter().flat_map(|(_, it)| it.reservations.values()).collect();
    let long_ago = deployment.now() - LATE - deployment.settings.grace;
    let overdue = live.iter().filter(|reservation| match &reservation.state {
        State::Active(running) => running.expires < long_ago,
        State::Releasing { since, .. } => *since < long_ago,
        State::Queued(waiting) => {
            let request = &reservation.request;
            waiting.status.is_none() && request.group.is_none() && request.recorded < long_ago
        }
        State::Preparing(_) | State::Ended(_) => false,
    });
    match overdue.map(|reservation| reservation.id().short()).collect::<Vec<_>>() {
        ids if ids.is_empty() => check.ok(format!("{} live, none overdue", live.len())),
        ids => check.problem(
            format!("overdue to be planned, ended or removed: {}", some_of(ids)),
            "Unless the deployment is paused, read reservation-expiry's log, and look for pods \
             that stay Terminating.",
        ),
    }
}

async fn old_backend(deployment: &Deployment) -> Finding {
    let check = Check("gpu-dev's backend");
    match predecessor::find(&deployment.aws, &deployment.settings).await {
        Ok(found) if found.triggers.is_empty() => check.ok("nothing triggers it"),
        Ok(found) => {
            let (causes, commands): (Vec<_>, Vec<_>) =
                found.triggers.into_iter().map(|trigger| (trigger.what, trigger.remedy)).unzip();
            check.problem(causes.join("; "), commands.join("; "))
        }
        Err(error) => check.unknown(format!("{error:#}")),
    }
}
