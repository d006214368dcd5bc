//! The SSH jump host through which users reach their boxes.
//!
//! It carries a user's SSH connection to the sshd of the box that they name, and does nothing else.
//! That connection is encrypted from end to end and the box checks the user's key, so the gateway
//! authenticates nobody and keeps nothing between connections.

pub mod boxes;
mod connection;
pub mod limits;
pub mod server;
