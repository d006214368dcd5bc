//! What the passes need of the world, as traits that a simulation can implement too.

mod cluster;
mod tables;

use std::rc::Rc;
use std::time::Duration;

use async_trait::async_trait;
pub use cluster::*;
pub use gpuslice_core::policy::idle::Capacity;
use gpuslice_core::time::Timestamp;
use serde_json::Value;
pub use tables::*;

#[derive(Clone)]
pub struct Clients {
    pub tables: Rc<dyn Tables>,
    pub cluster: Rc<dyn Cluster>,
    pub queues: Rc<dyn Queues>,
    pub events: Rc<dyn Events>,
    pub groups: Rc<dyn Groups>,
    pub keys: Rc<dyn Keys>,
    pub files: Rc<dyn Files>,
    pub clock: Rc<dyn Clock>,
}

/// Why a call did not do what was asked.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Fault {
    /// Trying again may work. A write may have been made all the same.
    #[error("{0}")]
    Transient(String),
    /// Nothing was written: the object exists already, or is not as the caller last saw it.
    #[error("{0}")]
    Conflict(String),
    /// Nothing was written: these writes of a transaction, by index, failed their conditions.
    #[error("the conditions of writes {0:?} did not hold")]
    ConditionFailed(Vec<usize>),
    #[error("{0}")]
    Missing(String),
    /// Nothing was written: a quota, an admission rule or a missing right stands in the way. An
    /// operator can lift it at any time, so it says nothing against what was asked for.
    #[error("{0}")]
    Denied(String),
    /// The request is wrong, and would be again.
    #[error("{0}")]
    Refused(String),
}

impl Fault {
    /// Whether another invocation wrote first, so that reading again may succeed.
    pub fn is_lost_race(&self) -> bool {
        matches!(self, Self::ConditionFailed(_) | Self::Conflict(_))
    }
}

pub type Result<T, E = Fault> = std::result::Result<T, E>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Queue {
    /// The only one that users can write to.
    Requests,
    Internal,
    Reconciler,
    DeadRequests,
    DeadInternal,
}

impl Queue {
    pub fn suffix(self) -> &'static str {
        match self {
            Self::Requests => "reservation-queue",
            Self::Internal => "internal-queue",
            Self::Reconciler => "reconciler-queue",
            Self::DeadRequests => "reservation-dlq",
            Self::DeadInternal => "internal-dlq",
        }
    }
}

/// A message, with what SQS itself says of it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Delivery {
    pub id: String,
    pub body: String,
    pub sender: String,
    pub sent: Timestamp,
}

#[async_trait(?Send)]
pub trait Queues {
    /// The delay is rounded up to seconds, and is at most 15 minutes.
    async fn send(&self, queue: Queue, body: String, delay: Duration) -> Result<()>;
    /// Some of the messages, which stay in the queue and are hidden for a while.
    async fn peek(&self, queue: Queue, hide: Duration) -> Result<Vec<Delivery>>;
    /// Roughly how many messages it holds, hidden ones included.
    async fn depth(&self, queue: Queue) -> Result<u64>;
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Event {
    pub detail_type: &'static str,
    pub detail: Value,
}

#[async_trait(?Send)]
pub trait Events {
    async fn publish(&self, events: Vec<Event>) -> Result<()>;
    /// Records a CloudWatch metric, for the service or for one SKU.
    fn measure(&self, metric: &str, sku: Option<&str>, value: f64);
}

/// An Auto Scaling group.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Group {
    pub name: String,
    pub tags: std::collections::BTreeMap<String, String>,
    pub min: u32,
    pub max: u32,
    pub desired: u32,
    pub instances: Vec<Instance>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Instance {
    pub id: String,
    /// Such as `Pending`, `InService` or `Terminating`.
    pub state: String,
}

impl Instance {
    /// Whether it counts towards its group's desired capacity.
    pub fn is_live(&self) -> bool {
        self.state == "InService" || self.state.starts_with("Pending")
    }
}

#[async_trait(?Send)]
pub trait Groups {
    /// Every group of the account and region.
    async fn list(&self) -> Result<Vec<Group>>;
    /// Why the group's latest activity failed, if it did.
    async fn launch_failure(&self, group: &str) -> Result<Option<String>>;
    async fn set_desired(&self, group: &str, desired: u32) -> Result<()>;
    /// Terminates this very instance, and changes its group's desired capacity as given.
    async fn terminate(&self, instance: &str, capacity: Capacity) -> Result<()>;
}

#[async_trait(?Send)]
pub trait Keys {
    /// The account's SSH public keys, one a line; none if there is no such account.
    async fn of(&self, github_user: &str) -> Result<Vec<String>>;
}

#[async_trait(?Send)]
pub trait Files {
    /// Stores text in S3.
    async fn put(&self, bucket: &str, key: &str, text: String) -> Result<()>;
    /// It is no fault if there is no such object.
    async fn delete(&self, bucket: &str, key: &str) -> Result<()>;
}

#[async_trait(?Send)]
pub trait Clock {
    fn now(&self) -> Timestamp;
    /// For pauses shorter than a message's round trip. Longer waits are stored states.
    async fn pause(&self, span: Duration);
}
