//! Reads and commits a pool's ledger.
//!
//! The pool's head holds its version. A commit names the version that it read and raises it, so of
//! two invocations that plan at once, one loses and reads again. The head also lists the latest
//! changes, from which a warm process catches up without reading the whole pool.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;

use futures::future::try_join_all;
use futures::try_join;
use gpuslice_core::id::ReservationId;
use gpuslice_core::ledger::{Agenda, Ledger, NodeRecord};
use gpuslice_core::reservation::Reservation;
use serde::{Deserialize, Serialize};

use super::inbox::{self, Inbox};
use super::{decode, encode, key, number_of, text_of};
use crate::item;
use crate::ports::{Condition, Item, Key, MAX_WRITES, Result, Table, Tables, Write};

const HEADS: &str = "pools";
/// Enough for the commits that other workers make between two of ours, and under one write unit.
const JOURNAL_LENGTH: usize = 24;
const READ_ATTEMPTS: usize = 3;

/// A pool's ledger at one version.
#[derive(Clone, Debug, Default)]
pub struct Snapshot {
    pub pool: String,
    pub version: u64,
    pub ledger: Ledger,
    journal: Journal,
}

/// The items changed after version `from`: when each last was, and whether it then existed.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
struct Journal {
    from: u64,
    changes: BTreeMap<String, (u64, bool)>,
}

#[derive(Default, Serialize, Deserialize)]
struct Head {
    agenda: Agenda,
    journal: Journal,
}

/// An item of the pool, and its new value or `None` to remove it.
pub enum Record<'a> {
    Reservation(&'a ReservationId, Option<&'a Reservation>),
    Node(&'a str, Option<&'a NodeRecord>),
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Body<R, N> {
    Reservation(R),
    Node(N),
}

/// Changes that commit all together or not at all.
#[derive(Default)]
pub struct Part {
    records: Vec<(String, Option<Item>)>,
    /// To other items: rows, locks, the inbox.
    pub writes: Vec<Write>,
}

impl Part {
    pub fn record(&mut self, record: Record<'_>) {
        type Borrowed<'a> = Body<&'a Reservation, &'a NodeRecord>;
        self.records.push(match record {
            Record::Reservation(id, value) => {
                (reservation_item(id), value.map(|value| encode(&Borrowed::Reservation(value))))
            }
            Record::Node(name, value) => {
                (format!("n#{name}"), value.map(|value| encode(&Borrowed::Node(value))))
            }
        });
    }

    fn len(&self) -> usize {
        self.records.len() + self.writes.len()
    }
}

pub struct Store {
    tables: Rc<dyn Tables>,
    known: RefCell<BTreeMap<String, Rc<Snapshot>>>,
}

impl Store {
    pub fn new(tables: Rc<dyn Tables>) -> Self {
        Self { tables, known: RefCell::default() }
    }

    pub async fn load(&self, pool: &str) -> Result<Rc<Snapshot>> {
        self.load_from(pool, self.tables.get(key(HEADS, pool)).await?).await
    }

    /// The inbox must be read after the pool has come to its version, so that whatever another pass
    /// takes meanwhile fails our commit. If that is the version that we knew, they are read at once.
    pub async fn load_with_inbox(&self, pool: &str) -> Result<(Rc<Snapshot>, Inbox)> {
        let read_inbox = || inbox::read(&*self.tables, pool);
        let known = self.known.borrow().get(pool).map(|known| known.version);
        let early = async { if known.is_some() { read_inbox().await.map(Some) } else { Ok(None) } };
        let (snapshot, early) = try_join!(self.load(pool), early)?;
        match early.filter(|_| known == Some(snapshot.version)) {
            Some(inbox) => Ok((snapshot, inbox)),
            None => Ok((snapshot, read_inbox().await?)),
        }
    }

    /// Every pool that has ever had a commit.
    pub async fn load_all(&self) -> Result<BTreeMap<String, Rc<Snapshot>>> {
        let load = async |head: Item| {
            let pool = text_of(&head, "item").to_owned();
            self.load_from(&pool, Some(head)).await.map(|snapshot| (pool, snapshot))
        };
        let heads = self.tables.query(Table::Ledger, HEADS, "").await?;
        Ok(try_join_all(heads.into_iter().map(load)).await?.into_iter().collect())
    }

    /// The names of the pools that have ever had a commit.
    pub async fn pools(&self) -> Result<Vec<String>> {
        let heads = self.tables.query(Table::Ledger, HEADS, "").await?;
        Ok(heads.iter().map(|head| text_of(head, "item").to_owned()).collect())
    }

    /// One reservation as it is stored now, whatever the pool's version.
    pub async fn reservation(&self, pool: &str, id: &ReservationId) -> Result<Option<Reservation>> {
        let item = self.tables.get(item_key(pool, &reservation_item(id))).await?;
        let mut ledger = Ledger::default();
        item.map(|item| insert(&mut ledger, &item)).transpose()?;
        Ok(ledger.reservations.remove(id))
    }

    /// Makes `after` the ledger, provided that `before` is still current. The parts commit in order,
    /// as many to a transaction as fit, so after a fault some first parts may have committed.
    pub async fn commit(
        &self,
        before: &Snapshot,
        after: Ledger,
        parts: Vec<Part>,
    ) -> Result<Rc<Snapshot>> {
        let (pool, mut version, mut journal) =
            (before.pool.clone(), before.version, before.journal.clone());
        let mut transactions = pack(parts).into_iter().peekable();
        while let Some(Part { records, writes: others }) = transactions.next() {
            let is_current = if version == 0 {
                Condition::Absent("version")
            } else {
                Condition::Equals("version", version.into())
            };
            version += 1;
            journal.note(version, &records);
            let mut agenda = after.agenda.clone();
            if transactions.peek().is_some() {
                // If the rest never commits, the next pass must plan again.
                agenda.review_at = Some(Default::default());
            }
            let mut head = encode(&Head { agenda, journal: journal.clone() });
            head.extend(item! { "version": version });
            let mut writes = vec![key(HEADS, &pool).put(head).when(is_current)];
            writes.extend(records.into_iter().map(|(name, value)| match value {
                Some(mut item) => {
                    item.extend(item! { "version": version });
                    item_key(&pool, &name).put(item)
                }
                None => item_key(&pool, &name).delete(),
            }));
            writes.extend(others);
            self.tables.write(writes).await?;
        }
        Ok(self.remember(Snapshot { pool, version, ledger: after, journal }))
    }

    async fn load_from(&self, pool: &str, mut head: Option<Item>) -> Result<Rc<Snapshot>> {
        let mut attempts_left = READ_ATTEMPTS;
        loop {
            let Some(item) = head else {
                return Ok(Rc::new(Snapshot { pool: pool.into(), ..Snapshot::default() }));
            };
            let version = number_of(&item, "version");
            let known = self.known.borrow().get(pool).cloned();
            if let Some(known) = known.as_ref().filter(|known| known.version == version) {
                return Ok(known.clone());
            }
            let Head { agenda, journal } = decode(&item)?;
            let base =
                known.as_deref().filter(|known| (journal.from..version).contains(&known.version));
            let stale = journal
                .changes
                .iter()
                .filter(|(_, (at, _))| base.is_none_or(|base| *at > base.version));
            let items = match base {
                Some(_) => {
                    let reads =
                        stale.clone().map(|(name, _)| self.tables.get(item_key(pool, name)));
                    try_join_all(reads).await?.into_iter().flatten().collect()
                }
                None => self.tables.query(Table::Ledger, &scope(pool), "").await?,
            };
            // Reads of several items are not isolated from a transaction that is being applied. An
            // item newer than the head is harmless, since a commit would fail; an older one is not.
            let versions: BTreeMap<_, _> = items
                .iter()
                .map(|item| (text_of(item, "item"), number_of(item, "version")))
                .collect();
            let is_whole = stale.clone().all(|(name, (at, exists))| {
                versions.get(name.as_str()).map_or(!exists, |seen| seen >= at)
            });
            attempts_left -= 1;
            if is_whole || attempts_left == 0 {
                let mut ledger = base.map(|base| base.ledger.clone()).unwrap_or_default();
                stale.for_each(|(name, _)| remove(&mut ledger, name));
                items.iter().try_for_each(|item| insert(&mut ledger, item))?;
                ledger.agenda = agenda;
                return Ok(self.remember(Snapshot { pool: pool.into(), version, ledger, journal }));
            }
            head = self.tables.get(key(HEADS, pool)).await?;
        }
    }

    fn remember(&self, snapshot: Snapshot) -> Rc<Snapshot> {
        let snapshot = Rc::new(snapshot);
        self.known.borrow_mut().insert(snapshot.pool.clone(), snapshot.clone());
        snapshot
    }
}

impl Journal {
    /// Keeps the whole of the newest commit, however large, so that readers can check it.
    fn note(&mut self, version: u64, records: &[(String, Option<Item>)]) {
        self.changes
            .extend(records.iter().map(|(name, value)| (name.clone(), (version, value.is_some()))));
        let mut ages: Vec<_> = self.changes.values().map(|(at, _)| *at).collect();
        ages.sort_unstable_by(|a, b| b.cmp(a));
        if let Some(&dropped) = ages.get(JOURNAL_LENGTH) {
            self.from = dropped.min(version - 1);
            self.changes.retain(|_, (at, _)| *at > self.from);
        }
    }
}

/// At least one transaction, each with room left for the head.
fn pack(parts: Vec<Part>) -> Vec<Part> {
    let mut transactions = Vec::new();
    let mut open = Part::default();
    for part in parts {
        if open.len() + part.len() >= MAX_WRITES {
            transactions.push(std::mem::take(&mut open));
        }
        open.records.extend(part.records);
        open.writes.extend(part.writes);
    }
    transactions.push(open);
    transactions
}

fn scope(pool: &str) -> String {
    format!("pool#{pool}")
}

fn item_key(pool: &str, name: &str) -> Key {
    key(scope(pool), name)
}

/// The name lock keeps short IDs unique among live reservations.
fn reservation_item(id: &ReservationId) -> String {
    format!("r#{}", id.short())
}

fn insert(ledger: &mut Ledger, item: &Item) -> Result<()> {
    match decode::<Body<Box<Reservation>, Box<NodeRecord>>>(item)? {
        Body::Reservation(reservation) => {
            drop(ledger.reservations.insert(reservation.id().clone(), *reservation))
        }
        Body::Node(record) => drop(
            ledger.nodes.insert(text_of(item, "item").trim_start_matches("n#").into(), *record),
        ),
    }
    Ok(())
}

fn remove(ledger: &mut Ledger, name: &str) {
    match name.split_once('#') {
        Some(("n", node)) => drop(ledger.nodes.remove(node)),
        Some((_, short)) => ledger.reservations.retain(|id, _| id.short() != short),
        None => {}
    }
}

impl From<Write> for Part {
    fn from(write: Write) -> Self {
        Self { writes: vec![write], ..Self::default() }
    }
}
