//! The Postgres sink among people's own tables, views, policies and poolers.

mod altered;
mod constraints;
mod hosted;
mod partitions;
mod shared;
mod views;

use crate::support::*;

/// Enough of them to tell a refilled table from one that only has the latest blocks.
fn with_accounts() -> World {
    let w = World::new();
    w.subgraph.bulk("account", 200);
    w
}

/// Makes `role` the owner of the sink's database, and graphtap's role in it.
fn as_role(w: &World, tap: Tap, role: &str) -> Tap {
    w.postgres.role(role, "");
    w.sink.run(&format!("alter database sink owner to {role}"));
    tap.secret("SINK", &w.sink.url_as(role))
}

/// `validate` and `run` both name the cause, and the sink's progress stays where it is.
#[track_caller]
fn assert_refused(w: &World, tap: &Tap, texts: &[&str]) {
    let before = w.sink.progress(&w.subgraph.id);
    tap.validate().fails(1, texts);
    tap.once().fails(1, texts);
    assert_eq!(w.sink.progress(&w.subgraph.id), before);
}
