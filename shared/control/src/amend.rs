//! Changes a pool's ledger from outside the pool's own pass.

use gpuslice_core::ledger::Ledger;
use gpuslice_platform::ports::Result;

use crate::Service;
use crate::commit::CommitExtras;

impl Service {
    /// Applies `change` to the current ledger, commits the result and publishes its events. After a
    /// lost race `change` runs again on the newer ledger, so it must have no other effect. Returns
    /// the result of its last run.
    pub(crate) async fn amend<T>(
        &self,
        pool: &str,
        change: impl Fn(&mut Ledger) -> T,
    ) -> Result<T> {
        let attempt = async || {
            let before = self.store.load(pool).await?;
            let mut ledger = before.ledger.clone();
            let outcome = change(&mut ledger);
            let committed = self.commit(&before, ledger, CommitExtras::default()).await?;
            self.publish_events(committed.events).await;
            Ok(outcome)
        };
        self.retry_lost_races(&format!("the ledger of {pool}"), attempt).await
    }
}
