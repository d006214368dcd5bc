//! The operator's choices: who goes first, how much a user may have, and when idle nodes go.
//!
//! The rest of the core takes these as inputs, so that the simulator and tests can vary them.

pub mod idle;
pub mod limits;
pub mod order;

use std::time::Duration;

#[derive(Clone, Debug, Default)]
pub struct Policy {
    pub order: order::QueueOrder,
    pub gpu_limits: limits::GpuLimits,
    /// How long a node of a group that scales may idle before it is retired.
    pub idle_node: Duration,
}
