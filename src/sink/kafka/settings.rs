//! A secret and a sink's `properties`, as librdkafka's configuration.

use std::collections::BTreeMap;

use percent_encoding::percent_decode_str;
use rdkafka::ClientConfig;
use serde::Deserialize;

use crate::config::Secret;
use crate::model::{Error, Result, digest, printable};

type Properties = BTreeMap<String, String>;

/// The largest record. The broker's own limit, usually far lower, applies after compression.
const LARGEST_RECORD: &str = "67108864";

const COMMON: &[(&str, &str)] = &[
    ("client.id", "graphtap"),
    ("allow.auto.create.topics", "false"),
    ("socket.keepalive.enable", "true"),
    ("socket.nagle.disable", "true"),
    // Half of this also separates a new client's first connections.
    ("reconnect.backoff.ms", "20"),
    ("reconnect.backoff.max.ms", "1000"),
    ("enable.metrics.push", "false"),
];

const PRODUCER: &[(&str, &str)] = &[
    // The Java client's partitioner.
    ("partitioner", "murmur2_random"),
    ("compression.codec", "lz4"),
    // The bindings cannot cut a linger short at commit. Batches fill anyway, while earlier
    // requests are in flight.
    ("queue.buffering.max.ms", "0"),
    ("batch.size", "524288"),
    ("message.max.bytes", LARGEST_RECORD),
    ("transaction.timeout.ms", "120000"),
];

/// These bound a scan's memory, and the wait at a partition's end.
const CONSUMER: &[(&str, &str)] = &[
    ("group.id", "graphtap.topics"),
    ("session.timeout.ms", "10000"),
    ("fetch.max.bytes", "1048576"),
    ("max.partition.fetch.bytes", "524288"),
    ("queued.max.messages.kbytes", "2048"),
    ("queued.min.messages", "10000"),
    ("fetch.queue.backoff.ms", "2"),
    ("fetch.wait.max.ms", "5"),
    ("fetch.error.backoff.ms", "50"),
];

/// What the guarantees rest on. `properties` may not change these.
const FIXED: &[(&str, &str)] = &[
    ("enable.idempotence", "true"),
    ("request.required.acks", "all"),
    ("delivery.report.only.error", "false"),
    ("isolation.level", "read_committed"),
    ("enable.auto.commit", "false"),
    ("enable.auto.offset.store", "false"),
    ("enable.partition.eof", "true"),
    ("auto.offset.reset", "earliest"),
];

/// Properties with two names, so that a user's spelling replaces our default.
const ALIASES: &[(&str, &str)] = &[
    ("acks", "request.required.acks"),
    ("compression.type", "compression.codec"),
    ("fetch.message.max.bytes", "max.partition.fetch.bytes"),
    ("linger.ms", "queue.buffering.max.ms"),
    ("metadata.broker.list", "bootstrap.servers"),
    ("sasl.mechanism", "sasl.mechanisms"),
];

/// Holds secrets, so it is neither `Debug` nor `Display`.
#[derive(Clone)]
pub struct Settings {
    given: Properties,
    pub transactional_id: String,
    /// Names the pipeline to other writers of a topic, whichever of its sinks come and go.
    pub writer: String,
}

impl Settings {
    /// `ordinal` counts the pipeline's earlier Kafka destinations, which may be the same cluster.
    pub fn new(
        secret: &Secret,
        properties: &Properties,
        pipeline: &str,
        ordinal: usize,
    ) -> Result<Self> {
        let secret = secret.expose().trim_start_matches('\u{feff}');
        let connection = if secret.starts_with('{') {
            from_json(secret)?
        } else {
            from_url(secret)?
        };
        // The bundled OpenSSL does not know where this system keeps its authorities.
        let authorities = std::env::var("SSL_CERT_FILE").unwrap_or_else(|_| "probe".into());
        let mut given = Properties::new();
        for (name, value) in connection.into_iter().chain(properties.clone()) {
            let alias = ALIASES.iter().find(|(alias, _)| *alias == name);
            let known = alias.map_or(name.as_str(), |(_, known)| known);
            if let Some((_, fixed)) = FIXED.iter().find(|(fixed, _)| *fixed == known)
                && value != *fixed
            {
                return Err(Error::invalid(format!(
                    "the property `{name}` must be `{fixed}`: exactly-once delivery rests on it"
                ))
                .remedy("remove it"));
            }
            given.insert(known.into(), value);
        }
        if !given.contains_key("ssl.ca.pem") {
            given.entry("ssl.ca.location".into()).or_insert(authorities);
        }
        let chosen = given.remove("transactional.id");
        let writer = chosen.clone().unwrap_or_else(|| pipeline.into());
        let transactional_id = chosen.unwrap_or_else(|| {
            let suffix = (ordinal > 0).then(|| format!(".{}", ordinal + 1));
            format!("graphtap.{pipeline}{}", suffix.unwrap_or_default())
        });
        Ok(Self {
            given,
            transactional_id,
            writer,
        })
    }

    pub fn brokers(&self) -> String {
        printable(self.given.get("bootstrap.servers").map_or("", |list| list))
    }

    /// Each writer has its own, so no one else's open transaction can hide its last record.
    pub fn checkpoint_topic(&self) -> String {
        let id = &self.transactional_id;
        let legal: String = id.chars().filter(|c| is_legal(*c)).take(200).collect();
        // Kafka refuses two topics that differ only in `.` against `_`.
        format!("{legal}.checkpoint-{}", digest([id], 6))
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
        let mut config = ClientConfig::new();
        for (name, value) in COMMON.iter().chain(defaults).chain(FIXED) {
            config.set(*name, *value);
        }
        config.extend(self.given.clone());
        config
    }
}

/// Whether a topic's name may have this character.
pub fn is_legal(c: char) -> bool {
    c.is_ascii_alphanumeric() || ".-_".contains(c)
}

fn unreadable(why: &str) -> Error {
    Error::definite(format!("the Kafka secret {why}")).remedy(
        "give kafka://HOST:PORT, kafkas://USER:PASSWORD@HOST:PORT for TLS and SASL, or JSON with `bootstrapServers`",
    )
}

fn from_json(secret: &str) -> Result<Vec<(String, String)>> {
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Goldsky {
        bootstrap_servers: String,
        security_protocol: Option<String>,
        sasl_mechanism: Option<String>,
        sasl_jaas_username: Option<String>,
        sasl_jaas_password: Option<String>,
    }
    // serde's own message may quote a value.
    let json: Goldsky = serde_json::from_str(secret).map_err(|error| {
        unreadable(&format!(
            "is not JSON with text for `bootstrapServers` and the other fields (line {}, column {})",
            error.line(),
            error.column()
        ))
    })?;
    let implied = json.sasl_jaas_username.as_ref().map(|_| "SASL_SSL".into());
    let fields = [
        ("bootstrap.servers", Some(json.bootstrap_servers)),
        ("security.protocol", json.security_protocol.or(implied)),
        ("sasl.mechanisms", json.sasl_mechanism),
        ("sasl.username", json.sasl_jaas_username),
        ("sasl.password", json.sasl_jaas_password),
    ];
    let set = fields
        .into_iter()
        .filter_map(|(name, value)| Some((name.into(), value.filter(|value| !value.is_empty())?)));
    Ok(set.collect())
}

/// A broker list has several hosts, which a URL parser does not take.
fn from_url(secret: &str) -> Result<Vec<(String, String)>> {
    let (scheme, rest) = secret.split_once("://").unwrap_or(("kafka", secret));
    let (authority, query) = rest.split_once('?').unwrap_or((rest, ""));
    let (login, brokers) = match authority.rsplit_once('@') {
        Some((login, brokers)) => (Some(login), brokers),
        None => (None, authority),
    };
    let brokers = brokers.trim_end_matches('/');
    let is_address = |broker: &str| {
        let (host, port) = broker.trim().rsplit_once(':').unwrap_or((broker, "9092"));
        !host.is_empty() && !host.contains('/') && port.parse::<u16>().is_ok()
    };
    // A `?` in the password would leave part of it where the brokers belong.
    if !brokers.split(',').all(is_address) || login.is_none() && query.contains('@') {
        return Err(unreadable(
            "has no list of HOST:PORT, or has a `?` or `@` that is not percent-encoded",
        ));
    }
    let protocol = match (scheme.to_ascii_lowercase().as_str(), login) {
        ("kafka" | "plaintext", None) => "plaintext",
        ("kafka" | "sasl_plaintext", _) => "sasl_plaintext",
        ("kafkas" | "ssl", None) => "ssl",
        ("kafkas" | "sasl_ssl", _) => "sasl_ssl",
        _ => return Err(unreadable("has an unknown scheme")),
    };
    let mut properties = vec![
        ("bootstrap.servers", brokers.into()),
        ("security.protocol", protocol.into()),
    ];
    if let Some(login) = login {
        let (user, password) = login.split_once(':').unwrap_or((login, ""));
        let decode = |text| percent_decode_str(text).decode_utf8_lossy().into_owned();
        properties.extend([
            ("sasl.mechanisms", "SCRAM-SHA-512".into()),
            ("sasl.username", decode(user)),
            ("sasl.password", decode(password)),
        ]);
    }
    let named = properties
        .into_iter()
        .map(|(name, value)| (name.into(), value));
    Ok(named
        .chain(url::form_urlencoded::parse(query.as_bytes()).into_owned())
        .collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn settings(secret: &str, properties: &[(&str, &str)]) -> Result<Settings> {
        let properties = properties
            .iter()
            .map(|(name, value)| (name.to_string(), value.to_string()));
        Settings::new(
            &Secret::new(secret),
            &properties.collect(),
            "my pipeline",
            0,
        )
    }

    #[test]
    fn a_url_and_goldskys_json_mean_the_same() {
        let url = "kafkas://me:p%40ss@a:1,b:2?sasl.mechanism=PLAIN";
        let json = r#"{"type": "kafka", "bootstrapServers": "a:1,b:2", "securityProtocol": "sasl_ssl",
            "saslMechanism": "PLAIN", "saslJaasUsername": "me", "saslJaasPassword": "p@ss"}"#;
        let given = |secret| settings(secret, &[]).unwrap().given;
        assert_eq!(given(url), given(json));
        assert_eq!(given("a:1")["security.protocol"], "plaintext");
    }

    #[test]
    fn an_unreadable_secret_is_not_quoted() {
        for secret in [
            "kafka://me:hunter2?x@a:1",
            "kafka://me:hunter2",
            "hunter2://a:1",
            r#"{"bootstrapServers": ["hunter2"]}"#,
        ] {
            let error = settings(secret, &[]).err().unwrap().to_string();
            assert!(!error.contains("hunter2"), "{error}");
        }
    }

    #[test]
    fn properties_replace_defaults_but_not_guarantees() {
        let tuned = settings("a:1", &[("compression.type", "zstd")]).unwrap();
        assert_eq!(tuned.producer().get("compression.codec"), Some("zstd"));
        assert!(tuned.checkpoint_topic().chars().all(is_legal));
        let error = settings("a:1", &[("acks", "1")]).err().unwrap();
        assert!(error.message.contains("`acks` must be `all`"));
    }
}
