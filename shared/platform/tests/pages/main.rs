//! The samples are kube-apiserver 1.34's answers to the same requests, in both encodings.

use std::fmt::Debug;

use futures::{FutureExt, StreamExt, stream};
use gpuslice_platform::kubernetes::decode;
use gpuslice_platform::kubernetes::pages::{Page, PageReader, refusal_message};
use gpuslice_platform::objects::{MIRROR_ANNOTATION, Node, Pod};
use prost::Message;

const PODS: &[u8] = include_bytes!("pods.pb");

trait Numerous: serde::de::DeserializeOwned {
    fn read(bytes: &[u8]) -> Result<Option<Self>, prost::DecodeError>;
}

impl Numerous for Node {
    fn read(bytes: &[u8]) -> Result<Option<Self>, prost::DecodeError> {
        decode::node(bytes).map(Some)
    }
}

impl Numerous for Pod {
    fn read(bytes: &[u8]) -> Result<Option<Self>, prost::DecodeError> {
        decode::pod(bytes, "gpu-operator").map(Some)
    }
}

/// The objects and the next page's token, from a body that arrives in chunks of this size.
fn from_protobuf<T: Numerous>(body: &[u8], chunk: usize) -> Option<(Vec<T>, String)> {
    let chunks: Vec<_> = body.chunks(chunk).map(|chunk| Ok(chunk.to_vec().into())).collect();
    let read = async {
        let (page, next) = PageReader::open(stream::iter(chunks).boxed_local()).await.ok()?;
        Some((page.objects(&T::read).await.ok()?, next))
    };
    read.now_or_never().unwrap()
}

fn read_both<T: Numerous + PartialEq + Debug>(json: &[u8], protobuf: &[u8]) -> Page<T> {
    let page = Page::<T>::from_json(json).unwrap();
    for chunk in [1, 2, 7, 100, protobuf.len()] {
        let (items, next) = from_protobuf::<T>(protobuf, chunk).unwrap();
        assert_eq!((&items, &next), (&page.items, &page.next));
    }
    page
}

#[test]
fn a_node_is_the_same_in_either_encoding() {
    let page = read_both::<Node>(include_bytes!("nodes.json"), include_bytes!("nodes.pb"));

    assert!(page.items[0].spec.unschedulable);
    assert_eq!(page.items[0].status.conditions[1].last_transition_time, None);
    assert_eq!(page.next, "");
}

#[test]
fn a_pod_is_the_same_in_either_encoding() {
    let page = read_both::<Pod>(include_bytes!("pods.json"), PODS);

    assert_eq!(page.items[0].spec.containers[0].resources.requests["nvidia.com/gpu"].text, "1");
    assert_ne!(page.next, "");
}

#[test]
fn a_pod_of_another_namespace_keeps_what_it_takes_of_its_node() {
    let whole = Page::<Pod>::from_json(include_bytes!("pods.json")).unwrap().items.remove(0);
    let mut mirror = whole.clone();
    mirror.metadata.annotations.insert(MIRROR_ANNOTATION.into(), "hash".into());

    let pod = decode::pod(&mirror.encode_to_vec(), "elsewhere").unwrap();

    assert_eq!((&pod.spec, &pod.status.phase), (&whole.spec, &whole.status.phase));
    assert_eq!(
        (&pod.metadata.name, &pod.metadata.uid),
        (&whole.metadata.name, &whole.metadata.uid)
    );
    assert_eq!(pod.metadata.owner_references, whole.metadata.owner_references);
    assert_eq!(Vec::from_iter(pod.metadata.annotations.keys()), [MIRROR_ANNOTATION]);
    assert_eq!(pod.status.container_statuses, []);
}

#[test]
fn a_damaged_page_is_not_taken_for_a_shorter_list() {
    let mut not_utf8 = PODS.to_vec();
    let message = PODS.windows(8).position(|window| window == b"back-off").unwrap();
    not_utf8[message] = 0xc3;

    for body in [not_utf8, PODS[..PODS.len() / 2].to_vec(), PODS[..4].to_vec(), b"{}".to_vec()] {
        assert!(from_protobuf::<Pod>(&body, 100).is_none());
    }
}

#[test]
fn a_page_that_is_cut_anywhere_gives_all_of_its_objects_or_none() {
    let whole = from_protobuf::<Pod>(PODS, 100);

    for length in 0..PODS.len() {
        let cut = from_protobuf(&PODS[..length], 100);
        assert!(cut.is_none() || cut == whole, "cut at {length}");
    }
}

#[test]
fn a_refusal_gives_its_reason_in_either_encoding() {
    let reason = refusal_message(include_bytes!("refusal.pb")[..].into());

    assert_eq!(reason, refusal_message(include_bytes!("refusal.json")[..].into()));
    assert!(reason.unwrap().contains("unable to parse requirement"));
}
