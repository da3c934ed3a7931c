//! Groups a pipeline's sinks by where they write, and connects to each such place.

use futures_util::future::BoxFuture;

use super::context::Context;
use super::contract::{Capabilities, Sink};
use super::handler::{Handled, Handler};
use super::options::{AnyOptions, OptionsFormat, Preset, SecretKey, SinkOptions};
use crate::config::{Secret, Secrets};
use crate::model::{Error, Result};

/// All that graphtap knows of a type of sink. [`TYPES`](super::TYPES) lists them.
pub struct SinkType {
    /// The `type` in a pipeline file.
    pub name: &'static str,
    pub options: OptionsFormat,
    pub secret: SecretKey,
    /// What `graphtap create` offers.
    pub presets: &'static [Preset],
    pub capabilities: fn(&Destination) -> Capabilities,
    pub connect: for<'a> fn(&'a Destination, &'a Context) -> Connecting<'a>,
}

pub type Connecting<'a> = BoxFuture<'a, Result<Box<dyn Sink>>>;

impl std::fmt::Debug for SinkType {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(self.name)
    }
}

impl PartialEq for SinkType {
    fn eq(&self, other: &Self) -> bool {
        self.name == other.name
    }
}

/// One sink of a pipeline file.
#[derive(Debug, Clone, PartialEq)]
pub struct SinkPlan {
    pub name: String,
    pub from: String,
    pub kind: &'static SinkType,
    pub secret_name: Option<String>,
    pub options: AnyOptions,
    /// Those that its rows pass through, in order. The last one is `from`.
    pub handlers: Vec<Handler>,
}

/// The sinks that share one connection, one transaction and one checkpoint.
#[derive(Debug, Clone)]
pub struct Destination {
    /// Its first sink's name, for logs, status and metrics.
    pub name: String,
    pub kind: &'static SinkType,
    pub sinks: Vec<SinkPlan>,
    pub secret: Option<Secret>,
    /// How many of the pipeline's earlier destinations have the same type.
    pub ordinal: usize,
}

impl Destination {
    pub fn all(sinks: &[SinkPlan], secrets: &Secrets) -> Result<Vec<Self>> {
        let mut all: Vec<Self> = Vec::new();
        for sink in sinks {
            let secret = sink.secret_name.as_deref().map(|name| secrets.get(name));
            let secret = secret.transpose();
            let secret = secret.map_err(|error| error.at(format!("sink `{}`", sink.name)))?;
            match all.iter_mut().find(|known| known.takes(sink, &secret)) {
                Some(known) => known.sinks.push(sink.clone()),
                None => all.push(Self {
                    name: sink.name.clone(),
                    kind: sink.kind,
                    sinks: vec![sink.clone()],
                    secret,
                    ordinal: all.iter().filter(|known| known.kind == sink.kind).count(),
                }),
            }
        }
        Ok(all)
    }

    fn takes(&self, sink: &SinkPlan, secret: &Option<Secret>) -> bool {
        let family = |sink: &SinkPlan| sink.options.family().unwrap_or(sink.kind.name);
        let shares = |first: &SinkPlan| {
            family(first) == family(sink) && first.options.shares_destination(&sink.options)
        };
        self.secret == *secret && self.sinks.first().is_some_and(shares)
    }

    pub fn capabilities(&self) -> Capabilities {
        (self.kind.capabilities)(self)
    }

    pub async fn connect(&self, context: &Context) -> Result<Box<dyn Sink>> {
        let sink = (self.kind.connect)(self, context).await?;
        let handlers = self
            .sinks
            .iter()
            .map(|sink| (sink.name.clone(), sink.handlers.clone()));
        Ok(Handled::around(
            sink,
            self.capabilities(),
            handlers.collect(),
            &context.secrets,
        ))
    }

    /// The first sink's options.
    pub fn options<T: SinkOptions>(&self) -> Result<&T> {
        let first = self.sinks.first();
        let first = first.ok_or_else(|| Error::invalid("a destination has no sinks"))?;
        first.options.get()
    }

    pub fn required_secret(&self) -> Result<&Secret> {
        let secret = self.secret.as_ref();
        secret.ok_or_else(|| Error::invalid("the key `secret_name` is missing"))
    }
}
