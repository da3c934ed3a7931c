//! Requests to the cluster, and what its errors mean.

use std::time::Duration;

use reqwest::header::{CONTENT_TYPE, HeaderMap};
use reqwest::{Client, Method, RequestBuilder};
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::secret::Login;
use crate::model::{Error, Result, causes, printable};
use crate::sink::{endpoint, tls};

const TIMEOUT: Duration = Duration::from_secs(60);
/// Of a reply, unless it is a single document.
pub const MAX_REPLY_BYTES: usize = 16 << 20;

/// Types of error that pass, or that the next connection mends, although their status is 4xx.
const PASSING: &[&str] = &[
    "cluster_block_exception",
    "index_closed_exception",
    "index_create_block_exception",
    "index_not_found_exception",
    "invalid_index_name_exception",
    "resource_already_exists_exception",
];

pub struct Cluster {
    client: Client,
    login: Login,
    pub id: String,
    /// The parameters of a search that sees every write up to the last refresh.
    pub exact_search: &'static str,
}

/// A reply of any status.
pub struct Reply {
    pub status: u16,
    /// `None` if it was too long.
    pub body: Option<Vec<u8>>,
}

impl Cluster {
    pub async fn connect(login: Login) -> Result<Self> {
        let mut cluster = Self {
            client: endpoint::client(HeaderMap::new(), TIMEOUT)?,
            login,
            id: String::new(),
            exact_search: "allow_partial_search_results=false",
        };
        let about: Value = cluster.call(cluster.request(Method::GET, &[], "")).await?;
        let id = about["cluster_uuid"].as_str();
        cluster.id = id.ok_or_else(|| cluster.unexpected())?.into();
        // Its replicas may copy segments, and then lag behind a refresh. No other has the option.
        let version = about["version"]["number"].as_str().unwrap_or_default();
        let version = version
            .split('.')
            .map_while(|part| part.parse::<u32>().ok());
        if about["version"]["distribution"] == "opensearch" && version.ge([2, 9]) {
            cluster.exact_search = "allow_partial_search_results=false&preference=_primary";
        }
        Ok(cluster)
    }

    pub fn request(&self, method: Method, path: &[&str], query: &str) -> RequestBuilder {
        let mut url = self.login.address.clone();
        if let Ok(mut segments) = url.path_segments_mut() {
            segments.pop_if_empty().extend(path);
        }
        url.set_query(Some(query).filter(|query| !query.is_empty()));
        let request = self.client.request(method, url);
        let request = request.header(CONTENT_TYPE, "application/json");
        match &self.login.user {
            Some(user) => request.basic_auth(user, self.login.password.as_ref()),
            None => request,
        }
    }

    pub async fn send(&self, request: RequestBuilder, max_bytes: usize) -> Result<Reply> {
        let response = request.send().await.map_err(|error| {
            let error = error.without_url();
            self.place(match tls::is_refusal(&error) {
                true => Error::definite(causes(&error)).remedy(
                    "give the cluster's HTTPS port; for a private authority, set SSL_CERT_FILE",
                ),
                false => Error::transient(causes(&error)),
            })
        })?;
        let status = response.status().as_u16();
        let body = endpoint::read_body(response, max_bytes).await?;
        Ok(Reply { status, body })
    }

    /// The body of a reply, which must be a success.
    pub fn read<T: DeserializeOwned>(&self, reply: Reply) -> Result<T> {
        let body = reply.body.unwrap_or_default();
        if !(200..300).contains(&reply.status) {
            let body: Value = serde_json::from_slice(&body).unwrap_or_default();
            return Err(self.place(refusal(reply.status, &body["error"])));
        }
        serde_json::from_slice(&body).map_err(|_| self.unexpected())
    }

    pub async fn call<T: DeserializeOwned>(&self, request: RequestBuilder) -> Result<T> {
        self.read(self.send(request, MAX_REPLY_BYTES).await?)
    }

    /// `None` if there is no such index or document.
    pub async fn find(&self, path: &[&str], query: &str) -> Result<Option<Value>> {
        let request = self.request(Method::GET, path, query);
        match self.send(request, MAX_REPLY_BYTES).await? {
            Reply { status: 404, .. } => Ok(None),
            reply => self.read(reply).map(Some),
        }
    }

    pub fn unexpected(&self) -> Error {
        let error = Error::definite("its reply is not that of OpenSearch or Elasticsearch");
        self.place(error.remedy("give the address of the cluster's REST API, not of a dashboard"))
    }

    fn place(&self, error: Error) -> Error {
        let origin = endpoint::origin(&self.login.address);
        error.at(format_args!("the cluster at {origin}"))
    }
}

/// For a request, or one item of a bulk request.
pub fn refusal(status: u16, error: &Value) -> Error {
    let kind = error["type"].as_str().unwrap_or_default();
    let reasons = [
        &error["type"],
        &error["reason"],
        &error["caused_by"]["reason"],
    ];
    let reasons = reasons.into_iter().filter_map(Value::as_str);
    let reasons = String::from_iter(reasons.map(|text| format!(": {:.300}", printable(text))));
    let message = format!("status {status}{reasons}");
    let remedy = match status {
        // A newer claim has written the document. If that claim is gone, the next outranks it.
        409 | 408 | 429 | 500.. => return Error::transient(message),
        _ if PASSING.contains(&kind) => return Error::transient(message),
        // A copy of the index has its alias too, which the next connection takes off.
        400 if message.contains("no write index") => {
            return Error::transient("a copy of it has the alias that graphtap writes through");
        }
        401 => "correct the user and password in the secret",
        403 => "grant the user the privileges that docs/opensearch.md lists",
        413 => "raise http.max_content_length, or leave the large values out with a transform",
        300..=399 | 404 | 405 => "give the address of the cluster's REST API",
        _ => return Error::definite(message),
    };
    Error::definite(message).remedy(remedy)
}
