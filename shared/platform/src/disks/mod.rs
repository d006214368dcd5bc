//! Persistent disks: their records in the ledger table, and their objects in Kubernetes.

mod inherited;
mod lister;
mod listing;
pub mod records;
mod volumes;

pub use listing::{FileList, listing_location};
pub use volumes::{ATTACHMENT, CLAIM, DiskObject, SNAPSHOT, VolumeState, Volumes};
