//! Checks a pipeline's streams, and compiles each against its sources' columns.

use sqlparser::tokenizer::Location;

use super::fingerprint;
use super::flatten::Flattener;
use super::key::PrimaryKey;
use super::limits::{PROBLEMS, with_large_stack};
use super::row_wise::CompiledStream;
use super::source::ColumnsOf;
use super::stateful::{Operators, StatefulStream, rank};
use super::streams::{Body, Definition, StreamGraph};
use crate::model::{Error, Result, printable};
use crate::pipeline::Plan;

/// The first problems that show without knowing any columns.
pub fn check_offline(plan: &Plan) -> Vec<Error> {
    with_large_stack(|| {
        let mut streams = StreamGraph::new(plan);
        let mut errors = Vec::new();
        for name in Vec::from_iter(streams.definitions.keys().copied()) {
            match streams.get(name) {
                Err(error) if !errors.contains(&error) => errors.push(error),
                _ => {}
            }
            if errors.len() == PROBLEMS {
                break;
            }
        }
        errors
    })
}

/// [`Compiler::sources_of`], for one stream.
pub fn sources_of(plan: &Plan, stream: &str) -> Result<Vec<usize>> {
    Compiler::new(plan).sources_of(stream)
}

/// Use one for many streams, since it parses each piece of SQL once.
pub struct Compiler<'a>(StreamGraph<'a>);

impl<'a> Compiler<'a> {
    pub fn new(plan: &'a Plan) -> Self {
        Self(StreamGraph::new(plan))
    }

    /// The sources that a stream reads, through any transforms.
    pub fn sources_of(&mut self, stream: &str) -> Result<Vec<usize>> {
        with_large_stack(|| Ok(self.0.get(stream)?.sources.iter().copied().collect()))
    }

    /// The streams that a transform's SQL names; none for a source.
    pub fn reads(&mut self, stream: &str) -> Result<Vec<String>> {
        with_large_stack(|| {
            Ok(match &self.0.get(stream)?.body {
                Body::Source { .. } => Vec::new(),
                Body::Transform(query) => {
                    Vec::from_iter(query.reads().into_iter().map(|name| name.text.clone()))
                }
            })
        })
    }

    pub fn compile(&mut self, stream: &str, columns: ColumnsOf<'_>) -> Result<Compiled> {
        let relation = with_large_stack(|| Flattener::new(&mut self.0, columns).stream(stream))?;
        let key_names = match self.0.definitions.get(stream) {
            Some(Definition::Transform(transform)) => transform.primary_key.clone(),
            _ => vec!["id".into()],
        };
        let in_key = |error: Error| {
            let (key, stream) = (printable(&key_names.join(", ")), printable(stream));
            error.at(format!("the primary key `{key}` of transform `{stream}`"))
        };
        let (plan, parsed) = (self.0.plan, self.0.get(stream)?);
        let key = PrimaryKey::named(&relation, &key_names).map_err(in_key)?;
        let id = fingerprint::with_key(&parsed.identity, &key_names);
        if relation.is_stateful() {
            let stream = StatefulStream::new(plan, (*relation).clone(), &key, id, stream);
            return stream.map(Compiled::Stateful).map_err(in_key);
        }
        if key.is_shared(&relation) {
            key.check_chains(plan, &relation).map_err(in_key)?;
            let (operators, at) = (Operators::new(plan, &parsed.sql, &id), Location::new(1, 1));
            let newest = rank::newest(&operators, &relation, &key.columns, columns, at)?;
            let stream = StatefulStream::new(plan, newest, &key, id, stream);
            return stream.map(Compiled::Stateful).map_err(in_key);
        }
        let key = key.checked(plan, &relation).map_err(in_key)?;
        let fingerprint = fingerprint::with_key(&relation.fingerprint, &key_names);
        Ok(Compiled::RowWise(CompiledStream::new(
            &relation,
            key,
            &fingerprint,
        )))
    }
}

pub enum Compiled {
    RowWise(CompiledStream),
    Stateful(StatefulStream),
}
