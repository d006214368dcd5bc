//! A page of a list, or a refusal, in either of the API server's encodings.

use futures::TryStreamExt;
use futures::stream::LocalBoxStream;
use prost::bytes::{Buf, Bytes, BytesMut};
use prost::{DecodeError, Message};
use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::ports::{Fault, Result};

pub const PROTOBUF: &str = "application/vnd.kubernetes.protobuf";
const MAGIC: &[u8] = b"k8s\0";
/// The keys of fields 1 and 2 that have a length. An envelope has its type and its content there,
/// and a list its metadata and each item.
const HEAD: u8 = 0x0a;
const CONTENT: u8 = 0x12;

pub struct Page<T> {
    pub items: Vec<T>,
    /// Asks for the next page. Empty on the last.
    pub next: String,
    pub version: String,
}

/// Reads one object of a list; `None` if it is not wanted.
pub type Decoder<'a, T> = &'a dyn Fn(&[u8]) -> Result<Option<T>, DecodeError>;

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

#[derive(Deserialize, Message)]
#[serde(default, rename_all = "camelCase")]
struct ListMetadata {
    #[prost(string, tag = "2")]
    resource_version: String,
    #[prost(string, tag = "3")]
    r#continue: String,
}

#[derive(Deserialize, Message)]
struct Status {
    #[prost(string, tag = "3")]
    message: String,
}

/// Why the server refused a request, in whichever encoding the request asked for.
pub fn refusal_message(body: Bytes) -> Option<String> {
    let from_protobuf =
        || Status::decode(Envelope::decode(body.strip_prefix(MAGIC)?).ok()?.raw?).ok();
    Some(from_protobuf().or_else(|| serde_json::from_slice(&body).ok())?.message)
}

impl<T: DeserializeOwned> Page<T> {
    pub fn from_json(body: &[u8]) -> serde_json::Result<Self> {
        let JsonList { metadata, items } = serde_json::from_slice(body)?;
        let ListMetadata { resource_version: version, r#continue: next } = metadata;
        Ok(Self { items: items.unwrap_or_default(), next, version })
    }
}

#[derive(Debug, thiserror::Error)]
pub enum PageError {
    #[error(transparent)]
    Lost(#[from] Fault),
    /// As when a kubelet has cut a message inside a character.
    #[error("the page is not well-formed protobuf")]
    Malformed,
}

/// Decodes a protobuf page an object at a time, as it arrives, so that it is never held whole.
pub struct PageReader {
    body: LocalBoxStream<'static, Result<Bytes>>,
    buffer: BytesMut,
    /// How many bytes of the list have yet to leave the buffer.
    unread: usize,
}

impl PageReader {
    /// Reads up to the first object. Also returns what asks for the next page; empty on the last.
    pub async fn open(
        body: LocalBoxStream<'static, Result<Bytes>>,
    ) -> Result<(Self, String), PageError> {
        let mut page = Self { body, buffer: BytesMut::new(), unread: usize::MAX };
        if page.take(MAGIC.len()).await? != MAGIC {
            return Err(PageError::Malformed);
        }
        page.field(HEAD).await?;
        page.unread = page.length_of(CONTENT).await?;
        let metadata =
            ListMetadata::decode(&*page.field(HEAD).await?).or(Err(PageError::Malformed))?;
        Ok((page, metadata.r#continue))
    }

    pub async fn objects<T>(mut self, decode: Decoder<'_, T>) -> Result<Vec<T>, PageError> {
        let mut objects = Vec::new();
        while self.unread > 0 {
            objects.extend(decode(&self.field(CONTENT).await?).or(Err(PageError::Malformed))?);
        }
        // A connection is used again only if its answer was read to the end.
        while self.body.try_next().await?.is_some() {}
        Ok(objects)
    }

    async fn field(&mut self, key: u8) -> Result<BytesMut, PageError> {
        let length = self.length_of(key).await?;
        self.take(length).await
    }

    async fn length_of(&mut self, key: u8) -> Result<usize, PageError> {
        if self.take(1).await?.get_u8() != key {
            return Err(PageError::Malformed);
        }
        loop {
            match self.buffer.iter().position(|byte| byte & 0x80 == 0) {
                Some(last) => {
                    let varint = self.take(last + 1).await?;
                    return prost::decode_length_delimiter(varint).or(Err(PageError::Malformed));
                }
                None => self.read_more().await?,
            }
        }
    }

    async fn take(&mut self, length: usize) -> Result<BytesMut, PageError> {
        self.unread = self.unread.checked_sub(length).ok_or(PageError::Malformed)?;
        while self.buffer.len() < length {
            self.read_more().await?;
        }
        Ok(self.buffer.split_to(length))
    }

    async fn read_more(&mut self) -> Result<(), PageError> {
        let chunk = self.body.try_next().await?.ok_or(PageError::Malformed)?;
        self.buffer.extend_from_slice(&chunk);
        Ok(())
    }
}
