//! The loss gate's judgement of a release of WAL, which needs no checkpoint.

use super::consent::Loss;
use super::loss::SourceStates;
use crate::model::short_list;
use crate::plan::{Binding, BoundPlan, FeedMapping};
use crate::sink::Capabilities;
use crate::source::SourceState;

/// What releasing a destination's WAL would put at risk.
pub fn losses_by_release(
    plan: &BoundPlan,
    capabilities: Capabilities,
    states: &SourceStates,
) -> Vec<Loss> {
    let losses = plan.streams.iter().filter_map(|stream| {
        let Binding {
            key,
            deployment,
            mappings,
        } = &stream.current;
        let needs_versions = |m: &&_| {
            FeedMapping::keeps_pruned_versions(m) || capabilities.keeps_events && !m.immutable
        };
        let targets = mappings
            .iter()
            .map(|mapping| &**mapping)
            .filter(needs_versions);
        let targets = Vec::from_iter(targets.map(|mapping| mapping.feed.target.as_str()));
        let prunes = states
            .get(&deployment.key)
            .is_none_or(SourceState::may_prune);
        let message = format!(
            "{} is pruned, so the WAL may hold the only copy of changes that {} lacks",
            key.subgraph,
            short_list(&targets)
        );
        let cause = ["release", &key.subgraph]
            .into_iter()
            .chain(targets.iter().copied());
        (prunes && !targets.is_empty()).then(|| Loss::new(cause, message, "bring the sink back"))
    });
    losses.collect()
}
