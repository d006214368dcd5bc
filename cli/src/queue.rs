//! `gpuslice queue`: who waits, why and until when, by the plan that the next pass would make.

use anyhow::Result;
use gpuslice_core::id::ReservationId;
use gpuslice_core::ledger::{Ledger, ids_of, place_of};
use gpuslice_core::lifecycle::schedule::Scene;
use gpuslice_core::reservation::{Reservation, State};
use gpuslice_core::time::Timestamp;
use serde::Serialize;

use crate::connect::Deployment;
use crate::output::{Color, Moment, Output, cell, figure, span, table};

#[derive(clap::Args)]
pub struct Args {
    /// Only the queue that this SKU shares with the rest of its pool
    sku: Option<String>,
    /// Only this user's requests
    #[arg(long)]
    user: Option<String>,
}

#[derive(Serialize)]
struct Waiter {
    /// One for each node.
    reservation_ids: Vec<ReservationId>,
    user: String,
    sku: String,
    count: u32,
    nodes: u32,
    duration_hours: f64,
    arrived: Moment,
    /// Among the waiters for the same SKU.
    position: Option<u32>,
    start: Option<Moment>,
    reason: String,
}

pub async fn run(args: Args, deployment: &Deployment, output: Output) -> Result<()> {
    let mut ledgers = deployment.ledgers(args.sku.as_deref()).await?;
    ledgers.retain(|(_, ledger)| ledger.reservations.values().any(Reservation::is_waiting));
    let mut waiters = Vec::new();
    if !ledgers.is_empty() {
        let inventory = deployment.outside.cluster.inventory().await?;
        for (machine, ledger) in ledgers {
            let fleet = deployment.fleet(&inventory, machine, &[&ledger]).await;
            waiters.extend(outlooks(&ledger, &deployment.scene(machine, &fleet, deployment.now())));
        }
    }
    waiters.retain(|waiter| args.user.as_ref().is_none_or(|user| *user == waiter.user));
    Ok(output.show(&waiters, |waiters| describe(waiters, deployment.now()))?)
}

fn outlooks(ledger: &Ledger, scene: &Scene<'_>) -> Vec<Waiter> {
    let mut planned = ledger.clone();
    let deferred = planned.schedule(scene);
    planned.inform(deferred, &[], scene.catalog, scene.now);
    let waiter = |unit: &Vec<&Reservation>| {
        let request = &unit[0].request;
        let (position, start, reason) = match &planned.reservations[&request.id].state {
            State::Queued(waiting) => match &waiting.outlook {
                Some(outlook) => (Some(outlook.position), outlook.start, outlook.reason.clone()),
                None => {
                    let (come, all) = (unit.len(), request.ask.nodes);
                    (None, None, format!("Only {come} of its {all} parts have come."))
                }
            },
            State::Preparing(_) | State::Active(_) => {
                (None, Some(scene.now), "It starts with the next pass.".into())
            }
            State::Releasing { ending: None, .. } => {
                (None, None, "Its last pod was turned away, and is being removed.".into())
            }
            State::Releasing { ending: Some(ending), .. } | State::Ended(ending) => {
                (None, None, format!("It fails with the next pass: {}", ending.reason))
            }
        };
        Waiter {
            reservation_ids: ids_of(unit),
            user: request.user.clone(),
            sku: request.ask.sku.clone(),
            count: request.ask.count,
            nodes: request.ask.nodes,
            duration_hours: request.ask.duration.as_secs_f64() / 3600.0,
            arrived: Moment(place_of(unit).arrived),
            position,
            start: start.map(Moment),
            reason,
        }
    };
    ledger.units().iter().filter(|unit| unit[0].is_waiting()).map(waiter).collect()
}

fn describe(waiters: &[Waiter], now: Timestamp) -> String {
    if waiters.is_empty() {
        return "Nobody is waiting.".into();
    }
    let mut list = table(&["#", "ID", "USER", "ASKS FOR", "HOURS", "WAITED", "STARTS", "WHY"]);
    for waiter in waiters {
        let nodes =
            if waiter.nodes > 1 { format!(" on {} nodes", waiter.nodes) } else { "".into() };
        list.add_row([
            figure(waiter.position.map_or("-".into(), |position| position.to_string())),
            cell(waiter.reservation_ids[0].short()),
            cell(&waiter.user),
            cell(format!("{} x {}{nodes}", waiter.count * waiter.nodes, waiter.sku)),
            figure((waiter.duration_hours * 100.0).round() / 100.0),
            figure(span(now.since(waiter.arrived.0))),
            match waiter.start {
                Some(Moment(start)) if start <= now => cell("now").fg(Color::Green),
                Some(Moment(start)) => cell(format!("{start} (in {})", span(start.since(now)))),
                None => cell("unknown").fg(Color::Yellow),
            },
            cell(waiter.reason.trim_start_matches("Waiting: ")),
        ]);
    }
    list.trim_fmt()
}
