//! Records what users ask, in writes that contend with nothing. Deciding is the pool's pass's job.
//!
//! A message can come twice, or after a later one. A rejection is written where the client shows
//! it; only a passing fault makes the message come again.

mod edit;
mod limit;
mod reserve;

use std::time::Duration;

use gpuslice_core::id::ReservationId;
use gpuslice_core::reservation::Topic;
use gpuslice_platform::ports::{Delivery, Fault, Result};
use gpuslice_platform::wire::message::{Message, Operation, Rejection, Wish};
use gpuslice_platform::wire::{excerpt, identity, row};
use tracing::Instrument;

use crate::commit::status_event;
use crate::wake::Subject;
use crate::{Service, disks};

const CONFLICT_PAUSES_MS: [u64; 3] = [10, 40, 160];

/// The two ways in which a message can fail.
#[derive(Debug, thiserror::Error)]
pub enum Failure {
    #[error(transparent)]
    Rejected(#[from] Rejection),
    #[error(transparent)]
    Fault(#[from] Fault),
}

/// Returns what needs a pass now.
pub async fn record(service: &Service, delivery: &Delivery) -> Result<Vec<Subject>> {
    let message = match Message::parse(&delivery.body) {
        Ok(message) => message,
        Err(error) => {
            let body = excerpt(&delivery.body, 200);
            tracing::warn!(message_id = delivery.id, sender = delivery.sender, %error, body, "a malformed message was dropped");
            return Ok(Vec::new());
        }
    };
    let span =
        tracing::info_span!("message", message_id = delivery.id, reservation_id = message.target());
    // A write can collide with a transaction, which is over long before SQS would deliver again.
    for millis in CONFLICT_PAUSES_MS {
        match dispatch(service, &message, delivery).instrument(span.clone()).await {
            Err(Fault::Conflict(_)) => {
                service.outside.clock.pause(Duration::from_millis(millis)).await
            }
            recorded => return recorded,
        }
    }
    dispatch(service, &message, delivery).instrument(span).await
}

/// Tells the user of a message that reached the dead-letter queue. A cancel is made all the same,
/// since its client has reported success. The other clients give up waiting by themselves.
pub async fn answer_dead(service: &Service, delivery: &Delivery) -> Result<Vec<Subject>> {
    let Ok(message) = Message::parse(&delivery.body) else { return Ok(Vec::new()) };
    match (message.operation(), message.id()) {
        (Operation::Edit(Wish::Cancel), _) => record(service, delivery).await,
        (Operation::Reserve, Some(id)) => {
            let reason = "The service failed on this request again and again, and gave up. Reserve again; if that fails too, tell the operator.";
            refuse(service, &message, &id, &Rejection(reason.into())).await.map(|_| Vec::new())
        }
        _ => Ok(Vec::new()),
    }
}

async fn dispatch(
    service: &Service,
    message: &Message,
    delivery: &Delivery,
) -> Result<Vec<Subject>> {
    let operation = message.operation();
    let user = message.user().and_then(|user| {
        let trusted = identity::check(&service.settings, &delivery.sender, &user);
        trusted.map(|()| user).map_err(|impostor| Rejection(impostor.to_string()))
    });
    let outcome = match (user.clone(), &operation) {
        (Err(rejection), _) => Err(rejection.into()),
        (Ok(_), Operation::Reserve) => reserve::record(service, message, delivery).await,
        (Ok(user), Operation::Edit(wish)) => {
            edit::record(service, &user, message, wish.clone(), delivery).await
        }
        (Ok(user), Operation::Disk(action)) => {
            disks::record(service, &user, *action, message, delivery.sent).await
        }
        (Ok(_), Operation::Unknown(rejection)) => Err(rejection.clone().into()),
    };
    let rejection = match outcome {
        Ok(subjects) => return Ok(subjects),
        Err(Failure::Fault(fault)) => return Err(fault),
        Err(Failure::Rejected(rejection)) => rejection,
    };
    tracing::warn!(reservation_id = message.target(), sender = delivery.sender, %rejection, "a message was refused");
    let Some(id) =
        message.id().filter(|_| matches!(operation, Operation::Reserve | Operation::Unknown(_)))
    else {
        return Ok(Vec::new());
    };
    let answered = refuse(service, message, &id, &rejection).await?;
    match (operation, user) {
        // The ID has a row already. If that is the sender's own, the answer goes there.
        (Operation::Unknown(_), Ok(user)) if !answered => {
            match edit::record(
                service,
                &user,
                message,
                Wish::Invalid(Topic::Other, rejection),
                delivery,
            )
            .await
            {
                Err(Failure::Fault(fault)) => Err(fault),
                told => Ok(told.unwrap_or_default()),
            }
        }
        _ => Ok(Vec::new()),
    }
}

/// Answers with a failed row; false if the ID has a row, which is never overwritten.
async fn refuse(
    service: &Service,
    message: &Message,
    id: &ReservationId,
    rejection: &Rejection,
) -> Result<bool> {
    let now = service.now();
    let refusal = row::refused(message, id, &rejection.0, now);
    let written =
        service.outside.tables.attempt(vec![row::key(id).put(refusal.clone()).if_new()]).await?;
    if written {
        service.announce(vec![status_event(&refusal, None, now)]).await;
    }
    Ok(written)
}

async fn require_keys(service: &Service, github_user: &str) -> Result<(), Rejection> {
    // If GitHub is down, the request goes on: the keys are fetched again when the box is made.
    match service.outside.keys.of(github_user).await {
        Ok(keys) if keys.is_empty() => Err(Rejection(no_keys(github_user))),
        _ => Ok(()),
    }
}

pub(crate) fn no_keys(github_user: &str) -> String {
    format!(
        "GitHub has no SSH keys for '{github_user}'. Check the name, or add a key at https://github.com/settings/keys, and try again."
    )
}
