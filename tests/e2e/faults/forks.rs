//! A reorg in a gap in the log: a sink of events gets the new fork's versions, or stops.

use std::process::Command;

use crate::servers::await_replay;
use crate::support::*;

const UNTRACED: &[&str] = &["may have a gap", "how far back", "--accept-loss="];

struct Case {
    w: World,
    receiver: Receiver,
    tap: Tap,
}

impl Case {
    /// A webhook that has six blocks, each with a version of one account.
    fn new() -> Self {
        Self::on(World::new())
    }

    fn on(w: World) -> Self {
        let receiver = Receiver::accepting();
        let keys = format!("type: webhook, url: '{}'", receiver.url());
        let tap = w.tap(&pipeline_to(&keys, &["account"], &[]));
        (0..6).for_each(|_| _ = w.subgraph.block(&[set("account", "a")]));
        tap.once().succeeds();
        Self { w, receiver, tap }
    }

    /// In a gap, replaces the last three blocks by some in which an account comes and goes.
    fn fork(&self) {
        lose_slot(&self.w.source);
        let subgraph = &self.w.subgraph;
        subgraph.revert(3);
        subgraph.block(&[set("account", "brief")]);
        subgraph.block(&[set("account", "brief")]);
        subgraph.block(&[remove("account", "brief")]);
    }

    /// Puts `text` in the place of the stored transaction, which is `\1`, and what goes with it, `\2`.
    fn edit_written_by(source: &Db, text: &str) {
        let stored = r#"',"written_by":\[(\d+),(\d+)\]'"#;
        let edited = source.column(&format!(
            "update graphtap.positions set checkpoint = regexp_replace(checkpoint, {stored}, '{text}')
              where checkpoint ~ {stored} returning pipeline"
        ));
        assert_eq!(edited.len(), 1);
    }

    #[track_caller]
    fn assert_exact(&self) {
        let rows = rows_by_recipe(&self.receiver.events());
        self.w.subgraph.assert_latest_rows("account", &rows);
    }

    #[track_caller]
    fn assert_sends_the_fork(&self) {
        let before = self.receiver.events().len();
        self.tap.validate().succeeds();
        self.tap.once().succeeds();
        let events = self.receiver.events().split_off(before);
        let of = |id: &str| {
            let own = events.iter().filter(|event| event["id"] == id);
            String::from_iter(own.map(|event| event["_gs_op"].as_str().unwrap()))
        };
        assert_eq!([of("brief"), of("a")], ["iud", "i"]);
        self.assert_exact();
    }

    #[track_caller]
    fn assert_asks(&self) {
        let before = self.receiver.events().len();
        self.tap.validate().fails(1, UNTRACED);
        self.tap.once().fails(1, UNTRACED);
        assert_eq!(self.receiver.events().len(), before);
        self.tap.clone().arg("--accept-loss").once().succeeds();
        self.assert_exact();
    }
}

#[test]
fn the_fork_is_found_after_a_full_vacuum_and_a_prune_below_it() {
    let case = Case::new();
    case.fork();
    case.w.subgraph.prune_by_delete(2);
    case.w.source.run("vacuum (full, freeze)");
    case.assert_sends_the_fork();
}

#[test]
fn a_prune_that_takes_the_fork_or_rebuilds_the_table_is_a_loss() {
    let prunes: [fn(&Imitation); 3] = [
        |subgraph| subgraph.prune_by_delete(5),
        |subgraph| subgraph.prune_by_delete(6),
        |subgraph| subgraph.prune_by_rebuild(2),
    ];
    for prune in prunes {
        let case = Case::new();
        case.fork();
        prune(&case.w.subgraph);
        case.assert_asks();
    }
}

#[test]
fn a_prune_from_before_the_gap_hides_no_fork() {
    let case = Case::new();
    case.w.subgraph.prune_by_rebuild(6);
    case.w.subgraph.skip_to(10);
    case.tap.once().succeeds();
    case.fork();
    case.assert_sends_the_fork();
}

#[test]
fn a_checkpoint_without_a_transaction_stops_only_after_a_reorg() {
    let case = Case::new();
    Case::edit_written_by(&case.w.source, "");
    lose_slot(&case.w.source);
    case.tap.once().succeeds();
    assert_eq!(case.receiver.events().len(), 1);
    case.fork();
    case.assert_asks();
}

#[test]
fn a_transaction_that_has_wrapped_round_is_not_trusted_and_is_replaced() {
    let case = Case::new();
    let wrap = || Case::edit_written_by(&case.w.source, r#","written_by":[1000000000,\2]"#);
    wrap();
    case.fork();
    case.assert_asks();

    wrap();
    (0..4).for_each(|_| _ = case.w.subgraph.block(&[set("account", "a")]));
    case.tap.once().succeeds();
    case.fork();
    case.assert_sends_the_fork();
}

#[test]
fn a_source_that_is_restored_from_a_dump_has_no_trace() {
    let mut case = Case::new();
    case.fork();
    let restored = case.w.postgres.database("restored");
    let script = r#"source scripts/lib.sh
        "$(postgres_bin)/pg_dump" "$0" | "$(postgres_bin)/psql" -q -v ON_ERROR_STOP=1 "$1""#;
    let mut command = Command::new("bash");
    command.args(["-c", script, &case.w.source.url(), &restored.url()]);
    assert!(command.output().unwrap().status.success());
    // On another server, the restore may have lower numbers than the sink's transaction.
    let xid = restored.value("select pg_current_xact_id()");
    Case::edit_written_by(&restored, &format!(r#","written_by":[{xid},\2]"#));
    case.tap = case.tap.clone().source(&restored.url());
    case.assert_asks();
}

#[test]
fn a_large_table_that_was_copied_in_place_is_not_sent_again() {
    let w = World::new();
    let table = w.subgraph.table("account");
    w.subgraph.bulk("account", 100_001);
    w.subgraph.skip_to(2);
    w.source
        .run(&format!("update {table} set block_range = '[1,2)'"));
    let case = Case::on(w);
    case.fork();
    case.w.source.run(&format!("update {table} set vid = vid"));
    case.assert_asks();
}

#[test]
fn validate_sees_the_loss_in_a_rebuilt_table_that_its_role_cannot_read() {
    let mut case = Case::new();
    let Case { w, tap, .. } = &case;
    w.postgres.role("tap", "replication");
    let sql = tap.on_file(&["validate", "--print-sql", "--role", "tap"]);
    w.source.run(&sql.succeeds().stdout);
    w.source.run("drop function graphtap.guard cascade");
    case.tap = tap.clone().source(&w.source.url_as("tap"));
    case.tap.once().succeeds();
    case.fork();
    case.w.subgraph.prune_by_rebuild(2);
    let table = case.w.subgraph.table("account");
    let is_readable = format!("select has_table_privilege('tap', '{table}', 'select')");
    assert_eq!(case.w.source.value(&is_readable), "f");
    case.assert_asks();
}

#[test]
fn a_restore_that_takes_back_a_webhooks_checkpoint_is_undone() {
    for is_running in [true, false] {
        let mut case = Case::new();
        let backup = case.w.postgres.backup();
        let mut run = case.tap.run();
        let lost = case.w.subgraph.block(&[set("account", "lost")]);
        let stored = format!("graphtap.positions where checkpoint like '%\"block\":{lost},%'");
        run.until("the block is sent", || case.w.source.has(&stored));
        let has_marker = || {
            let events = case.receiver.events();
            events.iter().any(|it| it.get("_gs_load_end").is_some())
        };
        if is_running {
            case.w.postgres.restore(&backup);
            run.until("the reload has ended", has_marker);
        } else {
            // A new process has only the missing slot to tell it by, as after `pg_basebackup`.
            run.kill();
            case.w.postgres.restore(&backup);
            lose_slot(&case.w.source);
            case.tap.once().succeeds();
        }
        case.assert_exact();
    }
}

#[test]
fn a_failover_that_may_take_back_what_was_sent_under_start_at_latest_is_a_loss() {
    let (mut w, receiver) = (World::new(), Receiver::accepting());
    let keys = format!("type: webhook, url: '{}'", receiver.url());
    let file = pipeline_to(&keys, &["account"], &[]);
    let tap = w.tap(&file.replace("subgraphs:", "start_at: latest, subgraphs:"));
    w.subgraph.block(&[set("account", "early")]);
    tap.once().succeeds();
    let mut standby = w.postgres.standby(&[]);
    await_replay(&w, &standby);
    standby.stop();
    w.subgraph.block(&[set("account", "lost")]);
    tap.once().succeeds();
    w.postgres.fail_over_to(standby);
    w.subgraph.block(&[set("account", "new")]);

    let sent = || Vec::from_iter(receiver.events().iter().map(|event| event["id"].clone()));
    let loss = [
        "failover or restore",
        "would not be undone",
        "--accept-loss=",
    ];
    tap.validate().fails(1, &loss);
    tap.once().fails(1, &loss);
    assert_eq!(sent(), ["lost"]);
    tap.clone().arg("--accept-loss").once().succeeds();
    assert_eq!(sent(), ["lost", "new"]);
}
