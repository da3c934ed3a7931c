//! A pipeline, whichever dialect it was written in. Every stream that a sink reads exists;
//! the SQL is not checked here.

use crate::sink::{Handler, SinkPlan};

#[derive(Debug, Clone, PartialEq)]
pub struct Plan {
    pub name: String,
    pub sources: Vec<SourcePlan>,
    pub transforms: Vec<TransformPlan>,
    pub sinks: Vec<SinkPlan>,
    /// What the file says that has no effect here, to be logged once.
    pub notes: Vec<String>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct SourcePlan {
    /// The stream's name.
    pub name: String,
    pub entities: Entities,
    pub subgraphs: Vec<SubgraphRef>,
    pub filter: Option<String>,
    pub start_at_latest: bool,
    pub confirmations: u32,
    /// Whether a new version may lack a field that a sink holds.
    pub clears_dropped_fields: bool,
}

/// Each is named as its table or as in GraphQL.
#[derive(Debug, Clone, PartialEq)]
pub enum Entities {
    One(String),
    Listed(Vec<String>),
    /// `*`, less those in `exclude`.
    AllBut(Vec<String>),
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum SubgraphRef {
    /// Follows the name's current version.
    Name(String),
    /// Pinned to a deployment id.
    Deployment(String),
}

impl SubgraphRef {
    pub fn label(&self) -> &str {
        let (Self::Name(label) | Self::Deployment(label)) = self;
        label
    }
}

#[derive(Debug, Clone, PartialEq)]
pub struct TransformPlan {
    pub name: String,
    pub sql: String,
    pub primary_key: Vec<String>,
    /// If there is one, `sql` selects its input.
    pub handler: Option<Handler>,
}
