//! One namespace in memory, which can fail a call and let concurrent callers interleave.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, VecDeque};
use std::task::Poll;
use std::time::Duration;

use async_trait::async_trait;
use gpuslice_platform::inventory::Inventory;
use gpuslice_platform::objects::{ObjectEvent, Pod};
use gpuslice_platform::ports::{Cluster, Collection, Fault, PodTest, Result};
use serde_json::Value;

#[derive(Default)]
pub struct Namespace {
    /// By `plural/name`.
    pub objects: RefCell<BTreeMap<String, Value>>,
    pub calls: Cell<usize>,
    /// This call takes effect but its reply is lost, and no later call arrives.
    pub crash_at: Cell<Option<usize>>,
    /// How many turns each of the next calls waits.
    pub delays: RefCell<VecDeque<u8>>,
}

impl Namespace {
    pub fn at(&self, path: &str) -> Value {
        self.objects.borrow().get(path).cloned().unwrap_or_default()
    }

    pub fn paths(&self) -> Vec<String> {
        self.objects.borrow().keys().cloned().collect()
    }

    async fn call<T>(
        &self,
        of: Collection<'_>,
        name: &str,
        effect: impl FnOnce(&mut Option<Value>, usize) -> Result<T>,
    ) -> Result<T> {
        let mut turns = self.delays.borrow_mut().pop_front().unwrap_or(0);
        std::future::poll_fn(|context| {
            context.waker().wake_by_ref();
            turns.checked_sub(1).map_or(Poll::Ready(()), |left| {
                turns = left;
                Poll::Pending
            })
        })
        .await;
        let number = self.calls.replace(self.calls.get() + 1);
        let crash = self.crash_at.get().unwrap_or(usize::MAX);
        let crashed = Fault::Transient("crashed".into());
        if number > crash {
            return Err(crashed);
        }
        let (path, mut objects) = (format!("{}/{name}", of.kind.plural), self.objects.borrow_mut());
        let mut slot = objects.remove(&path);
        let reply = effect(&mut slot, number);
        objects.extend(slot.map(|object| (path, object)));
        if number == crash { Err(crashed) } else { reply }
    }
}

fn merge(object: &mut Value, patch: &Value) {
    match patch.as_object() {
        Some(fields) => fields.iter().for_each(|(key, value)| merge(&mut object[key], value)),
        None => *object = patch.clone(),
    }
}

#[async_trait(?Send)]
impl Cluster for Namespace {
    async fn get(&self, from: Collection<'_>, name: &str) -> Result<Option<Value>> {
        self.call(from, name, |slot, _| Ok(slot.clone())).await
    }

    async fn create(&self, into: Collection<'_>, object: &Value) -> Result<Value> {
        let create = |slot: &mut Option<Value>, number: usize| {
            if slot.is_some() {
                return Err(Fault::Conflict("it exists".into()));
            }
            let made = slot.insert(object.clone());
            made["metadata"]["uid"] = format!("uid-{number}").into();
            made["metadata"]["resourceVersion"] = number.to_string().into();
            if made["spec"]["type"] == "NodePort" {
                made["spec"]["ports"][0]["nodePort"] = (30000 + number).into();
            }
            Ok(made.clone())
        };
        self.call(into, object["metadata"]["name"].as_str().unwrap(), create).await
    }

    async fn patch(&self, of: Collection<'_>, name: &str, patch: &Value) -> Result<Value> {
        let change = |slot: &mut Option<Value>, number: usize| {
            let object = slot.as_mut().ok_or(Fault::Missing("it is gone".into()))?;
            let seen = &patch["metadata"]["resourceVersion"];
            if !seen.is_null() && *seen != object["metadata"]["resourceVersion"] {
                return Err(Fault::Conflict("it has changed".into()));
            }
            merge(object, patch);
            object["metadata"]["resourceVersion"] = number.to_string().into();
            Ok(object.clone())
        };
        self.call(of, name, change).await
    }

    async fn delete(
        &self,
        of: Collection<'_>,
        name: &str,
        uid: &str,
        _: Option<u32>,
    ) -> Result<()> {
        let delete = |slot: &mut Option<Value>, _| {
            slot.take_if(|object| object["metadata"]["uid"] == uid);
            Ok(())
        };
        self.call(of, name, delete).await
    }

    async fn inventory(&self) -> Result<Inventory> {
        unreachable!("making a box reads no inventory")
    }

    async fn await_pod(&self, _: &str, _: Duration, _: PodTest<'_>) -> Option<Pod> {
        unreachable!("making a box waits for nothing")
    }

    async fn list(&self, _: Collection<'_>, _: Option<&str>) -> Result<Vec<Value>> {
        unreachable!("making a box lists nothing")
    }

    async fn events(&self, _: &str, _: &str, _: &str) -> Result<Vec<ObjectEvent>> {
        unreachable!("making a box reads no events")
    }

    async fn logs(&self, _: &str, _: &str, _: &str, _: u32) -> Result<String> {
        unreachable!("making a box reads no logs")
    }
}
