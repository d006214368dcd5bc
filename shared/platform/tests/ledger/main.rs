//! Stored data opens whole. Never edit a `format-*.json`: it is what a release wrote.

use std::rc::Rc;

use async_trait::async_trait;
use gpuslice_core::disk::Disk;
use gpuslice_core::layout::declared::Declaration;
use gpuslice_platform::ports::{Fault, Item, Key, Result, Table, Tables, Write};
use gpuslice_platform::store::{Store, decode, directory, inbox};
use serde_json::{Value, json};

struct Dump(Vec<Item>);

#[async_trait(?Send)]
impl Tables for Dump {
    async fn get(&self, key: Key) -> Result<Option<Item>> {
        let found = self.query(key.table, &key.hash, "").await?;
        Ok(found.into_iter().find(|item| item["item"].as_str() == key.range.as_deref()))
    }

    async fn query(&self, _: Table, scope: &str, prefix: &str) -> Result<Vec<Item>> {
        let matches = |item: &&Item| {
            item["scope"] == scope && item["item"].as_str().unwrap().starts_with(prefix)
        };
        Ok(self.0.iter().filter(matches).cloned().collect())
    }

    async fn scan(&self, _: Table) -> Result<Vec<Item>> {
        Ok(self.0.clone())
    }

    async fn write(&self, _: Vec<Write>) -> Result<()> {
        panic!("opening a ledger writes nothing")
    }
}

fn format_1() -> Dump {
    Dump(serde_json::from_str(include_str!("format-1.json")).unwrap())
}

/// Whether everything in `stored` is in `opened`, which may have gained fields.
fn is_kept(stored: &Value, opened: &Value) -> bool {
    match (stored, opened) {
        (Value::Object(fields), _) => {
            fields.iter().all(|(name, value)| is_kept(value, &opened[name]))
        }
        (Value::Array(old), Value::Array(new)) => {
            old.len() == new.len() && old.iter().zip(new).all(|(old, new)| is_kept(old, new))
        }
        (Value::Number(old), Value::Number(new)) => {
            old.as_f64().map(|old| old as f32) == new.as_f64().map(|new| new as f32)
        }
        _ => stored == opened,
    }
}

#[tokio::test]
async fn format_1_opens_whole() {
    let dump = Rc::new(format_1());
    let pools = Store::new(dump.clone()).load_all().await.unwrap();
    let mut opened = Vec::new();
    for (pool, snapshot) in &pools {
        let (ledger, inbox) = (&snapshot.ledger, inbox::read(&*dump, pool).await.unwrap());
        opened.push(json!({ "agenda": ledger.agenda }));
        opened.extend(ledger.reservations.values().map(|each| json!({ "reservation": each })));
        opened.extend(ledger.nodes.values().map(|each| json!({ "node": each })));
        opened.extend(inbox.newcomers.iter().map(|(_, each)| json!({ "admit": each })));
        opened.extend(inbox.edits.iter().map(|(_, each)| json!({ "edit": each })));
    }

    let mut checked = 0;
    for item in dump.0.iter().filter(|item| item.contains_key("body")) {
        let mut stored: Value = decode(item).unwrap();
        let by_itself = match item["scope"].as_str().unwrap().split('#').next().unwrap() {
            "name" => json!(decode::<directory::Listing>(item).unwrap()),
            "user" => json!(decode::<directory::Entry>(item).unwrap()),
            "disks" => json!(decode::<Disk>(item).unwrap()),
            "layouts" => json!(decode::<Declaration>(item).unwrap()),
            "pools" | "pool" | "inbox" => Value::Null,
            _ => continue,
        };
        stored.as_object_mut().unwrap().remove("journal");
        assert!(
            opened.iter().chain([&by_itself]).any(|opened| is_kept(&stored, opened)),
            "{stored}"
        );
        checked += 1;
    }
    assert!(checked > 30, "only {checked} items were checked");
}

#[tokio::test]
async fn a_later_format_is_refused_by_name() {
    let mut dump = format_1();
    dump.0.iter_mut().for_each(|item| drop(item.insert("format".into(), 2.into())));

    let refusal = Store::new(Rc::new(dump)).load("h100").await.unwrap_err();

    assert!(matches!(refusal, Fault::Refused(why) if why.contains("has format 2")));
}
