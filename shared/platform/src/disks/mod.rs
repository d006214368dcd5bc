//! Persistent disks: their records in the ledger table, and their objects in Kubernetes.

mod inherited;
mod listing;
pub mod records;
mod volumes;

pub use listing::{Listing, listing_location};
pub use volumes::{ATTACHMENT, CLAIM, Marked, SNAPSHOT, VolumeSight, Volumes};
