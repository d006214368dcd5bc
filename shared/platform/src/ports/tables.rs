//! DynamoDB, reduced to consistent reads and conditioned writes.

use async_trait::async_trait;
use serde_json::Value;

use super::{Fault, Result};

/// DynamoDB's limit on the writes of one transaction.
pub const MAX_WRITES: usize = 100;

pub type Item = serde_json::Map<String, Value>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Table {
    Reservations,
    Disks,
    Availability,
    Ledger,
}

impl Table {
    pub const ALL: [Self; 4] = [Self::Reservations, Self::Disks, Self::Availability, Self::Ledger];

    pub fn suffix(self) -> &'static str {
        match self {
            Self::Reservations => "reservations",
            Self::Disks => "disks",
            Self::Availability => "gpu-availability",
            Self::Ledger => "ledger",
        }
    }

    /// The names of its hash key and range key.
    pub fn key_names(self) -> (&'static str, Option<&'static str>) {
        match self {
            Self::Reservations => ("reservation_id", None),
            Self::Disks => ("user_id", Some("disk_name")),
            Self::Availability => ("gpu_type", None),
            Self::Ledger => ("scope", Some("item")),
        }
    }

    pub fn key(self, hash: impl Into<String>) -> Key {
        Key { table: self, hash: hash.into(), range: None }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Key {
    pub table: Table,
    pub hash: String,
    pub range: Option<String>,
}

impl Key {
    pub fn and(self, range: impl Into<String>) -> Self {
        Self { range: Some(range.into()), ..self }
    }

    pub fn attributes(&self) -> Item {
        let (hash_name, range_name) = self.table.key_names();
        let range = range_name.zip(self.range.as_ref());
        let pairs = [(hash_name, &self.hash)].into_iter().chain(range);
        pairs.map(|(name, value)| (name.to_owned(), value.as_str().into())).collect()
    }

    /// Replaces the whole item.
    pub fn put(self, item: Item) -> Write {
        self.write(Action::Put(item))
    }

    /// Changes some attributes, and makes the item if there is none.
    pub fn update(self, update: Update) -> Write {
        self.write(Action::Update(update))
    }

    pub fn set(self, set: Item) -> Write {
        self.update(Update { set, ..Update::default() })
    }

    pub fn delete(self) -> Write {
        self.write(Action::Delete)
    }

    pub fn check(self, condition: Condition) -> Write {
        self.write(Action::Check).when(condition)
    }

    fn write(self, action: Action) -> Write {
        Write { key: self, action, condition: None }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Write {
    pub key: Key,
    pub action: Action,
    pub condition: Option<Condition>,
}

impl Write {
    pub fn when(self, condition: Condition) -> Self {
        Self { condition: Some(condition), ..self }
    }

    pub fn if_new(self) -> Self {
        let hash_name = self.key.table.key_names().0;
        self.when(Condition::Absent(hash_name))
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Action {
    Put(Item),
    Update(Update),
    Delete,
    Check,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Update {
    pub set: Item,
    pub remove: Vec<String>,
    /// Values to add to the end of list attributes.
    pub append: Vec<(&'static str, Vec<Value>)>,
}

/// A test of the stored item's attributes. A comparison with an absent attribute is false.
#[derive(Clone, Debug, PartialEq)]
pub enum Condition {
    Absent(&'static str),
    Equals(&'static str, Value),
    AtMost(&'static str, i64),
    Not(Box<Condition>),
    All(Vec<Condition>),
    Any(Vec<Condition>),
}

#[async_trait(?Send)]
pub trait Tables {
    /// A consistent read, as all of these are.
    async fn get(&self, key: Key) -> Result<Option<Item>>;
    /// The items with this hash key whose range key starts with `prefix`, in order of range key.
    async fn query(&self, table: Table, hash: &str, prefix: &str) -> Result<Vec<Item>>;
    /// The whole table. Its cost grows with history, so no function scans the reservations.
    async fn scan(&self, table: Table) -> Result<Vec<Item>>;
    /// All or none of up to [`MAX_WRITES`] writes, each to a different item.
    async fn write(&self, writes: Vec<Write>) -> Result<()>;

    /// As [`Self::write`], with false for a condition that did not hold.
    async fn attempt(&self, writes: Vec<Write>) -> Result<bool> {
        match self.write(writes).await {
            Err(Fault::ConditionFailed(_)) => Ok(false),
            written => written.map(|()| true),
        }
    }
}

/// Builds an [`Item`] with the syntax of a JSON object.
#[macro_export]
macro_rules! item {
    ($($attributes:tt)*) => {
        match ::serde_json::json!({ $($attributes)* }) {
            ::serde_json::Value::Object(item) => item,
            _ => unreachable!("the literal is an object"),
        }
    };
}
