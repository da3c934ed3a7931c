//! Notes heads in the source as they move. `ancestry` says what for.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;

use super::ancestry::keeps_old_blocks;
use super::stream::SubgraphStream;
use crate::model::{Deployment, HeadWrite, ServerIdentity};
use crate::sink::Capabilities;
use crate::source::{Source, SourceState};

/// How each deployment's head had last been seen when it was noted. Clones share that.
#[derive(Clone, Default)]
pub struct NotedHeads(Arc<Mutex<BTreeMap<i32, (ServerIdentity, HeadWrite)>>>);

pub fn needs_notes(stream: &SubgraphStream, capabilities: Capabilities) -> bool {
    (stream.feeds.iter()).any(|member| keeps_old_blocks(capabilities, &member.mapping))
}

impl NotedHeads {
    /// For when heads may have moved since the streams last saw them.
    pub fn forget(&self) {
        self.0.lock().clear();
    }

    /// Notes the heads that have moved. A failure only leaves an earlier note in place.
    pub async fn update(&self, mut seen: Vec<(&Deployment, &SourceState)>, source: &dyn Source) {
        let head = |state: &SourceState| (state.server(), state.head_write);
        seen.retain(|(it, state)| self.0.lock().get(&it.key.id) != Some(&head(state)));
        if seen.is_empty() {
            return;
        }
        let deployments = Vec::from_iter(seen.iter().map(|(deployment, _)| *deployment));
        let heads = seen.iter().map(|(it, state)| (it.key.id, head(state)));
        match source.note_heads(&deployments).await {
            Ok(()) => self.0.lock().extend(heads),
            Err(error) => tracing::debug!("cannot note the heads: {}", error.message),
        }
    }
}
