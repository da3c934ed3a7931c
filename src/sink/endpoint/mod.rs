//! A user's HTTP endpoint: its address, its headers, and what its replies mean.

mod http;
mod keys;
mod payload;
mod reply;

use std::collections::BTreeMap;
use std::time::Duration;

use reqwest::header::{CONTENT_TYPE, HeaderValue};
use reqwest::{Client, RequestBuilder, Response, Url};

pub use self::http::{client, origin, read_body, unreachable, web_url};
pub use self::keys::{HttpAuth, check_keys, check_payload_version, headers_with, url};
pub use self::payload::{json_array, open_payload};
pub use self::reply::Mask;
use super::send_error::SendError;
use crate::config::Secret;
use crate::model::Result;

pub struct Endpoint {
    client: Client,
    url: Url,
    mask: Mask,
}

impl Endpoint {
    /// `hidden` is any other secret that a reply could echo.
    pub fn new(
        url: Url,
        headers: &BTreeMap<String, String>,
        hidden: Option<&Secret>,
        timeout: Duration,
    ) -> Result<Self> {
        let values = headers.values().map(String::as_str);
        let mask = Mask::new(&url, values.chain(hidden.map(Secret::expose)));
        let mut headers = keys::header_map(headers)?;
        headers
            .entry(CONTENT_TYPE)
            .or_insert(HeaderValue::from_static("application/json"));
        Ok(Self {
            client: client(headers, timeout)?,
            url,
            mask,
        })
    }

    pub fn post(&self) -> RequestBuilder {
        self.client.post(self.url.clone())
    }

    /// Fails unless the reply is a success.
    pub async fn send(&self, request: RequestBuilder) -> Result<Response, SendError> {
        let response = request.send().await;
        let response = response.map_err(|error| unreachable(error, &self.url))?;
        match response.status().is_success() {
            true => Ok(response),
            false => Err(reply::refusal(response, &origin(&self.url), &self.mask).await),
        }
    }
}
