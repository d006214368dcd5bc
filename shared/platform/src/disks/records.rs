//! A disk's record, and the row and index entries that commit with it.
//!
//! A change is conditioned on the record being just as it was read. The indexes let the sweep find
//! the disks that may need it without reading any that rest.

use gpuslice_core::disk::{Disk, Holder, State};
use gpuslice_core::time::Timestamp;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::ports::{Condition, Fault, Item, Key, Result, Table, Tables, Write};
use crate::store::{
    UnknownFields, decode, decode_keeping, decode_readable, directory, encode, key,
};
use crate::wire::disk as row;

const BUSY: &str = "disks-busy";
const DELETED: &str = "disks-deleted";

/// A disk as it was read.
#[derive(Clone, Debug)]
pub struct Stored {
    pub disk: Disk,
    body: Value,
    unknown: UnknownFields,
}

/// The index entry of a disk that is not at rest.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Busy {
    pub user: String,
    pub name: String,
    pub claim: String,
    /// Set if the disk needs nothing for as long as this claim lives.
    pub only_held_by: Option<Holder>,
}

/// The index entry of a soft-deleted disk.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Deleted {
    pub user: String,
    pub name: String,
    pub purge_at: Timestamp,
}

impl Stored {
    fn of(item: &Item) -> Result<Self> {
        let (disk, unknown) = decode_keeping(item)?;
        Ok(Self { disk, body: item["body"].clone(), unknown })
    }

    /// The disk as it is stored once this change of it has committed.
    pub fn changed_to(&self, disk: Disk) -> Self {
        let (mut item, mut unknown) = (encode(&disk), self.unknown.clone());
        unknown.restore(&mut item);
        Self { body: item["body"].take(), disk, unknown }
    }

    /// Fails a transaction if the disk has changed since.
    pub fn unchanged(&self) -> Write {
        record_key(&self.disk.user, &self.disk.name).check(self.is_current())
    }

    fn is_current(&self) -> Condition {
        Condition::Equals("body", self.body.clone())
    }
}

pub async fn read(tables: &dyn Tables, user: &str, name: &str) -> Result<Option<Stored>> {
    tables.get(record_key(user, name)).await?.as_ref().map(Stored::of).transpose()
}

/// Whether the name belongs to a disk of the Python backend that has data and was not adopted.
pub async fn is_foreign(tables: &dyn Tables, user: &str, name: &str) -> Result<bool> {
    Ok(tables.get(row::key(user, name)).await?.is_some_and(|found| row::has_foreign_data(&found)))
}

pub async fn count(tables: &dyn Tables, user: &str) -> Result<usize> {
    Ok(tables.query(Table::Ledger, &scope(user), "").await?.len())
}

/// All of a user's disks. A query can miss what moves from one item to another while it runs, so
/// each change that does that takes the user's [`directory::turn`], and none may come in between.
pub async fn all(tables: &dyn Tables, user: &str) -> Result<Vec<Stored>> {
    let turn = directory::turn(tables, user).await?;
    let items = tables.query(Table::Ledger, &scope(user), "").await?;
    if directory::turn(tables, user).await? != turn {
        return Err(Fault::Transient(format!("the disks of {user} changed while they were read")));
    }
    items.iter().map(Stored::of).collect()
}

/// The writes that make, change, rename or remove a disk. They belong in one transaction.
pub fn change(before: Option<&Stored>, after: Option<&Disk>) -> Vec<Write> {
    let old = before.map(|stored| &stored.disk);
    let in_place = before.filter(|old| after.is_some_and(|new| new.name == old.disk.name));
    let mut writes = Vec::new();
    if let Some(stored) = before.filter(|_| in_place.is_none()) {
        let Disk { user, name, .. } = &stored.disk;
        writes.push(record_key(user, name).delete().when(stored.is_current()));
        writes.push(row::key(user, name).delete());
    }
    if let Some(disk) = after {
        let mut item = encode(disk);
        before.into_iter().for_each(|stored| stored.unknown.clone().restore(&mut item));
        let record = record_key(&disk.user, &disk.name).put(item);
        writes.push(match in_place {
            Some(stored) => record.when(stored.is_current()),
            None => record.if_new(),
        });
        let render = row::render(disk);
        if in_place.is_none_or(|stored| row::render(&stored.disk) != render) {
            writes.push(row::key(&disk.user, &disk.name).put(render));
        }
    }
    writes.extend(reindex(BUSY, old, after, busy_entry));
    writes.extend(reindex(DELETED, old, after, deleted_entry));
    writes
}

pub async fn busy(tables: &dyn Tables) -> Result<Vec<Busy>> {
    index(tables, BUSY).await
}

/// The disks whose data is to go today. Once there are none, the day's later calls read one item.
pub async fn due_for_purge(tables: &dyn Tables, today: Timestamp) -> Result<Vec<Deleted>> {
    let mark = || key("disks-purged", "day");
    if tables.get(mark()).await?.as_ref().map(decode).transpose()? == Some(today) {
        return Ok(Vec::new());
    }
    let mut due: Vec<Deleted> = index(tables, DELETED).await?;
    due.retain(|deleted| deleted.purge_at <= today);
    if due.is_empty() {
        tables.write(vec![mark().put(encode(&today))]).await?;
    }
    Ok(due)
}

async fn index<T: DeserializeOwned>(tables: &dyn Tables, scope: &str) -> Result<Vec<T>> {
    Ok(decode_readable(&tables.query(Table::Ledger, scope, "").await?))
}

fn reindex<T: PartialEq + Serialize>(
    scope: &str,
    old: Option<&Disk>,
    new: Option<&Disk>,
    entry_of: fn(&Disk) -> Option<T>,
) -> Option<Write> {
    let (key, entry) = (key(scope, &new.or(old)?.id), new.and_then(entry_of));
    (entry != old.and_then(entry_of)).then(|| match entry {
        Some(entry) => key.put(encode(&entry)),
        None => key.delete(),
    })
}

fn busy_entry(disk: &Disk) -> Option<Busy> {
    let is_only_held = matches!(disk.state, State::Held { .. }) && !disk.has_garbage();
    (disk.state != State::Idle || disk.has_garbage()).then(|| Busy {
        user: disk.user.clone(),
        name: disk.name.clone(),
        claim: disk.claim(),
        only_held_by: disk.holder().filter(|_| is_only_held).cloned(),
    })
}

fn deleted_entry(disk: &Disk) -> Option<Deleted> {
    Some(Deleted { user: disk.user.clone(), name: disk.name.clone(), purge_at: disk.purge_at? })
}

fn scope(user: &str) -> String {
    format!("disks#{user}")
}

fn record_key(user: &str, name: &str) -> Key {
    key(scope(user), name)
}
