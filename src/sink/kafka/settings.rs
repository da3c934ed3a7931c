//! A destination's secret and `properties`, as librdkafka's configuration.

use std::collections::BTreeMap;

use rdkafka::ClientConfig;

use super::avro::Address;
use super::options::KafkaOptions;
use super::secret::{self, PROTOCOL};
use crate::model::{Error, Result, printable};
use crate::sink::{Context, Destination};

const COMMON: &[(&str, &str)] = &[
    ("client.id", "graphtap"),
    ("socket.keepalive.enable", "true"),
    ("socket.nagle.disable", "true"),
    // Half of this also separates a new client's first connections.
    ("reconnect.backoff.ms", "20"),
    ("reconnect.backoff.max.ms", "1000"),
    ("enable.metrics.push", "false"),
];

const PRODUCER: &[(&str, &str)] = &[
    ("compression.codec", "lz4"),
    // A commit cuts this short. Once it has passed, librdkafka's thread spins until the broker has
    // answered the partition's last request.
    ("queue.buffering.max.ms", "1000"),
    ("batch.size", "524288"),
    // The largest record. The broker's own limit, usually far lower, applies after compression.
    ("message.max.bytes", "67108864"),
    ("transaction.timeout.ms", "120000"),
];

/// These bound a scan's memory, and the wait at a partition's end.
const CONSUMER: &[(&str, &str)] = &[
    ("group.id", "graphtap.topics"),
    ("session.timeout.ms", "10000"),
    ("fetch.max.bytes", "1048576"),
    ("max.partition.fetch.bytes", "262144"),
    ("queued.max.messages.kbytes", "2048"),
    ("queued.min.messages", "10000"),
    ("fetch.queue.backoff.ms", "2"),
    ("fetch.wait.max.ms", "5"),
    ("fetch.error.backoff.ms", "50"),
];

/// The properties of librdkafka's CONFIGURATION.md that exactness rests on: the value that is set,
/// then others that mean the same. With none, the property must be absent.
const FIXED: &[(&str, &[&str])] = &[
    ("enable.idempotence", &["true"]),
    ("request.required.acks", &["all", "-1"]),
    ("delivery.report.only.error", &["false"]),
    // Each key has one partition, which is the one that the Java client picks.
    ("partitioner", &["murmur2_random", "murmur2"]),
    ("queuing.strategy", &[]),
    // The broker would create a deleted topic again with its own defaults.
    ("allow.auto.create.topics", &["false"]),
    ("isolation.level", &["read_committed"]),
    ("enable.auto.commit", &["false"]),
    ("enable.auto.offset.store", &["false"]),
    ("enable.partition.eof", &["true"]),
    ("auto.offset.reset", &["earliest", "smallest", "beginning"]),
    ("offset.store.method", &[]),
    ("topic.blacklist", &[]),
    ("test.mock.num.brokers", &[]),
];

/// Properties with two names, so that a user's spelling replaces ours.
const ALIASES: &[(&str, &str)] = &[
    ("acks", "request.required.acks"),
    ("auto.commit.enable", "enable.auto.commit"),
    ("compression.type", "compression.codec"),
    ("fetch.message.max.bytes", "max.partition.fetch.bytes"),
    ("linger.ms", "queue.buffering.max.ms"),
    ("metadata.broker.list", "bootstrap.servers"),
    ("sasl.mechanism", "sasl.mechanisms"),
];

type Properties = BTreeMap<String, String>;

/// Holds secrets, so it is neither `Debug` nor `Display`.
#[derive(Clone)]
pub struct Settings {
    given: Properties,
    pub registry: Address,
    pub context: Context,
    /// The destination's first sink.
    pub name: String,
    pub sinks: Vec<KafkaOptions>,
    /// Fences earlier producers, and no more: nothing stored is found by it alone.
    pub transactional_id: String,
}

impl Settings {
    pub fn new(destination: &Destination, context: &Context) -> Result<Self> {
        let of_secret = secret::properties(destination.required_secret()?)?;
        let of_file = destination.options::<KafkaOptions>()?.properties.clone();
        let mut given = merge(of_secret.into_iter().chain(of_file))?;
        let sinks = destination
            .sinks
            .iter()
            .map(|sink| sink.options.get().cloned());
        let default_id = || default_transactional_id(&context.pipeline, destination.ordinal);
        Ok(Self {
            transactional_id: given.remove("transactional.id").unwrap_or_else(default_id),
            registry: Address::take(&mut given),
            given,
            context: context.clone(),
            name: destination.name.clone(),
            sinks: sinks.collect::<Result<_>>()?,
        })
    }

    pub fn brokers(&self) -> String {
        printable(self.given.get("bootstrap.servers").map_or("", |list| list))
    }

    pub fn producer(&self) -> ClientConfig {
        let mut config = self.config(PRODUCER);
        config.set("transactional.id", &self.transactional_id);
        config
    }

    pub fn consumer(&self) -> ClientConfig {
        let mut config = self.config(CONSUMER);
        // It would have to be below `fetch.max.bytes`, and does not limit what is read.
        config.remove("message.max.bytes");
        config
    }

    /// For a client that sees where a partition really ends.
    pub fn admin(&self) -> ClientConfig {
        let mut config = self.config(&[]);
        config
            .set("isolation.level", "read_uncommitted")
            .set("enable.idempotence", "false");
        config
    }

    fn config(&self, defaults: &[(&str, &str)]) -> ClientConfig {
        let fixed = FIXED
            .iter()
            .filter_map(|(name, values)| Some((*name, *values.first()?)));
        let ours = COMMON.iter().chain(defaults).copied().chain(fixed);
        let ours = ours.map(|(name, value)| (name.into(), value.into()));
        ours.chain(self.given.clone()).collect()
    }
}

/// `ordinal` counts the pipeline's earlier Kafka destinations, which may be the same cluster.
pub fn default_transactional_id(pipeline: &str, ordinal: usize) -> String {
    match ordinal {
        0 => format!("graphtap.{pipeline}"),
        _ => format!("graphtap.{pipeline}.{}", ordinal + 1),
    }
}

fn merge(properties: impl Iterator<Item = (String, String)>) -> Result<Properties> {
    let (mut given, mut wants_tls) = (Properties::new(), None);
    for (name, value) in properties {
        // librdkafka also takes a topic's property with this prefix.
        let spelled = |known: &str| name == known || name.strip_prefix("topic.") == Some(known);
        let alias = ALIASES.iter().find(|(alias, _)| spelled(alias));
        let known = alias.map_or(&*name, |(_, known)| known);
        let fixed = FIXED
            .iter()
            .find(|(fixed, _)| *fixed == known || spelled(fixed));
        match fixed.map(|(_, values)| values) {
            Some(values) if values.contains(&&*value.to_lowercase()) => continue,
            Some(values) => {
                let demand = values
                    .first()
                    .map_or("unset".into(), |value| format!("`{value}`"));
                let cause = format!(
                    "the property `{name}` must be {demand}: exactly-once delivery rests on it"
                );
                return Err(Error::invalid(cause).remedy("remove it"));
            }
            None if known.starts_with("ssl.") || known == PROTOCOL && has_tls(&value) => {
                wants_tls = Some(name.clone());
            }
            None => {}
        }
        given.insert(known.into(), value);
    }
    let protocol = given.get(PROTOCOL).cloned().unwrap_or_default();
    if let Some(name) = wants_tls.filter(|_| !has_tls(&protocol)) {
        let name = printable(&name);
        let cause = format!("`{name}` asks for TLS, but the connection would be plain text");
        return Err(Error::invalid(cause).remedy(
            "use kafkas:// or the protocol SSL or SASL_SSL throughout; for plain text, remove what asks for TLS",
        ));
    }
    if given.contains_key("sasl.username") {
        if !protocol.to_lowercase().starts_with("sasl") {
            let cause = "a SASL user is given, but `security.protocol` has no login";
            return Err(
                Error::invalid(cause).remedy("use the protocol SASL_SSL, or remove the user")
            );
        }
        given
            .entry("sasl.mechanisms".into())
            .or_insert("SCRAM-SHA-512".into());
    }
    if !given.contains_key("ssl.ca.pem") {
        // The bundled OpenSSL does not know where this system keeps its authorities.
        let authorities = std::env::var("SSL_CERT_FILE").unwrap_or_else(|_| "probe".into());
        given.entry("ssl.ca.location".into()).or_insert(authorities);
    }
    Ok(given)
}

fn has_tls(protocol: &str) -> bool {
    protocol.to_lowercase().ends_with("ssl")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Secret;

    fn given(secret: &str) -> Result<Properties> {
        merge(secret::properties(&Secret::new(secret))?.into_iter())
    }

    #[test]
    fn a_url_and_goldskys_json_mean_the_same() {
        let url = "kafkas://me:p%40ss@a:1,b:2?sasl.mechanism=PLAIN";
        let json = r#"{"type": "kafka", "bootstrapServers": "SSL://a:1,SSL://b:2", "securityProtocol": "",
            "saslMechanism": "PLAIN", "saslJaasUsername": "me", "saslJaasPassword": "p@ss"}"#;
        assert_eq!(given(url).unwrap(), given(json).unwrap());
        assert_eq!(given("a:1").unwrap()[PROTOCOL], "plaintext");
    }

    #[test]
    fn an_unreadable_secret_is_not_quoted() {
        for secret in [
            "kafka://me:hunter2?x@a:1",
            "kafka://me:hunter2",
            "hunter2://a:1",
            r#"{"bootstrapServers": ["hunter2"]}"#,
        ] {
            let error = given(secret).unwrap_err().to_string();
            assert!(!error.contains("hunter2"), "{error}");
        }
    }

    #[test]
    fn properties_replace_defaults_but_not_guarantees() {
        let tuned = given("a:1?compression.type=zstd&acks=-1").unwrap();
        assert_eq!(tuned["compression.codec"], "zstd");
        let error = given("a:1?acks=1").unwrap_err();
        assert!(error.message.contains("`acks` must be `all`"));
    }
}
