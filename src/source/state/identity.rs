//! Tells an edit of a pipeline's file from an unrelated file with the same name.
//!
//! A pipeline is named after its file unless it says otherwise, and `pipeline.yaml` is a common
//! name. Taken for an edit, the second file would stop the first one's sinks and release their WAL.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use crate::checkpoint::Checkpoint;
use crate::model::{Error, Result, printable};

/// What a pipeline reads and writes. It is stored as JSON.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Identity {
    /// A digest of the whole plan.
    plan: String,
    subgraphs: BTreeSet<String>,
    deployments: BTreeSet<String>,
    targets: BTreeSet<String>,
    /// The names in `exclude` that a subgraph has had, and that are therefore no typos.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub excluded: BTreeSet<String>,
    /// Whether a checkpoint of this pipeline's name lists one of the targets. A target's name alone
    /// says little, since any database may have a `public.account`.
    #[serde(skip)]
    resumes: bool,
    /// The targets whose sink could not be asked for its checkpoint.
    #[serde(skip)]
    unasked: BTreeSet<String>,
}

impl Identity {
    pub fn new(plan_digest: String) -> Self {
        Self {
            plan: plan_digest,
            ..Self::default()
        }
    }

    /// `label` is the name or the deployment id that the file gives.
    pub fn add_subgraph(&mut self, label: &str, deployment: &str) {
        self.subgraphs.insert(label.into());
        self.deployments.insert(deployment.into());
    }

    /// Adds one destination's targets. `checkpoint` is `None` if the sink could not be asked, and
    /// empty if it has none.
    pub fn add_targets(
        &mut self,
        targets: impl IntoIterator<Item = String>,
        checkpoint: Option<&Checkpoint>,
    ) {
        let targets = BTreeSet::from_iter(targets);
        match checkpoint {
            Some(Checkpoint {
                streams, retired, ..
            }) => {
                let current = streams.iter().flat_map(|stream| &stream.feeds);
                let mut feeds = current.chain(retired.iter().map(|retired| &retired.feed));
                self.resumes |= feeds.any(|feed| targets.contains(&feed.target));
            }
            None => self.unasked.extend(targets.iter().cloned()),
        }
        self.targets.extend(targets);
    }

    /// What is known of a pipeline that stored only the digest of its plan.
    pub(in crate::source) fn inferred(
        plan: String,
        subgraphs: Vec<String>,
        deployments: Vec<String>,
    ) -> Self {
        Self {
            plan,
            subgraphs: subgraphs.into_iter().collect(),
            deployments: deployments.into_iter().collect(),
            ..Self::default()
        }
    }

    pub fn has_plan_of(&self, other: &Self) -> bool {
        self.plan == other.plan
    }

    /// Fails unless this can be an edit of `stored`.
    pub(in crate::source) fn check_against(&self, stored: &Self, pipeline: &str) -> Result<()> {
        let known = Some(&stored.subgraphs).filter(|labels| !labels.is_empty());
        let reads = known.unwrap_or(&stored.deployments);
        if reads.is_empty()
            || self.resumes
            || !self.subgraphs.is_disjoint(&stored.subgraphs)
            || !self.deployments.is_disjoint(&stored.deployments)
        {
            return Ok(());
        }
        let name = printable(pipeline);
        let mut other = format!("a pipeline named `{name}`, which reads {}", some(reads));
        if !stored.targets.is_empty() {
            other = format!("{other} into {}", some(&stored.targets));
        }
        if stored.targets.is_empty() && !self.unasked.is_empty()
            || !self.unasked.is_disjoint(&stored.targets)
        {
            return Err(Error::transient(format!(
                "the source already has {other}; only a sink that is away can tell whether this file is an edit of it"
            )));
        }
        Err(Error::definite(format!(
            "the source already has {other}; this file shares no subgraph and no target with it"
        ))
        .remedy(format!(
            "give this file a `name:` of its own; or, to replace that pipeline, run `graphtap delete {name}` first"
        )))
    }
}

/// The first few names, and a count of the others.
fn some(names: &BTreeSet<String>) -> String {
    const SHOWN: usize = 3;
    let shown = Vec::from_iter(names.iter().take(SHOWN).map(|name| printable(name))).join(", ");
    match names.len().saturating_sub(SHOWN) {
        0 => shown,
        more => format!("{shown} and {more} more"),
    }
}
