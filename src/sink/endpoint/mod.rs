//! A user's HTTP endpoint: its address, its headers, and what its replies mean.

mod reply;

use std::collections::BTreeMap;
use std::time::Duration;

use reqwest::header::{CONTENT_TYPE, HeaderMap, HeaderName, HeaderValue};
use reqwest::{Client, RequestBuilder, Response, Url, redirect};
use serde::Deserialize;

pub use self::reply::Mask;
use super::send_error::SendError;
use crate::config::{Credentials, Node, Problem, Secret, Secrets};
use crate::model::{Error, Result, causes};

const URL_REMEDY: &str = "start it with http:// or https://";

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
        let mut headers = header_map(headers)?;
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

/// The value of `url`, or of the secret in `url_secret_name`.
pub fn url(given: Option<&str>, secret_name: Option<&str>, secrets: &Secrets) -> Result<Url> {
    let Some(name) = secret_name else {
        let url = given.and_then(web_url);
        return url.ok_or_else(|| Error::invalid("`url` is not a URL"));
    };
    web_url(secrets.get(name)?.expose()).ok_or_else(|| {
        Error::definite(format!("the secret `{name}` is not a URL")).remedy(URL_REMEDY)
    })
}

/// Checks `url`, `url_secret_name` and `headers`.
pub fn check_keys(
    node: &Node,
    url: Option<&str>,
    url_secret_name: Option<&str>,
) -> Result<(), Problem> {
    const CHOICE: &str = "give `url`, or `url_secret_name` for a URL that is a secret";
    match (url, url_secret_name) {
        (None, None) => node.refuse("url", "the key `url` is missing", CHOICE),
        (Some(_), Some(_)) => node.refuse("url_secret_name", "the URL is given twice", CHOICE),
        (Some(url), _) if web_url(url).is_none() => {
            node.refuse("url", "`url` is not a URL", URL_REMEDY)
        }
        _ => node.check_secret_name("url_secret_name", url_secret_name),
    }?;
    for header in node.get("headers").map_or(Ok(&[][..]), Node::entries)? {
        let value: String = header.value.decode()?;
        if HeaderName::try_from(&header.key).is_err() || HeaderValue::try_from(value).is_err() {
            return Err(Problem::new("this is not a valid HTTP header")
                .remedy("a name has no spaces, and a value no line breaks")
                .at(header.place));
        }
    }
    Ok(())
}

pub fn check_payload_version(node: &Node, version: Option<u32>) -> Result<(), Problem> {
    match version {
        None | Some(0 | 1) => Ok(()),
        Some(_) => node.refuse(
            "payload_version",
            "`payload_version` must be 0 or 1",
            "0 sends bare rows, and 1 puts each in `data`, beside `metadata`",
        ),
    }
}

/// Appends what precedes a row under `payload_version: 1`. A `}` follows the row.
pub fn open_payload(op: &str, out: &mut Vec<u8>) {
    for part in [r#"{"metadata":{"op":""#, op, r#""},"data":"#] {
        out.extend_from_slice(part.as_bytes());
    }
}

pub fn json_array<'a>(items: impl Iterator<Item = &'a [u8]>) -> Vec<u8> {
    let mut body = vec![b'['];
    for item in items {
        if body.len() > 1 {
            body.push(b',');
        }
        body.extend_from_slice(item);
    }
    body.push(b']');
    body
}

/// A header, as a secret.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct HttpAuth {
    pub secret_key: String,
    pub secret_value: String,
}

impl Credentials for HttpAuth {
    const TYPE: &str = "httpauth";
    const REMEDY: &str =
        r#"write it as {"type": "httpauth", "secretKey": "Authorization", "secretValue": "…"}"#;
}

/// The file's `headers`, with the secret's in place of any of its name.
pub fn headers_with(
    given: &BTreeMap<String, String>,
    auth: Option<HttpAuth>,
) -> BTreeMap<String, String> {
    let auth = auth.map(|auth| (auth.secret_key, auth.secret_value));
    let all = given.clone().into_iter().chain(auth);
    all.map(|(name, value)| (name.to_lowercase(), value))
        .collect()
}

fn header_map(given: &BTreeMap<String, String>) -> Result<HeaderMap> {
    let unusable = || Error::definite("the secret is not an HTTP header").remedy(HttpAuth::REMEDY);
    let mut headers = HeaderMap::new();
    for (name, value) in given {
        let mut value = HeaderValue::try_from(value).map_err(|_| unusable())?;
        value.set_sensitive(true);
        let name = HeaderName::try_from(name).map_err(|_| unusable())?;
        headers
            .try_insert(name, value)
            .map_err(|_| Error::invalid("there are too many `headers`"))?;
    }
    Ok(headers)
}
