//! The HTTP client of every sink that has none of its own.

use std::time::Duration;

use reqwest::header::HeaderMap;
use reqwest::{Client, Response, Url, redirect};

use crate::model::{Error, Result, causes};

/// It follows no redirect, which could take the headers to another host.
pub fn client(headers: HeaderMap, timeout: Duration) -> Result<Client> {
    Client::builder()
        .user_agent(concat!("graphtap/", env!("CARGO_PKG_VERSION")))
        .default_headers(headers)
        .redirect(redirect::Policy::none())
        .timeout(timeout)
        .build()
        .map_err(|error| Error::definite(causes(&error)))
}

/// What may be shown of a URL. The rest may be a secret.
pub fn origin(url: &Url) -> String {
    url.origin().ascii_serialization()
}

pub fn unreachable(error: reqwest::Error, url: &Url) -> Error {
    Error::transient(causes(&error.without_url())).at(origin(url))
}

/// The reply's body, or `None` if it is longer than `limit`.
pub async fn read_body(mut response: Response, limit: usize) -> Result<Option<Vec<u8>>> {
    let (url, mut body) = (response.url().clone(), Vec::new());
    let failed = |error| unreachable(error, &url);
    while let Some(chunk) = response.chunk().await.map_err(failed)? {
        if body.len() + chunk.len() > limit {
            return Ok(None);
        }
        body.extend_from_slice(&chunk);
    }
    Ok(Some(body))
}

pub fn web_url(text: &str) -> Option<Url> {
    let url = Url::parse(text).ok();
    url.filter(|url| matches!(url.scheme(), "http" | "https"))
}
