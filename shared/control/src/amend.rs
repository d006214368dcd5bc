//! Changes a pool's ledger from outside the pool's own pass.

use gpuslice_core::ledger::Ledger;
use gpuslice_platform::ports::{Fault, Result};

use crate::Service;
use crate::commit::Extras;

const ATTEMPTS: usize = 7;

impl Service {
    /// Commits and announces what `change` makes of the current ledger. After a lost race it runs
    /// again on the newer one, so it must have no other effect. Returns what its last run did.
    pub(crate) async fn amend<T>(
        &self,
        pool: &str,
        change: impl Fn(&mut Ledger) -> T,
    ) -> Result<T> {
        for _ in 0..ATTEMPTS {
            let before = self.store.load(pool).await?;
            let mut ledger = before.ledger.clone();
            let outcome = change(&mut ledger);
            if self.try_commit(&before, ledger, Extras::default()).await? {
                return Ok(outcome);
            }
        }
        Err(Fault::Passing(format!("the ledger of {pool} keeps changing")))
    }
}
