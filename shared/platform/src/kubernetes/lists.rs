//! Whole lists, from their pages. Every page shows the cluster at the moment of the first.

use futures::try_join;
use http::Method;
use serde::de::DeserializeOwned;

use super::connection::{Connection, path, unreadable};
use super::pages::{Decoder, PROTOBUF, Page, PageError, PageReader};
use crate::ports::{Collection, Result};

/// About 12 MB of pods, which bounds what the server holds for one request.
const PAGE: &str = "2000";

#[derive(Clone, Copy)]
pub struct List<'a> {
    pub connection: &'a Connection,
    pub of: Collection<'a>,
    /// A label selector, or nothing.
    pub labels: &'a str,
    /// A field selector, or nothing.
    pub fields: &'a str,
}

impl List<'_> {
    pub async fn json<T: DeserializeOwned>(self) -> Result<Vec<T>> {
        let (mut objects, mut token) = (Vec::new(), String::new());
        loop {
            let body = self.connection.bytes(Method::GET, &self.page(&token), None).await?;
            let page = Page::from_json(&body).map_err(unreadable)?;
            objects.extend(page.items);
            token = page.next;
            if token.is_empty() {
                return Ok(objects);
            }
        }
    }

    pub async fn protobuf<T: DeserializeOwned>(self, decode: Decoder<'_, T>) -> Result<Vec<T>> {
        match self.pages_from("", decode).await {
            Ok(objects) => Ok(objects),
            Err(PageError::Lost(fault)) => Err(fault),
            // The server mends text that is not UTF-8 only when it writes JSON.
            Err(PageError::Malformed) => self.json().await,
        }
    }

    /// A page begins with the token of the next, which the server fetches while it sends this one.
    async fn pages_from<T>(self, token: &str, decode: Decoder<'_, T>) -> Result<Vec<T>, PageError> {
        let body = self.connection.send(Method::GET, &self.page(token), None, PROTOBUF).await?;
        let (page, next) = PageReader::open(body).await?;
        if next.is_empty() {
            return page.objects(decode).await;
        }
        let later = Box::pin(self.pages_from(&next, decode));
        let (mut later, mut objects) = try_join!(later, page.objects(decode))?;
        objects.append(&mut later);
        Ok(objects)
    }

    fn page(self, token: &str) -> String {
        let (labels, fields) = (("labelSelector", self.labels), ("fieldSelector", self.fields));
        path(self.of, &[], &[("limit", PAGE), labels, fields, ("continue", token)])
    }
}
