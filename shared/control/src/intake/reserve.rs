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

use super::{Failure, limit, require_keys};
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
    let parse = |message: &Message| {
        message.request(id.clone(), &service.catalog, delivery.sent, service.now())
    };
    let outcome = match parse(message) {
        Ok(request) => accept(service, request).await,
        Err(rejection) => Err(rejection.into()),
    };
    // The rest of its group must hear of a refusal, and only the pool's ledger can tell them.
    if let Err(Failure::Rejected(Rejection(why))) = &outcome
        && let Some(Ok(part)) = message.bare_part().as_ref().map(parse)
    {
        return enter(service, &part, Some(why)).await;
    }
    outcome
}

async fn accept(service: &Service, mut request: Request) -> Result<Vec<Subject>, Failure> {
    let sku = sku_of(service, &request);
    let (in_service, has_keys) =
        futures::join!(require_service(service, sku), require_keys(service, &request.github_user));
    in_service?;
    has_keys?;
    disks::vet(service, &request).await?;
    // A larger device would count for more than was checked against the limit.
    request.ask.exact = service.settings.gpu_limit(&request.user).is_some();
    enter(service, &request, None).await
}

fn sku_of<'a>(service: &'a Service, request: &Request) -> &'a Sku {
    service.catalog.sku(&request.ask.sku).expect("a valid request names a SKU")
}

/// With a `refusal`, the request enters as one that has failed.
async fn enter(
    service: &Service,
    request: &Request,
    refusal: Option<&str>,
) -> Result<Vec<Subject>, Failure> {
    let sku = sku_of(service, request);
    let (pool, tables) = (&sku.machine.name, &service.outside.tables);
    let listing = Listing::of(request, pool);
    let mut remembered_cancel = None;
    for _ in 0..ATTEMPTS {
        let mut newcomer = Reservation::queued(request.clone());
        let mut writes = Vec::from(listing.take_name());
        match &remembered_cancel {
            Some(Entry::Cancelled(prefix)) if request.id.as_str().starts_with(prefix) => {
                newcomer.state = State::Ended(Ending::cancelled(request.recorded));
            }
            _ if let Some(why) = refusal => {
                newcomer.state = State::Ended(Ending::failed(why, request.recorded));
            }
            replaced => {
                writes.push(listing.enter(&request.user, replaced.as_ref()));
                writes.extend(count_against_limit(service, request, sku).await?);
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
    // `wanted` covers its whole group. A part under that ID in another pool is no part of it.
    let is_other = |live: &Listing| {
        let is_peer =
            group.is_some() && live.group.as_ref() == group && live.pool == sku.machine.name;
        live.id != request.id && !is_peer
    };
    let held = limit::held(service, &request.user, is_other).await?;
    if limit::is_over(held + wanted, limit) {
        let [held, wanted] = [held, wanted].map(limit::rounded);
        reject!(
            "Your limit is {limit} GPUs. You hold or wait for {held}, and this asks for {wanted} more. Cancel one, or ask for less."
        );
    }
    Ok(Some(turn))
}
