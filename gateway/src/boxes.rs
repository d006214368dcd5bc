//! Finds where a live box's sshd listens, from the name that a user gave.
//!
//! Every login reads the pod from the API server, and nothing is cached. An address that has passed
//! from an ended box to some other pod is therefore never used.

use std::net::SocketAddr;

use async_trait::async_trait;
use k8s_openapi::api::core::v1::{Pod, Service};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;
use kube::api::ListParams;
use kube::{Api, Client, ResourceExt};
use tokio::sync::Semaphore;

/// The only port that a user may ask for, and where a box with a network of its own listens.
pub const SSH_PORT: u16 = 22;
const NAME_PREFIX: &str = "gpu-dev-";
/// Every box has this label, and no other pod does.
const RESERVATION_LABEL: &str = "gpuslice/reservation";
const MULTINODE_LABEL: &str = "gpuslice/multinode";
const LOOKUPS_AT_ONCE: usize = 32;

/// A name that could be a box's. It is safe in a URL, a log and a terminal.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BoxName(String);

impl BoxName {
    pub fn parse(host: &str) -> Option<Self> {
        let name = host.to_ascii_lowercase();
        let is_plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-');
        (is_plain && name.starts_with(NAME_PREFIX) && name.len() <= 63).then_some(Self(name))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

#[async_trait]
pub trait Boxes: Send + Sync {
    /// Returns `None` unless a box of that name is running and is not being deleted.
    async fn find(&self, name: &BoxName) -> anyhow::Result<Option<SocketAddr>>;
}

pub struct Cluster {
    pods: Api<Pod>,
    services: Api<Service>,
    lookups: Semaphore,
}

impl Cluster {
    pub fn new(client: Client, namespace: &str) -> Self {
        Self {
            pods: Api::namespaced(client.clone(), namespace),
            services: Api::namespaced(client, namespace),
            lookups: Semaphore::new(LOOKUPS_AT_ONCE),
        }
    }

    /// The stock client calls every box `gpu-dev-<id8>`, but a group member's pod has its rank too.
    async fn pod(&self, BoxName(name): &BoxName) -> kube::Result<Option<Pod>> {
        if let Some(pod) = self.pods.get_opt(name).await? {
            return Ok(Some(pod));
        }
        let members =
            self.pods.list_metadata(&ListParams::default().labels(MULTINODE_LABEL)).await?;
        let is_named = |pod: &String| pod.rsplit_once('-').is_some_and(|(stem, _)| stem == name);
        match members.iter().map(ResourceExt::name_any).find(is_named) {
            Some(member) => self.pods.get_opt(&member).await,
            None => Ok(None),
        }
    }

    /// On the host network, port 22 is the node's own sshd. The box's port is in its Service.
    async fn host_port(&self, pod: &Pod) -> kube::Result<Option<u16>> {
        let service = self.services.get_opt(&format!("{}-ssh", pod.name_any())).await?;
        let target = service.and_then(|service| service.spec?.ports?.pop()?.target_port);
        Ok(match target {
            Some(IntOrString::Int(port)) => port.try_into().ok().filter(|port| *port != SSH_PORT),
            _ => None,
        })
    }
}

#[async_trait]
impl Boxes for Cluster {
    async fn find(&self, name: &BoxName) -> anyhow::Result<Option<SocketAddr>> {
        let _turn = self.lookups.acquire().await?;
        let Some(pod) = self.pod(name).await?.filter(is_live_box) else { return Ok(None) };
        let port = match pod.spec.as_ref().and_then(|spec| spec.host_network) {
            Some(true) => self.host_port(&pod).await?,
            _ => Some(SSH_PORT),
        };
        let address = pod.status.and_then(|status| status.pod_ip?.parse().ok());
        Ok(address.zip(port).map(|(address, port)| SocketAddr::new(address, port)))
    }
}

/// It need not be Ready: a box that is too busy to answer its probe must not lock its user out.
fn is_live_box(pod: &Pod) -> bool {
    pod.labels().contains_key(RESERVATION_LABEL)
        && pod.metadata.deletion_timestamp.is_none()
        && pod.status.as_ref().and_then(|status| status.phase.as_deref()) == Some("Running")
}
