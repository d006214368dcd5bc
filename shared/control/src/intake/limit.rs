//! What counts against a user's GPU limit.

use gpuslice_core::catalog::Sku;
use gpuslice_platform::ports::Result;
use gpuslice_platform::store::directory::{self, Listing};

use crate::Service;

/// The GPU equivalents that the user holds or waits for, in the reservations that `counts` accepts.
pub(super) async fn held(
    service: &Service,
    user: &str,
    counts: impl Fn(&Listing) -> bool,
) -> Result<f64> {
    let live = directory::live(&*service.outside.tables, user, "").await?;
    Ok(live.iter().filter(|it| counts(it)).fold(0.0, |sum, it| sum + worth(service, it)))
}

pub(super) fn worth(service: &Service, live: &Listing) -> f64 {
    service.catalog.sku(&live.sku).map_or(0.0, Sku::gpu_equivalent) * f64::from(live.count)
}

/// Seven sevenths count as one.
pub(super) fn is_over(gpus: f64, limit: f64) -> bool {
    gpus > limit + 1e-6
}

pub(super) fn rounded(gpus: f64) -> f64 {
    (gpus * 100.0).round() / 100.0
}
