//! The source fails over or is restored, and has indexed past the topic when graphtap comes back.

use super::*;
use crate::servers::await_replay;

const UNTRACED: &[&str] = &["may have a gap", "failover or restore", "--accept-loss="];

fn topic_with_three_blocks() -> Accounts {
    let a = Accounts::new("topic_partitions: 1, upsert_mode: true");
    (0..3).for_each(|_| _ = a.w.subgraph.block(&[set("account", "a")]));
    a.tap.once().succeeds();
    a
}

fn send_blocks_that_get_lost(a: &Accounts) {
    (0..4).for_each(|_| _ = a.w.subgraph.block(&[set("account", "lost")]));
    a.tap.once().succeeds();
}

/// Five blocks, in the first three of which an account comes and goes.
fn index_other_blocks(subgraph: &Imitation) {
    subgraph.block(&[set("account", "brief")]);
    subgraph.block(&[set("account", "brief")]);
    subgraph.block(&[remove("account", "brief")]);
    subgraph.skip_to(subgraph.head().unwrap() + 2);
}

fn forget_notes(source: &Db) {
    source.run("delete from graphtap.positions where destination like 'heads %'");
}

/// What a run with no consent adds for `brief`, `lost` and `a`: how many rows, and how many deletes.
#[track_caller]
fn recovery(a: &Accounts) -> [(usize, usize); 3] {
    let before = a.records().len();
    a.tap.validate().succeeds();
    a.tap.once().succeeds();
    assert!(a.is_exact());
    let added = a.records().split_off(before);
    ["brief", "lost", "a"].map(|key| {
        let own = added.iter().filter(|record| record.key == key);
        let rows = own.clone().filter(|record| record.value.is_some()).count();
        (rows, own.count() - rows)
    })
}

#[test]
fn after_a_failover_that_lost_blocks_the_new_fork_comes_version_by_version() {
    let mut a = topic_with_three_blocks();
    let mut standby = a.w.postgres.standby(&[]);
    await_replay(&a.w, &standby);
    standby.stop();
    send_blocks_that_get_lost(&a);
    a.w.postgres.fail_over_to(standby);
    index_other_blocks(&a.w.subgraph);
    assert_eq!(recovery(&a), [(2, 1), (0, 1), (0, 0)]);
}

#[test]
fn so_it_does_after_a_restore_that_keeps_the_timeline_and_the_slot() {
    let mut a = topic_with_three_blocks();
    let backup = a.w.postgres.backup();
    send_blocks_that_get_lost(&a);
    a.w.postgres.restore(&backup);
    index_other_blocks(&a.w.subgraph);
    a.w.subgraph.prune_by_rebuild(2);
    assert_eq!(recovery(&a), [(2, 1), (0, 1), (0, 0)]);
}

#[test]
fn a_backup_from_before_any_note_needs_consent() {
    let mut a = topic_with_three_blocks();
    forget_notes(&a.w.source);
    let backup = a.w.postgres.backup();
    send_blocks_that_get_lost(&a);
    a.w.postgres.restore(&backup);
    index_other_blocks(&a.w.subgraph);
    lose_slot(&a.w.source);
    let added = a.added_by(|| {
        a.tap.validate().fails(1, UNTRACED);
        a.tap.once().fails(1, UNTRACED);
    });
    assert_eq!(added, [""; 0]);
    a.tap.clone().arg("--accept-loss").once().succeeds();
    assert!(a.is_exact());
}

#[test]
fn a_restart_that_loses_only_the_slot_repeats_nothing() {
    let mut a = topic_with_three_blocks();
    a.w.postgres.restart();
    lose_slot(&a.w.source);
    index_other_blocks(&a.w.subgraph);
    assert_eq!(recovery(&a), [(2, 1), (0, 0), (0, 0)]);
}

#[test]
fn nor_does_a_failover_that_lost_no_block_but_the_last_note() {
    let mut a = topic_with_three_blocks();
    let standby = a.w.postgres.standby(&[]);
    let mut run = a.tap.run();
    // The first may come from the tables, and the second then comes from the log.
    for _ in 0..2 {
        a.w.subgraph.block(&[set("account", "a")]);
        run.until("the block has arrived", || a.is_exact());
    }
    run.terminate().succeeds();
    forget_notes(&a.w.source);
    await_replay(&a.w, &standby);
    a.w.postgres.fail_over_to(standby);
    index_other_blocks(&a.w.subgraph);
    assert_eq!(recovery(&a), [(2, 1), (0, 0), (0, 0)]);
}
