use std::sync::Arc;

use super::query_plan::QueryPlan;

/// Where a feed's rows come from, and where they go.
#[derive(Clone)]
pub enum Role {
    /// From an entity's table to the sink.
    Table,
    /// From an entity's table to a query, as this one of its input feeds.
    Input(Arc<QueryPlan>, usize),
    /// From this result of a query to the sink. The rest of the mapping is that of its first input,
    /// and makes no rows.
    Result(Arc<QueryPlan>, usize),
}

impl Role {
    pub fn query(&self) -> Option<&Arc<QueryPlan>> {
        match self {
            Self::Table => None,
            Self::Input(query, _) | Self::Result(query, _) => Some(query),
        }
    }

    /// Whether this is a result that reads that input.
    pub fn reads(&self, other: &Self) -> bool {
        matches!((self, other), (Self::Result(query, result), Self::Input(its_query, index))
            if query.id == its_query.id
                && query.dataflow.inputs_of(*result).contains(&query.feeds[*index].input))
    }
}
