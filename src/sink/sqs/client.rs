//! Calls in SQS's JSON protocol, and what their failures mean.

use std::time::Duration;

use object_store::aws::AwsAuthorizer;
use object_store::client::HttpRequest;
use reqwest::header::{CONTENT_TYPE, HeaderMap, HeaderValue};
use reqwest::{Method, Url};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::login::Login;
use crate::model::{Error, Result, causes};
use crate::sink::{aws, endpoint};

const TIMEOUT: Duration = Duration::from_secs(30);
const REPLY_BYTES: usize = 64 << 10;

pub struct Client {
    http: reqwest::Client,
    /// The queue's host, which takes every call at its root.
    url: Url,
    login: Login,
}

pub enum Failure {
    /// The request's messages are at fault.
    Content(Error),
    /// The credentials are good, but not for this call.
    Denied(Error),
    Other(Error),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Other(error)
    }
}

impl Client {
    pub fn new(mut queue: Url, login: Login) -> Result<Self> {
        queue.set_path("/");
        Ok(Self {
            http: endpoint::client(HeaderMap::new(), TIMEOUT)?,
            url: queue,
            login,
        })
    }

    pub async fn call<T: DeserializeOwned>(
        &self,
        action: &'static str,
        input: &impl Serialize,
    ) -> Result<T, Failure> {
        let body = serde_json::to_vec(input).map_err(|error| Error::definite(causes(&error)))?;
        let sent = self.signed(action, body).await?.send().await;
        let response = sent.map_err(|error| endpoint::unreachable(error, &self.url))?;
        let status = response.status();
        let body = endpoint::read_body(response, REPLY_BYTES).await?;
        let (body, origin) = (body.unwrap_or_default(), endpoint::origin(&self.url));
        if !status.is_success() {
            return Err(refusal(&origin, status.as_u16(), &body));
        }
        serde_json::from_slice(&body).map_err(|_| {
            let error = Error::transient("the reply is not SQS's").at(origin);
            error.remedy("check `queue_url`").into()
        })
    }

    async fn signed(&self, action: &'static str, body: Vec<u8>) -> Result<reqwest::RequestBuilder> {
        let credential = self.login.credentials.get_credential().await;
        let credential = credential.map_err(|error| Error::transient(causes(&error)))?;
        let unusable = || {
            Error::definite("the request cannot be signed")
                .remedy("check `queue_url`, and the secret's key, token and region")
        };
        let body = bytes::Bytes::from(body);
        let mut request = HttpRequest::new(body.clone().into());
        *request.method_mut() = Method::POST;
        *request.uri_mut() = self.url.as_str().parse().map_err(|_| unusable())?;
        let headers = request.headers_mut();
        headers.insert("x-amz-target", HeaderValue::from_static(action));
        let json = HeaderValue::from_static("application/x-amz-json-1.0");
        headers.insert(CONTENT_TYPE, json);
        AwsAuthorizer::new(&credential, "sqs", &self.login.region)
            .try_authorize(&mut request, None)
            .map_err(|_| unusable())?;
        let headers = std::mem::take(request.headers_mut());
        Ok(self.http.post(self.url.clone()).headers(headers).body(body))
    }
}

/// Only the code is shown, since the message may echo the request with its token.
fn refusal(origin: &str, status: u16, body: &[u8]) -> Failure {
    #[derive(Default, Deserialize)]
    struct Reply {
        #[serde(rename = "__type")]
        kind: String,
    }
    let Reply { kind } = serde_json::from_slice(body).unwrap_or_default();
    let code = kind.rsplit(['#', '.']).next();
    let code = code.filter(|code| aws::is_name(code)).unwrap_or_default();
    let message = format!("{origin}: SQS answered {status} {code}");
    let stop = |remedy| Error::definite(message.trim_end()).remedy(remedy);
    let retry = |remedy| Error::transient(message.trim_end()).remedy(remedy);
    Failure::Other(match (status, code.trim_end_matches("Exception")) {
        (413, _)
        | (
            _,
            "BatchRequestTooLong"
            | "InvalidParameterValue"
            | "InvalidMessageContents"
            | "InvalidAttributeValue",
        ) => {
            return Failure::Content(Error::definite(message.trim_end()));
        }
        (_, "AccessDenied") => {
            return Failure::Denied(stop("allow the credentials `sqs:SendMessage` on the queue"));
        }
        (_, "QueueDoesNotExist" | "NonExistentQueue" | "InvalidAddress") | (300..=399, _) => {
            stop("create the queue, or correct `queue_url`")
        }
        // A role's credentials are renewed when the sink connects again.
        (_, "ExpiredToken") => retry("renew the credentials"),
        (_, "RequestExpired") => retry("set this machine's clock"),
        (_, "RequestThrottled" | "Throttling" | "KmsThrottled" | "OverLimit") => {
            retry("turn on the queue's high throughput mode")
        }
        (_, code) if code.starts_with("Kms") => stop("check the queue's encryption key"),
        (401 | 403, _)
        | (
            _,
            "InvalidClientTokenId" | "UnrecognizedClient" | "InvalidSignature" | "InvalidSecurity",
        ) => stop("check the secret's keys, and this machine's clock"),
        _ => Error::transient(message.trim_end()),
    })
}
