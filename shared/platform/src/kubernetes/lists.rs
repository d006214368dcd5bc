//! Whole lists, from their pages. Every page shows the cluster at the moment of the first.

use futures::try_join;
use http::Method;
use serde::de::DeserializeOwned;

use super::connection::{Connection, path, unreadable};
use super::pages::{Numerous, PROTOBUF, Page, PageReader, Spoiled};
use crate::ports::{Collection, Result};

/// About 12 MB of pods, which bounds what the server holds for one request.
const PAGE: &str = "2000";

#[derive(Clone, Copy)]
pub struct List<'a> {
    pub connection: &'a Connection,
    pub of: Collection<'a>,
    /// A label selector, or nothing.
    pub labels: &'a str,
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

    /// Drops each object that is not wanted as soon as it is read.
    pub async fn protobuf<T: Numerous>(self, is_wanted: impl Fn(&T) -> bool) -> Result<Vec<T>> {
        match self.pages_from("", &is_wanted).await {
            Ok(objects) => Ok(objects),
            Err(Spoiled::Lost(fault)) => Err(fault),
            // The server mends text that is not UTF-8 only when it writes JSON.
            Err(Spoiled::Garbled) => Ok(self.json().await?.into_iter().filter(is_wanted).collect()),
        }
    }

    /// A page begins with the token of the next, which the server fetches while it sends this one.
    async fn pages_from<T: Numerous>(
        self,
        token: &str,
        is_wanted: &dyn Fn(&T) -> bool,
    ) -> Result<Vec<T>, Spoiled> {
        let body = self.connection.send(Method::GET, &self.page(token), None, PROTOBUF).await?;
        let (page, next) = PageReader::open(body).await?;
        if next.is_empty() {
            return page.objects(is_wanted).await;
        }
        let later = Box::pin(self.pages_from(&next, is_wanted));
        let (mut later, mut objects) = try_join!(later, page.objects(is_wanted))?;
        objects.append(&mut later);
        Ok(objects)
    }

    fn page(self, token: &str) -> String {
        path(self.of, &[], &[("limit", PAGE), ("labelSelector", self.labels), ("continue", token)])
    }
}
