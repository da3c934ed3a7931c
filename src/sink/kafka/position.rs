//! The checkpoint, which is the last committed record of a compacted topic.

use std::collections::BTreeMap;
use std::ops::ControlFlow;

use rdkafka::Message;
use rdkafka::message::{Header, OwnedHeaders};

use super::cluster::{Blueprint, Cluster};
use super::producer::Producer;
use super::record::header;
use crate::checkpoint::Checkpoint;
use crate::model::{FeedId, Result};

const FIRST_LOADS: &str = "graphtap.first_loads";

/// The loads, by epoch, that found none of their feed's records in the topic. They publish as they
/// go, so they can resume.
pub type FirstLoads = BTreeMap<FeedId, u32>;

pub fn blueprint(topic: &str) -> Blueprint<'_> {
    Blueprint {
        name: topic,
        partitions: Some(1),
        // Only closed segments are compacted.
        config: &[("cleanup.policy", "compact"), ("segment.bytes", "67108864")],
    }
}

pub fn read(cluster: &Cluster, topic: &str) -> Result<(Option<Checkpoint>, FirstLoads)> {
    let mut last = None;
    let mut unread = match cluster.partitions(topic)? {
        Some(_) => cluster.settled(topic, 0)?,
        None => 0..0,
    };
    // The tail may hold nothing but markers and aborted records.
    let mut window = 8_i64;
    while last.is_none() && !unread.is_empty() {
        let start = unread.start.max(unread.end - window);
        cluster.scan(topic, [(0, start..unread.end)].into(), |message| {
            let first_loads = header(message, FIRST_LOADS).map(serde_json::from_str);
            last = Some((
                message.payload().map(Vec::from),
                first_loads.and_then(Result::ok),
            ));
            Ok(ControlFlow::Continue(()))
        })?;
        unread.end = start;
        window = window.saturating_mul(8);
    }
    let (json, first_loads) = last.unwrap_or_default();
    let checkpoint = json
        .map(|json| crate::checkpoint::decode(&json))
        .transpose()?;
    Ok((checkpoint, first_loads.unwrap_or_default()))
}

pub fn write(
    producer: &mut Producer,
    topic: &str,
    checkpoint: &Checkpoint,
    first_loads: &FirstLoads,
) -> Result<()> {
    let first_loads = serde_json::to_string(first_loads).unwrap_or_default();
    let headers = OwnedHeaders::new().insert(Header {
        key: FIRST_LOADS,
        value: Some(&first_loads),
    });
    let json = crate::checkpoint::encode(checkpoint);
    producer.send(topic, Some(0), b"checkpoint", json.as_bytes(), headers)
}
