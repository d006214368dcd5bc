//! The outside: gpu-dev's messages and rows, AWS and Kubernetes.
//!
//! The passes reach all of it through the traits in [`ports`].

pub mod devbox;
pub mod inventory;
pub mod objects;
pub mod ports;
pub mod settings;
