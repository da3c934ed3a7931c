//! Nothing that cannot be read again goes without consent.

use crate::positions::{slot_has_passed, unrelated_writes};
use crate::support::*;

const ACCOUNT: &[&str] = &["account"];

fn save(subgraph: &Imitation, times: usize) {
    (0..times).for_each(|_| _ = subgraph.block(&[set("account", "a")]));
}

/// The `--accept-loss=ID` that an error offers first.
fn offered(output: &Output) -> String {
    let mut words = output.stderr.split_whitespace();
    words
        .find(|word| word.starts_with("--accept-loss="))
        .unwrap()
        .into()
}

#[test]
fn a_failed_start_releases_no_wal() {
    let w = World::new();
    save(&w.subgraph, 3);
    let yaml = mirror(ACCOUNT, ACCOUNT);
    let tap = w.tap(&yaml);
    tap.once().succeeds();
    save(&w.subgraph, 20);
    w.subgraph.prune_by_delete(20);
    let end = unrelated_writes(&w.source, 20_000);

    let limited = tap.clone().arg("--max-retained-wal=1MiB");
    let wrong_secret = limited.clone().secret("SINK", &w.postgres.db("gone").url());
    wrong_secret.once().fails(1, &["gone"]);
    tap.edit(&yaml.replace("name: demo", "name: dmeo"));
    limited.once().fails(1, &["dmeo"]);
    assert!(!slot_has_passed(&w.source, &end));

    tap.edit(&yaml);
    limited.once().succeeds();
    w.assert_mirrored(ACCOUNT, ACCOUNT);
}

#[test]
fn a_sink_that_is_away_keeps_the_wal_that_has_its_pruned_history() {
    let w = World::new();
    w.source
        .run("update subgraphs.subgraph_manifest set history_blocks = 5");
    save(&w.subgraph, 3);
    let proxy = Proxy::to(w.postgres.port);
    let tap = w
        .tap(&mirror(&[], ACCOUNT))
        .secret("SINK", &w.sink.url_via(&proxy));
    let mut run = tap.clone().arg("--max-retained-wal=1MiB").run();
    run.catch_up(&w.sink, &w.subgraph);

    proxy.refuse();
    save(&w.subgraph, 20);
    w.subgraph.prune_by_delete(18);
    let end = unrelated_writes(&w.source, 10_000);
    run.until_logged("but its WAL is kept");
    run.until("status says so", || {
        tap.on_file(&["status"]).stdout.contains("--accept-loss=")
    });
    assert!(!slot_has_passed(&w.source, &end));
    proxy.resume();
    run.catch_up(&w.sink, &w.subgraph);
    w.assert_mirrored(&[], ACCOUNT);
}

#[test]
fn a_dropped_field_stops_run_and_validate_though_the_old_deployment_is_gone() {
    let w = World::on(Postgres::start(), Layout::v2());
    w.subgraph.random_blocks(10);
    let tap = w.tap(&mirror(ACCOUNT, &[]));
    tap.once().succeeds();
    let new = Imitation::deploy(&w.source, "demo");
    new.random_blocks(12);
    let before = tap
        .validate()
        .fails(1, &["account.nickname"])
        .stderr
        .clone();
    w.subgraph.remove();
    let refusal = tap.once();
    refusal.fails(1, &["account.nickname", before.trim()]);
    tap.validate().fails(1, &[before.trim()]);

    tap.on_file(&["run", "--once", "--accept-loss=00000000"])
        .fails(1, &["account.nickname"]);
    tap.on_file(&["run", "--once", &offered(&refusal)])
        .succeeds();
    new.assert_latest("account", &w.sink, "account");
}

#[test]
fn sql_that_names_the_remaining_fields_loses_nothing() {
    let w = World::on(Postgres::start(), Layout::v2());
    w.subgraph.random_blocks(5);
    let yaml = mirror(&[], ACCOUNT);
    let tap = w.tap(&yaml);
    tap.once().succeeds();
    Imitation::deploy(&w.source, "demo").random_blocks(6);
    tap.once().fails(1, &["select the remaining fields"]);
    tap.edit(&yaml.replace(
        "select * from account",
        "'select vid, block_range, id, balance from account'",
    ));
    tap.validate().succeeds();
    tap.once().succeeds();
}

#[test]
fn accepting_one_loss_accepts_no_other() {
    let w = World::on(Postgres::start(), Layout::v2());
    save(&w.subgraph, 5);
    let tap = w.tap(&mirror(&[], ACCOUNT));
    tap.once().succeeds();
    let new = Imitation::deploy(&w.source, "demo");
    save(&new, 10);
    tap.once().fails(1, &["account.nickname"]);

    // One that came between the refusal and the consent.
    new.prune_by_delete(8);
    let accepting = tap.clone().arg("--accept-loss");
    let second = accepting.once();
    second.fails(1, &["would have a gap"]);
    assert!(!second.stderr.contains("nickname"));
    assert_eq!(w.sink.count("account_history"), 5);

    // One that comes while it runs.
    let mut run = accepting.run();
    run.catch_up(&w.sink, &new);
    let third = Imitation::deploy_pending(&w.source, "demo", Layout::v1());
    save(&third, 20);
    third.prune_by_delete(15);
    lose_slot_of_running(&w.source);
    third.promote();
    run.wait().fails(1, &["would have a gap", &third.id]);
}

/// So that a pending version's load cannot have seen what pruning has since taken.
fn lose_slot_of_running(source: &Db) {
    eventually("the slot is dropped", || {
        let drop = "select pg_terminate_backend(active_pid, 1000), pg_drop_replication_slot(slot_name) from pg_replication_slots";
        source.try_rows(drop).is_ok_and(|rows| !rows.is_empty())
    });
}

#[test]
fn a_subgraph_that_leaves_a_source_takes_no_pruned_history_with_it() {
    let w = World::new();
    let other = Imitation::deploy_with(&w.source, "other", Layout::v1().on("elsewhere"));
    save(&w.subgraph, 4);
    save(&other, 10);
    let tap = w.tap(&mirror_of(
        "subgraphs: [{name: demo}, {name: other}]",
        &[],
        ACCOUNT,
    ));
    tap.once().succeeds();
    other.prune_by_delete(8);
    tap.edit(&mirror(&[], ACCOUNT));
    tap.validate()
        .fails(1, &["would remove history", "block 8"]);
    tap.once().fails(1, &["would remove history", "block 8"]);
    assert_eq!(w.sink.count("account_history"), 14);
    tap.on_file(&["run", "--once", "--accept-loss"]).succeeds();
    w.assert_mirrored(&[], ACCOUNT);
}

/// The same file and the same sink, with another graph-node's database.
fn assert_a_second_source_is_refused(w: &World, tap: &Tap, rows: impl Fn() -> usize) {
    w.subgraph.bulk("account", 7);
    tap.once().succeeds();
    let second = w.postgres.database("second");
    Imitation::deploy(&second, "demo").bulk("account", 2);
    let intruder = tap.clone().source(&second.url());
    intruder.validate().fails(1, &["another source", "/source"]);
    intruder.once().fails(1, &["another source", "/source"]);
    assert!(!second.has("pg_publication"));
    assert_eq!(rows(), 7);
    tap.once().succeeds();
}

#[test]
fn a_checkpoint_in_postgres_knows_its_source() {
    let w = World::new();
    let tap = w.tap(&mirror(ACCOUNT, &[]));
    assert_a_second_source_is_refused(&w, &tap, || w.sink.count("account"));
    let moved = tap.source(&w.postgres.db("second").url());
    moved.on_file(&["run", "--once", "--adopt"]).succeeds();
    moved.once().succeeds();
    assert_eq!(w.sink.count("account"), 2);
}

#[cfg(feature = "clickhouse")]
#[test]
fn a_checkpoint_in_clickhouse_knows_its_source() {
    let (w, clickhouse) = (World::new(), ClickHouse::new());
    let tap = w.tap(&pipeline_to(
        "type: clickhouse, table: STREAM, secret_name: C",
        ACCOUNT,
        &[],
    ));
    let tap = tap.secret("C", &clickhouse.url());
    assert_a_second_source_is_refused(&w, &tap, || clickhouse.state("account").len());
}

#[cfg(feature = "kafka")]
mod kafka {
    use super::*;
    use crate::kafka::{Accounts, account};

    #[test]
    fn a_checkpoint_knows_its_source() {
        let Accounts { w, topic, tap } = Accounts::new("");
        assert_a_second_source_is_refused(&w, &tap, || Kafka::shared().fold(&topic).len());
    }

    fn come_and_go(subgraph: &Imitation) {
        subgraph.block(&[set("account", "brief").with("balance", "1")]);
        subgraph.block(&[set("account", "brief").with("balance", "2")]);
        subgraph.block(&[remove("account", "brief")]);
    }

    const CAME_AND_WENT: [&str; 3] = ["brief c block 1", "brief u block 2", "brief d block -"];

    #[test]
    fn versions_that_came_and_went_in_a_gap_are_published_or_are_a_loss() {
        let accounts = Accounts::new("topic_partitions: 1");
        let Accounts { w, tap, .. } = &accounts;
        save(&w.subgraph, 2);
        tap.once().succeeds();
        for reorg in [false, true] {
            lose_slot(&w.source);
            come_and_go(&w.subgraph);
            if reorg {
                save(&w.subgraph, 1);
                w.subgraph.revert(1);
            }
            assert_eq!(
                accounts.added_by(|| _ = tap.once().succeeds()),
                CAME_AND_WENT
            );
        }

        lose_slot(&w.source);
        come_and_go(&w.subgraph);
        w.subgraph.prune_by_delete(w.subgraph.head().unwrap());
        tap.validate()
            .fails(1, &["the events in", "would have a gap"]);
        tap.once().fails(1, &["the events in", "would have a gap"]);
        tap.on_file(&["run", "--once", "--accept-loss"]).succeeds();
    }

    #[test]
    fn a_reorg_in_a_gap_hides_no_version_of_the_blocks_that_it_replaced() {
        let accounts = Accounts::new("topic_partitions: 1");
        let Accounts { w, tap, .. } = &accounts;
        // The sink has its last blocks from a load, from the log, and from the tables.
        for has_gap in [false, false, true] {
            if has_gap {
                lose_slot(&w.source);
            }
            come_and_go(&w.subgraph);
            w.subgraph.block(&[account("stays", 7)]);
            w.subgraph.block(&[account("orphan", 8)]);
            w.subgraph.skip_to(w.subgraph.head().unwrap() + 2);
            tap.once().succeeds();

            lose_slot(&w.source);
            w.subgraph.revert(3);
            w.subgraph.block(&[account("brief", 1)]);
            w.subgraph.block(&[account("brief", 2)]);
            w.subgraph.block(&[remove("account", "brief")]);
            let mut added = accounts.added_by(|| _ = tap.once().succeeds());
            added.retain(|record| record != "orphan d load -");
            assert_eq!(added[0], "brief r load 1");
            assert_eq!(added[1..], CAME_AND_WENT[1..]);
            assert!(accounts.is_exact());
        }

        // A rebuild writes every row again, so only the user can tell that no block was replaced.
        lose_slot(&w.source);
        save(&w.subgraph, 1);
        w.subgraph.revert(1);
        w.subgraph.prune_by_rebuild(2);
        tap.once().fails(1, &["may have a gap"]);
        let accept = || _ = tap.on_file(&["run", "--once", "--accept-loss"]).succeeds();
        assert_eq!(accounts.added_by(accept), [""; 0]);
    }

    #[test]
    fn a_gap_loses_only_the_versions_that_were_pruned() {
        let accounts = Accounts::new("topic_partitions: 1");
        let Accounts { w, tap, .. } = &accounts;
        save(&w.subgraph, 2);
        tap.once().succeeds();
        lose_slot(&w.source);
        come_and_go(&w.subgraph);
        w.subgraph.prune_by_delete(w.subgraph.head().unwrap());
        come_and_go(&w.subgraph);
        let accept = || _ = tap.on_file(&["run", "--once", "--accept-loss"]).succeeds();
        assert_eq!(accounts.added_by(accept), CAME_AND_WENT);
    }

    #[test]
    fn an_edit_misses_no_version_that_the_log_still_has() {
        let accounts = Accounts::new("topic_partitions: 1");
        let Accounts { w, tap, .. } = &accounts;
        save(&w.subgraph, 2);
        tap.once().succeeds();
        come_and_go(&w.subgraph);
        w.subgraph.prune_by_delete(w.subgraph.head().unwrap());
        let yaml = std::fs::read_to_string(tap.file()).unwrap();
        tap.edit(&yaml.replace(
            "name: account,",
            "name: account, filter: \"id <> 'nobody'\",",
        ));
        assert_eq!(
            accounts.added_by(|| _ = tap.once().succeeds().logs(&["loading"])),
            CAME_AND_WENT
        );
    }
}

#[cfg(feature = "webhook")]
#[test]
fn a_webhook_gets_the_deletes_and_the_versions_of_a_gap() {
    let (w, receiver) = (World::new(), Receiver::accepting());
    let tap = w.tap(&pipeline_to(
        &format!("type: webhook, url: '{}'", receiver.url()),
        ACCOUNT,
        &[],
    ));
    w.subgraph
        .block(&[set("account", "doomed"), set("account", "stays")]);
    tap.once().succeeds();
    lose_slot(&w.source);
    w.subgraph.block(&[set("account", "brief")]);
    w.subgraph
        .block(&[remove("account", "brief"), remove("account", "doomed")]);
    tap.once().succeeds();
    let events = receiver.events().split_off(2).into_iter();
    let events = Vec::from_iter(events.map(|event| format!("{} {}", event["_gs_op"], event["id"])));
    assert_eq!(
        events,
        [r#""i" "brief""#, r#""d" "brief""#, r#""d" "doomed""#]
    );
}

#[cfg(feature = "webhook")]
#[test]
fn a_reload_that_pruning_overtakes_starts_again_at_the_head() {
    let (w, receiver) = (World::new(), HeldReceiver::new());
    let keys = format!("type: webhook, url: '{}'", receiver.inner.url());
    let tap = w.tap(&pipeline_to(&keys, ACCOUNT, &[]));
    save(&w.subgraph, 2);
    tap.once().succeeds();
    lose_slot(&w.source);
    save(&w.subgraph, 10);
    w.subgraph.prune_by_delete(5);
    let overtake = || w.subgraph.prune_by_delete(8);
    let mut run = receiver.run_and_hold(&tap.arg("--accept-loss"), overtake);
    run.until_logged("streaming");
    (run.terminate()).logs(&["at block 5", "pruning has passed", "at block 12"]);
    let rows = rows_by_recipe(&receiver.inner.events());
    w.subgraph.assert_latest_rows("account", &rows);
}

#[test]
fn a_refused_edit_can_be_undone() {
    let w = World::new();
    save(&w.subgraph, 3);
    let yaml = mirror(&[], ACCOUNT);
    let tap = w.tap(&yaml);
    tap.once().succeeds();
    save(&w.subgraph, 10);
    w.subgraph.prune_by_delete(10);
    for edit in [
        yaml.replace("from account,", "from account where id <> '',"),
        yaml.replace("primary_key: vid", "primary_key: id"),
    ] {
        tap.edit(&edit);
        tap.validate().fails(1, &["would have a gap"]);
        (0..2).for_each(|_| _ = tap.once().fails(1, &["would have a gap"]));
    }
    tap.edit(&yaml);
    assert!(!tap.once().succeeds().stderr.contains("loading"));
    w.assert_mirrored(&[], ACCOUNT);
}

#[test]
fn a_removed_subgraph_stops_only_its_sinks_and_its_rows_go_only_with_consent() {
    let w = World::new();
    let other = Imitation::deploy_with(&w.source, "other", Layout::v1().on("elsewhere"));
    w.subgraph.bulk("transfer", 3);
    other.bulk("transfer", 4);
    let second = w.postgres.database("second");
    let yaml = |subgraphs: &str| {
        let own =
            "sources:\n  own: {type: subgraph_entity, name: transfer, subgraphs: [{name: demo}]}";
        mirror_of(&format!("subgraphs: [{subgraphs}]"), &["transfer"], &[]).replace("sources:", own)
            + "  apart: {type: postgres, from: own, schema: public, table: transfer, secret_name: SECOND}"
    };
    let tap = w
        .tap(&yaml("{name: demo}, {name: other}"))
        .secret("SECOND", &second.url());
    tap.once().succeeds();
    other.remove();
    w.subgraph.bulk("transfer", 2);
    tap.once().fails(1, &["other"]);
    assert_eq!(second.count("transfer"), 5);

    tap.edit(&yaml("{name: demo}"));
    tap.once().fails(1, &["would remove rows", "no longer has"]);
    assert_eq!(w.sink.count("transfer"), 7);
    tap.on_file(&["run", "--once", "--accept-loss"]).succeeds();
    w.assert_mirrored(&["transfer"], &[]);
}

#[test]
fn a_table_with_an_unregistered_pipelines_rows_is_refused() {
    let w = World::new();
    Imitation::deploy(&w.source, "other").bulk("account", 2);
    w.subgraph.bulk("account", 5);
    w.tap(&mirror(ACCOUNT, &[])).once().succeeds();
    w.sink.run("alter table account rename to copy");
    let yaml = mirror_of("subgraphs: [{name: other}]", ACCOUNT, &[])
        .replace("table: account", "table: copy");
    w.tap(&format!("name: second\n{yaml}"))
        .once()
        .fails(1, &["another pipeline's rows"]);
    assert_eq!(w.sink.count("copy"), 5);
}
