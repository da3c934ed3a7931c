//! A pipeline as a drawing: names and what reads what, with no SQL and no option of a sink.

use std::collections::{BTreeSet, HashMap};

use serde::Serialize;

use crate::pipeline::Plan;
use crate::sink::Destination;
use crate::transform::Compiler;

/// With more streams than this, those of one kind that read the same nodes share a node.
const STREAMS_APART: usize = 10;

/// Each node comes after those that it reads, and the sinks are in the order of the destinations.
#[derive(Default, Serialize)]
pub struct Graph(Vec<Node>);

#[derive(Serialize)]
struct Node {
    kind: Kind,
    names: Vec<String>,
    inputs: BTreeSet<usize>,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Kind {
    Subgraph,
    Source,
    Transform,
    Sink,
}

struct Builder<'a> {
    plan: &'a Plan,
    compiler: Compiler<'a>,
    nodes: Vec<Node>,
    streams: HashMap<String, usize>,
}

impl Graph {
    pub fn of(plan: &Plan, destinations: &[Destination]) -> Self {
        let mut builder = Builder {
            plan,
            compiler: Compiler::new(plan),
            nodes: Vec::new(),
            streams: HashMap::new(),
        };
        for Destination { sinks, .. } in destinations {
            let inputs = BTreeSet::from_iter(sinks.iter().map(|sink| builder.stream(&sink.from)));
            builder.nodes.push(Node {
                kind: Kind::Sink,
                names: sinks.iter().map(|sink| sink.name.clone()).collect(),
                inputs,
            });
        }
        Self(builder.nodes)
    }
}

impl Builder<'_> {
    fn stream(&mut self, name: &str) -> usize {
        if let Some(known) = self.streams.get(name) {
            return *known;
        }
        let plan = self.plan;
        let (kind, inputs) = match plan.sources.iter().find(|source| source.name == name) {
            Some(source) => {
                let subgraphs = source
                    .subgraphs
                    .iter()
                    .map(|own| self.subgraph(own.label()));
                (Kind::Source, BTreeSet::from_iter(subgraphs))
            }
            None => {
                // A file whose SQL is wrong is never run.
                let reads = self.compiler.reads(name).unwrap_or_default();
                let inputs = reads.iter().map(|input| self.stream(input));
                (Kind::Transform, inputs.collect())
            }
        };
        let merges = plan.sources.len() + plan.transforms.len() > STREAMS_APART;
        let alike = |node: &Node| merges && node.kind == kind && node.inputs == inputs;
        let index = self.nodes.iter().position(alike);
        let index = index.unwrap_or_else(|| self.add(kind, inputs));
        self.nodes[index].names.push(name.into());
        self.streams.insert(name.into(), index);
        index
    }

    fn subgraph(&mut self, label: &str) -> usize {
        let is_it = |node: &Node| node.kind == Kind::Subgraph && node.names == [label];
        self.nodes.iter().position(is_it).unwrap_or_else(|| {
            let index = self.add(Kind::Subgraph, BTreeSet::new());
            self.nodes[index].names.push(label.into());
            index
        })
    }

    fn add(&mut self, kind: Kind, inputs: BTreeSet<usize>) -> usize {
        self.nodes.push(Node {
            kind,
            names: Vec::new(),
            inputs,
        });
        self.nodes.len() - 1
    }
}
