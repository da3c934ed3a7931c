//! The databases of the tests against the real graph-node.

use super::{Db, GraphNode, Postgres, Tap};

/// Like [`super::World`], with the real graph-node and nothing deployed yet. As in production,
/// graph-node's role, `graph`, owns its database and is no superuser.
pub struct Live {
    pub node: GraphNode,
    pub source: Db,
    pub sink: Db,
    pub postgres: Postgres,
}

impl Live {
    pub fn new() -> Self {
        Self::with(&[])
    }

    /// With environment variables for graph-node.
    pub fn with(env: &[(&str, &str)]) -> Self {
        let postgres = Postgres::start();
        let (source, sink) = (postgres.database("source"), postgres.database("sink"));
        postgres.role("graph", "");
        source.run(
            "alter database source owner to graph;
             create extension pg_trgm; create extension btree_gist;
             create extension pg_stat_statements; create extension postgres_fdw;
             grant usage on foreign data wrapper postgres_fdw to graph",
        );
        Self {
            node: GraphNode::with(&source, &source.url_as("graph"), env),
            source,
            sink,
            postgres,
        }
    }

    /// graphtap as the superuser, with this sink as the secret `SINK`.
    pub fn tap(&self, yaml: &str) -> Tap {
        Tap::new(yaml)
            .source(&self.source.url())
            .secret("SINK", &self.sink.url())
    }
}
