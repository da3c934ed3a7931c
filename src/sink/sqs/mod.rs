//! The `sqs` sink: each change as one message in an Amazon SQS queue, standard or FIFO.

mod client;
mod login;
mod message;
mod options;

use std::collections::HashSet;
use std::time::{Duration, Instant};

use async_trait::async_trait;
use futures_util::future::join_all;
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};
use serde_json::json;

use self::client::{Client, Failure};
use self::login::Login;
use self::message::Message;
use self::options::SqsOptions;
use super::json::JsonEncoder;
use super::protocol::events::{self, Event, EventFormat, Limits, Ops, SendError, Transport};
use super::{Context, Destination, Feed, OptionsFormat, SecretKey, Sink, SinkType, endpoint};
use crate::model::{Error, Result, printable};
use crate::retry::Backoff;

/// Twenty full requests at once, since each takes a round trip for only ten messages.
const LIMITS: Limits = Limits {
    events: 200,
    bytes: 2_000_000,
};

/// SQS fails a message now and then, so among so many one nearly always would. They are retried
/// until none has been stored for this long.
const RETRY_TIME: Duration = Duration::from_secs(1);

pub static TYPE: SinkType = SinkType {
    name: "sqs",
    options: OptionsFormat::of::<SqsOptions>(),
    secret: SecretKey::Optional("The `sqs` secret. Without it, the AWS_* variables are used."),
    presets: &[options::PRESET],
    capabilities: |_| LIMITS.capabilities(),
    connect: |destination, context| Box::pin(async { connect(destination, context) }),
};

struct Queue {
    options: SqsOptions,
    client: Client,
    /// The events of an unfinished `send` that the queue has, and that its retry leaves out.
    stored: HashSet<String>,
}

#[derive(Serialize)]
#[serde(rename_all = "PascalCase")]
struct Batch<'a> {
    queue_url: &'a str,
    entries: &'a [Message<'a>],
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct BatchReply {
    successful: Option<Vec<Outcome>>,
    failed: Option<Vec<Outcome>>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Outcome {
    id: String,
    sender_fault: bool,
    code: String,
}

fn connect(destination: &Destination, context: &Context) -> Result<Box<dyn Sink>> {
    let options = destination.options::<SqsOptions>()?;
    let url = endpoint::url(Some(&options.queue_url), None, &context.secrets)?;
    let login = Login::new(destination.secret.as_ref(), &url)?;
    let queue = Queue {
        options: options.clone(),
        client: Client::new(url, login)?,
        stored: HashSet::new(),
    };
    let key = format!("sqs {}", destination.name);
    Ok(events::over(context, &key, queue))
}

impl Queue {
    /// What became of each event.
    async fn request(&self, events: &[&Event<'_>]) -> Result<Vec<Result<()>>> {
        let is_fifo = self.options.is_fifo();
        let places = events.iter().enumerate();
        let messages = Vec::from_iter(places.map(|(n, event)| Message::new(n, event, is_fifo)));
        let batch = Batch {
            queue_url: &self.options.queue_url,
            entries: &messages,
        };
        let reply: BatchReply = match self.client.call("AmazonSQS.SendMessageBatch", &batch).await {
            Ok(reply) => reply,
            Err(Failure::Content(error)) => {
                let largest = events.iter().max_by_key(|event| event.json.len());
                return Err(largest.map_or(error.clone(), |event| refused(event, error)));
            }
            Err(Failure::Denied(error) | Failure::Other(error)) => return Err(error),
        };
        let outcome = |(event, message): (&&Event<'_>, &Message<'_>)| {
            let is_its = |outcome: &&Outcome| outcome.id == message.id;
            if reply.successful.iter().flatten().any(|ok| is_its(&ok)) {
                return Ok(());
            }
            let failure = reply.failed.iter().flatten().find(is_its);
            let code = failure.map_or("no answer", |failure| &failure.code);
            let cause = format!("SQS did not take a message: {:.64}", printable(code));
            match failure.is_some_and(|failure| failure.sender_fault) && !code.contains("Throttl") {
                true => Err(refused(event, Error::definite(cause))),
                false => Err(Error::transient(cause)),
            }
        };
        Ok(events.iter().zip(&messages).map(outcome).collect())
    }
}

fn refused(event: &Event<'_>, error: Error) -> Error {
    event.blame(error).remedy(format!(
        "the message has {} bytes: raise the queue's MaximumMessageSize, or select fewer columns in a transform",
        event.json.len()
    ))
}

#[async_trait]
impl Transport for Queue {
    fn format(&self, feed: &Feed) -> Result<Box<dyn EventFormat>> {
        let encoding = self.options.encoding();
        Ok(Box::new(JsonEncoder::new(feed, encoding, true)))
    }

    fn ops(&self, _feed: &Feed) -> Result<Ops> {
        Ok(self.options.ops.clone())
    }

    fn limits(&self) -> Limits {
        LIMITS
    }

    /// Credentials that may only send are enough, so a denial here proves nothing.
    async fn check(&mut self) -> Result<()> {
        let input = json!({"QueueUrl": self.options.queue_url, "AttributeNames": ["QueueArn"]});
        match self
            .client
            .call("AmazonSQS.GetQueueAttributes", &input)
            .await
        {
            Ok(IgnoredAny) | Err(Failure::Denied(_)) => Ok(()),
            Err(Failure::Content(error) | Failure::Other(error)) => Err(error),
        }
    }

    async fn send(&mut self, events: &[Event<'_>]) -> Result<(), SendError> {
        let (mut progressed, mut backoff) = (Instant::now(), Backoff::default());
        loop {
            let unsent = events.iter().filter(|e| !self.stored.contains(&e.id));
            let requests = message::requests(unsent, self.options.is_fifo());
            if requests.is_empty() {
                self.stored.clear();
                return Ok(());
            }
            let calls = Vec::from_iter(requests.iter().map(|request| self.request(request)));
            let (replies, mut errors) = (join_all(calls).await, Vec::new());
            for (request, reply) in requests.iter().zip(replies) {
                let outcomes = reply.unwrap_or_else(|error| vec![Err(error)]);
                for (event, outcome) in request.iter().zip(outcomes) {
                    match outcome {
                        Ok(()) => {
                            self.stored.insert(event.id.clone());
                            progressed = Instant::now();
                        }
                        Err(error) => errors.push(error),
                    }
                }
            }
            match errors.into_iter().min_by_key(Error::is_transient) {
                None => backoff = Backoff::default(),
                Some(error) if error.is_transient() && progressed.elapsed() < RETRY_TIME => {
                    tokio::time::sleep(backoff.after(&error)).await;
                }
                Some(error) => return Err(error.into()),
            }
        }
    }
}
