//! The SQL that graphtap runs, before any column is known. Every operator is a call.

use std::collections::HashSet;
use std::rc::Rc;

use sqlparser::tokenizer::Location;

use super::types::CastTarget;

#[derive(Debug)]
pub struct Query {
    /// One, or the arms of a `UNION ALL`.
    pub selects: Vec<Select>,
    /// The longest chain of queries from this one down.
    pub height: usize,
}

impl Query {
    /// The streams that it reads, through any subqueries, in the order that they are named.
    pub fn reads(&self) -> Vec<&Name> {
        let mut names = Vec::new();
        self.add_reads(&mut names, &mut HashSet::new());
        names
    }

    fn add_reads<'a>(&'a self, names: &mut Vec<&'a Name>, visited: &mut HashSet<*const Self>) {
        for select in &self.selects {
            match &select.from {
                Input::Stream(name) => names.push(name),
                Input::Query(query) if visited.insert(Rc::as_ptr(query)) => {
                    query.add_reads(names, visited)
                }
                Input::Query(_) => {}
            }
        }
    }
}

#[derive(Debug)]
pub struct Select {
    pub at: Location,
    pub items: Vec<OutputItem>,
    pub from: Input,
    /// What a column may be qualified with.
    pub qualifiers: Vec<String>,
    /// Each may read the columns of those before it.
    pub unnests: Vec<Unnest>,
    pub filter: Option<SyntaxNode>,
}

#[derive(Debug)]
pub struct Unnest {
    pub list: SyntaxNode,
    pub alias: String,
    /// The item's, and with ORDINALITY the position's.
    pub columns: Vec<Name>,
}

/// What follows FROM. Joins and aggregations would be further kinds of input.
#[derive(Debug, Clone)]
pub enum Input {
    Stream(Name),
    /// A subquery, or a WITH query, which every use shares.
    Query(Rc<Query>),
}

#[derive(Debug, Clone)]
pub struct Name {
    pub text: String,
    pub at: Location,
}

#[derive(Debug)]
pub enum OutputItem {
    Star {
        qualifier: Option<Name>,
    },
    Value {
        node: SyntaxNode,
        alias: Option<String>,
    },
}

#[derive(Debug)]
pub struct SyntaxNode {
    pub term: Term,
    pub args: Vec<SyntaxNode>,
    pub at: Location,
}

#[derive(Debug)]
pub enum Term {
    Column {
        qualifier: Option<String>,
        name: String,
    },
    Null,
    Boolean(bool),
    Number(String),
    Text(String),
    Bytes(Vec<u8>),
    Cast {
        target: CastTarget,
        or_null: bool,
    },
    /// A function or an operator, in upper case.
    Call(String),
}
