//! Records a change to a reservation. It is looked for among the sender's own, so nobody reaches
//! anyone else's.

use gpuslice_core::lifecycle::edits::{Change, Edit};
use gpuslice_core::reservation::Topic;
use gpuslice_platform::ports::{Condition, Delivery, Fault, Result};
use gpuslice_platform::store::directory::{self, Listing};
use gpuslice_platform::store::inbox;
use gpuslice_platform::wire::message::{Message, Rejection, Wish};
use gpuslice_platform::wire::reserve::extension_limit;
use gpuslice_platform::wire::{row, text};
use gpuslice_platform::{item, reject};

use super::{Failure, require_keys};
use crate::Service;
use crate::wake::Subject;

const MAX_TOLD_OF_AMBIGUITY: usize = 10;

pub async fn record(
    service: &Service,
    user: &str,
    message: &Message,
    wish: Wish,
    delivery: &Delivery,
) -> Result<Vec<Subject>, Failure> {
    let prefix = message.target().ok_or(Rejection("It names no reservation ID.".into()))?;
    let tables = &*service.outside.tables;
    let mut matches = directory::live(tables, user, &prefix).await?;
    if matches.is_empty()
        && wish == Wish::Cancel
        && let Some(memo) = directory::remember_cancel(user, &prefix, service.now())
    {
        if tables.attempt(vec![memo]).await? {
            tracing::info!(
                reservation_id = prefix,
                user,
                "nothing to cancel yet; the cancel is remembered"
            );
            return Ok(Vec::new());
        }
        // Its reserve was recorded a moment ago.
        matches = directory::live(tables, user, &prefix).await?;
    }
    // A short prefix, delivered again, must not reach a reservation that was made later.
    matches.retain(|listing| {
        prefix.starts_with(listing.id.short()) || listing.arrived <= delivery.sent
    });

    let change = match matches.as_slice() {
        [] => {
            answer_in_ended_row(service, user, message, &wish).await?;
            reject!("{user} has no live reservation whose ID starts with {prefix}.");
        }
        [only] => change_for(service, only, wish).await,
        several => {
            let why = format!(
                "'{prefix}' starts the IDs of {} of your reservations, so none was changed. Give more of the ID.",
                several.len()
            );
            tracing::warn!(reservation_id = prefix, user, "{why}");
            Change::Notify(Topic::Other, why)
        }
    };
    matches.truncate(MAX_TOLD_OF_AMBIGUITY);
    let letter = |listing: &Listing| {
        let edit =
            Edit { id: listing.id.clone(), message: delivery.id.clone(), change: change.clone() };
        inbox::edit(&listing.pool, edit, delivery.sent)
    };
    tables.write(matches.iter().map(letter).collect()).await?;
    Ok(matches.into_iter().map(|listing| Subject::Pool(listing.pool)).collect())
}

async fn change_for(service: &Service, listing: &Listing, wish: Wish) -> Change {
    match wish {
        Wish::Cancel => Change::Cancel,
        Wish::Extend(by) => {
            Change::Extend { by, limit: extension_limit(service.catalog.sku(&listing.sku)) }
        }
        Wish::AddUser(name) => match require_keys(service, &name).await {
            Ok(()) => Change::AddUser(name),
            Err(Rejection(why)) => Change::Notify(Topic::AddUser, why),
        },
        Wish::Jupyter(on) => Change::Jupyter(on),
        Wish::Invalid(topic, Rejection(why)) => Change::Notify(topic, why),
    }
}

/// Spares the client three minutes of waiting for an edit that can never be made.
async fn answer_in_ended_row(
    service: &Service,
    user: &str,
    message: &Message,
    wish: &Wish,
) -> Result<(), Fault> {
    let topic = match wish {
        Wish::Extend(_) => Topic::Extension,
        Wish::AddUser(_) => Topic::AddUser,
        Wish::Invalid(topic, _) => *topic,
        Wish::Cancel | Wish::Jupyter(_) => return Ok(()),
    };
    let Some(id) = message.id() else { return Ok(()) };
    let has_ended = Condition::Not(Box::new(Condition::Absent("reservation_ended")));
    let answer =
        item! { row::notice_attribute(topic): text("This reservation has ended. Make a new one.") };
    let write = row::key(&id)
        .set(answer)
        .when(Condition::All(vec![Condition::Equals("user_id", user.into()), has_ended]));
    service.outside.tables.attempt(vec![write]).await.map(drop)
}
