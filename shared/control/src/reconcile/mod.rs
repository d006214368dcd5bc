//! The mig-reconciler: carries out layouts through NVIDIA's mig-manager.

use gpuslice_platform::lambda::{batch_reply, deliveries};
use gpuslice_platform::ports::Result;
use serde_json::Value;

use crate::Invocation;
use crate::processor::follow_up;
use crate::wake::{Subject, Wake};

/// A follow-up names one pool; any other event means all of them.
pub async fn handle(invocation: &Invocation<'_>, event: Value) -> Result<Value> {
    let mut failed = Vec::new();
    match deliveries(&event, invocation.now()) {
        Some(batch) => {
            for (_, delivery) in batch {
                if let Some(Wake { subject: Subject::Layouts(pool), hops }) = follow_up(&delivery)
                    && reconcile(invocation, &pool, hops).await.is_err()
                {
                    failed.push(delivery.id);
                }
            }
        }
        None => {
            for machine in invocation.catalog.machines() {
                reconcile(invocation, &machine.name, 0).await?;
            }
        }
    }
    Ok(batch_reply(failed))
}

async fn reconcile(_invocation: &Invocation<'_>, _pool: &str, _hops: u32) -> Result<()> {
    Ok(())
}
