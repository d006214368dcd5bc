//! [`Files`] on S3.

use std::time::SystemTime;

use async_trait::async_trait;
use aws_sigv4::http_request::SignableBody;

use super::Aws;
use crate::ports::{Fault, Files, Result};
use crate::web::Web;

pub struct S3 {
    pub aws: Aws,
    pub web: Web,
}

impl S3 {
    async fn put_object(&self, bucket: &str, key: &str, text: String) -> anyhow::Result<()> {
        let mut url = self.aws.endpoint("s3")?;
        url.set_path(&format!("{bucket}/{}", escaped(key)));
        let body = SignableBody::UnsignedPayload;
        let url = self.aws.presign("s3", "PUT", url, &[], body, SystemTime::now()).await?;
        let sent = self.web.client()?.put(url).body(text).send().await;
        // The URL is a credential: keep it out of the error.
        sent.and_then(|reply| reply.error_for_status()).map_err(reqwest::Error::without_url)?;
        Ok(())
    }
}

#[async_trait(?Send)]
impl Files for S3 {
    async fn put(&self, bucket: &str, key: &str, text: String) -> Result<()> {
        let put = self.put_object(bucket, key, text).await;
        put.map_err(|error| Fault::Passing(format!("S3 PutObject to {bucket} failed: {error:#}")))
    }
}

/// S3 signs the path with everything but unreserved characters and `/` escaped.
fn escaped(key: &str) -> String {
    let escape = |byte: u8| match byte {
        b'/' | b'-' | b'_' | b'.' | b'~' | b'0'..=b'9' | b'a'..=b'z' | b'A'..=b'Z' => {
            char::from(byte).to_string()
        }
        _ => format!("%{byte:02X}"),
    };
    key.bytes().map(escape).collect()
}
