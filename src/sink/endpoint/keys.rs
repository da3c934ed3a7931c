//! The keys and secrets that name an endpoint, in a webhook or a handler.

use std::collections::BTreeMap;

use reqwest::Url;
use reqwest::header::{HeaderMap, HeaderName, HeaderValue};
use serde::Deserialize;

use super::http::web_url;
use crate::config::{Credentials, Node, Problem, Secrets};
use crate::model::{Error, Result};

const URL_REMEDY: &str = "start it with http:// or https://";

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

pub fn header_map(given: &BTreeMap<String, String>) -> Result<HeaderMap> {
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
