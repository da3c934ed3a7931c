//! Between the protocol's records and librdkafka's messages.

use std::ops::ControlFlow;

use rdkafka::Message;
use rdkafka::message::{Header, Headers as _, OwnedHeaders};

use super::cluster::Cluster;
use crate::model::Result;
use crate::sink::protocol::events::read_back::{Headers, Record, Visitor};

const HEADERS: [&str; 5] = [
    "graphtap.event_id",
    "graphtap.op",
    "graphtap.cause",
    "graphtap.block",
    "graphtap.deployment",
];

pub fn scan(cluster: &Cluster, topic: &str, visit: &mut Visitor<'_>) -> Result<()> {
    cluster.scan(topic, cluster.readable(topic)?, |message| {
        let Some(key) = message.key() else {
            return Ok(ControlFlow::Continue(()));
        };
        let headers =
            Headers::from_values(HEADERS.map(|name| header(message, name).unwrap_or_default()));
        let (partition, value) = (message.partition(), message.payload());
        visit(&Record {
            partition,
            key,
            value,
            headers,
        })
    })
}

pub fn headers_of(record: &Record<'_>) -> OwnedHeaders {
    let values = record.headers.values();
    headers::<5>(std::array::from_fn(|n| (HEADERS[n], values[n])))
}

pub fn headers<const N: usize>(pairs: [(&str, &str); N]) -> OwnedHeaders {
    let empty = OwnedHeaders::new_with_capacity(N);
    pairs.into_iter().fold(empty, |headers, (key, value)| {
        headers.insert(Header {
            key,
            value: Some(value),
        })
    })
}

pub fn header<'a>(message: &'a impl Message, name: &str) -> Option<&'a str> {
    let header = message
        .headers()?
        .iter()
        .find(|header| header.key == name)?;
    str::from_utf8(header.value?).ok()
}
