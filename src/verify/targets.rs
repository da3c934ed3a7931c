//! The part of a pipeline that a command is about.

use std::sync::Arc;

use crate::model::{Error, Result, nearest, printable};
use crate::plan::bind;
use crate::runtime::{Pipeline, Resolution, current_deployments};
use crate::sink::{Destination, Feed};

/// Tables, topics, paths and sinks, by name. None stands for all.
#[derive(Debug, Clone, Default)]
pub struct Targets(pub Vec<String>);

/// The chosen feeds of one destination.
pub struct Chosen<'a> {
    pub destination: &'a Destination,
    pub feeds: Vec<Arc<Feed>>,
}

impl Targets {
    pub fn includes(&self, feed: &Feed) -> bool {
        let is_named = self.0.contains(&feed.target) || self.0.contains(&feed.sink);
        !feed.is_input() && (self.0.is_empty() || is_named)
    }

    /// Only the destinations that have any. Fails if a name stands for nothing.
    pub fn choose<'a>(
        &self,
        pipeline: &'a Pipeline,
        resolution: &Resolution,
    ) -> Result<Vec<Chosen<'a>>> {
        let current = current_deployments(resolution);
        let (mut chosen, mut known) = (Vec::new(), Vec::new());
        for destination in &pipeline.destinations {
            let bindings = bind(&pipeline.plan, &destination.sinks, &current)?;
            let mappings = bindings.iter().flat_map(|binding| &binding.mappings);
            let mut feeds = Vec::from_iter(mappings.map(|mapping| mapping.feed.clone()));
            feeds.retain(|feed| !feed.is_input());
            for feed in &feeds {
                known.extend([feed.target.clone(), feed.sink.clone()]);
            }
            feeds.retain(|feed| self.includes(feed));
            if !feeds.is_empty() {
                chosen.push(Chosen { destination, feeds });
            }
        }
        let unknown = self.0.iter().filter(|name| !known.contains(name));
        let refusal = |name: &String| {
            let cause = format!("the pipeline has no target or sink `{}`", printable(name));
            Error::invalid(cause).remedy(nearest(name, &known))
        };
        Error::all(unknown.map(refusal).collect()).map(|()| chosen)
    }
}
