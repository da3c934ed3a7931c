//! Events as messages, and which of them may be in flight together.

use std::borrow::Cow;
use std::collections::HashSet;

use serde::Serialize;

use crate::sink::batches::batches;
use crate::sink::protocol::events::Event;

const MESSAGES_PER_REQUEST: usize = 10;
/// The least that any SQS takes. A larger message is sent alone.
const BYTES_PER_REQUEST: usize = 256 << 10;
/// SQS counts the attributes too.
const ATTRIBUTE_BYTES: usize = 256;

/// An entry of `SendMessageBatch`.
#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
pub struct Message<'a> {
    /// Its place in the request.
    pub id: String,
    message_body: Cow<'a, str>,
    message_attributes: Attributes<'a>,
    #[serde(skip_serializing_if = "Option::is_none")]
    message_group_id: Option<Cow<'a, str>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    message_deduplication_id: Option<&'a str>,
}

#[derive(Serialize)]
struct Attributes<'a> {
    #[serde(rename = "graphtap.event_id")]
    event_id: Attribute<&'a str>,
    #[serde(rename = "graphtap.version")]
    version: Attribute<String>,
}

#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
struct Attribute<T> {
    data_type: &'static str,
    string_value: T,
}

impl<'a> Message<'a> {
    pub fn new(place: usize, event: &'a Event<'_>, is_fifo: bool) -> Self {
        Self {
            id: place.to_string(),
            message_body: body(&event.json),
            message_attributes: Attributes {
                event_id: text(&*event.id),
                version: text(format!("{:032x}", event.change.id.version())),
            },
            message_group_id: is_fifo.then(|| String::from_utf8_lossy(group(event))),
            message_deduplication_id: is_fifo.then_some(&event.id),
        }
    }
}

fn text<T>(string_value: T) -> Attribute<T> {
    Attribute {
        data_type: "String",
        string_value,
    }
}

/// SQS takes only XML's characters, and JSON has escaped all others but these two.
fn body(json: &[u8]) -> Cow<'_, str> {
    let json = String::from_utf8_lossy(json);
    if !json.contains(['\u{fffe}', '\u{ffff}']) {
        return json;
    }
    let json = json.replace('\u{fffe}', "\\ufffe");
    json.replace('\u{ffff}', "\\uffff").into()
}

fn group<'a>(event: &Event<'a>) -> &'a [u8] {
    let gid = event.change.row.field(event.feed.shape.gid());
    gid.unwrap_or_default()
}

/// The requests that may be made at once. For a FIFO queue they hold only the first event of each
/// key: one message of a request can fail while the next is stored, and its retry would come late.
pub fn requests<'a, 'e>(
    unsent: impl Iterator<Item = &'a Event<'e>>,
    is_fifo: bool,
) -> Vec<Vec<&'a Event<'e>>> {
    let mut groups = HashSet::new();
    let ready = unsent.filter(|event| !is_fifo || groups.insert(group(event)));
    batches(ready, MESSAGES_PER_REQUEST, BYTES_PER_REQUEST, |event| {
        event.json.len() + ATTRIBUTE_BYTES
    })
}
