//! Versioned bulk writes, each of whose items is checked.

use reqwest::Method;
use serde::Deserialize;
use serde_json::Value;

use super::cluster::{Cluster, refusal};
use super::definition::alias;
use crate::model::{Error, FeedId, Result};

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
    pub fn feed(&self) -> &'a str {
        self.id.get(..FeedId::LENGTH).unwrap_or(self.id)
    }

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
    items: Vec<Item>,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Item {
    Index(Outcome),
    Delete(Outcome),
}

#[derive(Deserialize)]
struct Outcome {
    status: u16,
    error: Option<Value>,
}

/// The body of a request for the first of the actions, and how many it has.
fn request(actions: &[Action<'_>], rank: u64) -> (Vec<u8>, usize) {
    let versioned = format!(",\"version\":{rank},\"version_type\":\"external_gte\"}}}}\n");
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
    (body, count)
}

/// Applies the actions in order, unless a higher rank has written the same id, and returns how many
/// documents the index gained by each. `blame` names the row of one that the cluster refuses.
pub async fn write(
    cluster: &Cluster,
    index: &str,
    actions: &[Action<'_>],
    rank: u64,
    blame: impl Fn(Error, &Action<'_>) -> Error,
) -> Result<Vec<i8>> {
    let (alias, mut gains) = (alias(index), Vec::new());
    while gains.len() < actions.len() {
        let (body, count) = request(&actions[gains.len()..], rank);
        let sent = &actions[gains.len()..][..count];
        let query = "filter_path=items.*.status,items.*.error";
        let request = cluster.request(Method::POST, &[&alias, "_bulk"], query);
        let reply = cluster.call(request.body(body)).await;
        let Outcomes { items } = reply.map_err(|error| match sent {
            [only] if !error.is_transient() => blame(error, only),
            _ => error,
        })?;
        if items.len() != sent.len() {
            return Err(cluster.unexpected());
        }
        for (action, Item::Index(outcome) | Item::Delete(outcome)) in sent.iter().zip(items) {
            gains.push(match (outcome.error, outcome.status) {
                (Some(error), status) => return Err(blame(refusal(status, &error), action)),
                (None, 201) => 1,
                (None, 200) if action.deleted => -1,
                // An update, or a 404 for the delete of a missing document.
                (None, _) => 0,
            });
        }
    }
    Ok(gains)
}

#[cfg(test)]
mod tests {
    use super::super::cluster::MAX_REPLY_BYTES;
    use super::*;

    #[test]
    fn a_request_of_small_actions_has_a_reply_that_fits_though_each_fails() {
        let delete = Action {
            id: "a",
            deleted: true,
            content: "",
        };
        let (body, count) = request(&vec![delete; 100_000], 1);
        assert_eq!(body.split_inclusive(|&byte| byte == b'\n').count(), count);
        let long_error = 1024;
        assert!(count > 1 && count * long_error < MAX_REPLY_BYTES);
    }

    #[test]
    fn a_large_document_goes_alone() {
        let content = &"x".repeat(REQUEST_BYTES);
        let large = Action {
            id: "a",
            deleted: false,
            content,
        };
        assert_eq!(request(&[large; 2], 1).1, 1);
    }
}
