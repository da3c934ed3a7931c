//! The forms of an event that only webhooks have.

use serde::de::IgnoredAny;
use serde_json::{Value, json};

use super::options::WebhookOptions;
use crate::model::{Change, Error, Op, Result, Scalar, Type, digest, printable};
use crate::sink::Feed;
use crate::sink::endpoint::open_payload;
use crate::sink::json::{JsonEncoder, add_member};
use crate::sink::protocol::events::EventFormat;

pub fn format(options: &WebhookOptions, feed: &Feed) -> Result<Box<dyn EventFormat>> {
    if let Some(name) = &options.body_column {
        return Ok(Box::new(BodyColumn::new(feed, name)?));
    }
    let rows = JsonEncoder::new(feed, options.encoding(), true);
    Ok(if options.is_goldsky_webhook() {
        Box::new(GoldskyWebhook::new(feed, rows))
    } else if options.has_metadata() {
        Box::new(WithMetadata(rows))
    } else {
        Box::new(rows)
    })
}

/// `payload_version: 1`.
struct WithMetadata(JsonEncoder);

impl EventFormat for WithMetadata {
    fn write(&self, change: &Change, id: &str, out: &mut Vec<u8>) -> Result<()> {
        open_payload(change.op.goldsky_letter(), out);
        self.0.write(change, id, out).map(|()| out.push(b'}'))
    }

    fn write_marker(
        &self,
        delete: &Change,
        id: &str,
        end: &Value,
        out: &mut Vec<u8>,
    ) -> Result<()> {
        open_payload(delete.op.goldsky_letter(), out);
        let written = self.0.write_marker(delete, id, end, out);
        written.map(|()| out.push(b'}'))
    }
}

/// What Goldsky's subgraph webhooks send.
struct GoldskyWebhook {
    rows: JsonEncoder,
    /// The members that all of the feed's events have, as an object.
    shared: String,
}

impl GoldskyWebhook {
    fn new(feed: &Feed, rows: JsonEncoder) -> Self {
        let shared = json!({
            "data_source": format!("{}/{}", feed.subgraph, feed.deployment.hash),
            "entity": feed.entity,
            "webhook_name": feed.sink,
            "webhook_id": format!("webhook_{}", digest([&feed.sink], 24)),
            // Retries never end, and each has the first try's body.
            "delivery_info": {"max_retries": i32::MAX, "current_retry": 0},
        });
        let shared = shared.to_string();
        Self { rows, shared }
    }
}

impl EventFormat for GoldskyWebhook {
    fn write(&self, change: &Change, id: &str, out: &mut Vec<u8>) -> Result<()> {
        let op = match change.op {
            Op::Read | Op::Create => "INSERT",
            Op::Update => "UPDATE",
            Op::Delete => "DELETE",
        };
        out.extend_from_slice(self.shared.as_bytes());
        add_member(out, "id", id);
        add_member(out, "op", op);
        out.pop();
        let openings = [r#","data":{"old":"#, r#","new":"#];
        self.rows.encode_sides(change, openings, out)?;
        out.extend_from_slice(b"}}");
        Ok(())
    }
}

/// `body_column`.
struct BodyColumn {
    index: usize,
    name: String,
}

impl BodyColumn {
    const REMEDY: &str = "build it in a transform, as with JSON_OBJECT('text' VALUE …)";

    fn new(feed: &Feed, name: &str) -> Result<Self> {
        let (index, name) = (feed.column(name, "body_column")?, printable(name));
        let ty = feed.shape.columns[index].ty;
        if ty != Type::of(Scalar::Text) {
            let cause = format!("the `body_column` `{name}` is {ty}, not text that holds JSON");
            return Err(Error::definite(cause).remedy(Self::REMEDY));
        }
        Ok(Self { index, name })
    }
}

impl EventFormat for BodyColumn {
    fn write(&self, change: &Change, _id: &str, out: &mut Vec<u8>) -> Result<()> {
        let (fault, remedy) = match change.row.field(self.index) {
            Some(body) if serde_json::from_slice::<IgnoredAny>(body).is_ok() => {
                out.extend_from_slice(body);
                return Ok(());
            }
            Some(_) => ("not JSON", Self::REMEDY),
            None => ("NULL", "leave such rows out with WHERE, or use COALESCE"),
        };
        let cause = format!("the `body_column` `{}` is {fault}", self.name);
        Err(Error::definite(cause).remedy(remedy))
    }

    /// The body is the user's, and has no room for one.
    fn write_marker(&self, _: &Change, _: &str, _: &Value, _: &mut Vec<u8>) -> Result<()> {
        Ok(())
    }
}
