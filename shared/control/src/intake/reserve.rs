//! Records a request for a box: its row, its name, its directory entry and its place in the inbox.

use std::collections::BTreeSet;

use futures::future::try_join_all;
use gpuslice_core::catalog::Sku;
use gpuslice_core::id::BadId;
use gpuslice_core::reservation::{Ending, Request, Reservation, State};
use gpuslice_platform::ports::{Delivery, Fault, Write};
use gpuslice_platform::reject;
use gpuslice_platform::store::directory::{self, Entry, Listing};
use gpuslice_platform::store::inbox;
use gpuslice_platform::wire::message::{Message, Rejection};
use gpuslice_platform::wire::{availability, row};

use super::{Failure, require_keys};
use crate::commit::status_event;
use crate::wake::Subject;
use crate::{Service, disks};

/// Only a user's own requests contend, and only if that user has a limit.
const ATTEMPTS: usize = 12;

pub async fn record(
    service: &Service,
    message: &Message,
    delivery: &Delivery,
) -> Result<Vec<Subject>, Failure> {
    let id = message.id().ok_or(Rejection(BadId.to_string()))?;
    let request = message.request(id, &service.catalog, delivery.sent, service.now())?;
    let sku = service.catalog.sku(&request.ask.sku).expect("a valid request names a SKU");
    let (pool, tables) = (&sku.machine.name, &service.outside.tables);
    let (in_service, has_keys) =
        futures::join!(require_service(service, sku), require_keys(service, &request.github_user));
    in_service?;
    has_keys?;
    disks::vet(service, &request).await?;

    let listing = Listing::of(&request, pool);
    let mut remembered_cancel = None;
    for _ in 0..ATTEMPTS {
        let mut newcomer = Reservation::queued(request.clone());
        let mut writes = Vec::from(listing.take_name());
        match &remembered_cancel {
            Some(Entry::Cancelled(prefix)) if request.id.as_str().starts_with(prefix) => {
                newcomer.state = State::Ended(Ending::cancelled(request.recorded));
            }
            replaced => {
                writes.push(listing.enter(&request.user, replaced.as_ref()));
                writes.extend(count_against_limit(service, &request, sku).await?);
            }
        }
        let first_row = service.rows().first(&newcomer);
        writes.extend([
            row::key(&request.id).put(first_row.clone()).if_new(),
            inbox::admit(pool, &newcomer),
        ]);
        match tables.write(writes).await {
            Ok(()) if newcomer.state.ending().is_some() => {
                service.announce(vec![status_event(&first_row, None, request.recorded)]).await
            }
            Ok(()) => {
                tracing::info!(reservation_id = %request.id, user = request.user, sku = sku.name, "recorded")
            }
            Err(Fault::Unmet(_) | Fault::Conflict(_)) => {
                // The row is read last: it is written with the name, and outlives it.
                let is_taken = directory::is_name_taken(&**tables, &request.id).await?;
                if tables.get(row::key(&request.id)).await?.is_none() {
                    if is_taken {
                        reject!(
                            "Its ID starts with {}, as that of an earlier reservation does. Try again: you will get a new ID.",
                            request.id.short()
                        );
                    }
                    let entries =
                        directory::entries(&**tables, &request.user, request.id.as_str()).await?;
                    remembered_cancel =
                        entries.into_iter().find(|entry| matches!(entry, Entry::Cancelled(_)));
                    continue;
                }
                tracing::info!(reservation_id = %request.id, "this ID has a row already, which is left as it is");
            }
            Err(fault) => return Err(fault.into()),
        }
        // Also for a repeated message: the invocation that recorded it may have died before its pass.
        return Ok(vec![Subject::Pool(pool.clone())]);
    }
    Err(Fault::Passing("too many requests of one user at once".into()).into())
}

/// Maintenance on a physical type covers its slices.
async fn require_service(service: &Service, sku: &Sku) -> Result<(), Failure> {
    let names = BTreeSet::from([&sku.name, &sku.machine.name]);
    let rows = try_join_all(
        names.into_iter().map(|name| service.outside.tables.get(availability::key(name))),
    )
    .await?;
    for row in rows.into_iter().flatten().map(availability::Row) {
        if let Some(reason) = row.maintenance() {
            reject!(
                "{} is under maintenance: {reason}. Choose another type (gpu-dev avail), or try later.",
                row.sku()
            );
        }
    }
    Ok(())
}

/// The limit covers what a user holds and waits for, so no queued request ever waits on a limit and
/// ETAs stay true. Returns the write that fails if the count goes stale.
async fn count_against_limit(
    service: &Service,
    request: &Request,
    sku: &Sku,
) -> Result<Option<Write>, Failure> {
    let wanted = sku.gpu_equivalent() * f64::from(request.ask.count * request.ask.nodes);
    let Some(limit) = service.settings.gpu_limit(&request.user).filter(|_| wanted > 0.0) else {
        return Ok(None);
    };
    let tables = &*service.outside.tables;
    let turn = directory::turn(tables, &request.user).await?;
    let group = request.group.as_ref().map(|group| &group.id);
    let is_other = |live: &&Listing| {
        live.id != request.id && (group.is_none() || live.group.as_ref() != group)
    };
    let worth = |live: &Listing| {
        service.catalog.sku(&live.sku).map_or(0.0, Sku::gpu_equivalent) * f64::from(live.count)
    };
    let held = directory::live(tables, &request.user, "")
        .await?
        .iter()
        .filter(is_other)
        .map(worth)
        .fold(0.0, |sum, more| sum + more);
    // Seven sevenths must count as one.
    if held + wanted > limit + 1e-6 {
        let [held, wanted] = [held, wanted].map(|gpus| (gpus * 100.0).round() / 100.0);
        reject!(
            "Your limit is {limit} GPUs. You hold or wait for {held}, and this asks for {wanted} more. Cancel one, or ask for less."
        );
    }
    Ok(Some(turn))
}
