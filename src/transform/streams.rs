//! The plan's streams as a graph: which transform reads which, down to the sources.

use std::collections::HashMap;
use std::rc::Rc;

use indexmap::{IndexMap, IndexSet};

use super::limits::{ARMS, NESTING};
use super::sql::Sql;
use super::syntax::{Query, SyntaxNode};
use super::{fingerprint, parse};
use crate::model::{Error, Result, digest, nearest, printable};
use crate::pipeline::{Entities, Plan, SourcePlan, TransformPlan};

pub struct ParsedStream {
    pub sql: Sql,
    pub body: Body,
    /// The sources that it reads, through any transforms, in the order that they are named.
    pub sources: IndexSet<usize>,
    /// Changes with the words of its SQL, and with anything in the file that decides what it reads.
    pub identity: String,
    height: usize,
}

pub enum Body {
    Source {
        index: usize,
        filter: Option<SyntaxNode>,
    },
    Transform(Rc<Query>),
}

#[derive(Clone, Copy)]
pub enum Definition<'a> {
    /// An index into the plan's sources.
    Source(usize),
    Transform(&'a TransformPlan),
}

/// Parses each stream once, when it is first asked for.
pub struct StreamGraph<'a> {
    pub plan: &'a Plan,
    pub definitions: IndexMap<&'a str, Definition<'a>>,
    parsed: HashMap<String, Result<Rc<ParsedStream>>>,
    /// The transforms being parsed, each reading the next.
    path: Vec<String>,
}

impl<'a> StreamGraph<'a> {
    pub fn new(plan: &'a Plan) -> Self {
        let sources = plan.sources.iter().enumerate();
        let sources = sources.map(|(index, source)| (&*source.name, Definition::Source(index)));
        let transforms = plan.transforms.iter();
        let transforms =
            transforms.map(|transform| (&*transform.name, Definition::Transform(transform)));
        Self {
            plan,
            definitions: sources.chain(transforms).collect(),
            parsed: HashMap::new(),
            path: Vec::new(),
        }
    }

    pub fn get(&mut self, name: &str) -> Result<Rc<ParsedStream>> {
        if let Some(known) = self.parsed.get(name) {
            return known.clone();
        }
        self.path.push(name.into());
        let parsed = self.parse(name).map(Rc::new);
        self.path.pop();
        self.parsed.insert(name.into(), parsed.clone());
        parsed
    }

    fn unknown(&self, name: &str) -> Error {
        Error::invalid(format!(
            "there is no source or transform `{:.200}`",
            printable(name)
        ))
        .remedy(nearest(name, self.definitions.keys()))
    }

    fn parse(&mut self, name: &str) -> Result<ParsedStream> {
        match self.definitions.get(name).copied() {
            Some(Definition::Source(index)) => parse_source(&self.plan.sources[index], index),
            Some(Definition::Transform(transform)) => self.parse_transform(transform),
            None => Err(self.unknown(name)),
        }
    }

    fn parse_transform(&mut self, transform: &TransformPlan) -> Result<ParsedStream> {
        let sql = Sql {
            owner: format!("the SQL of transform `{}`", printable(&transform.name)),
            text: transform.sql.clone(),
        };
        let (query, mut parts) = parse::query(&sql)?;
        let (mut sources, mut height) = (IndexSet::new(), 0);
        for read in query.reads() {
            let too_deep = || {
                sql.error(
                    read.at,
                    format!("more than {NESTING} transforms read one another in a chain"),
                )
            };
            if let Some(start) = self.path.iter().position(|name| *name == read.text) {
                let circle = self.path[start..].join("`, which reads `");
                let message = format!(
                    "transforms form a cycle: `{circle}`, which reads `{}`",
                    read.text
                );
                return Err(sql
                    .error(read.at, message)
                    .remedy("let one of them read a source"));
            }
            if !self.definitions.contains_key(&*read.text) {
                return Err(sql.point(read.at, self.unknown(&read.text)));
            }
            if let Some(Definition::Transform(input)) = self.definitions.get(&*read.text)
                && input.handler.is_some()
                && transform.handler.is_none()
            {
                return Err(sql
                    .error(read.at, "SQL cannot read a handler's rows")
                    .remedy("put the SQL before the handler, or in a view in the sink"));
            }
            if self.path.len() > NESTING {
                return Err(too_deep());
            }
            let input = self.get(&read.text)?;
            height = height.max(input.height + 1);
            if height > NESTING {
                return Err(too_deep());
            }
            parts.push(input.identity.clone());
            sources.extend(&input.sources);
            if sources.len() > ARMS {
                return Err(sql.too_many_selects(read.at));
            }
        }
        Ok(ParsedStream {
            sql,
            body: Body::Transform(query),
            sources,
            identity: digest(parts, 32),
            height,
        })
    }
}

fn parse_source(source: &SourcePlan, index: usize) -> Result<ParsedStream> {
    let sql = Sql {
        owner: format!("the filter of source `{}`", printable(&source.name)),
        text: source.filter.clone().unwrap_or_default(),
    };
    let filter = parse::predicate(&sql)?;
    let mut parts = vec![
        fingerprint::of_source(filter.as_ref()),
        format!("{} {}", source.start_at_latest, source.confirmations),
    ];
    parts.extend(source.subgraphs.iter().map(|it| it.label().to_owned()));
    if let Entities::One(entity) = &source.entities {
        parts.push(entity.clone());
    }
    Ok(ParsedStream {
        sql,
        identity: digest(parts, 32),
        body: Body::Source { index, filter },
        sources: [index].into(),
        height: 0,
    })
}
