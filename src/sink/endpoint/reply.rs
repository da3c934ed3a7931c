//! What an endpoint's refusal means, and how much of it may be shown.

use std::time::Duration;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use chrono::{DateTime, Utc};
use percent_encoding::percent_decode_str;
use reqwest::header::RETRY_AFTER;
use reqwest::{Response, Url};

use crate::model::{Error, printable};
use crate::sink::send_error::SendError;

const SHOWN_CHARACTERS: usize = 200;
const READ_BYTES: usize = 4096;
const READ_TIME: Duration = Duration::from_secs(2);

/// Only a reply that rules out this request for good is definite. An endpoint that is being
/// deployed or mended gives any of the others for a while.
pub async fn refusal(mut response: Response, origin: &str, mask: &Mask) -> SendError {
    let status = response.status();
    let mut message = format!("{origin}: the endpoint answered {status}");
    let excerpt = mask.excerpt(&start_of(&mut response).await);
    if !excerpt.is_empty() {
        message = format!("{message}: {excerpt}");
    }
    let stop = |remedy: &str| Error::definite(&message).remedy(remedy);
    let retry = |remedy: &str| Error::transient(&message).remedy(remedy);
    let mut error = match status.as_u16() {
        300..400 => stop("graphtap follows no redirects: set `url` to the final address"),
        410 => stop("the endpoint wants no more requests: change `url`, or remove the sink"),
        413 => {
            let remedy = "raise the endpoint's limit, or select fewer columns in a transform";
            return SendError::TooLarge(stop(remedy));
        }
        400 | 415 | 422 => retry(
            "check `one_row_per_request`, `json_values` and the other keys that shape the body",
        ),
        401 | 403 | 407 | 431 | 511 => retry("check the sink's `headers` and secrets"),
        404 | 405 | 414 | 421 | 426 | 501 => retry("check that `url` takes POST requests"),
        _ => Error::transient(&message),
    };
    let asked = response.headers().get(RETRY_AFTER);
    error.retry_after = asked.and_then(|asked| retry_after(asked.to_str().ok()?, Utc::now()));
    error.into()
}

async fn start_of(response: &mut Response) -> String {
    let mut body = Vec::new();
    let read = async {
        while body.len() < READ_BYTES {
            match response.chunk().await.ok()? {
                Some(chunk) => body.extend_from_slice(&chunk),
                None => return Some(()),
            }
        }
        None
    };
    let is_whole = tokio::time::timeout(READ_TIME, read).await == Ok(Some(()));
    let text = String::from_utf8_lossy(&body[..body.len().min(READ_BYTES)]);
    // A secret that is cut short would not be recognised.
    let is_cut = |c: char| !is_whole && !c.is_whitespace();
    text.trim_end_matches(is_cut).into()
}

/// Seconds, or an HTTP date.
fn retry_after(header: &str, now: DateTime<Utc>) -> Option<Duration> {
    let date = || DateTime::parse_from_rfc2822(header).ok();
    let seconds = header.parse().ok().map(Duration::from_secs);
    seconds.or_else(|| (date()?.to_utc() - now).to_std().ok())
}

/// Hides the sink's secrets in a reply, which may echo the request. It goes word by word, because
/// an echo may escape the punctuation between them in any way.
pub struct Mask(Vec<String>);

impl Mask {
    /// All of a URL but its origin may be secret too.
    pub fn new<'a>(url: &'a Url, secrets: impl Iterator<Item = &'a str>) -> Self {
        let decode = |text| percent_decode_str(text).decode_utf8_lossy();
        let login = format!("{}:{}", url.username(), url.password().unwrap_or_default());
        let rest = format!("{login} {} {}", url.path(), url.query().unwrap_or_default());
        let basic = STANDARD.encode(&*decode(&login));
        let secrets = Vec::from_iter(secrets).join(" ");
        let all = format!("{rest} {} {basic} {secrets}", decode(&rest)).to_lowercase();
        let words = all.split(is_separator).filter(|word| !word.is_empty());
        Self(words.map(String::from).collect())
    }

    pub fn excerpt(&self, reply: &str) -> String {
        let mut text = String::new();
        for part in reply.split_inclusive(is_separator) {
            let word = part.trim_end_matches(is_separator);
            let lower = word.to_lowercase();
            // An escape such as `%2F` joins the word that follows it.
            let holds = |secret: &String| match secret.len() {
                ..4 => lower == *secret,
                _ => lower.contains(secret),
            };
            let is_secret = self.0.iter().any(holds);
            text.extend([if is_secret { "***" } else { word }, &part[word.len()..]]);
        }
        let line = Vec::from_iter(text.split_whitespace()).join(" ");
        printable(&format!("{line:.SHOWN_CHARACTERS$}"))
    }
}

fn is_separator(c: char) -> bool {
    !c.is_alphanumeric()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn retry_after_is_seconds_or_a_date() {
        let now = "2026-01-01T00:00:00Z".parse().unwrap();
        let seconds = |header| retry_after(header, now).map(|wait| wait.as_secs());
        assert_eq!(seconds("7"), Some(7));
        assert_eq!(seconds("Thu, 01 Jan 2026 00:01:30 GMT"), Some(90));
        assert_eq!(seconds("Wed, 31 Dec 2025 00:00:00 GMT"), None);
        assert_eq!(seconds("soon"), None);
    }
}
