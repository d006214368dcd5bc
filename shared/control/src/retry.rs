//! Repeats a read, decide and write that has lost a race to another invocation.

use std::time::Duration;

use gpuslice_platform::ports::Fault;

use crate::Service;

const MAX_ATTEMPTS: u32 = 12;

impl Service {
    /// Runs `attempt` until it does not fail by losing a race, and pauses a little longer after
    /// each loss. Every run must read afresh, and a run that loses must have had no effect.
    pub(crate) async fn retry_lost_races<T>(
        &self,
        what: &str,
        mut attempt: impl AsyncFnMut() -> Result<T, Fault>,
    ) -> Result<T, Fault> {
        for losses in 0..MAX_ATTEMPTS {
            match attempt().await {
                Err(fault) if fault.is_lost_race() => self.back_off(losses.min(4)).await,
                done => return done,
            }
        }
        Err(Fault::Transient(format!("{what} keeps changing")))
    }

    pub(crate) async fn back_off(&self, losses: u32) {
        self.clients.clock.pause(Duration::from_millis(5 << losses)).await;
    }
}
