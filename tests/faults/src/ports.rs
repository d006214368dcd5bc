//! The smaller ports: queues, events, Auto Scaling, GitHub, S3 and the clock.

use std::rc::Rc;
use std::time::Duration;

use async_trait::async_trait;
use gpuslice_core::time::Timestamp;
use gpuslice_platform::ports::{
    Capacity, Clients, Clock, Delivery, Event, Events, Fault, Files, Group, Groups, Instance, Keys,
    Kind, Queue, Queues, Result,
};
use gpuslice_platform::wire::events::CAPACITY_CHANGED;
use serde_json::json;

use crate::lambda::{self, Function};
use crate::world::Dependency::{Other, Sqs};
use crate::world::{Link, World};
use crate::{checks, nodes};

impl Link {
    pub fn clients(&self) -> Clients {
        let link = Rc::new(self.clone());
        Clients {
            tables: link.clone(),
            cluster: link.clone(),
            queues: link.clone(),
            events: link.clone(),
            groups: link.clone(),
            keys: link.clone(),
            files: link.clone(),
            clock: link,
        }
    }
}

#[async_trait(?Send)]
impl Queues for Link {
    async fn send(&self, queue: Queue, body: String, delay: Duration) -> Result<()> {
        let seconds = Duration::from_secs(delay.as_secs_f64().ceil() as u64);
        self.write(Sqs, |world| {
            lambda::send(world, queue, body, "AROAFUNCTION:gpuslice", seconds);
            Ok(())
        })
        .await
    }

    async fn peek(&self, _dead_letters: Queue, hide: Duration) -> Result<Vec<Delivery>> {
        self.read(Sqs, |world| Ok(world.lambda.borrow_mut().peek_dead_letters(world.now(), hide)))
            .await
    }

    async fn depth(&self, _queue: Queue) -> Result<u64> {
        Err(Fault::Refused("no function asks for a queue's depth".into()))
    }
}

#[async_trait(?Send)]
impl Events for Link {
    async fn publish(&self, events: Vec<Event>) -> Result<()> {
        self.write(Other, |world| {
            // A sample is enough: a refresh decides nothing.
            for event in events
                .into_iter()
                .filter(|event| event.detail_type == CAPACITY_CHANGED && world.chance(0.2))
            {
                let envelope = json!({ "detail-type": event.detail_type, "detail": event.detail });
                world.spawn(async |world| {
                    drop(lambda::invoke(world, Function::Availability, envelope).await)
                });
            }
            Ok(())
        })
        .await
    }

    fn measure(&self, _metric: &str, _sku: Option<&str>, _value: f64) {}
}

/// The simulation has at most one group, of T4s.
#[async_trait(?Send)]
impl Groups for Link {
    async fn list(&self) -> Result<Vec<Group>> {
        self.read(Other, |world| Ok(world.groups.borrow().clone())).await
    }

    async fn launch_failure(&self, _group: &str) -> Result<Option<String>> {
        self.read(Other, |_| Ok(None)).await
    }

    async fn set_desired(&self, _group: &str, desired: u32) -> Result<()> {
        self.write(Other, |world| {
            world.groups.borrow_mut()[0].desired = desired;
            launch_missing(world);
            Ok(())
        })
        .await
    }

    async fn terminate(&self, instance: &str, capacity: Capacity) -> Result<()> {
        self.write(Other, |world| {
            let mut groups = world.groups.borrow_mut();
            let index = groups[0].instances.iter().position(|other| other.id == instance);
            groups[0].instances.remove(index.ok_or(Fault::Transient("no such instance".into()))?);
            groups[0].desired =
                groups[0].desired.saturating_sub((capacity == Capacity::Lowered).into());
            drop(groups);
            let name = instance.trim_start_matches("i-");
            checks::node_emptied(world, name, "terminated");
            world.note("node retired", || name.into());
            world.object(Kind::NODE, name).inspect(|node| world.remove(Kind::NODE, node));
            launch_missing(world);
            Ok(())
        })
        .await
    }
}

/// Its instances are protected from scale-in, so a group only ever launches by itself.
fn launch_missing(world: &Rc<World>) {
    let group = &mut world.groups.borrow_mut()[0];
    world.require(group.desired <= group.max, || "a group was raised past its cap".into());
    while group.instances.len() < group.desired as usize {
        let name = format!("launched-{}", world.executor.unique());
        world.note("node launched", || name.clone());
        group.instances.push(Instance { id: format!("i-{name}"), state: "InService".into() });
        if world.chance(world.weather.get().unjoined_instance) {
            world.note("instance never joins", || name.clone());
            continue;
        }
        world.spawn(async move |world| {
            world.sleep_ms(5_000..40_000).await;
            nodes::add(world, &name, "t4", &[(nodes::GPU.into(), 4)].into(), json!({}));
        });
    }
}

#[async_trait(?Send)]
impl Keys for Link {
    async fn of(&self, github_user: &str) -> Result<Vec<String>> {
        self.read(Other, |_| Ok(vec![format!("ssh-ed25519 AAAA {github_user}")])).await
    }
}

#[async_trait(?Send)]
impl Files for Link {
    async fn put(&self, _bucket: &str, _key: &str, _text: String) -> Result<()> {
        self.write(Other, |_| Ok(())).await
    }

    async fn delete(&self, _bucket: &str, _key: &str) -> Result<()> {
        self.write(Other, |_| Ok(())).await
    }
}

#[async_trait(?Send)]
impl Clock for Link {
    fn now(&self) -> Timestamp {
        self.world.now()
    }

    async fn pause(&self, span: Duration) {
        self.world.executor.sleep(span).await;
    }
}
