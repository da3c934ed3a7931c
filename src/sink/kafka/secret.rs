//! The secret, as librdkafka's properties.

use serde::Deserialize;

use super::avro::Address;
use crate::config::{Credentials, Secret, SecretUrl};
use crate::model::{Error, Result};

pub const PROTOCOL: &str = "security.protocol";

/// Goldsky's JSON.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Json {
    bootstrap_servers: String,
    security_protocol: Option<String>,
    sasl_mechanism: Option<String>,
    sasl_jaas_username: Option<String>,
    sasl_jaas_password: Option<String>,
    schema_registry_url: Option<String>,
    schema_registry_username: Option<String>,
    schema_registry_password: Option<String>,
    schema_registry_key_password: Option<String>,
    schema_registry_keystore: Option<String>,
}

impl Credentials for Json {
    const TYPE: &str = "kafka";
    const REMEDY: &str = "give kafka://HOST:PORT, kafkas://USER:PASSWORD@HOST:PORT for TLS and SASL, or JSON with `bootstrapServers`";
}

/// A later property replaces an earlier one. A URL's parameters are properties, so librdkafka refuses
/// an unknown one by name.
pub fn properties(secret: &Secret) -> Result<Vec<(String, String)>> {
    if !secret.is_json() {
        return from_url(secret.expose());
    }
    let json = Json::parse(secret)?;
    // The list may begin with a scheme, as in `SASL_SSL://HOST:PORT`.
    let mut properties = from_url(&json.bootstrap_servers)?;
    let implied = json.sasl_jaas_username.as_ref().map(|_| "sasl_ssl".into());
    let password = json.schema_registry_password.unwrap_or_default();
    let registry_login = json
        .schema_registry_username
        .map(|user| format!("{user}:{password}"));
    let keystore = json
        .schema_registry_keystore
        .or(json.schema_registry_key_password);
    let fields = [
        (Address::URL, json.schema_registry_url),
        (Address::LOGIN, registry_login),
        (Address::KEYSTORE, keystore),
        (PROTOCOL, json.security_protocol.or(implied)),
        ("sasl.mechanisms", json.sasl_mechanism),
        ("sasl.username", json.sasl_jaas_username),
        ("sasl.password", json.sasl_jaas_password),
    ];
    properties.extend(
        fields
            .into_iter()
            .filter_map(|(name, value)| Some((name.into(), value?))),
    );
    Ok(properties)
}

fn from_url(text: &str) -> Result<Vec<(String, String)>> {
    let unusable = |why: &str| {
        Error::definite(format!("the Kafka secret cannot be used: {why}")).remedy(Json::REMEDY)
    };
    // Kafka's own lists give each broker the scheme.
    let repeated = text
        .split_once("://")
        .map(|(scheme, _)| format!(",{scheme}://"));
    let text = repeated.map_or(text.into(), |scheme| text.replace(&scheme, ","));
    let url = SecretUrl::parse(&text).map_err(|why| unusable(&why))?;
    let logs_in = !url.user.is_empty();
    let protocol = match (url.scheme.as_str(), logs_in) {
        _ if !url.path.is_empty() => return Err(unusable("it has a path")),
        ("" | "kafka" | "plaintext", false) => "plaintext",
        ("" | "kafka" | "sasl_plaintext", _) => "sasl_plaintext",
        ("kafkas" | "ssl", false) => "ssl",
        ("kafkas" | "sasl_ssl", _) => "sasl_ssl",
        _ => return Err(unusable("it has an unknown scheme")),
    };
    let mut properties = vec![
        ("bootstrap.servers", url.hosts),
        (PROTOCOL, protocol.into()),
    ];
    if logs_in {
        properties.extend([("sasl.username", url.user), ("sasl.password", url.password)]);
    }
    let named = properties
        .into_iter()
        .map(|(name, value)| (name.into(), value));
    Ok(named.chain(url.parameters).collect())
}
