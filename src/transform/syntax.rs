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
        for input in self.selects.iter().flat_map(Select::inputs) {
            match input {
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
    pub distinct: bool,
    pub items: Vec<OutputItem>,
    pub from: Table,
    /// Each may read the columns of those before it.
    pub joins: Vec<Join>,
    pub filter: Option<SyntaxNode>,
    pub groups: Vec<SyntaxNode>,
    pub having: Option<SyntaxNode>,
    pub qualify: Option<SyntaxNode>,
    pub limit: Option<Limit>,
}

impl Select {
    /// `SELECT * FROM query`.
    pub fn all_of(query: Rc<Query>, at: Location) -> Self {
        Self {
            at,
            distinct: false,
            items: vec![OutputItem::Star { qualifier: None }],
            from: Table {
                input: Input::Query(query),
                qualifiers: Vec::new(),
                joins: Vec::new(),
                at,
            },
            joins: Vec::new(),
            filter: None,
            groups: Vec::new(),
            having: None,
            qualify: None,
            limit: None,
        }
    }

    pub fn unnests(&self) -> impl Iterator<Item = &Unnest> {
        self.joins.iter().filter_map(|join| match join {
            Join::Unnest(unnest) => Some(unnest),
            Join::Table { .. } => None,
        })
    }

    /// The expressions that are worked out after any grouping.
    pub fn outputs(&self) -> impl Iterator<Item = &SyntaxNode> {
        let items = self.items.iter().filter_map(|item| match item {
            OutputItem::Value { node, .. } => Some(node),
            OutputItem::Star { .. } => None,
        });
        let order = self.limit.iter().flat_map(|limit| &limit.order);
        items
            .chain(&self.having)
            .chain(&self.qualify)
            .chain(order.map(|(node, _)| node))
    }

    /// Whether it makes one row of several.
    pub fn is_grouped(&self) -> bool {
        let is_aggregate = |node: &SyntaxNode| matches!(node.term, Term::Aggregate(_));
        !self.groups.is_empty()
            || self.having.is_some()
            || self.outputs().flat_map(SyntaxNode::all).any(is_aggregate)
    }

    /// All that it reads: in FROM, and in the subqueries of its expressions.
    pub fn inputs(&self) -> Vec<&Input> {
        let (mut inputs, mut nodes) = (vec![&self.from.input], Vec::new());
        let mut joins = Vec::from_iter(self.joins.iter().rev());
        while let Some(join) = joins.pop() {
            match join {
                Join::Unnest(unnest) => nodes.push(&unnest.list),
                Join::Table { table, on, .. } => {
                    joins.extend(table.joins.iter().rev());
                    inputs.push(&table.input);
                    if let JoinOn::Condition(condition) = on {
                        nodes.push(condition);
                    }
                }
            }
        }
        nodes.extend(self.filter.iter().chain(&self.groups).chain(self.outputs()));
        for node in nodes.into_iter().flat_map(SyntaxNode::all) {
            if let Term::Exists(input) | Term::In(input) = &node.term {
                inputs.push(input);
            }
        }
        inputs
    }
}

/// A stream or a subquery in FROM.
#[derive(Debug)]
pub struct Table {
    pub input: Input,
    /// What a column may be qualified with.
    pub qualifiers: Vec<String>,
    /// Those that are in brackets with it.
    pub joins: Vec<Join>,
    pub at: Location,
}

#[derive(Debug)]
pub enum Join {
    Unnest(Unnest),
    Table {
        table: Table,
        kind: JoinKind,
        on: JoinOn,
    },
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum JoinKind {
    Inner,
    Left,
    Right,
    Full,
    /// Each left row once, with whether it has a match.
    Exists,
}

impl JoinKind {
    /// Whether a row of the left side (0) or the right (1) appears although it has no match.
    pub fn keeps(self, side: usize) -> bool {
        match self {
            Self::Inner => false,
            Self::Left | Self::Exists => side == 0,
            Self::Right => side == 1,
            Self::Full => true,
        }
    }
}

#[derive(Debug)]
pub enum JoinOn {
    Condition(SyntaxNode),
    Using(Vec<Name>),
    /// After a comma or CROSS JOIN, the equalities are in WHERE.
    Filter,
}

#[derive(Debug)]
pub struct Unnest {
    pub list: SyntaxNode,
    pub alias: String,
    /// The item's, and with ORDINALITY the position's.
    pub columns: Vec<Name>,
}

/// ORDER BY with LIMIT.
#[derive(Debug)]
pub struct Limit {
    pub order: Vec<(SyntaxNode, Direction)>,
    pub offset: u32,
    pub count: u32,
    pub at: Location,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Direction {
    pub descending: bool,
    pub nulls_last: bool,
}

impl Direction {
    pub const DESCENDING: Self = Self {
        descending: true,
        nulls_last: true,
    };
}

#[derive(Debug, Clone)]
pub enum Input {
    Stream(Name),
    /// A subquery, or a WITH query, which every use shares.
    Query(Rc<Query>),
}

impl PartialEq for Input {
    fn eq(&self, other: &Self) -> bool {
        matches!((self, other), (Self::Query(a), Self::Query(b)) if Rc::ptr_eq(a, b))
    }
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

#[derive(Debug, Clone)]
pub struct SyntaxNode {
    pub term: Term,
    pub args: Vec<SyntaxNode>,
    pub at: Location,
}

/// Wherever they stand in the SQL.
impl PartialEq for SyntaxNode {
    fn eq(&self, other: &Self) -> bool {
        self.term == other.term && self.args == other.args
    }
}

impl SyntaxNode {
    pub fn leaf(term: Term, at: Location) -> Self {
        Self {
            term,
            args: Vec::new(),
            at,
        }
    }

    /// A call that is pointed at by its first argument.
    pub fn call(name: &str, args: Vec<Self>) -> Self {
        let at = args.first().map_or(Location::new(1, 1), |arg| arg.at);
        Self {
            term: Term::Call(name.into()),
            args,
            at,
        }
    }

    pub fn is_call(&self, name: &str) -> bool {
        matches!(&self.term, Term::Call(own) if own == name)
    }

    /// It, and all the nodes within it.
    pub fn all(&self) -> impl Iterator<Item = &Self> {
        let mut stack = vec![self];
        std::iter::from_fn(move || {
            let node = stack.pop()?;
            stack.extend(node.args.iter().rev());
            Some(node)
        })
    }

    /// The conditions that must all hold for this one to.
    pub fn conjuncts(&self) -> Vec<&Self> {
        match self.is_call("AND") {
            true => self.args.iter().flat_map(Self::conjuncts).collect(),
            false => vec![self],
        }
    }

    pub fn is_literal(&self) -> bool {
        matches!(
            self.term,
            Term::Null | Term::Boolean(_) | Term::Number(_) | Term::Text(_) | Term::Bytes(_)
        )
    }

    /// Whether it may be worked out for rows that an earlier condition would have kept from it.
    pub fn cannot_fail(&self) -> bool {
        const SAFE: &str = "AND, OR, NOT, =, <>, <, <=, >, >=, IN, BETWEEN, IS NULL, IS TRUE, IS FALSE, \
            IS DISTINCT FROM, COALESCE";
        self.all().all(|node| match &node.term {
            Term::Call(name) => SAFE.split(", ").any(|safe| safe == name),
            Term::Column { .. } | Term::Resolved(_) => true,
            _ => node.is_literal(),
        })
    }

    pub fn has_subquery(&self) -> bool {
        let mut nodes = self.all();
        nodes.any(|node| matches!(node.term, Term::Exists(_) | Term::In(_)))
    }

    /// Replaces, from the outside in, each node for which `replacement` gives another.
    pub fn rewrite<E>(
        &mut self,
        replacement: &mut impl FnMut(&Self) -> Result<Option<Self>, E>,
    ) -> Result<(), E> {
        match replacement(self)? {
            Some(new) => *self = new,
            None => (self.args.iter_mut()).try_for_each(|arg| arg.rewrite(replacement))?,
        }
        Ok(())
    }
}

#[derive(Debug, Clone, PartialEq)]
pub enum Term {
    Column {
        qualifier: Option<String>,
        name: String,
    },
    /// A column by its place in the select's input, once names are resolved.
    Resolved(usize),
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
    /// Its arguments are the value, the FILTER, and what it is ordered by.
    Aggregate(Aggregate),
    /// Its arguments are the partition's, and then one for each direction.
    RowNumber(Vec<Direction>),
    Exists(Input),
    /// Its argument is the value that is looked for.
    In(Input),
}

#[derive(Debug, Clone, PartialEq)]
pub struct Aggregate {
    pub function: AggregateFunction,
    pub distinct: bool,
    pub order: Vec<Direction>,
}

#[derive(Debug, Clone, PartialEq)]
pub enum AggregateFunction {
    Count,
    Sum,
    Min,
    Max,
    Array,
    /// LISTAGG, with its separator.
    Text(String),
}
