//! Versioned bulk writes, each of whose items is checked.

use std::collections::BTreeMap;

use reqwest::Method;
use serde::Deserialize;
use serde_json::Value;

use super::cluster::{Cluster, refusal};
use super::definition::alias;
use crate::model::{Error, Result};

/// Amazon's smaller instances take 10 MiB in a request.
const REQUEST_BYTES: usize = 4 << 20;

/// So that a reply in which every item has an error can still be read.
const REQUEST_ITEMS: usize = 10_000;

/// One write, before it is given its rank.
#[derive(Clone, Copy)]
pub struct Action<'a> {
    pub id: &'a str,
    pub deleted: bool,
    /// The document, or of a delete the row's version.
    pub content: &'a str,
}

impl<'a> Action<'a> {
    /// Appends a line: `+` or `-`, the id, a space and the content.
    pub fn encode(
        id: &[u8],
        deleted: bool,
        out: &mut Vec<u8>,
        content: impl FnOnce(&mut Vec<u8>) -> Result<()>,
    ) -> Result<()> {
        out.push(if deleted { b'-' } else { b'+' });
        out.extend_from_slice(id);
        out.push(b' ');
        content(out).map(|()| out.push(b'\n'))
    }

    pub fn decode_all(lines: &'a [u8]) -> Result<Vec<Self>> {
        let action = |line: &'a str| {
            let (sign, rest) = line.split_at_checked(1)?;
            let ((id, content), deleted) = (rest.split_once(' ')?, sign == "-");
            Some(Self {
                id,
                deleted,
                content,
            })
        };
        let lines = std::str::from_utf8(lines).ok();
        let actions = lines.and_then(|lines| lines.lines().map(action).collect());
        actions.ok_or_else(|| Error::definite("a row could not be written as a document"))
    }
}

#[derive(Deserialize)]
struct Outcomes {
    /// Each under the name of its action.
    items: Vec<BTreeMap<String, Outcome>>,
}

#[derive(Deserialize)]
struct Outcome {
    status: u16,
    error: Option<Value>,
}

/// Applies the actions in order, unless a higher rank has written the same id. `blame` names the
/// row of one that the cluster refuses.
pub async fn write(
    cluster: &Cluster,
    index: &str,
    mut actions: &[Action<'_>],
    rank: u64,
    blame: impl Fn(Error, &Action<'_>) -> Error,
) -> Result<()> {
    let (alias, versioned) = (
        alias(index),
        format!(",\"version\":{rank},\"version_type\":\"external_gte\"}}}}\n"),
    );
    while !actions.is_empty() {
        let (mut body, mut count) = (Vec::new(), 0);
        for action in actions.iter().take(REQUEST_ITEMS) {
            if count > 0 && body.len() + action.content.len() > REQUEST_BYTES {
                break;
            }
            body.extend_from_slice(match action.deleted {
                true => br#"{"delete":{"_id":"#,
                false => br#"{"index":{"_id":"#,
            });
            // Writing to a Vec cannot fail.
            let _ = serde_json::to_writer(&mut body, action.id);
            body.extend_from_slice(versioned.as_bytes());
            if !action.deleted {
                body.extend_from_slice(action.content.as_bytes());
                body.push(b'\n');
            }
            count += 1;
        }
        let sent;
        (sent, actions) = actions.split_at(count);
        let query = "filter_path=items.*.status,items.*.error";
        let request = cluster.request(Method::POST, &[&alias, "_bulk"], query);
        let Outcomes { items } =
            cluster
                .call(request.body(body))
                .await
                .map_err(|error| match sent {
                    [only] if !error.is_transient() => blame(error, only),
                    _ => error,
                })?;
        if items.len() != sent.len() {
            return Err(cluster.unexpected());
        }
        for (action, item) in sent.iter().zip(items) {
            let Outcome { status, error } = item
                .into_values()
                .next()
                .ok_or_else(|| cluster.unexpected())?;
            // The delete of a missing document is a 404 without an error.
            if let Some(error) = error {
                return Err(blame(refusal(status, &error), action));
            }
        }
    }
    Ok(())
}
