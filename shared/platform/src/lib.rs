//! The outside: gpu-dev's messages and rows, AWS and Kubernetes.
//!
//! The passes reach all of it through the traits in [`ports`].

pub mod aws;
pub mod devbox;
pub mod disks;
pub mod inventory;
pub mod kubernetes;
pub mod lambda;
pub mod manifest;
pub mod objects;
pub mod pod_state;
pub mod ports;
pub mod settings;
pub mod store;
pub mod web;
pub mod wire;
