//! A schema registry with Confluent's API. Its calls block.

use std::cell::RefCell;
use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use reqwest::header::{CONTENT_TYPE, HeaderMap};
use reqwest::{Client, Url};
use serde_json::{Value, json};
use tokio::runtime::Handle;
use tokio_util::sync::CancellationToken;

use super::schema::Schema;
use crate::model::{Error, Result};
use crate::sink::endpoint::{self, Mask};

const TIMEOUT: Duration = Duration::from_secs(30);
const REPLY_BYTES: usize = 4 << 20;
const INCOMPATIBLE: &str = "cast the columns to their old types in a transform, use a new topic, or relax the subject's compatibility";

/// What the secret and `properties` say of the registry, under the names that Confluent's clients use.
#[derive(Clone)]
pub struct Address {
    url: Option<String>,
    /// `USER:PASSWORD`.
    login: Option<String>,
    has_keystore: bool,
}

impl Address {
    pub const URL: &str = "schema.registry.url";
    pub const LOGIN: &str = "basic.auth.user.info";
    pub const KEYSTORE: &str = "schema.registry.ssl.keystore.location";

    /// Removes its properties, which librdkafka does not know.
    pub fn take(properties: &mut BTreeMap<String, String>) -> Self {
        Self {
            url: properties.remove(Self::URL),
            login: properties.remove(Self::LOGIN),
            has_keystore: properties.remove(Self::KEYSTORE).is_some(),
        }
    }

    fn url(&self) -> Result<Url> {
        if self.has_keystore {
            let error =
                Error::definite("graphtap does not support a keystore for the schema registry");
            return Err(
                error.remedy("log in with `schemaRegistryUsername` and `schemaRegistryPassword`")
            );
        }
        let url = self.url.as_deref().and_then(endpoint::web_url);
        let mut url = url.ok_or_else(|| {
            Error::definite("Avro needs the URL of a schema registry").remedy(
                "give it as the secret's `schemaRegistryUrl`, or as the property `schema.registry.url`",
            )
        })?;
        if let Some(login) = &self.login {
            let (user, password) = login.split_once(':').unwrap_or((login, ""));
            // The client decodes these for its header. A web URL always takes them.
            let _ = url.set_username(&user.replace('%', "%25"));
            let _ = url.set_password(Some(&password.replace('%', "%25")));
        }
        Ok(url)
    }
}

pub struct Registry {
    address: Address,
    runtime: Handle,
    closed: CancellationToken,
    /// Made at the first call, which a JSON topic never needs.
    client: RefCell<Option<Client>>,
    /// By topic and schema, those that this connection has registered.
    ids: RefCell<HashMap<(String, String), u32>>,
}

impl Registry {
    pub fn new(address: Address, runtime: Handle, closed: CancellationToken) -> Self {
        Self {
            address,
            runtime,
            closed,
            client: RefCell::default(),
            ids: RefCell::default(),
        }
    }

    pub fn is_given(&self) -> bool {
        self.address.url.is_some()
    }

    /// Fails if the topic's subject would refuse the schema. Changes nothing.
    pub fn check(&self, topic: &str, schema: &Schema) -> Result<()> {
        let text = schema.text(topic);
        if self.look_up(topic, &text)?.is_some() {
            return Ok(());
        }
        let path = format!("compatibility/subjects/{topic}-value/versions/latest");
        match self.call(&path, Some(&text))? {
            Some(verdict) if verdict["is_compatible"] == false => {
                let reason = self.excerpt(&verdict["messages"][0]);
                let cause =
                    format!("the schema is incompatible with subject `{topic}-value`: {reason}");
                Err(Error::definite(cause).remedy(INCOMPATIBLE))
            }
            _ => Ok(()),
        }
    }

    /// It looks first, so that a user who may only read can use a schema that is there.
    pub fn register(&self, topic: &str, schema: &Schema) -> Result<()> {
        if self.id(topic, schema).is_some() {
            return Ok(());
        }
        let text = schema.text(topic);
        let found = match self.look_up(topic, &text)? {
            None => self.call(&format!("subjects/{topic}-value/versions"), Some(&text))?,
            found => found,
        };
        let id = found.and_then(|found| found["id"].as_u64()?.try_into().ok());
        let id = id.ok_or_else(|| Error::transient("the schema registry gave no id"))?;
        self.ids.borrow_mut().insert((topic.into(), text), id);
        Ok(())
    }

    pub fn id(&self, topic: &str, schema: &Schema) -> Option<u32> {
        let key = (topic.to_owned(), schema.text(topic));
        self.ids.borrow().get(&key).copied()
    }

    /// `None` if there is no such schema, or it is not of graphtap's kind.
    pub fn schema(&self, id: u32) -> Result<Option<Schema>> {
        let found = self.call(&format!("schemas/ids/{id}"), None)?;
        Ok(found.and_then(|found| Schema::parse(found["schema"].as_str()?)))
    }

    fn look_up(&self, topic: &str, schema: &str) -> Result<Option<Value>> {
        self.call(&format!("subjects/{topic}-value"), Some(schema))
    }

    /// Posts the schema, if there is one. `None` means no such subject, version or schema.
    fn call(&self, path: &str, schema: Option<&str>) -> Result<Option<Value>> {
        let (mut url, client) = (self.address.url()?, self.client()?);
        url.set_path(&format!("{}/{path}", url.path().trim_end_matches('/')));
        if path.starts_with("compatibility") {
            url.set_query(Some("verbose=true"));
        }
        let request = match schema {
            Some(schema) => (client.post(url.clone()))
                .header(CONTENT_TYPE, "application/vnd.schemaregistry.v1+json")
                .body(json!({"schema": schema}).to_string()),
            None => client.get(url.clone()),
        };
        let exchange = async {
            let response = request.send().await;
            let response = response.map_err(|error| endpoint::unreachable(error, &url))?;
            let status = response.status().as_u16();
            Ok((status, endpoint::read_body(response, REPLY_BYTES).await?))
        };
        let reply = self
            .runtime
            .block_on(self.closed.run_until_cancelled(exchange));
        let reply: Result<_> = reply.unwrap_or_else(|| Err(Error::transient("the sink is closed")));
        let (status, body) = reply.map_err(|error| error.at("the schema registry"))?;
        let body: Value = serde_json::from_slice(&body.unwrap_or_default()).unwrap_or_default();
        let (origin, said) = (endpoint::origin(&url), self.excerpt(&body["message"]));
        let message = format!("the schema registry at {origin} answered {status} {said}");
        let stop = |remedy| Err(Error::definite(message.trim_end()).remedy(remedy));
        match (status, body["error_code"].as_u64()) {
            (200, _) if body.is_object() => Ok(Some(body)),
            (404, Some(40401..=40403)) => Ok(None),
            (401 | 403, _) => {
                stop("check the registry's user and password, and their rights to the subject")
            }
            (409, _) => stop(INCOMPATIBLE),
            (422, _) => stop("check that the subject is for Avro, and its mode READWRITE"),
            (200..=399 | 404 | 405, _) => stop("check the registry's URL"),
            _ => Err(Error::transient(message.trim_end())),
        }
    }

    fn client(&self) -> Result<Client> {
        let mut client = self.client.borrow_mut();
        match &*client {
            Some(client) => Ok(client.clone()),
            None => Ok(client
                .insert(endpoint::client(HeaderMap::new(), TIMEOUT)?)
                .clone()),
        }
    }

    fn excerpt(&self, said: &Value) -> String {
        let said = said.as_str().unwrap_or_default();
        let mask = |url| Mask::new(&url, std::iter::empty()).excerpt(said);
        self.address.url().map(mask).unwrap_or_default()
    }
}
