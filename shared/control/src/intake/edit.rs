//! Records a change to a reservation. It is looked for among the sender's own, so nobody reaches
//! anyone else's, but to be told so.

use gpuslice_core::lifecycle::edits::{Change, Edit};
use gpuslice_core::reservation::Topic;
use gpuslice_platform::ports::{Condition, Delivery, Fault, Result};
use gpuslice_platform::store::directory::{self, Listing};
use gpuslice_platform::store::inbox;
use gpuslice_platform::wire::message::{Message, Rejection, Wish};
use gpuslice_platform::wire::reserve::extension_limit;
use gpuslice_platform::wire::{identity, row, text};
use gpuslice_platform::{item, reject};

use super::{Failure, limit, require_keys};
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
            let Some((topic, holder)) =
                awaited_topic(&wish).zip(anyones_live(service, message).await?)
            else {
                answer_in_ended_row(service, user, message, &wish).await?;
                reject!("{user} has no live reservation whose ID starts with {prefix}.");
            };
            matches.push(holder);
            Change::Notify(
                topic,
                format!(
                    "Only its owner can change this reservation, and {user} is not. Ask them to."
                ),
            )
        }
        [_] if wish == Wish::Cancel => cancel(service, user, message, delivery),
        [only] => change_for(service, user, only, wish).await?,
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

/// A sender who has a name other than the owner's is an operator. One who has none, and does not
/// give one, is a bot that only passes on what the owner asked.
fn cancel(service: &Service, user: &str, message: &Message, delivery: &Delivery) -> Change {
    let given = |field| message.short_text(field).unwrap_or_default();
    let sender = identity::name_of(&service.settings, &delivery.sender).map(String::from);
    match sender.or_else(|| given("cancelled_by")).filter(|name| name != user) {
        Some(operator) => Change::CancelBy { operator, reason: given("reason") },
        None => Change::Cancel,
    }
}

async fn change_for(
    service: &Service,
    user: &str,
    listing: &Listing,
    wish: Wish,
) -> Result<Change> {
    Ok(match wish {
        Wish::Cancel => Change::Cancel,
        Wish::Extend(by) => match limit_exceeded(service, user, listing).await? {
            Some(why) => Change::Notify(Topic::Extension, why),
            None => {
                Change::Extend { by, limit: extension_limit(service.catalog.sku(&listing.sku)) }
            }
        },
        Wish::AddUser(name) => match require_keys(service, &name).await {
            Ok(()) => Change::AddUser(name),
            Err(Rejection(why)) => Change::Notify(Topic::AddUser, why),
        },
        Wish::Jupyter(on) => Change::Jupyter(on),
        Wish::Invalid(topic, Rejection(why)) => Change::Notify(topic, why),
    })
}

/// A user whose limit was lowered keeps what they hold, but not for longer than they had it.
async fn limit_exceeded(
    service: &Service,
    user: &str,
    listing: &Listing,
) -> Result<Option<String>> {
    let has_gpus = limit::worth(service, listing) > 0.0;
    let Some(most) = service.settings.gpu_limit(user).filter(|_| has_gpus) else { return Ok(None) };
    let held = limit::held(service, user, |_| true).await?;
    Ok(limit::is_over(held, most).then(|| {
        let held = limit::rounded(held);
        format!("Your limit is {most} GPUs, and you hold or wait for {held}. Cancel others first, or ask the operator.")
    }))
}

/// Where the client waits for the answer to this edit, if it waits.
fn awaited_topic(wish: &Wish) -> Option<Topic> {
    match wish {
        Wish::Extend(_) => Some(Topic::Extension),
        Wish::AddUser(_) => Some(Topic::AddUser),
        Wish::Invalid(topic, _) => Some(*topic).filter(|topic| *topic != Topic::Other),
        Wish::Cancel | Wish::Jupyter(_) => None,
    }
}

/// The live reservation that the message names by 8 characters or more, whoever owns it.
async fn anyones_live(service: &Service, message: &Message) -> Result<Option<Listing>> {
    let Some(id) = message.id() else { return Ok(None) };
    let tables = &*service.outside.tables;
    let Some(holder) = directory::name_holder(tables, &id).await? else { return Ok(None) };
    let has_ended = tables
        .get(row::key(&holder.id))
        .await?
        .is_none_or(|row| row.contains_key("reservation_ended"));
    Ok(Some(holder).filter(|holder| holder.id.as_str().starts_with(id.as_str()) && !has_ended))
}

/// Spares the client three minutes of waiting for an edit that can never be made.
async fn answer_in_ended_row(
    service: &Service,
    user: &str,
    message: &Message,
    wish: &Wish,
) -> Result<(), Fault> {
    let Some((topic, id)) = awaited_topic(wish).zip(message.id()) else { return Ok(()) };
    let has_ended = Condition::Not(Box::new(Condition::Absent("reservation_ended")));
    let answer =
        item! { row::notice_attribute(topic): text("This reservation has ended. Make a new one.") };
    let write = row::key(&id)
        .set(answer)
        .when(Condition::All(vec![Condition::Equals("user_id", user.into()), has_ended]));
    service.outside.tables.attempt(vec![write]).await.map(drop)
}
