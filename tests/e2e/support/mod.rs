//! The harness of the end-to-end tests. Everything blocks, panics on failure, and stops when dropped.
//!
//! ```ignore
//! let w = World::new();                       // a Postgres, w.source, w.sink, and w.subgraph ("demo")
//! w.subgraph.random_blocks(20);
//! let mut run = w.tap(&mirror(&["account"], &["pool"])).run();
//! w.subgraph.block(&[set("account", "a").with("balance", "5"), remove("account", "b")]);
//! run.catch_up(&w.sink, &w.subgraph);
//! w.subgraph.assert_latest("account", &w.sink, "account");
//! w.subgraph.assert_history("pool", &w.sink, "pool_history");
//! ```
//!
//! | Type | Is | Chiefly |
//! |---|---|---|
//! | [`World`] | A source, a sink and an imitated subgraph | `new`, `on`, `tap`, `assert_mirrored`, `assert_untouched` |
//! | [`Live`] | The same with the real graph-node | `new`, `with`, `tap` |
//! | [`Postgres`] | A cluster of its own | `start`, `with`, `with_tls`, `database`, `role`, `stop`, `crash`, `resume`, `restart`, `backup`, `restore`, `standby`, `fail_over_to` |
//! | [`PgBouncer`] | A pooler in transaction mode | `to`, `with`, `url`, `client` |
//! | [`Db`] | One database | `url`, `url_as`, `url_via`, `run`, `value`, `column`, `rows`, `count`, `has`, `client`, `progress` |
//! | [`Deployment`] | One `sgdN` schema, real or imitated | `head`, `latest`, `latest_at`, `history`, `assert_latest`, `assert_history` |
//! | [`Imitation`] | graph-node's writes in SQL; a `Deployment` too | `deploy`, `block`, `batch`, `bulk`, `random_blocks`, `revert_to`, `truncate`, `prune_by_delete`, `prune_by_rebuild`, `graft`, `copy_to`, `remove`, `keep_writing` |
//! | [`GraphNode`] | The real graph-node and a chain | `start`, `deploy`, `mine`, `reorg`, `sync`, `entities`, `assert_graphql` |
//! | [`Kafka`] | A real broker | `shared`, `with`, `with_tls`, `topic`, `secret`, `records`, `crash`, `resume` |
//! | [`ClickHouse`], [`MySql`], [`OpenSearch`], [`Receiver`], [`Queue`], [`Registry`], [`S3`], [`Lake`] | The other sinks' peers and readers | `state`, with `Deployment::assert_latest_rows` |
//! | [`Tap`] | graphtap and a pipeline file | `secret`, `env`, `arg`, `once`, `validate`, `run`, `on_file`, `command` |
//! | [`Running`] | A live graphtap | `catch_up`, `until`, `until_logged`, `terminate`, `kill`, `wait` |
//! | [`Output`] | A finished one | `succeeds`, `fails`, `stdout`, `stderr`, `json_lines` |
//! | [`Terminal`] | graphtap on a pseudo-terminal | `answer`, `expect`, `exit_code` |
//! | [`Browser`] | Headless Chromium | `open`, `texts`, `evaluate`, `screenshot` |
//! | [`Proxy`] | A faulty network | `stall`, `stall_requests`, `resume`, `cut`, `refuse`, `redirect`, `go_silent`, `drop_reply_to` |
//! | [`Process`] | Any other server | `spawn`, with [`script`], [`free_port`], [`temp_dir`] and [`install`] |
//!
//! Wait with [`eventually`], or with `Running::until`, which also notices that graphtap has ended.

// Each topic uses a part of this, and a topic may be compiled out with its feature.
#![allow(dead_code, unused_imports)]

mod browser;
mod clickhouse;
mod deployment;
mod graph_node;
mod held_receiver;
mod imitation;
mod json_rows;
mod kafka;
mod lake;
mod lifecycle;
mod live;
mod manual;
mod mysql;
mod opensearch;
mod pgbouncer;
mod postgres;
mod process;
mod proxy;
mod receiver;
mod registry;
mod relay;
mod s3;
mod scenarios;
mod sqs;
mod tap;
mod terminal;
mod world;
mod writes;

pub use self::clickhouse::ClickHouse;
pub use self::postgres::{Db, Postgres, ident, literal};
pub use browser::Browser;
pub use deployment::{Deployment, assert_same_rows, deployment_id};
pub use graph_node::GraphNode;
pub use held_receiver::HeldReceiver;
pub use imitation::{Imitation, Writer};
pub use kafka::{Kafka, Record};
pub use lake::{Lake, duckdb};
pub use lifecycle::Layout;
pub use live::Live;
pub use manual::examples;
pub use mysql::{Flavor, MySql};
pub use opensearch::OpenSearch;
pub use pgbouncer::PgBouncer;
pub use process::{PATIENCE, Process, eventually, free_port, http, install, script, temp_dir};
pub use proxy::Proxy;
pub use receiver::{Receiver, rows_by_recipe};
pub use registry::Registry;
pub use relay::{forward, listen};
pub use s3::S3;
pub use scenarios::{
    lose_slot, pipeline_to, through_a_reload, through_reorgs_and_kills, write_awkward_values,
};
pub use sqs::Queue;
pub use tap::{Output, Running, Tap};
pub use terminal::Terminal;
pub use world::{ENTITIES, MUTABLE, World, mirror, mirror_of};
pub use writes::{Write, remove, set};
