//! Checks a pipeline file and turns it into a plan.

use std::collections::{BTreeSet, HashSet};
use std::io::Read;
use std::path::Path;

use super::format::{HOSTING_KEYS, Source};
use super::plan::{Entities, Plan, SourcePlan, TransformPlan};
use super::report::{MAX_PROBLEMS, report};
use super::source::{self, VersionLabels};
use super::{sink, transform};
use crate::config::yaml::{self, MAX_BYTES};
use crate::config::{Content, Entry, Node, Place, Problem, canonical};
use crate::model::{Error, Result, printable};
use crate::sink::{ENTITY_PLACEHOLDER, SinkPlan};

const TOP_KEYS: [&str; 6] = [
    "name",
    "sources",
    "transforms",
    "sinks",
    "definition",
    "description",
];

pub fn read(file: &Path) -> Result<Plan> {
    let place = printable(&file.display().to_string());
    let mut bytes = Vec::new();
    std::fs::File::open(file)
        .and_then(|open| open.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes))
        .map_err(|error| Error::invalid(format!("cannot read {place}: {error}")))?;
    check_size(bytes.len(), file)?;
    let text = std::str::from_utf8(&bytes).map_err(|error| {
        let valid = bytes.iter().take(error.valid_up_to());
        let line = valid.filter(|byte| **byte == b'\n').count() + 1;
        Error::invalid(format!("{place}:{line}: the file is not UTF-8 text"))
            .remedy("save it as UTF-8")
    })?;
    parse(text, file)
}

/// `file` is for messages and the default name.
pub fn parse(text: &str, file: &Path) -> Result<Plan> {
    check_size(text.len(), file)?;
    let text = text.trim_start_matches('\u{feff}');
    let stem = file.file_stem().unwrap_or_default().to_string_lossy();
    let mut reader = Reader::default();
    let plan = yaml::parse(text).and_then(|root| reader.pipeline(root, &stem));
    match reader.note(plan) {
        Some(plan) if reader.problems.is_empty() => Ok(plan),
        _ => {
            let problems = yaml::pasted(text).map_or(reader.problems, |cause| vec![cause]);
            Err(report(problems, text, file))
        }
    }
}

fn check_size(bytes: usize, file: &Path) -> Result<()> {
    if bytes <= MAX_BYTES {
        return Ok(());
    }
    let message = format!("the file is larger than {} MiB", MAX_BYTES >> 20);
    Err(Error::invalid(message)
        .at(printable(&file.display().to_string()))
        .remedy("split it into several pipelines"))
}

/// One source, transform or sink.
struct Item {
    name: Option<String>,
    node: Node,
}

#[derive(Default)]
struct Reader {
    problems: Vec<Problem>,
    /// Also those whose definition has a problem, so that it is reported only once.
    streams: BTreeSet<String>,
    wildcards: HashSet<String>,
    labels: VersionLabels,
}

impl Reader {
    fn note<T>(&mut self, result: Result<T, Problem>) -> Option<T> {
        result.map_err(|problem| self.problems.push(problem)).ok()
    }

    fn pipeline(&mut self, mut root: Node, stem: &str) -> Result<Plan, Problem> {
        if let (Some(definition), Content::Map(entries)) =
            (root.take("definition"), &mut root.content)
        {
            entries.extend_from_slice(definition.entries()?);
        }
        self.check_top_keys(&root)?;
        let name = match root.get("name") {
            Some(name) => name.decode::<Option<String>>()?,
            None => None,
        };
        let name = name.unwrap_or_else(|| stem.to_owned());
        let name = self.note(root.filled("name", name)).unwrap_or_default();
        let sources = self.section(&mut root, "sources", Self::source);
        let transforms = self.section(&mut root, "transforms", Self::transform);
        let mut names = HashSet::new();
        let sinks = self.section(&mut root, "sinks", |reader, item| {
            let mut sink = sink::read(&item.node)?;
            reader.check_input(&sink, &item.node)?;
            sink.handlers = transform::handlers_of(&sink.from, &transforms);
            let unnamed = format!("{}_{}", sink.kind.name, sink.from);
            sink.name = match &item.name {
                Some(name) => name.clone(),
                None if names.contains(&unnamed) => format!("{unnamed}_{}", names.len() + 1),
                None => unnamed,
            };
            if !names.insert(sink.name.clone()) {
                return Err(Problem::new(format!("two sinks are named `{}`", sink.name)));
            }
            Ok(sink)
        });
        Ok(Plan {
            name,
            sources: sources.concat(),
            transforms,
            sinks,
            notes: Vec::from_iter(self.labels.note()),
        })
    }

    fn check_top_keys(&mut self, root: &Node) -> Result<(), Problem> {
        let mut seen = HashSet::new();
        for entry in root.entries()? {
            let key = canonical(&entry.key);
            if TOP_KEYS.contains(&key.as_str()) {
                if !seen.insert(key.clone()) && key != "description" {
                    let twice = Problem::new(format!("the key `{key}` is given twice"));
                    return Err(twice.at(entry.place));
                }
            } else if !HOSTING_KEYS.contains(&key.as_str()) && !key.starts_with("x-") {
                let known = TOP_KEYS.iter().chain(HOSTING_KEYS);
                return Err(Problem::unknown("key", &entry.key, known).at(entry.place));
            }
        }
        Ok(())
    }

    /// Reads a section of either dialect: a list, or a mapping by name.
    fn section<T>(
        &mut self,
        root: &mut Node,
        key: &str,
        mut read: impl FnMut(&mut Self, &Item) -> Result<T, Problem>,
    ) -> Vec<T> {
        let section = root.take(key);
        let place = section.as_ref().map_or(Place::default(), |node| node.place);
        let nodes: Vec<(Option<String>, Node)> = match section.map(|node| node.content) {
            Some(Content::List(nodes)) => nodes.into_iter().map(|node| (None, node)).collect(),
            Some(Content::Map(entries)) => {
                let remark = |entry: &Entry| {
                    entry.key == "description" && matches!(entry.value.content, Content::Text(_))
                };
                let named = entries.into_iter().filter(|entry| !remark(entry));
                let named = named.map(|entry| {
                    (
                        Some(entry.key),
                        Node {
                            place: entry.place,
                            ..entry.value
                        },
                    )
                });
                named.collect()
            }
            Some(Content::Text(_)) => {
                let problem = Problem::new(format!("`{key}` must be a list or a mapping"));
                self.problems.push(problem.at(place));
                return Vec::new();
            }
            Some(Content::Null) | None => Vec::new(),
        };
        if nodes.is_empty() && key != "transforms" {
            let problem = Problem::new(format!("the pipeline has no {key}"));
            self.problems
                .push(problem.remedy(format!("add one under `{key}:`")).at(place));
        }
        let mut plans = Vec::new();
        for (name, mut node) in nodes {
            if self.problems.len() >= MAX_PROBLEMS {
                break;
            }
            let place = node.place;
            let reference = node.take("reference_name").map(|name| name.decode());
            let plan = reference
                .transpose()
                .and_then(|reference: Option<Option<String>>| {
                    let name = name.or(reference.flatten());
                    read(self, &Item { name, node })
                });
            plans.extend(self.note(plan.map_err(|problem| problem.at(place))));
        }
        plans
    }

    fn declare(&mut self, stream: &str) -> Result<String, Problem> {
        if self.streams.insert(stream.to_owned()) {
            return Ok(stream.to_owned());
        }
        Err(Problem::new(format!("two streams are named `{stream}`"))
            .remedy("give every source and transform a name of its own"))
    }

    /// A source with both a name and a `namespace` is two streams.
    fn source(&mut self, Item { name, node }: &Item) -> Result<Vec<SourcePlan>, Problem> {
        let mut names = Vec::from_iter(name.as_deref().map(|n| self.declare(n)).transpose()?);
        let Source::SubgraphEntity(source) = node.decode()?;
        let entities = source::entities(&source, node)?;
        let spaced = match (&source.namespace, &entities) {
            (None, _) => None,
            (Some(space), Entities::One(entity)) => Some(format!("{space}.{entity}")),
            (Some(space), _) => Some(format!("{space}.*")),
        };
        if let Some(spaced) = spaced.filter(|spaced| !names.contains(spaced)) {
            names.push(self.declare(&spaced)?);
        }
        if names.is_empty() {
            return Err(unnamed());
        }
        if !matches!(entities, Entities::One(_)) {
            self.wildcards.extend(names.clone());
        }

        let plan = source::read(source, entities, node, &mut self.labels)?;
        let named = |name| SourcePlan {
            name,
            ..plan.clone()
        };
        Ok(names.into_iter().map(named).collect())
    }

    fn transform(&mut self, Item { name, node }: &Item) -> Result<TransformPlan, Problem> {
        let name = self.declare(name.as_deref().ok_or_else(unnamed)?)?;
        transform::read(name, node)
    }

    fn check_input(&self, sink: &SinkPlan, node: &Node) -> Result<(), Problem> {
        if !self.streams.contains(&sink.from) {
            let unknown = Problem::unknown("stream", &sink.from, &self.streams);
            return Err(unknown.at(node.place_of("from")));
        }
        match sink.options.boxed().target_key() {
            Some((key, target))
                if !target.contains(ENTITY_PLACEHOLDER) && self.wildcards.contains(&sink.from) =>
            {
                Err(Problem::new(format!(
                    "`{}` is several entities, so `{key}` must contain `{ENTITY_PLACEHOLDER}`",
                    sink.from
                ))
                .remedy(format!(
                    "write, for example, `{key}: \"{ENTITY_PLACEHOLDER}\"`"
                ))
                .at(node.place_of(key)))
            }
            _ => Ok(()),
        }
    }
}

fn unnamed() -> Problem {
    Problem::new("the key `referenceName` is missing")
}
