use std::collections::BTreeMap;
use std::sync::Arc;

use super::options::{AnyOptions, SinkOptions};
use crate::model::{
    Change, DeploymentKey, Error, FeedId, Result, STATE_TARGET, Shape, nearest, printable,
};

/// The rows that one entity of one deployment contributes to one table, topic, path or endpoint.
#[derive(Debug, Clone, PartialEq)]
pub struct Feed {
    /// Stays the same when the subgraph moves to a new deployment, so two feeds with one id exist
    /// while one serves and the other loads.
    pub id: FeedId,
    /// The sink's name in the pipeline file.
    pub sink: String,
    /// With `{entity}` filled in.
    pub options: AnyOptions,
    /// The table, topic or path, for messages; equal for feeds that share it.
    pub target: String,
    /// Whether this pipeline has other feeds on the same target.
    pub shared: bool,
    /// Whether one of those may write the same keys.
    pub keys_overlap: bool,
    /// Whether the key tells its rows from those of another network.
    pub keyed_by_chain: bool,
    pub shape: Shape,
    /// Keeps every version, rather than the latest per entity.
    pub history: bool,
    /// The subgraph as the pipeline file names it.
    pub subgraph: String,
    pub deployment: DeploymentKey,
    /// The entity's table name.
    pub entity: String,
}

impl Feed {
    pub fn is_input(&self) -> bool {
        self.target == STATE_TARGET
    }

    /// The key, widened if this pipeline shares the target between feeds.
    pub fn key(&self) -> Vec<usize> {
        self.shape.key_when(self.shared)
    }

    /// The column that the sink's `option` names.
    pub fn column(&self, name: &str, option: &str) -> Result<usize> {
        self.shape.position(name).ok_or_else(|| {
            let known = self.shape.columns.iter().map(|column| &column.name);
            Error::definite(format!(
                "`{option}` names an unknown column `{}`",
                printable(name)
            ))
            .remedy(nearest(name, known))
        })
    }

    /// Puts the entity, key and block of a change in front of an error about it.
    pub fn in_row(&self, error: Error, change: &Change) -> Error {
        let key = change.row.key_text(&self.shape, &self.shape.key);
        let key = printable(&key.unwrap_or_default());
        error.at(format_args!(
            "{} `{key:.200}` at block {}",
            self.entity, change.id.block
        ))
    }
}

/// The names that the option `key` gives and that are no column. With `{entity}`, a name need only
/// apply to one of the sink's feeds.
pub fn unknown_columns<T: SinkOptions>(
    feeds: &[Arc<Feed>],
    key: &str,
    named: impl Fn(&T) -> Vec<&String>,
) -> Vec<Error> {
    let mut sinks = BTreeMap::new();
    for feed in feeds {
        let (_, known) = sinks
            .entry(&feed.sink)
            .or_insert((&feed.options, Vec::new()));
        known.extend(feed.shape.columns.iter().map(|column| &column.name));
    }
    let mut problems = Vec::new();
    for (sink, (options, known)) in sinks {
        let names = options.get().into_iter().flat_map(&named);
        for name in names.filter(|name| !known.contains(name)) {
            let cause = format!("`{key}` names an unknown column `{}`", printable(name));
            problems.push(
                Error::definite(cause)
                    .remedy(nearest(name, &known))
                    .in_sink(sink),
            );
        }
    }
    problems
}

/// The [`unknown_columns`] of a `schema_override`.
pub fn unused_overrides<T: SinkOptions, V: 'static>(
    feeds: &[Arc<Feed>],
    overrides: fn(&T) -> &BTreeMap<String, V>,
) -> impl Iterator<Item = Error> {
    unknown_columns(feeds, "schema_override", |options| {
        overrides(options).keys().collect()
    })
    .into_iter()
}
