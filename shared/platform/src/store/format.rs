//! How an item of the ledger table holds its data.

use std::borrow::Cow;

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::{migrate, number_of, text_of};
use crate::item;
use crate::ports::{Fault, Item, Result};

/// Of every item that has a `body`. A release reads all formats up to its own.
pub const FORMAT: u64 = 2;

/// The fields of a stored item that this release does not know, each with the JSON pointer of the
/// object that had it. Functions are deployed one at a time, so a newer one may have written them.
#[derive(Clone, Debug, Default)]
pub struct UnknownFields(Vec<(String, String, Value)>);

/// An item that holds `body` as JSON text: DynamoDB has no need to look inside.
pub fn encode(body: &impl Serialize) -> Item {
    item! { "format": FORMAT, "body": serde_json::to_string(body).expect("ledger types have string keys") }
}

/// Decodes an item of any format up to [`FORMAT`], and ignores fields that it does not know. A
/// newer format or a damaged body is a fault.
pub fn decode<T: DeserializeOwned>(item: &Item) -> Result<T> {
    serde_json::from_str(&body_of(item)?).map_err(|error| unreadable(item, &error))
}

/// As [`decode`], for an item that may be written back.
pub fn decode_keeping<T: DeserializeOwned + Serialize>(item: &Item) -> Result<(T, UnknownFields)> {
    let (body, mut has_unknown) = (body_of(item)?, false);
    let mut text = serde_json::Deserializer::from_str(&body);
    let known: T = serde_ignored::deserialize(&mut text, |_| has_unknown = true)
        .and_then(|known| text.end().map(|()| known))
        .map_err(|error| unreadable(item, &error))?;
    let mut unknown = UnknownFields::default();
    if has_unknown {
        unknown.collect(String::new(), &decode(item)?, &serde_json::json!(known));
    }
    Ok((known, unknown))
}

/// The items that can be decoded. The others are logged, and stay in the table as they are.
pub fn decode_readable<T: DeserializeOwned>(items: &[Item]) -> Vec<T> {
    let report = |fault: &Fault| tracing::error!(%fault, "an item is set aside");
    items.iter().filter_map(|item| decode(item).inspect_err(report).ok()).collect()
}

pub(super) fn is_of_later_release(item: &Item) -> bool {
    number_of(item, "format") > FORMAT
}

/// The item's JSON, in the current format.
fn body_of(item: &Item) -> Result<Cow<'_, str>> {
    let text = text_of(item, "body");
    match number_of(item, "format") {
        FORMAT => Ok(text.into()),
        1 => {
            let mut body = serde_json::from_str(text).map_err(|error| unreadable(item, &error))?;
            migrate::from_format_1(&mut body);
            Ok(body.to_string().into())
        }
        other => Err(Fault::Refused(format!(
            "{} has format {other}, and this release reads up to {FORMAT}; deploy the release that wrote it",
            place_of(item)
        ))),
    }
}

fn unreadable(item: &Item, error: &serde_json::Error) -> Fault {
    Fault::Refused(format!("{} is unreadable ({error})", place_of(item)))
}

fn place_of(item: &Item) -> String {
    format!("ledger item {} / {}", text_of(item, "scope"), text_of(item, "item"))
}

impl UnknownFields {
    /// Whether the item had no unknown field.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Puts the fields back into a newly encoded item, and forgets those whose object has gone.
    pub fn restore(&mut self, item: &mut Item) {
        if self.is_empty() {
            return;
        }
        let mut body: Value = decode(item).expect("it has just been encoded");
        self.0.retain(|(pointer, name, value)| {
            let object = body.pointer_mut(pointer).and_then(Value::as_object_mut);
            object.map(|object| object.entry(name).or_insert_with(|| value.clone())).is_some()
        });
        item.extend(encode(&body));
    }

    /// The same fields, for a value that moves from under one top-level key to another.
    pub(super) fn moved(mut self, from: &str, to: &str) -> Self {
        self.0.iter_mut().for_each(|(pointer, ..)| *pointer = pointer.replacen(from, to, 1));
        self
    }

    fn collect(&mut self, pointer: String, stored: &Value, known: &Value) {
        for (index, stored) in stored.as_array().into_iter().flatten().enumerate() {
            self.collect(format!("{pointer}/{index}"), stored, &known[index]);
        }
        for (name, stored) in stored.as_object().into_iter().flatten() {
            match known.get(name) {
                Some(known) => {
                    let step = name.replace('~', "~0").replace('/', "~1");
                    self.collect(format!("{pointer}/{step}"), stored, known);
                }
                None => self.0.push((pointer.clone(), name.clone(), stored.clone())),
            }
        }
    }
}
