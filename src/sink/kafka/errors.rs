//! Sorts librdkafka's errors into transient and definite ones, by their codes.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use rdkafka::ClientContext;
use rdkafka::config::RDKafkaLogLevel;
use rdkafka::consumer::ConsumerContext;
use rdkafka::error::{KafkaError, RDKafkaErrorCode as Code};
use tokio_util::sync::CancellationToken;

use crate::model::{Error, Result, printable};

/// How long the brokers may make no progress before the sink reports them as away.
pub const TIMEOUT: Duration = Duration::from_secs(15);
/// The longest wait between two calls of [`BackgroundErrors::check`].
pub const POLL: Duration = Duration::from_millis(250);

pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn classify(error: KafkaError) -> Error {
    match error {
        // The error's own text has the value, which may be a password.
        KafkaError::ClientConfig(_, why, name, _) => {
            Error::invalid(printable(&format!("the property `{name}`: {why}")))
                .remedy("librdkafka's CONFIGURATION.md lists the properties")
        }
        KafkaError::ClientCreation(why) => Error::definite(printable(&why))
            .remedy("check the Kafka secret and the sink's `properties`"),
        KafkaError::Nul(_) => Error::invalid("a Kafka setting has a NUL character"),
        KafkaError::Transaction(error) => classify_code(error.code(), &error.string()),
        _ => classify_code(
            error.rdkafka_error_code().unwrap_or(Code::Unknown),
            &error.to_string(),
        ),
    }
}

/// Definite are the codes that Kafka's protocol lists as not retriable, that our requests can get,
/// and that a new client would get again.
pub fn classify_code(code: Code, reason: &str) -> Error {
    let reason = printable(reason);
    let remedy = match code {
        Code::TopicAuthorizationFailed | Code::ClusterAuthorizationFailed => {
            "allow the Kafka user to Create, Read and Write the topic (docs/kafka.md lists the ACLs)"
        }
        Code::TransactionalIdAuthorizationFailed => {
            "allow the Kafka user to Write the transactional id (docs/kafka.md lists the ACLs)"
        }
        Code::GroupAuthorizationFailed => {
            "allow the Kafka user to Read the group graphtap.topics (docs/kafka.md lists the ACLs)"
        }
        Code::SaslAuthenticationFailed
        | Code::UnsupportedSASLMechanism
        | Code::IllegalSASLState => CHECK_LOGIN,
        Code::InvalidGroupId | Code::UnknownMemberId | Code::IllegalGeneration => {
            "set the property `group.id` to a group that no consumer uses"
        }
        Code::OffsetMetadataTooLarge | Code::InvalidCommitOffsetSize => {
            "raise the broker's `offset.metadata.max.bytes` to 128 or more"
        }
        Code::InvalidTransactionTimeout => {
            "set the property `transaction.timeout.ms` to at most the broker's `transaction.max.timeout.ms`"
        }
        Code::InvalidReplicationFactor => {
            "set `topic_replication_factor` to at most the number of brokers, or create the topic yourself"
        }
        Code::InvalidTopic
        | Code::InvalidPartitions
        | Code::InvalidConfig
        | Code::PolicyViolation => {
            "change the topic's name or `topic_partitions`, or create it yourself"
        }
        Code::UnsupportedFeature
        | Code::UnsupportedVersion
        | Code::UnsupportedForMessageFormat
        | Code::InvalidRequiredAcks
        | Code::InvalidRequest => "use a broker that has transactions, such as Kafka 2.5 or later",
        Code::InvalidTimestamp => {
            "set this machine's clock, or the topic's `message.timestamp.type` to LogAppendTime"
        }
        Code::InvalidRecord | Code::UnsupportedCompressionType => {
            "check what the topic's configuration demands of records"
        }
        Code::Fenced | Code::ProducerFenced | Code::InvalidProducerEpoch => {
            return Error::transient(format!(
                "a newer instance of this pipeline has taken over, another pipeline began on the topic at the same moment, or a transaction outlasted `transaction.timeout.ms`: {reason}"
            ));
        }
        _ => return Error::transient(reason),
    };
    Error::definite(reason).remedy(remedy)
}

const CHECK_LOGIN: &str = "check the user, password and SASL mechanism in the Kafka secret";
const CHECK_TLS: &str = "check the broker's host name and port, and give its certificate's authority as the property `ssl.ca.location`";

/// Collects what librdkafka reports in the background. A call that waits for a broker only times
/// out; the reason, such as a wrong password, arrives here.
#[derive(Clone, Default)]
pub struct BackgroundErrors {
    pub closed: CancellationToken,
    pub seen: Arc<Mutex<Seen>>,
}

#[derive(Default)]
pub struct Seen {
    last: Option<Error>,
    /// Every broker is unreachable.
    pub all_down: bool,
    /// librdkafka has one code for a refused login and for a connection that broke during it, so
    /// this is definite only if it happens to new clients again.
    pub failed_login: Option<Error>,
}

impl BackgroundErrors {
    /// Fails if there is no point in waiting any longer.
    pub fn check(&self) -> Result<()> {
        if self.closed.is_cancelled() {
            return Err(Error::transient("the sink was closed"));
        }
        let last = lock(&self.seen).last.clone();
        last.filter(|error| !error.is_transient())
            .map_or(Ok(()), Err)
    }

    /// An error for `what`, with the last thing that went wrong.
    pub fn explain(&self, what: &str) -> Error {
        let last = lock(&self.seen).last.clone();
        last.map_or_else(|| Error::transient(what), |error| error.at(what))
    }
}

impl ClientContext for BackgroundErrors {
    fn log(&self, _level: RDKafkaLogLevel, facility: &str, message: &str) {
        tracing::debug!("librdkafka: {facility}: {}", printable(message));
    }

    fn error(&self, error: KafkaError, reason: &str) {
        let mut seen = lock(&self.seen);
        let refusal = |remedy| Some(Error::definite(printable(reason)).remedy(remedy));
        let code = error.rdkafka_error_code().unwrap_or(Code::PartitionEOF);
        match code {
            Code::AllBrokersDown => return seen.all_down = true,
            Code::PartitionEOF => return,
            Code::Authentication => seen.failed_login = refusal(CHECK_LOGIN),
            Code::SSL => seen.failed_login = refusal(CHECK_TLS),
            _ => {}
        }
        if seen.last.as_ref().is_none_or(Error::is_transient) {
            seen.last = Some(classify_code(code, reason));
        }
    }
}

impl ConsumerContext for BackgroundErrors {}
