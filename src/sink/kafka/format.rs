//! Records whose key is text and whose value is JSON or Avro. Either can be read back, since an edit
//! may have changed the format.

use std::cell::RefCell;
use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::rc::Rc;

use serde::Deserialize;
use serde_json::value::RawValue;

use super::avro::{self, Decoder, Registry};
use super::options::KafkaOptions;
use crate::model::{Block, Change, Error, Result, Row};
use crate::sink::Feed;
use crate::sink::encoding::Envelope;
use crate::sink::json::JsonEncoder;
use crate::sink::protocol::events::read_back::{NO_ROW, RecordFormat};

pub struct Format {
    feed: Feed,
    key: Vec<usize>,
    partitions: i32,
    envelope: Envelope,
    tombstones: bool,
    encoder: JsonEncoder,
    avro: Option<avro::Encoder>,
    registry: Rc<Registry>,
    /// By schema id: how to read such records, if at all, and whether the schema is the present one.
    decoders: RefCell<HashMap<u32, Option<(Decoder, bool)>>>,
}

/// `None` if the feed's values are JSON.
pub fn avro_encoder(feed: &Feed) -> Result<Option<avro::Encoder>> {
    let options: &KafkaOptions = feed.options.get()?;
    let encoder = || avro::Encoder::new(feed, !options.upsert_mode());
    options.is_avro().then(encoder).transpose()
}

impl Format {
    /// `widened` adds `_gs_gid` to a bare key.
    pub fn new(
        feed: &Feed,
        widened: bool,
        partitions: i32,
        registry: Rc<Registry>,
    ) -> Result<Self> {
        let options: &KafkaOptions = feed.options.get()?;
        let mut avro = avro_encoder(feed)?;
        if let Some(avro) = &mut avro {
            avro.id = registry.id(&feed.target, &avro.schema);
        }
        Ok(Self {
            feed: feed.clone(),
            key: feed.shape.key_when(widened || feed.shared),
            partitions,
            envelope: options.encoding().envelope,
            tombstones: options.upsert_mode(),
            encoder: JsonEncoder::new(feed, options.encoding(), !options.upsert_mode()),
            avro,
            registry,
            decoders: RefCell::default(),
        })
    }

    fn row_in_avro(&self, id: u32, record: &[u8]) -> Result<(Vec<u8>, bool)> {
        let mut decoders = self.decoders.borrow_mut();
        let decoder = match decoders.entry(id) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => new.insert(self.decoder(id)?),
        };
        let row = decoder
            .as_ref()
            .and_then(|(decoder, is_current)| Some((decoder.flat_row(record)?, *is_current)));
        match row {
            Some(row) => Ok(row),
            // A reload would remove it, although it may be a version that the source has pruned.
            None if self.feed.history => Err(Error::definite(format!(
                "the history has Avro records that graphtap cannot read, with schema {id}"
            ))
            .remedy(
                "name the registry that has graphtap's schemas in the secret, or use a new topic",
            )),
            None => Ok((NO_ROW.into(), false)),
        }
    }

    fn decoder(&self, id: u32) -> Result<Option<(Decoder, bool)>> {
        let schema = self.registry.is_given().then(|| self.registry.schema(id));
        Ok(schema.transpose()?.flatten().map(|schema| {
            let is_current = self.avro.as_ref().is_some_and(|own| own.schema == schema);
            (Decoder::new(&schema, &self.feed), is_current)
        }))
    }
}

/// The Java client's choice.
pub fn partition_of(key: &[u8], partitions: i32) -> i32 {
    let hash = murmur2::murmur2(key, murmur2::KAFKA_SEED) & 0x7fff_ffff;
    hash.cast_signed() % partitions.max(1)
}

/// The flat row in a JSON value, the value's envelope, and whether it had `_gs_op`.
pub fn row_in_json(value: &[u8]) -> (Vec<u8>, Envelope, bool) {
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
        return (after.get().into(), Envelope::Debezium, false);
    }
    let endings = [br#","_gs_op":"i"}"#, br#","_gs_op":"u"}"#];
    let bare = endings.iter().find_map(|end| value.strip_suffix(*end));
    let row = bare.map_or(value.into(), |bare| [bare, b"}"].concat());
    (row, Envelope::Row, bare.is_some())
}

impl RecordFormat for Format {
    fn key(&self, row: &Row) -> Result<String> {
        row.key_text(&self.feed.shape, &self.key)
    }

    fn partition(&self, key: &[u8]) -> i32 {
        partition_of(key, self.partitions)
    }

    fn has_tombstones(&self) -> bool {
        self.tombstones
    }

    fn write_value(&self, change: &Change, event_id: &str, out: &mut Vec<u8>) -> Result<()> {
        match &self.avro {
            Some(avro) => avro.encode(change, out),
            None => self.encoder.encode_with_id(change, event_id, out),
        }
    }

    fn write_removal(
        &self,
        row: &[u8],
        block: Block,
        event_id: &str,
        out: &mut Vec<u8>,
    ) -> Result<()> {
        if let Some(avro) = &self.avro {
            return avro.encode_removal(row, out);
        }
        let now = chrono::Utc::now().timestamp_millis();
        self.encoder.encode_removal(row, block, event_id, now, out);
        Ok(())
    }

    fn flat_row(&self, row: &Row) -> Result<Vec<u8>> {
        let mut json = Vec::new();
        self.encoder.encode_row(row, &mut json).map(|()| json)
    }

    fn flat_row_in(&self, value: &[u8]) -> Result<(Vec<u8>, bool)> {
        if let Some((id, record)) = avro::unframe(value) {
            return self.row_in_avro(id, record);
        }
        let (row, envelope, has_op) = row_in_json(value);
        let is_current = self.avro.is_none()
            && envelope == self.envelope
            && (envelope == Envelope::Debezium || has_op != self.tombstones);
        Ok((row, is_current))
    }
}
