//! Ways to reach Postgres, and its errors.

mod addresses;
mod poolers;
mod replication;
mod slow;
mod tls;

use crate::support::*;

const ACCOUNT: &[&str] = &["account"];

fn accounts(w: &World) -> Tap {
    w.tap(&mirror(ACCOUNT, &[]))
}

/// Both ordinary and replication connections work: a revert can only come through the log.
#[track_caller]
fn streams(w: &World, tap: &Tap) -> Output {
    w.subgraph.block(&[set("account", "a")]);
    let mut run = tap.run();
    run.catch_up(&w.sink, &w.subgraph);
    w.subgraph.block(&[set("account", "b")]);
    w.subgraph.revert(1);
    w.subgraph.block(&[set("account", "c")]);
    run.catch_up(&w.sink, &w.subgraph);
    w.assert_mirrored(ACCOUNT, &[]);
    run.terminate()
}

/// `validate` and `run` both refuse.
#[track_caller]
fn refuses(tap: &Tap, code: i32, texts: &[&str]) {
    tap.run().wait().fails(code, texts);
    let mut validation = tap.validate();
    validation.stderr += &validation.stdout;
    validation.fails(code, texts);
}

fn url_at(db: &Db, port: u16) -> String {
    db.url()
        .replace(&format!(":{}/", db.port), &format!(":{port}/"))
}

/// Replaces pg_hba.conf, but for the line that the harness needs.
fn admit(postgres: &mut Postgres, lines: &str) {
    let file = postgres.data_dir().join("own_hba.conf");
    std::fs::write(&file, format!("local all postgres trust\n{lines}\n")).unwrap();
    postgres
        .settings
        .push(format!("hba_file={}", file.display()));
    postgres.restart();
}
