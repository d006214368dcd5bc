//! Chooses how on-demand nodes are sliced: first for the waiters, then for expected demand.

pub mod forecast;
pub mod history;
pub mod planned;
mod reslicing;
