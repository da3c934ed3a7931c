//! The `print` sink, which writes one line of JSON per change to standard output, and the
//! `blackhole` sink, which is the same but writes nothing.

use std::borrow::Cow;
use std::sync::Arc;

use async_trait::async_trait;
use tokio::io::{AsyncWriteExt, Stdout};

use super::json::JsonEncoder;
use super::{Bookmark, Capabilities, Context, Feed, Flush, Sink, Stage};
use crate::checkpoint::{Checkpoint, Incarnation};
use crate::model::{Change, Error, Result};
use crate::pipeline::SinkOptions;

pub struct PrintSink {
    bookmark: Bookmark,
    stdout: Stdout,
}

impl PrintSink {
    pub fn new(context: &Context, options: &SinkOptions) -> Self {
        Self {
            bookmark: Bookmark::new(context, options.kind()),
            stdout: tokio::io::stdout(),
        }
    }
}

#[async_trait]
impl Sink for PrintSink {
    fn capabilities(&self) -> Capabilities {
        Capabilities::default()
    }

    async fn check(&mut self, _feeds: &[Arc<Feed>]) -> Vec<Error> {
        Vec::new()
    }

    async fn checkpoint(&mut self) -> Result<Option<Checkpoint>> {
        self.bookmark.read().await
    }

    async fn claim(&mut self) -> Result<Option<Checkpoint>> {
        self.bookmark.read().await
    }

    async fn prepare(&mut self, _feed: &Arc<Feed>) -> Result<Incarnation> {
        Ok(Incarnation::default())
    }

    async fn write(&mut self, feed: &Arc<Feed>, _stage: Stage, changes: Vec<Change>) -> Result<()> {
        let SinkOptions::Print(encoding) = feed.options else {
            return Ok(());
        };
        let encoder = JsonEncoder::new(feed, encoding, true);
        let mut lines = Vec::new();
        for change in &changes {
            encoder.encode(change, &mut lines)?;
            lines.push(b'\n');
        }
        let lines = String::from_utf8_lossy(&lines);
        let written = async {
            self.stdout.write_all(inert(&lines).as_bytes()).await?;
            self.stdout.flush().await
        };
        written
            .await
            .map_err(|error| Error::definite(format!("cannot write to standard output: {error}")))
    }

    async fn commit(&mut self, checkpoint: &Checkpoint, flush: Flush) -> Result<bool> {
        self.bookmark.commit(checkpoint, flush).await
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
