//! A pool's pass: takes in its inbox, looks at its pods, plans, commits, and acts on the result.
//!
//! No pod is made before its claim is committed, so losing a race leaves nothing to undo. What is
//! done in the cluster follows from the committed state alone, so the next pass mends any crash.

mod chores;
mod diagnose;
mod look;
mod round;
mod set_aside;

use std::time::Duration;

use gpuslice_core::time::{SECOND, Timestamp};
use gpuslice_platform::inventory::Inventory;
use gpuslice_platform::ports::Result;
use gpuslice_platform::store::lease::{Lease, Turn};

use self::round::{Next, Pass};
use crate::Invocation;
use crate::wake::Subject;

const RETRY_AFTER_FAULT: Duration = Duration::from_secs(3);

/// Runs the pass until the pool is settled, unless another invocation is doing so already.
/// `Ok` means that whatever was recorded before this call will be seen to.
pub async fn drive(invocation: &Invocation<'_>, pool: &str, hops: u32) -> Result<()> {
    let wake = || Subject::Pool(pool.into()).after(hops);
    let lease = Lease { tables: &*invocation.outside.tables, pool, holder: &invocation.call.id };
    let (now, term) = (invocation.now(), invocation.settings.lease);
    match lease.take(now, now + term).await? {
        Turn::Ours => {}
        Turn::Theirs(None) => return Ok(()),
        // In case the holder dies.
        Turn::Theirs(Some(until)) => {
            return invocation.wake_after(wake(), until.since(now) + SECOND).await;
        }
    }
    let mut pass = Pass::new(invocation, pool, None);
    let mut renewed = now;
    let delay = loop {
        if !invocation.has_time() {
            break Duration::ZERO;
        }
        match pass.round().await {
            Ok(Next::Again) if invocation.now() < renewed + term / 3 => continue,
            Ok(Next::Again) => {}
            Ok(Next::Rest(look)) => {
                rest(invocation, pool, hops, look).await?;
                if lease.release().await? {
                    return Ok(());
                }
            }
            Err(fault) => {
                tracing::warn!(pool, %fault, "a pass was cut short");
                break RETRY_AFTER_FAULT;
            }
        }
        renewed = invocation.now();
        if !lease.renew(renewed + term).await? {
            // Its new holder may have read the pool before our last commit.
            break SECOND;
        }
    };
    lease.abandon().await?;
    invocation.wake_after(wake(), delay).await
}

/// The pass with a look at every box and node. It takes no lease, so a dead holder cannot stop it.
/// The survey may be older than the ledger: nothing is ended on its word alone.
pub async fn sweep(
    invocation: &Invocation<'_>,
    pool: &str,
    survey: Option<&Inventory>,
) -> Result<()> {
    let mut pass = Pass::new(invocation, pool, survey);
    while invocation.has_time() {
        if let Next::Rest(look) = pass.round().await? {
            return rest(invocation, pool, 0, look).await;
        }
    }
    rest(invocation, pool, 0, Some(invocation.now())).await
}

async fn rest(
    invocation: &Invocation<'_>,
    pool: &str,
    hops: u32,
    look: Option<Timestamp>,
) -> Result<()> {
    match look {
        Some(at) => invocation.wake_by(Subject::Pool(pool.into()).after(hops), at).await,
        None => Ok(()),
    }
}
