//! DynamoDB in memory, with the limits that emulators forgive.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use async_trait::async_trait;
use gpuslice_core::time::Timestamp;
use gpuslice_platform::ports::{
    Action, Condition, Fault, Item, Key, MAX_WRITES, Result, Table, Tables, Write,
};
use serde_json::Value;

use crate::checks;
use crate::world::{Dependency::Dynamo, Link, World};

pub type Items = BTreeMap<Key, Item>;

/// A commit that is still being applied. A query is not isolated from it, though a get is.
#[derive(Default)]
pub struct SlowCommit {
    until: Timestamp,
    /// The entries that queries still see as they were.
    behind: BTreeMap<Key, Option<Item>>,
}

#[async_trait(?Send)]
impl Tables for Link {
    async fn get(&self, key: Key) -> Result<Option<Item>> {
        self.read(Dynamo, |world| Ok(world.items.borrow().get(&key).cloned())).await
    }

    /// Like the real one, it is not a snapshot: writes can land between two of its items.
    async fn query(&self, table: Table, hash: &str, prefix: &str) -> Result<Vec<Item>> {
        let page = |world: &World, after: Option<&Key>| -> Vec<(Key, Item)> {
            let is_match = |key: &Key| {
                key.table == table
                    && key.hash == hash
                    && key.range.as_deref().unwrap_or_default().starts_with(prefix)
            };
            let items = world.items.borrow();
            let matches =
                items.range(table.key(hash).and(prefix)..).take_while(|(key, _)| is_match(key));
            let mut seen: Items = matches.map(|(key, item)| (key.clone(), item.clone())).collect();
            let slow = world.slow_commit.borrow();
            for (key, old) in
                slow.behind.iter().filter(|(key, _)| world.now() < slow.until && is_match(key))
            {
                world.note("torn read", || format!("{key:?}"));
                seen.remove(key);
                seen.extend(old.clone().map(|old| (key.clone(), old)));
            }
            seen.into_iter().filter(|(key, _)| Some(key) > after).collect()
        };
        let mut found = self.read(Dynamo, |world| Ok(page(world, None))).await?;
        if found.len() > 1 && self.world.chance(0.3) {
            found.truncate(found.len() / 2);
            found.extend(page(&self.world, found.last().map(|(key, _)| key)));
        }
        Ok(found.into_iter().map(|(_, item)| item).collect())
    }

    async fn scan(&self, table: Table) -> Result<Vec<Item>> {
        self.world
            .require(table != Table::Reservations, || "a function scanned the reservations".into());
        self.read(Dynamo, |world| {
            Ok(items_of(&world.items.borrow(), table).map(|(_, item)| item.clone()).collect())
        })
        .await
    }

    async fn write(&self, writes: Vec<Write>) -> Result<()> {
        let applied_at = Link::write(self, Dynamo, |world| transact(world, writes)).await?;
        self.world.executor.sleep(applied_at.since(self.world.now())).await;
        Ok(())
    }
}

pub fn items_of(items: &Items, table: Table) -> impl Iterator<Item = (&Key, &Item)> {
    items.range(table.key("")..).take_while(move |(key, _)| key.table == table)
}

/// Returns when the writes have been applied in full.
fn transact(world: &World, writes: Vec<Write>) -> Result<Timestamp> {
    let keys: BTreeSet<_> = writes.iter().map(|write| &write.key).collect();
    world.require(writes.len() <= MAX_WRITES && keys.len() == writes.len(), || {
        format!("DynamoDB would refuse a transaction on {keys:?}")
    });
    let (is_commit, mut slow) =
        (keys.iter().any(|key| key.hash == "pools"), world.slow_commit.borrow_mut());
    if is_commit && world.now() < slow.until
        || world.chance(world.weather.get().transaction_conflict)
    {
        world.note("transaction conflict", String::new);
        return Err(Fault::Conflict("TransactionConflict".into()));
    }
    if writes.len() > MAX_WRITES - 10 {
        world.note("full transaction", String::new);
    }
    let is_unmet = |write: &Write| {
        let is_waived = world.mode.without_version_condition && write.key.hash == "pools";
        !is_waived
            && write
                .condition
                .as_ref()
                .is_some_and(|condition| !holds(condition, world.items.borrow().get(&write.key)))
    };
    let failed: Vec<_> = (0..writes.len()).filter(|&index| is_unmet(&writes[index])).collect();
    if !failed.is_empty() {
        if is_commit {
            world.note("lost race", String::new);
        }
        return Err(Fault::ConditionFailed(failed));
    }
    let is_slow = is_commit && world.chance(world.weather.get().slow_commit);
    if is_slow {
        let until = world.now() + Duration::from_millis(world.between(10..1500));
        *slow = SlowCommit { until, behind: BTreeMap::new() };
    }
    for Write { key, action, .. } in writes {
        let old = world.items.borrow_mut().remove(&key);
        if is_slow && key.hash.starts_with("pool#") && world.chance(0.7) {
            slow.behind.insert(key.clone(), old.clone());
        }
        let new = match action {
            Action::Check => old.clone(),
            Action::Delete => None,
            Action::Put(item) => Some(item),
            Action::Update(update) => {
                let touches_key = key
                    .attributes()
                    .keys()
                    .any(|name| update.set.contains_key(name) || update.remove.contains(name));
                world.require(!touches_key, || format!("an update of {key:?} names its key"));
                let mut item = old.clone().unwrap_or_default();
                item.extend(update.set);
                item.retain(|name, _| !update.remove.contains(name));
                for (name, values) in update.append {
                    item.entry(name)
                        .or_insert(Value::Array(Vec::new()))
                        .as_array_mut()
                        .expect("a list")
                        .extend(values);
                }
                Some(item)
            }
        };
        let new = new.map(|item| item.into_iter().chain(key.attributes()).collect());
        checks::item_changed(world, &key, old.as_ref(), new.as_ref());
        world.items.borrow_mut().extend(new.map(|item| (key, item)));
    }
    checks::no_double_claim(world);
    Ok(if is_slow { slow.until } else { world.now() })
}

fn holds(condition: &Condition, item: Option<&Item>) -> bool {
    let attribute = |name: &str| item.and_then(|item| item.get(name));
    match condition {
        Condition::Absent(name) => attribute(name).is_none(),
        Condition::Equals(name, value) => attribute(name) == Some(value),
        Condition::AtMost(name, most) => {
            attribute(name).and_then(Value::as_i64).is_some_and(|number| number <= *most)
        }
        Condition::Not(inner) => !holds(inner, item),
        Condition::All(terms) => terms.iter().all(|term| holds(term, item)),
        Condition::Any(terms) => terms.iter().any(|term| holds(term, item)),
    }
}
