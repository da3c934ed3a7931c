//! What the gate can find, and how each is put to the user.

use super::consent::Loss;
use crate::model::{Block, short_list};
use crate::plan::Binding;

/// A loss, apart from the targets that suffer it.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub enum Cause {
    HistoryGap {
        /// The block up to which the old history stays, if any of it does.
        held: Option<Block>,
        first: Block,
        pruned: Block,
    },
    EventGap {
        held: Block,
        pruned: Block,
    },
    /// A fork that the events lack may have replaced blocks up to `held`.
    UntracedFork {
        held: Block,
    },
    /// A fork that the history lacks may have gone as far back as `settled`.
    Rewind {
        held: Block,
        settled: Block,
        pruned: Block,
    },
    /// The same for events that cannot be sent again.
    SentFork {
        sent: Block,
    },
    /// A part of the blocks after `sent` was sent from another deployment.
    SentCopy {
        sent: Block,
    },
    UnmarkedHistory,
    UnknownFields {
        old: String,
    },
    Field {
        name: String,
        old: String,
    },
    FormerHistory {
        subgraph: String,
        pruned: Option<Block>,
    },
}

impl Cause {
    pub fn describe(self, binding: &Binding, targets: &[&str]) -> Loss {
        let (subgraph, new) = (&binding.key.subgraph, &binding.deployment.key.hash);
        let named = short_list(targets);
        let (cause, message, remedy) = match self {
            Self::HistoryGap {
                held,
                first,
                pruned,
            } => (
                held.map_or(format!("history from {first}"), |held| {
                    format!("history {held}")
                }),
                format!(
                    "the history in {named} would have a gap: deployment {new} has pruned blocks {first} to {pruned}"
                ),
                "undo any edit that caused this, or use a new table or topic".into(),
            ),
            Self::EventGap { held, pruned } => (
                format!("events {held}"),
                format!(
                    "the events in {named} would have a gap: deployment {new} has pruned blocks {} to {pruned}, which the log no longer has either",
                    held + 1
                ),
                "pin a deployment that still has those blocks, or start a new topic or sink".into(),
            ),
            Self::UntracedFork { held } => (
                format!("untraced {held}"),
                format!(
                    "the events in {named} may have a gap: a reorg that the log does not show, or a failover or restore, may have replaced blocks up to {held}, and deployment {new} does not show how far back it went"
                ),
                format!(
                    "if the source still has the chain that the sink got up to block {held}, accepting this loses nothing; if not, the rows still end right, and only the versions that came and went in the replaced blocks are skipped"
                ),
            ),
            Self::Rewind {
                held,
                settled,
                pruned,
            } => (
                format!("rewind {held}"),
                format!(
                    "the history in {named} may be wrong in blocks {} to {pruned}: deployment {new} has pruned those since it was last exact, and a restore or a rewind may have replaced them first",
                    settled + 1
                ),
                "if no one has rewound the subgraph or restored the source, and no reorg went that deep, accepting this loses nothing; if so, use a new table or topic".into(),
            ),
            Self::SentFork { sent } => (
                format!("fork {sent}"),
                format!(
                    "a reorg that the log does not show, or a failover or restore, may have replaced blocks that {named} has been sent, up to {sent} or later; under `start_at: latest` their events would not be undone, nor the new blocks' sent"
                ),
                "if the source has lost no blocks and had no such reorg, accepting this loses nothing; otherwise give the source `start_at: earliest`, which sends every row again and then a marker".into(),
            ),
            Self::SentCopy { sent } => (
                format!("copy {sent}"),
                format!(
                    "some events after block {sent} would reach {named} twice: a copy has sent a part of them, which cannot be told from the rest in deployment {new} as it is now"
                ),
                "if this is a new version, pin the earlier deployment until the copy has ended".into(),
            ),
            Self::UnknownFields { old } => (
                "fields".into(),
                format!(
                    "the new version {new} may lack a field whose values {named} holds: release 0.1 did not record the fields of deployment {old}, which cannot be read any more"
                ),
                "compare the columns with the new version's fields: if none has gone, accepting this loses nothing; if one has, save its values, and then set that column to NULL in a table".into(),
            ),
            Self::UnmarkedHistory => (
                "unmarked".into(),
                format!(
                    "a reload would remove the versions in {named} that deployment {new} has pruned, since those rows have no `block_range` under its present name to tell them by"
                ),
                "undo the edit, or send the history, with `block_range`, to a new table or topic"
                    .into(),
            ),
            Self::Field { name, old } => (
                format!("field {name}"),
                format!("the new version {new} has no field `{name}`, whose values {named} holds"),
                format!(
                    "pin deployment {old} in the pipeline, select the remaining fields in a transform, or give the source `dropped_fields: clear`"
                ),
            ),
            Self::FormerHistory { subgraph, pruned } => (
                format!("former {subgraph}"),
                match pruned {
                    Some(block) => format!(
                        "the edit would remove history from {named} that the source has pruned, up to block {block}"
                    ),
                    None => format!(
                        "the edit would remove rows from {named} whose subgraph, {subgraph}, the source no longer has"
                    ),
                },
                "undo the edit, or use a new table or topic".into(),
            ),
        };
        let cause = [&cause, subgraph, new].map(String::as_str).into_iter();
        Loss::new(
            cause.chain(targets.iter().copied()),
            format!("{subgraph}: {message}"),
            remedy,
        )
    }
}
