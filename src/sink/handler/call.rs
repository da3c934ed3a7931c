//! One request to a handler, and the changes that its reply makes.

use std::sync::Once;
use std::time::Duration;

use bytes::Bytes;
use serde::Deserialize;
use serde_json::value::RawValue;
use tokio::time::Instant;

use super::answer::Answer;
use super::layout::Layout;
use super::options::Handler;
use crate::config::{Credentials, Secrets};
use crate::model::{Change, Error, Op, Result, RowBuilder, printable};
use crate::retry::Backoff;
use crate::sink::endpoint::{self, Endpoint, HttpAuth};
use crate::sink::send_error::SendError;

/// Goldsky's.
const TIMEOUT: Duration = Duration::from_secs(300);
/// A failure undoes all work since the last checkpoint, so a flaky handler would never get through
/// a backlog if its requests were not retried first.
const RETRY_TIME: Duration = Duration::from_secs(10);
/// A reply may be this much longer than its request.
const REPLY_GROWTH: usize = 4 << 20;

pub struct Caller {
    handler: Handler,
    endpoint: Endpoint,
    warned: Once,
}

impl Caller {
    pub fn new(handler: &Handler, secrets: &Secrets) -> Result<Self> {
        let (url, url_secret_name) = (handler.url.as_deref(), handler.url_secret_name.as_deref());
        let url = endpoint::url(url, url_secret_name, secrets)?;
        let auth = handler.secret_name.as_deref();
        let auth = auth.map(|name| HttpAuth::parse(&secrets.get(name)?));
        let headers = endpoint::headers_with(&handler.headers, auth.transpose()?);
        Ok(Self {
            handler: handler.clone(),
            endpoint: Endpoint::new(url, &headers, None, TIMEOUT)?,
            warned: Once::new(),
        })
    }

    /// Gives the changes the output's shape, with one request for each `batch_size` of them.
    pub async fn rewrite(&self, layout: &Layout, changes: &mut [Change]) -> Result<()> {
        let (mut builder, mut asked) = (RowBuilder::default(), Vec::new());
        for change in changes {
            // What the handler made of an old row is not known, and it might now answer otherwise.
            if let Some(before) = &mut change.before {
                *before = layout.unanswered(before, &mut builder);
            }
            match change.op {
                Op::Delete => change.row = layout.unanswered(&change.row, &mut builder),
                _ => asked.push(change),
            }
        }
        for batch in asked.chunks_mut(self.handler.rows_per_request()) {
            let reply = self.post(self.request(layout, batch)?).await;
            let in_batch = |error: Error| match error.is_transient() {
                true => error,
                false => layout
                    .input
                    .in_row(error.at("in the request that begins here"), batch[0]),
            };
            let reply = reply.map_err(in_batch)?;
            let answers = split(&reply, batch.len()).map_err(in_batch)?;
            for (change, answer) in batch.iter_mut().zip(answers) {
                let answer = self.answer(layout, answer);
                let row =
                    answer.and_then(|answer| layout.answered(&change.row, &answer, &mut builder));
                change.row = row.map_err(|error| layout.input.in_row(error, change))?;
            }
        }
        Ok(())
    }

    fn request(&self, layout: &Layout, batch: &[&mut Change]) -> Result<Bytes> {
        let object = |change: &&mut Change| {
            let (mut out, has_metadata) = (Vec::with_capacity(1024), self.handler.has_metadata());
            if has_metadata {
                endpoint::open_payload(change.op.goldsky_letter(), &mut out);
            }
            let written = layout.write_request(change, &mut out);
            written.map_err(|error| layout.input.in_row(error, change))?;
            out.extend(has_metadata.then_some(b'}'));
            Ok(out)
        };
        let objects: Vec<Vec<u8>> = batch.iter().map(object).collect::<Result<_>>()?;
        Ok(Bytes::from(match self.handler.one_row_per_request() {
            true => objects.concat(),
            false => endpoint::json_array(objects.iter().map(Vec::as_slice)),
        }))
    }

    async fn post(&self, body: Bytes) -> Result<Vec<u8>> {
        let (began, mut backoff) = (Instant::now(), Backoff::default());
        loop {
            let error = match self.post_once(body.clone()).await {
                Err(error) if error.is_transient() => error,
                result => return result,
            };
            let pause = backoff.after(&in_handler(&self.handler)(error.clone()));
            if began.elapsed() + pause > RETRY_TIME {
                return Err(error);
            }
            tokio::time::sleep(pause).await;
        }
    }

    async fn post_once(&self, body: Bytes) -> Result<Vec<u8>> {
        const SMALLER: &str = "lower `batch_size`, or name fewer `payload_columns`";
        let limit = body.len() + REPLY_GROWTH;
        let response = match self.endpoint.send(self.endpoint.post().body(body)).await {
            Ok(response) => response,
            Err(SendError::TooLarge(error)) => return Err(error.remedy(SMALLER)),
            Err(SendError::Other(error)) => return Err(error),
        };
        endpoint::read_body(response, limit).await?.ok_or_else(|| {
            let cause = format!(
                "the reply is over {} MiB longer than the request",
                REPLY_GROWTH >> 20
            );
            Error::definite(cause).remedy(SMALLER)
        })
    }

    fn answer<'a>(&self, layout: &Layout, json: &'a RawValue) -> Result<Answer<'a>> {
        #[derive(Deserialize)]
        struct WithMetadata<'a> {
            #[serde(borrow)]
            data: &'a RawValue,
        }
        let (row, form) = match self.handler.has_metadata() {
            true => (
                serde_json::from_str(json.get())
                    .ok()
                    .map(|row: WithMetadata<'_>| row.data),
                "an object in `data`",
            ),
            false => (Some(json), "an object"),
        };
        let answer = row.and_then(|row| layout.reader.read(row)).ok_or_else(|| {
            Error::definite(format!("the handler's row is not {form}")).remedy(
                "answer in the form of the request; leave rows out with SQL, before the handler",
            )
        })?;
        if !self.warned.is_completed()
            && let Some(member) = &answer.unknown
        {
            let (name, member) = (printable(&self.handler.name), printable(member));
            self.warned.call_once(|| {
                tracing::warn!("transform `{name}`: `{member:.100}` in its replies is no column; to keep it, add it to `schema_override`");
            });
        }
        Ok(answer)
    }
}

pub fn in_handler(handler: &Handler) -> impl Fn(Error) -> Error {
    |error| error.at(format_args!("transform `{}`", printable(&handler.name)))
}

/// The reply's rows. It is never quoted, since it may echo a secret.
fn split(reply: &[u8], count: usize) -> Result<Vec<&RawValue>> {
    let rows = match reply.trim_ascii_start().first() {
        Some(b'{') => serde_json::from_slice(reply).map(|row| vec![row]),
        _ => serde_json::from_slice(reply),
    };
    let cause = match rows {
        Ok(rows) if rows.len() == count => return Ok(rows),
        Ok(rows) => format!("the handler answered {count} rows with {}", rows.len()),
        Err(_) => "the handler's reply is not a JSON array or object".into(),
    };
    Err(Error::definite(cause).remedy("answer with one row for each, in the same order"))
}
