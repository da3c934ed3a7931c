//! What `run` would do to each target, and its summary: a few lines for each destination.

use std::collections::{BTreeMap, BTreeSet};

use indexmap::IndexMap;
use indicatif::HumanCount;
use serde::Serialize;

use crate::cli::output::{self, count, some_of};
use crate::engine::{Action, Forecast, goes_forward};
use crate::model::Result;
use crate::plan::BoundPlan;
use crate::runtime::Pipeline;
use crate::sink::Destination;

const TARGETS_NAMED: usize = 8;

/// What `run` would do with one subgraph's rows in one table, topic or path.
#[derive(Serialize)]
pub struct Step {
    sink: String,
    sink_type: &'static str,
    target: String,
    subgraph: String,
    /// `load`, `reload`, `resume`, `remove` or `leave`.
    action: &'static str,
    detail: String,
    /// Describes the sinks that share its connection.
    #[serde(skip)]
    destination: String,
    #[serde(skip)]
    work: Work,
}

/// Steps of one kind are summed up together.
#[derive(Clone, Copy)]
enum Work {
    Read { rows: i64 },
    Resume,
    Other,
}

pub async fn foresee(
    pipeline: &Pipeline,
    destination: &Destination,
    plan: &BoundPlan,
    forecast: Forecast,
) -> Result<Vec<Step>> {
    let mut feeds = BTreeMap::new();
    for binding in plan.streams.iter().map(|stream| &stream.current) {
        let rows = pipeline.catalog.estimated_rows(&binding.deployment).await?;
        for mapping in &binding.mappings {
            let size = rows.get(&mapping.feed.entity).copied().unwrap_or_default();
            feeds.insert(&mapping.feed.id, (size, mapping));
        }
    }
    let sinks = Vec::from_iter(destination.sinks.iter().map(|sink| &sink.name));
    let steps = forecast.steps.into_iter().map(|step| {
        let (rows, mapping) = feeds.get(&step.feed).copied().unzip();
        let rows = rows.unwrap_or_default();
        let read = |action| {
            let detail = format!("from about {}", count(rows, "row"));
            (action, detail, Work::Read { rows })
        };
        let other = |action, detail: &str| (action, detail.into(), Work::Other);
        let is_latest = mapping.is_some_and(|mapping| mapping.start_at_latest);
        let (action, detail, work) = match step.action {
            Action::Resume { after } => ("resume", format!("after block {after}"), Work::Resume),
            Action::ResumeLoad => other("resume", "its load"),
            Action::Load if is_latest => other("load", "nothing before the present block"),
            Action::Load => read("load"),
            Action::Reload
                if mapping.is_some_and(|m| goes_forward(destination.capabilities(), m)) =>
            {
                other("resume", "with only the blocks that it has not been sent")
            }
            Action::Reload => read("reload"),
            Action::Remove => other("remove", "the rows of a feed that the file no longer has"),
            Action::Leave => other("leave", "as it is, no longer updated"),
        };
        Step {
            sink: mapping
                .map_or(&destination.name, |own| &own.feed.sink)
                .clone(),
            sink_type: destination.kind.name,
            target: step.target,
            subgraph: step.subgraph,
            action,
            detail,
            destination: output::sinks(destination.kind.name, &sinks),
            work,
        }
    });
    let mut steps = Vec::from_iter(steps);
    steps.sort_by(|a, b| (&a.target, &a.subgraph).cmp(&(&b.target, &b.subgraph)));
    Ok(steps)
}

/// A paragraph for each destination.
pub fn summarise(steps: &[Step]) -> impl Iterator<Item = String> {
    steps
        .chunk_by(|a, b| a.destination == b.destination)
        .map(|steps| {
            let mut alike: IndexMap<_, Vec<&Step>> = IndexMap::new();
            for step in steps {
                let detail = matches!(step.work, Work::Other).then_some(&step.detail);
                alike.entry((step.action, detail)).or_default().push(step);
            }
            alike.sort_keys();
            let heading = format!("For the {}, run would:", steps[0].destination);
            let lines = alike.values().map(|alike| line(alike, steps));
            output::wrap("", &heading) + &lines.collect::<String>()
        })
}

fn line(alike: &[&Step], all: &[Step]) -> String {
    let first = alike[0];
    let detail = match first.work {
        Work::Read { .. } => {
            let rows = alike.iter().map(|step| match step.work {
                Work::Read { rows } => rows.max(0) as u64,
                _ => 0,
            });
            format!("from about {}", count(HumanCount(rows.sum()), "row"))
        }
        Work::Resume if alike.iter().any(|step| step.detail != first.detail) => {
            "after each subgraph's block".into()
        }
        _ => first.detail.clone(),
    };
    let target = |steps: &[&Step]| {
        let target = &steps[0].target;
        if steps.len() == all.iter().filter(|step| step.target == *target).count() {
            return target.clone();
        }
        let subgraphs = BTreeSet::from_iter(steps.iter().map(|step| &step.subgraph));
        format!("{target} (of {})", some_of(&Vec::from_iter(subgraphs), 3))
    };
    let targets = Vec::from_iter(alike.chunk_by(|a, b| a.target == b.target).map(target));
    // No removal goes unnamed.
    let named = match first.action {
        "remove" => targets.len(),
        _ => TARGETS_NAMED,
    };
    let targets = some_of(&targets, named);
    output::wrap("  ", &format!("{} {detail}: {targets}", first.action))
}
