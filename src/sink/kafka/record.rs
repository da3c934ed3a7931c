//! What a change looks like as a Kafka record, and what a record read back says.

use std::collections::BTreeMap;
use std::sync::Arc;

use rdkafka::Message;
use rdkafka::message::{BorrowedMessage, Header, Headers, OwnedHeaders};
use serde::Deserialize;
use serde_json::value::RawValue;

use super::options::KafkaOptions;
use crate::model::{Block, Cause, Change, FeedId, Op, Result, Row};
use crate::sink::Feed;
use crate::sink::encoding::Envelope;
use crate::sink::json::JsonEncoder;

const EVENT_ID: &str = "graphtap.event_id";
pub const CAUSE: &str = "graphtap.cause";
pub const BLOCK: &str = "graphtap.block";
const OP: &str = "graphtap.op";
const HEADERS: [&str; 5] = [EVENT_ID, OP, CAUSE, BLOCK, "graphtap.deployment"];

pub fn options(feed: &Feed) -> Result<&KafkaOptions> {
    feed.options.get()
}

/// One record. Its buffers are reused for the next.
#[derive(Default)]
pub struct Record {
    pub key: String,
    /// Empty for a tombstone.
    pub value: Vec<u8>,
    event_id: String,
}

/// How one feed's changes become records.
pub struct Format {
    pub feed: Arc<Feed>,
    key: Vec<usize>,
    envelope: Envelope,
    pub tombstones: bool,
    encoder: JsonEncoder,
}

impl Format {
    /// `shared` says whether other pipelines write to the topic too.
    pub fn new(feed: &Arc<Feed>, shared: bool) -> Result<Self> {
        let options = options(feed)?;
        Ok(Self {
            feed: feed.clone(),
            key: feed.shape.key_when(feed.shared || shared),
            envelope: options.encoding().envelope,
            tombstones: options.upsert_mode(),
            encoder: JsonEncoder::new(feed, options.encoding(), !options.upsert_mode()),
        })
    }

    pub fn topic(&self) -> &str {
        &self.feed.target
    }

    pub fn is_widened(&self) -> bool {
        self.key != self.feed.shape.key
    }

    pub fn key(&self, row: &Row) -> Result<String> {
        row.key_text(&self.feed.shape, &self.key)
    }

    /// What [`row_in`](Self::row_in) finds in the record of this row.
    pub fn row(&self, row: &Row) -> Result<Vec<u8>> {
        let mut json = Vec::new();
        self.encoder.encode_row(row, &mut json)?;
        Ok(json)
    }

    pub fn encode(&self, change: &Change, record: &mut Record) -> Result<OwnedHeaders> {
        record.key = self.key(&change.row)?;
        record.event_id.clear();
        change.write_event_id(&self.feed.id, &mut record.event_id);
        record.value.clear();
        if !(self.tombstones && change.op == Op::Delete) {
            let (id, value) = (&record.event_id, &mut record.value);
            self.encoder
                .encode_with_id(change, id, value)
                .map_err(|error| error.at(format!("{} {:?}", self.feed.entity, record.key)))?;
        }
        Ok(self.headers(
            &record.event_id,
            change.op,
            change.id.cause,
            change.id.block,
        ))
    }

    /// Encodes the delete of a key that a load did not find. `last` is its row in the topic.
    pub fn encode_removal(
        &self,
        event_id: &str,
        block: Block,
        last: &[u8],
        record: &mut Record,
    ) -> OwnedHeaders {
        record.value.clear();
        if !self.tombstones {
            let now = chrono::Utc::now().timestamp_millis();
            self.encoder
                .encode_removal(last, block, event_id, now, &mut record.value);
        }
        self.headers(event_id, Op::Delete, Cause::Load, block)
    }

    fn headers(&self, event_id: &str, op: Op, cause: Cause, block: Block) -> OwnedHeaders {
        let mut digits = itoa::Buffer::new();
        let deployment = &self.feed.deployment.hash;
        headers(
            [
                event_id,
                op.letter(),
                cause.name(),
                digits.format(block),
                deployment,
            ]
            .map(str::as_bytes),
        )
    }

    /// The value of a text column in a flat row.
    pub fn text_in(&self, row: &[u8], column: usize) -> Option<String> {
        let name = &self.feed.shape.columns.get(column)?.name;
        serde_json::from_str(members(row).get(name)?.get()).ok()
    }

    /// The flat row in a record's value, and whether the value is in today's format.
    pub fn row_in(&self, value: &[u8]) -> (Vec<u8>, bool) {
        #[derive(Deserialize)]
        struct Debezium<'a> {
            #[serde(borrow)]
            after: &'a RawValue,
            #[serde(rename = "ts_ms")]
            _time: i64,
        }
        if value.starts_with(br#"{"before":"#)
            && let Ok(Debezium { after, .. }) = serde_json::from_slice(value)
        {
            return (after.get().into(), self.envelope == Envelope::Debezium);
        }
        let endings = [br#","_gs_op":"i"}"#, br#","_gs_op":"u"}"#];
        let bare = endings.iter().find_map(|end| value.strip_suffix(*end));
        let current = self.envelope == Envelope::Row && bare.is_none() == self.tombstones;
        (
            bare.map_or(value.into(), |bare| [bare, b"}"].concat()),
            current,
        )
    }
}

pub fn members(row: &[u8]) -> BTreeMap<String, &RawValue> {
    serde_json::from_slice(row).unwrap_or_default()
}

/// Gives graphtap's headers these values.
pub fn headers<'a>(values: impl IntoIterator<Item = &'a [u8]>) -> OwnedHeaders {
    let empty = OwnedHeaders::new_with_capacity(HEADERS.len());
    HEADERS
        .into_iter()
        .zip(values)
        .fold(empty, |headers, (key, value)| {
            let value = Some(value);
            headers.insert(Header { key, value })
        })
}

pub fn header<'a>(message: &'a BorrowedMessage<'_>, name: &str) -> Option<&'a str> {
    let header = message
        .headers()?
        .iter()
        .find(|header| header.key == name)?;
    std::str::from_utf8(header.value?).ok()
}

pub fn event_id<'a>(message: &'a BorrowedMessage<'_>) -> Option<&'a str> {
    header(message, EVENT_ID)
}

/// The feed that wrote a record; `None` if graphtap did not.
pub fn feeder<'a>(message: &'a BorrowedMessage<'_>) -> Option<&'a str> {
    event_id(message)?.get(..FeedId::LENGTH)
}

/// The value, unless the record removes its key.
pub fn live_value<'a>(message: &'a BorrowedMessage<'_>) -> Option<&'a [u8]> {
    let removes = header(message, OP) == Some(Op::Delete.letter());
    message.payload().filter(|_| !removes)
}
