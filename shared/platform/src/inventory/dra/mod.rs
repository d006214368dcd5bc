//! Devices that NVIDIA's DRA driver lists, and the claims on them.

mod claims;
pub(super) mod devices;
pub(super) mod index;
mod objects;

pub use claims::claim_specs;
pub use objects::*;
