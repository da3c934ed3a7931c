use schemars::JsonSchema;
use serde::Deserialize;

use crate::config::{Node, Problem};
use crate::sink::encoding::{Encoding, Envelope, JsonValues};
use crate::sink::protocol::events::Ops;
use crate::sink::{AnyOptions, Preset, SinkOptions, TargetQuestion, endpoint};

pub const PRESET: Preset = Preset {
    name: "sqs",
    label: "An Amazon SQS queue",
    target: TargetQuestion::Url("The queue's URL:"),
    // Flat rows of several entities in one queue could not be told apart.
    keys: &[("queue_url", "{target}"), ("envelope", "debezium")],
    secret_name: |_| Some("SQS_SINK"),
    secret_example: r#"{"type":"sqs","accessKey":"ID","secretAccessKey":"KEY","region":"REGION"}"#,
};

#[derive(Debug, Clone, PartialEq, Deserialize, JsonSchema)]
pub struct SqsOptions {
    /// The queue, which must exist. One whose name ends in `.fifo` keeps each key's order.
    #[serde(alias = "url")]
    #[schemars(extend("writeOnly" = true))]
    pub queue_url: String,
    /// Only these events are sent. The default is all.
    #[serde(default)]
    pub ops: Ops,
    envelope: Option<Envelope>,
    json_values: Option<JsonValues>,
    /// No effect: an outage is retried, and a message that is refused stops the sink.
    fail_on_error: Option<bool>,
}

impl SqsOptions {
    pub fn encoding(&self) -> Encoding {
        Encoding::new(self.envelope, self.json_values)
    }

    pub fn is_fifo(&self) -> bool {
        self.queue_url.ends_with(".fifo")
    }
}

impl SinkOptions for SqsOptions {
    fn check(&mut self, node: &Node) -> Result<(), Problem> {
        self.queue_url = self.queue_url.trim().trim_end_matches('/').into();
        let names_a_queue = endpoint::web_url(&self.queue_url).is_some_and(|url| {
            url.path().len() > 1 && url.query().is_none() && !url.authority().contains('@')
        });
        if !names_a_queue {
            return node.refuse(
                "queue_url",
                "`queue_url` is not the URL of a queue",
                "write it as https://sqs.REGION.amazonaws.com/ACCOUNT/QUEUE",
            );
        }
        self.ops.check(node)
    }

    fn fingerprint(&self) -> String {
        self.encoding().fingerprint()
    }

    fn shares_destination(&self, _other: &AnyOptions) -> bool {
        false
    }
}
