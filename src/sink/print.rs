//! The `print` sink, which writes one line of JSON per change to standard output, and the
//! `blackhole` sink, which discards changes.

use std::borrow::Cow;
use std::io::{Write, stdout};
use std::sync::Arc;

use async_trait::async_trait;

use super::Feed;
use super::protocol::events::{CheckpointPlace, Event, EventLog, SendError, Transport};
use crate::model::{Change, Error, Result};
use crate::pipeline::{Encoding, SinkOptions};

pub struct Print;

#[async_trait]
impl Transport for Print {
    fn encoding(&self, feed: &Feed) -> Result<Encoding> {
        match feed.options {
            SinkOptions::Print(encoding) => Ok(encoding),
            _ => Err(Error::definite("not a print sink")),
        }
    }

    async fn send(&mut self, events: &[Event<'_>]) -> Result<(), SendError> {
        let mut lines = String::new();
        for event in events {
            lines.extend([&inert(&String::from_utf8_lossy(&event.json)), "\n"]);
        }
        // One call, so that the lines of two pipelines in one process never mix.
        let written = tokio::task::spawn_blocking(move || stdout().write_all(lines.as_bytes()));
        let written = written.await.unwrap_or_else(|error| Err(error.into()));
        written.map_err(|error| {
            Error::definite(format!("cannot write to standard output: {error}")).into()
        })
    }
}

pub struct Blackhole;

#[async_trait]
impl EventLog for Blackhole {
    fn checkpoints(&mut self) -> CheckpointPlace<'_> {
        CheckpointPlace::Source("blackhole")
    }

    async fn append(&mut self, _feed: &Arc<Feed>, _changes: Vec<Change>) -> Result<()> {
        Ok(())
    }
}

/// Escapes the control characters that JSON allows in strings and that terminals obey.
fn inert(json: &str) -> Cow<'_, str> {
    let obeyed = |c: char| c.is_control() && c != '\n';
    if !json.contains(obeyed) {
        return json.into();
    }
    let mut safe = String::with_capacity(json.len());
    for c in json.chars() {
        if obeyed(c) {
            safe.push_str(&format!("\\u{:04x}", u32::from(c)));
        } else {
            safe.push(c);
        }
    }
    safe.into()
}

#[cfg(test)]
mod tests {
    #[test]
    fn text_cannot_drive_a_terminal() {
        assert_eq!(super::inert("\"é\u{9b}2J\"\n"), "\"é\\u009b2J\"\n");
    }
}
