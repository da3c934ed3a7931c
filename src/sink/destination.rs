//! Groups a pipeline's sinks by where they write, and connects to each such place.

use std::sync::Arc;

use super::protocol::events::{self, EventStream};
use super::{CheckpointStore, Sink, print};
use crate::model::{Error, Result};
use crate::pipeline::{Plan, Secret, Secrets, SinkOptions, SinkPlan};

/// What a sink may need besides its own options.
#[derive(Clone)]
pub struct Context {
    pub pipeline: String,
    pub secrets: Secrets,
    /// `run --adopt`: take over rows that no graphtap pipeline wrote.
    pub adopt: bool,
    pub store: Arc<dyn CheckpointStore>,
}

/// The sinks that share one connection, one transaction and one checkpoint.
#[derive(Debug, Clone)]
pub struct Destination {
    /// Its first sink's name, for logs, status and metrics.
    pub name: String,
    pub sinks: Vec<SinkPlan>,
    pub secret: Option<Secret>,
    /// How many of the pipeline's earlier destinations have the same type.
    pub ordinal: usize,
}

impl Destination {
    pub fn all(plan: &Plan, secrets: &Secrets) -> Result<Vec<Self>> {
        let mut destinations: Vec<Self> = Vec::new();
        for sink in &plan.sinks {
            let secret = sink
                .secret_name
                .as_deref()
                .map(|name| secrets.get(name))
                .transpose();
            let secret = secret.map_err(|error| error.in_sink(&sink.name))?;
            match destinations
                .iter_mut()
                .find(|known| known.takes(sink, secret.as_ref()))
            {
                Some(known) => known.sinks.push(sink.clone()),
                None => {
                    let (name, sinks) = (sink.name.clone(), vec![sink.clone()]);
                    let firsts = destinations.iter().filter_map(|known| known.sinks.first());
                    let ordinal = firsts
                        .filter(|first| first.options.kind() == sink.options.kind())
                        .count();
                    destinations.push(Self {
                        ordinal,
                        name,
                        sinks,
                        secret,
                    });
                }
            }
        }
        Ok(destinations)
    }

    fn takes(&self, sink: &SinkPlan, secret: Option<&Secret>) -> bool {
        use SinkOptions::{Blackhole, ClickHouse, File, Kafka, Postgres, Print};
        self.secret.as_ref() == secret
            && self
                .sinks
                .iter()
                .all(|known| match (&known.options, &sink.options) {
                    (Kafka(known), Kafka(new)) => known.properties == new.properties,

                    (Postgres(_), Postgres(_))
                    | (ClickHouse(_), ClickHouse(_))
                    | (File(_), File(_))
                    | (Print(_), Print(_))
                    | (Blackhole, Blackhole) => true,
                    _ => false,
                })
    }

    /// Names the table, topic or path of a sink whose `{entity}` is filled in. Feed ids are derived
    /// from it, so it must never change. It holds no secret.
    pub fn target(sink: &str, options: &SinkOptions) -> String {
        match options {
            SinkOptions::Postgres(options) => format!("{}.{}", options.schema, options.table),
            SinkOptions::Kafka(options) => options.topic.clone(),
            SinkOptions::ClickHouse(options) => options.table.clone(),
            SinkOptions::File(options) => options.path.clone(),
            SinkOptions::Webhook(_) | SinkOptions::Print(_) | SinkOptions::Blackhole => sink.into(),
        }
    }

    pub async fn connect(&self, context: &Context) -> Result<Box<dyn Sink>> {
        let first = self
            .sinks
            .first()
            .ok_or_else(|| Error::invalid("a destination has no sinks"))?;
        match &first.options {
            #[cfg(feature = "kafka")]
            SinkOptions::Kafka(options) => Ok(Box::new(super::kafka::KafkaSink::new(
                self, options, context,
            )?)),
            SinkOptions::Print(_) => Ok(events::over(context, "print", print::Print)),
            SinkOptions::Blackhole => Ok(Box::new(EventStream::new(context, print::Blackhole))),
            SinkOptions::Postgres(_) => Ok(Box::new(
                super::postgres::PostgresSink::connect(self.secret.as_ref(), context).await?,
            )),
            #[cfg(feature = "clickhouse")]
            SinkOptions::ClickHouse(_) => Ok(Box::new(super::clickhouse::ClickHouseSink::new(
                context, self,
            )?)),
            #[cfg(feature = "webhook")]
            SinkOptions::Webhook(options) => {
                super::webhook::connect(context, &first.name, options, self.secret.as_ref())
            }
            #[cfg(feature = "file")]
            SinkOptions::File(_) => Ok(Box::new(super::file::FileSink::new(context, self)?)),
            #[allow(unreachable_patterns, reason = "a build may leave out sinks")]
            other => Err(
                Error::invalid(format!("this build has no `{}` sink", other.kind()))
                    .remedy("install graphtap with its default features"),
            ),
        }
    }
}
