//! Whether a sink's checkpoint is this pipeline's own.

use crate::checkpoint::{Checkpoint, SourceId, StreamRecord};
use crate::model::{Error, Result, printable};
use crate::plan::BoundPlan;

/// Refuses a checkpoint that a pipeline of the same name wrote from another source. Going on would
/// take that pipeline's rows for former feeds of this one, and remove them.
pub fn check_owner(checkpoint: &Checkpoint, source: &SourceId, plan: &BoundPlan) -> Result<()> {
    let is_planned = |stream: &StreamRecord| {
        plan.streams.iter().any(|planned| {
            planned.current.key.subgraph == stream.key.subgraph
                || planned.current.deployment.key.hash == stream.deployment.hash
        })
    };
    let owner = match (&checkpoint.source, checkpoint.streams.first()) {
        (Some(owner), _) if !owner.is_same_source(source) => printable(&owner.name),
        (None, Some(first)) if !checkpoint.streams.iter().any(is_planned) => {
            format!(
                "the one with the subgraph {}",
                printable(&first.key.subgraph)
            )
        }
        _ => return Ok(()),
    };
    Err(Error::definite(format!(
        "it holds the checkpoint of a pipeline of this name from another source, {owner}; this source is {}",
        printable(&source.name)
    ))
    .remedy("give this pipeline a `name` of its own; or, if this source has replaced that one, run once with --adopt"))
}
