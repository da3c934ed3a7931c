//! Records whose key is text and whose value is JSON.

use serde::Deserialize;
use serde_json::value::RawValue;

use super::options::KafkaOptions;
use crate::model::{Block, Change, Result, Row, Shape};
use crate::sink::Feed;
use crate::sink::encoding::Envelope;
use crate::sink::json::JsonEncoder;
use crate::sink::protocol::events::read_back::RecordFormat;

pub struct JsonFormat {
    shape: Shape,
    key: Vec<usize>,
    partitions: u32,
    envelope: Envelope,
    tombstones: bool,
    encoder: JsonEncoder,
}

impl JsonFormat {
    /// `widened` adds `_gs_gid` to a bare key.
    pub fn new(feed: &Feed, widened: bool, partitions: i32) -> Result<Self> {
        let options: &KafkaOptions = feed.options.get()?;
        Ok(Self {
            shape: feed.shape.clone(),
            key: feed.shape.key_when(widened || feed.shared),
            partitions: partitions.max(1).cast_unsigned(),
            envelope: options.encoding().envelope,
            tombstones: options.upsert_mode(),
            encoder: JsonEncoder::new(feed, options.encoding(), !options.upsert_mode()),
        })
    }
}

impl RecordFormat for JsonFormat {
    fn key(&self, row: &Row) -> Result<String> {
        row.key_text(&self.shape, &self.key)
    }

    /// The Java client's choice.
    fn partition(&self, key: &[u8]) -> i32 {
        let hash = murmur2::murmur2(key, murmur2::KAFKA_SEED) & 0x7fff_ffff;
        (hash % self.partitions).cast_signed()
    }

    fn has_tombstones(&self) -> bool {
        self.tombstones
    }

    fn write_value(&self, change: &Change, event_id: &str, out: &mut Vec<u8>) -> Result<()> {
        self.encoder.encode_with_id(change, event_id, out)
    }

    fn write_removal(&self, row: &[u8], block: Block, event_id: &str, out: &mut Vec<u8>) {
        let now = chrono::Utc::now().timestamp_millis();
        self.encoder.encode_removal(row, block, event_id, now, out);
    }

    fn flat_row(&self, row: &Row) -> Result<Vec<u8>> {
        let mut json = Vec::new();
        self.encoder.encode_row(row, &mut json).map(|()| json)
    }

    fn flat_row_in(&self, value: &[u8]) -> (Vec<u8>, bool) {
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
        let is_current = self.envelope == Envelope::Row && bare.is_none() == self.tombstones;
        (
            bare.map_or(value.into(), |bare| [bare, b"}"].concat()),
            is_current,
        )
    }
}
