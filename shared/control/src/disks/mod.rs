//! Persistent disks. docs/disks.md says what is promised.
//!
//! A pool's pass attaches a disk in the transaction that claims the devices. It later frees the
//! devices without waiting for the disk, which the disk's own pass detaches and saves.

mod advance;
mod attach;
pub(crate) mod lookup;
mod sweep;

pub use advance::advance;
pub(crate) use attach::{make_claims, review_checks, schedule, wake_released};
pub use sweep::sweep;
