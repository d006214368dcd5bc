//! A ledger table in memory that ignores conditions, with a clock that a test sets.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::Duration;

use async_trait::async_trait;
use gpuslice_core::time::Timestamp;
use gpuslice_platform::ports::{Action, Clock, Item, Key, Result, Table, Tables, Write};
use gpuslice_platform::store::{Store, decode};
use serde_json::Value;

pub struct Dump {
    pub items: RefCell<Vec<Item>>,
    pub now: Cell<Timestamp>,
}

fn is_at(item: &Item, scope: &str, prefix: &str) -> bool {
    item["scope"] == scope && item["item"].as_str().unwrap().starts_with(prefix)
}

impl Dump {
    pub fn format_1() -> Rc<Self> {
        let items = serde_json::from_str(include_str!("format-1.json")).unwrap();
        Rc::new(Self { items, now: Timestamp::from_secs(1_800_000_000).into() })
    }

    /// A process that has read nothing yet.
    pub fn store(self: &Rc<Self>) -> Store {
        Store::new(self.clone(), self.clone())
    }

    /// Changes the first item whose name has the prefix.
    pub fn change(&self, scope: &str, prefix: &str, change: impl FnOnce(&mut Item)) {
        change(self.items.borrow_mut().iter_mut().find(|it| is_at(it, scope, prefix)).unwrap());
    }

    pub fn body(&self, scope: &str, prefix: &str) -> Value {
        decode(self.items.borrow().iter().find(|it| is_at(it, scope, prefix)).unwrap()).unwrap()
    }

    pub fn change_body(&self, scope: &str, prefix: &str, change: impl FnOnce(&mut Value)) {
        let mut body = self.body(scope, prefix);
        change(&mut body);
        self.change(scope, prefix, |item| item.extend(gpuslice_platform::store::encode(&body)));
    }
}

#[async_trait(?Send)]
impl Tables for Dump {
    async fn get(&self, key: Key) -> Result<Option<Item>> {
        let found = self.query(key.table, &key.hash, "").await?;
        Ok(found.into_iter().find(|item| item["item"].as_str() == key.range.as_deref()))
    }

    async fn query(&self, _: Table, scope: &str, prefix: &str) -> Result<Vec<Item>> {
        Ok(self.items.borrow().iter().filter(|it| is_at(it, scope, prefix)).cloned().collect())
    }

    async fn scan(&self, _: Table) -> Result<Vec<Item>> {
        unreachable!("the ledger is never scanned")
    }

    async fn write(&self, writes: Vec<Write>) -> Result<()> {
        for Write { key, action, .. } in writes {
            let Action::Put(mut item) = action else { panic!("these tests only put") };
            item.extend(key.attributes());
            let mut items = self.items.borrow_mut();
            items.retain(|old| (&old["scope"], &old["item"]) != (&item["scope"], &item["item"]));
            items.push(item);
        }
        Ok(())
    }
}

#[async_trait(?Send)]
impl Clock for Dump {
    fn now(&self) -> Timestamp {
        self.now.get()
    }

    async fn pause(&self, span: Duration) {
        self.now.set(self.now() + span);
    }
}
