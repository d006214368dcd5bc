//! [`Cluster`] on the Kubernetes API.

pub mod pages;

use std::time::{Duration, SystemTime};

use anyhow::Context;
use async_trait::async_trait;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use http::{Method, Request, StatusCode};
use http_body_util::BodyExt;
use kube::{Client, Config};
use reqwest::Url;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::sync::Mutex;

use self::pages::{Numerous, PROTOBUF, Page};
use crate::aws::Aws;
use crate::inventory::{Inventory, TYPE_LABEL};
use crate::ports::{Cluster, Collection, Fault, Kind, Result};
use crate::settings::Settings;
use crate::wire::excerpt;

const CALL_DEADLINE: Duration = Duration::from_secs(10);
/// EKS tokens last 15 minutes.
const CONNECTION_LIFE: Duration = Duration::from_secs(600);
/// About 12 MB of pods, which bounds a function's memory whatever the size of the cluster.
const PAGE: &str = "2000";
const JSON: &str = "application/json";

pub struct Kubernetes {
    aws: Aws,
    settings: Settings,
    /// Wall-clock time, since a monotonic clock may stand still while Lambda has us frozen.
    connection: Mutex<Option<(Client, SystemTime)>>,
}

impl Kubernetes {
    /// Connects on first use, so that a cluster that is down stops only what needs it.
    pub fn new(aws: &Aws, settings: &Settings) -> Self {
        Self { aws: aws.clone(), settings: settings.clone(), connection: Mutex::default() }
    }

    async fn client(&self) -> anyhow::Result<Client> {
        let mut connection = self.connection.lock().await;
        let now = SystemTime::now();
        if let Some((client, _)) =
            connection.as_ref().filter(|(_, made)| now < *made + CONNECTION_LIFE)
        {
            return Ok(client.clone());
        }
        let mut config = match &self.settings.eks_cluster {
            Some(cluster) => self.eks_config(cluster, now).await?,
            None => Config::from_kubeconfig(&Default::default())
                .await
                .context("set GPUSLICE_EKS_CLUSTER or KUBECONFIG")?,
        };
        // Its retries outlast an invocation; the next pass is our retry.
        config.default_retry = false;
        Ok(connection.insert((Client::try_from(config)?, now)).0.clone())
    }

    async fn eks_config(&self, cluster: &str, now: SystemTime) -> anyhow::Result<Config> {
        let endpoint = self.settings.eks_endpoint.as_ref().context("set GPUSLICE_EKS_ENDPOINT")?;
        let authority = self.settings.eks_ca.as_ref().context("set GPUSLICE_EKS_CA")?;
        let pem = BASE64_STANDARD.decode(authority).context("GPUSLICE_EKS_CA is not base64")?;
        let roots: Result<_, _> = CertificateDer::pem_slice_iter(&pem)
            .map(|root| root.map(|root| root.to_vec()))
            .collect();
        let mut config =
            Config::new(endpoint.parse().context("GPUSLICE_EKS_ENDPOINT is not a URL")?);
        config.root_cert = Some(roots.context("GPUSLICE_EKS_CA is not a PEM certificate")?);
        config.auth_info.token = Some(self.aws.eks_token(cluster, now).await?.into());
        Ok(config)
    }

    async fn call(
        &self,
        method: Method,
        path: &str,
        body: Option<&Value>,
        accept: &str,
    ) -> Result<Vec<u8>> {
        let exchange = async {
            let content_type =
                if method == Method::PATCH { "application/merge-patch+json" } else { JSON };
            let body = body.map(serde_json::to_vec).transpose()?.unwrap_or_default();
            let request = Request::builder()
                .method(&method)
                .uri(path)
                .header("accept", accept)
                .header("content-type", content_type)
                .body(body.into())?;
            let (head, mut frames) = self.client().await?.send(request).await?.into_parts();
            let mut bytes = Vec::new();
            while let Some(frame) = frames.frame().await {
                bytes.extend_from_slice(frame?.data_ref().map_or(&[], |data| data));
            }
            anyhow::Ok((head.status, bytes))
        };
        let outcome = tokio::time::timeout(CALL_DEADLINE, exchange)
            .await
            .unwrap_or_else(|late| Err(late.into()));
        let (status, bytes) = match outcome {
            Ok((status, bytes)) if status.is_success() => return Ok(bytes),
            Ok(refusal) => refusal,
            Err(error) => {
                return Err(Fault::Passing(format!("Kubernetes cannot be reached: {error:#}")));
            }
        };
        let message = pages::complaint(bytes.into());
        let said = format!(
            "Kubernetes answered {status}: {}",
            excerpt(message.as_deref().unwrap_or(path), 600)
        );
        // A server that is starting says Forbidden until it has read its roles.
        let is_about_access = status == StatusCode::FORBIDDEN && said.contains(" cannot ");
        Err(match status {
            StatusCode::NOT_FOUND => Fault::Missing(said),
            StatusCode::CONFLICT => Fault::Conflict(said),
            StatusCode::FORBIDDEN if is_about_access || said.contains("not yet ready") => {
                Fault::Passing(said)
            }
            StatusCode::BAD_REQUEST | StatusCode::FORBIDDEN | StatusCode::UNPROCESSABLE_ENTITY => {
                Fault::Refused(said)
            }
            _ => Fault::Passing(said),
        })
    }

    async fn json<T: DeserializeOwned>(
        &self,
        method: Method,
        path: String,
        body: Option<&Value>,
    ) -> Result<T> {
        serde_json::from_slice(&self.call(method, &path, body, JSON).await?).map_err(unreadable)
    }

    async fn json_page<T: DeserializeOwned>(&self, path: &str) -> Result<Page<T>> {
        Page::from_json(&self.call(Method::GET, path, None, JSON).await?).map_err(unreadable)
    }

    /// The server mends text that is not UTF-8 only when it writes JSON.
    async fn protobuf_page<T: Numerous>(&self, path: &str) -> Result<Page<T>> {
        let body = self.call(Method::GET, path, None, PROTOBUF).await?;
        match Page::from_protobuf(body.into()) {
            Some(page) => Ok(page),
            None => self.json_page(path).await,
        }
    }

    async fn all<T: DeserializeOwned>(
        &self,
        from: Collection<'_>,
        label: Option<&str>,
    ) -> Result<Vec<T>> {
        gather(from, label, async |path| self.json_page(path).await).await
    }

    async fn all_of_many<T: Numerous>(&self, kind: Kind, label: Option<&str>) -> Result<Vec<T>> {
        gather(kind.everywhere(), label, async |path| self.protobuf_page(path).await).await
    }

    /// None at all if the cluster does not serve the kind.
    async fn all_if_served<T: DeserializeOwned>(&self, kind: Kind) -> Result<Vec<T>> {
        match self.all(kind.everywhere(), None).await {
            Err(Fault::Missing(_)) => Ok(Vec::new()),
            listed => listed,
        }
    }
}

#[async_trait(?Send)]
impl Cluster for Kubernetes {
    async fn inventory(&self) -> Result<Inventory> {
        let (nodes, pods, slices, claims) = futures::try_join!(
            self.all_of_many(Kind::NODE, Some(TYPE_LABEL)),
            self.all_of_many(Kind::POD, None),
            self.all_if_served(Kind::RESOURCE_SLICE),
            self.all_if_served(Kind::RESOURCE_CLAIM),
        )?;
        Ok(Inventory { nodes, pods, slices, claims })
    }

    async fn get(&self, from: Collection<'_>, name: &str) -> Result<Option<Value>> {
        match self.json(Method::GET, path(from, &[name], &[]), None).await {
            Err(Fault::Missing(_)) => Ok(None),
            found => found.map(Some),
        }
    }

    async fn list(&self, from: Collection<'_>, label: Option<&str>) -> Result<Vec<Value>> {
        self.all(from, label).await
    }

    async fn create(&self, into: Collection<'_>, object: &Value) -> Result<Value> {
        self.json(Method::POST, path(into, &[], &[]), Some(object)).await
    }

    async fn patch(&self, of: Collection<'_>, name: &str, patch: &Value) -> Result<Value> {
        self.json(Method::PATCH, path(of, &[name], &[]), Some(patch)).await
    }

    async fn delete(
        &self,
        from: Collection<'_>,
        name: &str,
        uid: &str,
        grace_seconds: Option<u32>,
    ) -> Result<()> {
        let options = json!({ "preconditions": { "uid": uid }, "propagationPolicy": "Background", "gracePeriodSeconds": grace_seconds });
        match self.call(Method::DELETE, &path(from, &[name], &[]), Some(&options), JSON).await {
            Ok(_) | Err(Fault::Missing(_) | Fault::Conflict(_)) => Ok(()),
            Err(fault) => Err(fault),
        }
    }

    async fn logs(
        &self,
        namespace: &str,
        pod: &str,
        container: &str,
        lines: u32,
    ) -> Result<String> {
        let query = [
            ("container", container),
            ("tailLines", &lines.to_string()),
            ("limitBytes", "1048576"),
        ];
        let bytes = self
            .call(
                Method::GET,
                &path(Kind::POD.within(namespace), &[pod, "log"], &query),
                None,
                JSON,
            )
            .await?;
        Ok(String::from_utf8_lossy(&bytes).into_owned())
    }
}

/// Every page of a list. They all show the cluster at the moment of the first.
async fn gather<T>(
    from: Collection<'_>,
    label: Option<&str>,
    read: impl AsyncFn(&str) -> Result<Page<T>>,
) -> Result<Vec<T>> {
    let (mut objects, mut next) = (Vec::new(), String::new());
    loop {
        let query =
            [("limit", PAGE), ("labelSelector", label.unwrap_or_default()), ("continue", &next)];
        let page = read(&path(from, &[], &query)).await?;
        objects.extend(page.items);
        next = page.next;
        if next.is_empty() {
            return Ok(objects);
        }
    }
}

fn unreadable(error: serde_json::Error) -> Fault {
    Fault::Passing(format!("unreadable answer from Kubernetes: {error}"))
}

/// Names and values are escaped; parameters with no value are left out.
fn path(of: Collection<'_>, tail: &[&str], query: &[(&str, &str)]) -> String {
    const ORIGIN: &str = "https://cluster";
    let Kind { api_version, plural } = of.kind;
    let root = if api_version.contains('/') { "apis" } else { "api" };
    let mut url = Url::parse(&format!("{ORIGIN}/{root}/{api_version}")).expect("a constant URL");
    let namespace = of.namespace.into_iter().flat_map(|namespace| ["namespaces", namespace]);
    url.path_segments_mut().expect("it has a host").extend(namespace).push(plural).extend(tail);
    for (name, value) in query.iter().filter(|(_, value)| !value.is_empty()) {
        url.query_pairs_mut().append_pair(name, value);
    }
    url.as_str()[ORIGIN.len()..].into()
}
