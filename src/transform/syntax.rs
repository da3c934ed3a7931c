//! The SQL that graphtap runs, before any column is known. Every operator is a call.

use std::rc::Rc;

use sqlparser::tokenizer::Location;

use super::types::Target;

#[derive(Debug)]
pub struct Query {
    /// One, or the arms of a `UNION ALL`.
    pub selects: Vec<Select>,
    /// Each stream that it reads, once.
    pub reads: Vec<Name>,
    /// The longest chain of queries from this one down.
    pub height: usize,
}

#[derive(Debug)]
pub struct Select {
    pub at: Location,
    pub items: Vec<Item>,
    pub from: Input,
    /// What a column may be qualified with.
    pub qualifiers: Vec<String>,
    pub filter: Option<Node>,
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
pub enum Item {
    Star { qualifier: Option<Name> },
    Value { node: Node, alias: Option<String> },
}

#[derive(Debug)]
pub struct Node {
    pub term: Term,
    pub args: Vec<Node>,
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
        target: Target,
        or_null: bool,
    },
    /// A function or an operator, in upper case.
    Call(String),
}
