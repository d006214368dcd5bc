//! Signed requests, for the few calls that do not justify an SDK client.

use std::iter::empty;
use std::time::{Duration, SystemTime};

use anyhow::Context;
use async_trait::async_trait;
use aws_credential_types::provider::ProvideCredentials;
use aws_sigv4::http_request::{
    PercentEncodingMode, SignableBody, SignableRequest, SignatureLocation, SigningSettings,
    UriPathNormalizationMode, sign,
};
use aws_sigv4::sign::v4::SigningParams;
use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use http::HeaderMap;
use reqwest::Url;

use super::Aws;
use crate::ports::{Fault, Files, Result};
use crate::web::Web;

impl Aws {
    /// What `aws eks get-token` prints. EKS accepts it for 15 minutes.
    pub async fn eks_token(&self, cluster: &str, now: SystemTime) -> anyhow::Result<String> {
        let url = format!(
            "https://sts.{}.amazonaws.com/?Action=GetCallerIdentity&Version=2011-06-15",
            self.region()?
        )
        .parse()?;
        let url = self
            .presign("sts", "GET", url, &[("x-k8s-aws-id", cluster)], SignableBody::Bytes(&[]), now)
            .await?;
        Ok(format!("k8s-aws-v1.{}", BASE64_URL_SAFE_NO_PAD.encode(url)))
    }

    pub(super) fn region(&self) -> anyhow::Result<&str> {
        Ok(self.config.region().context("no AWS region is set; set AWS_REGION")?.as_ref())
    }

    async fn presign(
        &self,
        service: &str,
        method: &str,
        url: Url,
        headers: &[(&str, &str)],
        body: SignableBody<'_>,
        now: SystemTime,
    ) -> anyhow::Result<String> {
        let mut settings = SigningSettings::default();
        settings.signature_location = SignatureLocation::QueryParams;
        settings.expires_in = Some(Duration::from_secs(60));
        settings.percent_encoding_mode = PercentEncodingMode::Single;
        settings.uri_path_normalization_mode = UriPathNormalizationMode::Disabled;
        let signable = SignableRequest::new(method, url.as_str(), headers.iter().copied(), body)?;
        Ok(self.sign(service, &url, signable, settings, now).await?.uri().to_string())
    }

    /// The headers that authorise a GET of this URL.
    pub(super) async fn sign_get(&self, service: &str, url: &Url) -> anyhow::Result<HeaderMap> {
        let signable =
            SignableRequest::new("GET", url.as_str(), empty(), SignableBody::Bytes(&[]))?;
        let signed = self.sign(service, url, signable, Default::default(), SystemTime::now());
        Ok(signed.await?.into_parts().0.headers)
    }

    async fn sign(
        &self,
        service: &str,
        url: &Url,
        signable: SignableRequest<'_>,
        settings: SigningSettings,
        now: SystemTime,
    ) -> anyhow::Result<http::Request<()>> {
        let provider = self.config.credentials_provider().context("no AWS credentials are set")?;
        let identity = provider.provide_credentials().await?.into();
        let params = SigningParams::builder()
            .identity(&identity)
            .region(self.region()?)
            .name(service)
            .time(now)
            .settings(settings);
        let (signature, _) = sign(signable, &params.build()?.into())?.into_parts();
        let mut request = http::Request::builder().uri(url.as_str()).body(())?;
        signature.apply_to_request_http1x(&mut request);
        Ok(request)
    }
}

pub struct S3 {
    pub aws: Aws,
    pub web: Web,
}

#[async_trait(?Send)]
impl Files for S3 {
    async fn put(&self, bucket: &str, key: &str, text: String) -> Result<()> {
        let put = async {
            let regional = format!("https://s3.{}.amazonaws.com", self.aws.region()?);
            let mut url: Url = self.aws.config.endpoint_url().unwrap_or(&regional).parse()?;
            // S3 signs the path with everything but unreserved characters and `/` escaped.
            let escaped: String = key
                .bytes()
                .map(|byte| match byte {
                    b'/' | b'-' | b'_' | b'.' | b'~' | b'0'..=b'9' | b'a'..=b'z' | b'A'..=b'Z' => {
                        char::from(byte).to_string()
                    }
                    _ => format!("%{byte:02X}"),
                })
                .collect();
            url.set_path(&format!("{bucket}/{escaped}"));
            let url = self
                .aws
                .presign("s3", "PUT", url, &[], SignableBody::UnsignedPayload, SystemTime::now())
                .await?;
            // The URL is a credential: keep it out of the error.
            let sent = self
                .web
                .client()?
                .put(url)
                .body(text)
                .send()
                .await
                .and_then(|reply| reply.error_for_status());
            anyhow::Ok(sent.map(drop).map_err(reqwest::Error::without_url)?)
        };
        put.await
            .map_err(|error| Fault::Passing(format!("S3 PutObject to {bucket} failed: {error:#}")))
    }
}
