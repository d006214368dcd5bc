//! A page of a list, or a refusal, in either of the API server's encodings.

use prost::Message;
use prost::bytes::Bytes;
use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::objects::{Condition, Node, Pod, Time};

pub const PROTOBUF: &str = "application/vnd.kubernetes.protobuf";
const MAGIC: &[u8] = b"k8s\0";

pub struct Page<T> {
    pub items: Vec<T>,
    /// Asks for the next page. Empty on the last.
    pub next: String,
}

/// A kind that is numerous enough to be listed as protobuf.
pub trait Numerous: Message + Default + DeserializeOwned {
    /// Makes the object the same from either encoding, and no larger than it need be.
    fn settle(&mut self);
}

#[derive(Deserialize)]
struct JsonList<T> {
    #[serde(default)]
    metadata: ListMetadata,
    items: Option<Vec<T>>,
}

#[derive(Message)]
struct Envelope {
    #[prost(bytes = "bytes", optional, tag = "2")]
    raw: Option<Bytes>,
}

#[derive(Message)]
struct ProtobufList {
    #[prost(message, required, tag = "1")]
    metadata: ListMetadata,
    #[prost(bytes = "bytes", repeated, tag = "2")]
    items: Vec<Bytes>,
}

#[derive(Deserialize, Message)]
struct ListMetadata {
    #[serde(default)]
    #[prost(string, tag = "3")]
    r#continue: String,
}

#[derive(Deserialize, Message)]
struct Status {
    #[prost(string, tag = "3")]
    message: String,
}

/// Why the server refused a request, in whichever encoding the request asked for.
pub fn complaint(body: Bytes) -> Option<String> {
    let status: Status = unwrap(&body).or_else(|| serde_json::from_slice(&body).ok())?;
    Some(status.message)
}

fn unwrap<M: Message + Default>(body: &Bytes) -> Option<M> {
    let envelope = body.starts_with(MAGIC).then(|| body.slice(MAGIC.len()..))?;
    M::decode(Envelope::decode(envelope).ok()?.raw?).ok()
}

impl<T: DeserializeOwned> Page<T> {
    pub fn from_json(body: &[u8]) -> serde_json::Result<Self> {
        let list: JsonList<T> = serde_json::from_slice(body)?;
        Ok(Self { items: list.items.unwrap_or_default(), next: list.metadata.r#continue })
    }
}

impl<T: Numerous> Page<T> {
    /// `None` if it cannot be read, as when a kubelet has cut a message inside a character.
    pub fn from_protobuf(body: Bytes) -> Option<Self> {
        let list: ProtobufList = unwrap(&body)?;
        let read = |item: Bytes| {
            let mut object = T::decode(&*item).ok()?;
            object.settle();
            Some(object)
        };
        let items = list.items.into_iter().map(read).collect::<Option<_>>()?;
        Some(Self { items, next: list.metadata.r#continue })
    }
}

impl Numerous for Node {
    fn settle(&mut self) {
        settle_conditions(&mut self.status.conditions);
    }
}

impl Numerous for Pod {
    fn settle(&mut self) {
        let (spec, status) = (&mut self.spec, &mut self.status);
        settle_conditions(&mut status.conditions);
        for statuses in [&mut status.container_statuses, &mut status.init_container_statuses] {
            statuses.shrink_to_fit();
            let states = statuses.iter_mut().flat_map(|of| [&mut of.state, &mut of.last_state]);
            for exit in states.filter_map(|state| state.terminated.as_mut()) {
                settle_time(&mut exit.finished_at);
            }
        }
        spec.containers.shrink_to_fit();
        spec.init_containers.shrink_to_fit();
        self.metadata.owner_references.shrink_to_fit();
    }
}

fn settle_conditions(conditions: &mut Vec<Condition>) {
    conditions.shrink_to_fit();
    conditions.iter_mut().for_each(|condition| settle_time(&mut condition.last_transition_time));
}

/// Protobuf writes a time that was never set as zero.
fn settle_time(time: &mut Option<Time>) {
    time.take_if(|time| time.seconds == 0);
}
