//! Edits of the pipeline and changes in a subgraph's life, with writes in graph-node's pattern.

use crate::support::*;

const ACCOUNT: &[&str] = &["account"];

fn row_versions(sink: &Db, table: &str) -> Vec<String> {
    sink.column(&format!(
        "select xmin::text || ctid from {table} order by 1"
    ))
}

#[test]
fn an_edit_loads_only_what_was_added_or_changed() {
    let w = World::new();
    w.subgraph.random_blocks(20);
    let tap = w.tap(&mirror(&["account", "transfer", "tick"], &[]));
    tap.once().succeeds();
    let (accounts, ticks) = (row_versions(&w.sink, "account"), w.sink.count("tick"));
    tap.edit(
        &mirror(&["account", "transfer", "pool"], &[])
            .replace("name: transfer,", "name: transfer, filter: 'block > 10',"),
    );
    let output = tap.once();
    output.succeeds().logs(&["public.pool", "public.transfer"]);
    assert!(!output.stderr.contains("public.account"));
    assert_eq!(row_versions(&w.sink, "account"), accounts);
    w.assert_mirrored(&["account", "pool"], &[]);
    assert_eq!(
        w.sink.count("transfer"),
        w.source.count(&format!(
            "{} where block$ > 10",
            w.subgraph.table("transfer")
        ))
    );
    // A table that left the file keeps its rows, and the source is no longer tapped for it.
    assert_eq!(w.sink.count("tick"), ticks);
    assert!(
        !w.source
            .has("pg_publication_tables where tablename = 'tick'")
    );
    assert!(
        w.source
            .has("pg_class where relname = 'tick' and relreplident = 'd'")
    );
}

#[test]
fn a_renamed_sink_or_an_edited_deployment_id_leaves_no_stale_rows() {
    let w = World::new();
    let other = Imitation::deploy(&w.source, "other");
    w.subgraph.random_blocks(20);
    other.random_blocks(5);
    let pinned = |id: &str| {
        mirror_of(
            &format!("subgraphs: [{{name: demo, version: {id}}}]"),
            ACCOUNT,
            ACCOUNT,
        )
    };
    let tap = w.tap(&pinned(&w.subgraph.id));
    tap.once().succeeds();
    tap.edit(&pinned(&w.subgraph.id).replace("to_", "into_"));
    w.subgraph.random_blocks(3);
    assert!(!tap.once().succeeds().stderr.contains("loading"));
    w.assert_mirrored(ACCOUNT, ACCOUNT);

    tap.edit(&pinned(&other.id));
    tap.once().succeeds();
    other.assert_latest("account", &w.sink, "account");
    other.assert_history("account", &w.sink, "account_history");
    assert_eq!(
        w.sink.column("select deployment from graphtap.progress"),
        [other.id.as_str()]
    );
}

#[test]
fn a_subgraph_that_leaves_a_source_takes_only_its_rows() {
    let w = World::new();
    let other = Imitation::deploy_with(&w.source, "other", Layout::v2().on("base"));
    w.subgraph.random_blocks(20);
    other.random_blocks(20);
    let tap = w.tap(&mirror_of(
        "subgraphs: [{name: demo}, {name: other}]",
        ACCOUNT,
        &[],
    ));
    tap.once().succeeds();
    w.subgraph.assert_latest(
        "account",
        &w.sink,
        "account where _gs_chain = 'devnet' and nickname is null",
    );
    other.assert_latest("account", &w.sink, "account where _gs_chain = 'base'");
    tap.edit(&mirror(ACCOUNT, &[]));
    tap.once().succeeds();
    w.assert_mirrored(ACCOUNT, &[]);
}

#[test]
fn one_chain_may_gain_a_field_while_the_other_streams() {
    let w = World::new();
    let old = Imitation::deploy_with(&w.source, "other", Layout::v1().on("base"));
    w.subgraph.random_blocks(10);
    old.random_blocks(10);
    let mut run = w
        .tap(&mirror_of(
            "subgraphs: [{name: demo}, {name: other}]",
            ACCOUNT,
            &[],
        ))
        .run();
    run.catch_up(&w.sink, &old);
    run.catch_up(&w.sink, &w.subgraph);
    let new = Imitation::deploy_with(&w.source, "other", Layout::v2().on("base"));
    run.until_logged("to have a head");
    w.subgraph.random_blocks(5);
    run.catch_up(&w.sink, &w.subgraph);
    new.random_blocks(12);
    run.catch_up(&w.sink, &new);
    w.subgraph
        .assert_latest("account", &w.sink, "account where _gs_chain = 'devnet'");
    new.assert_latest("account", &w.sink, "account where _gs_chain = 'base'");
}

#[test]
fn conflicting_types_are_named() {
    let note = |field: &str, column: &str| Layout::entity("Note", "note", field, column);
    let w = World::on(Postgres::start(), note("size: Int", "size int4"));
    Imitation::deploy_with(&w.source, "other", note("size: String", "size text"));
    let tap = w.tap(&mirror_of(
        "subgraphs: [{name: demo}, {name: other}]",
        &["note"],
        &[],
    ));
    tap.once()
        .fails(1, &["`note.size` is Int in demo but Text in other"]);
    w.assert_untouched();
}

#[test]
fn a_pending_version_is_loaded_ahead_and_takes_over_at_once() {
    let w = World::new();
    w.subgraph.random_blocks(10);
    let mut run = w.tap(&mirror(ACCOUNT, ACCOUNT)).run();
    run.catch_up(&w.sink, &w.subgraph);
    let pending = Imitation::deploy_pending(&w.source, "demo", Layout::v2());
    pending.random_blocks(15);
    run.until("it is staged", || {
        w.sink.has(&format!(
            "graphtap.checkpoints c where c::text ~ '{}.*replay'",
            pending.id
        ))
    });
    w.subgraph.random_blocks(2);
    run.catch_up(&w.sink, &w.subgraph);
    w.assert_mirrored(ACCOUNT, ACCOUNT);

    pending.promote();
    run.catch_up(&w.sink, &pending);
    pending.assert_latest("account", &w.sink, "account");
    pending.assert_history("account", &w.sink, "account_history");
    assert_eq!(run.stderr().matches(": loading").count(), 2);
    run.until("the old version is let go", || {
        !w.source.has(&format!(
            "pg_publication_tables where schemaname = '{}'",
            w.subgraph.schema
        ))
    });
}

#[test]
fn a_graft_is_awaited_while_the_old_version_serves() {
    let w = World::new();
    w.subgraph.random_blocks(10);
    let tap = w.tap(&mirror(ACCOUNT, &[]));
    tap.once().succeeds();
    let graft = w.subgraph.graft(Layout::v1(), 6);
    w.subgraph.random_blocks(2);
    tap.once().succeeds().logs(&["grafted or copied"]);
    graft.finish_copy(6);
    tap.once().succeeds().logs(&["reaches block 12"]);
    w.assert_mirrored(ACCOUNT, &[]);
    graft.random_blocks(6);
    tap.once().succeeds();
    graft.assert_latest("account", &w.sink, "account");
}

#[test]
fn a_version_that_lacks_a_field_stops_until_the_loss_is_accepted() {
    let w = World::on(Postgres::start(), Layout::v2());
    w.subgraph.random_blocks(10);
    let tap = w.tap(&mirror(ACCOUNT, &[]));
    tap.once().succeeds();
    let new = Imitation::deploy(&w.source, "demo");
    new.random_blocks(12);
    tap.once().fails(1, &["account.nickname", "--accept-loss"]);
    w.assert_mirrored(ACCOUNT, &[]);
    tap.on_file(&["run", "--once", "--accept-loss"]).succeeds();
    new.assert_latest("account", &w.sink, "account");
}

#[test]
fn start_at_latest_never_reaches_back() {
    let w = World::new();
    w.subgraph
        .block(&[set("account", "old"), set("account", "touched")]);
    let tap = w.tap(&mirror_of(
        "subgraphs: [{name: demo}], start_at: latest",
        ACCOUNT,
        ACCOUNT,
    ));
    tap.once().succeeds();
    w.subgraph
        .block(&[set("account", "new"), set("account", "touched")]);
    for _ in ["streamed", "reloaded"] {
        tap.once().succeeds();
        assert_eq!(
            w.sink.column("select id from account order by 1"),
            ["new", "touched"]
        );
        assert_eq!(
            w.sink.column("select block_range from account_history"),
            ["[2,)", "[2,)"]
        );
        lose_slot(&w.source);
    }
}

#[test]
fn withheld_blocks_neither_pin_the_slot_nor_delay_a_single_run() {
    let w = World::new();
    w.subgraph.random_blocks(20);
    let tap = w.tap(&mirror_of(
        "subgraphs: [{name: demo}], confirmations: 5",
        ACCOUNT,
        &[],
    ));
    for head in [23, 26] {
        w.subgraph.random_blocks(3);
        let end = w.source.value("select pg_current_wal_lsn()");
        w.subgraph.skip_to(head + 1);
        w.subgraph.revert(1);
        tap.once().succeeds();
        let block = w.sink.progress(&w.subgraph.id).unwrap();
        assert_eq!(block, if head == 23 { 18 } else { 22 });
        let held = w.subgraph.mirrored("account", &w.sink, "account");
        assert_same_rows("account", &w.subgraph.latest_at("account", block), &held);
        assert!(w.source.has(&format!(
            "pg_replication_slots where confirmed_flush_lsn >= '{end}'"
        )));
    }
    w.source
        .run("update subgraphs.subgraph_manifest set history_blocks = 5");
    tap.once().fails(1, &["beyond the 5 blocks of history"]);
}

/// A primary and a shard on servers of their own, and a sink on a third.
struct Sharded {
    servers: [Postgres; 3],
    primary: Db,
    shard: Db,
    sink: Db,
}

impl Sharded {
    fn new() -> Self {
        let servers = [(); 3].map(|()| Postgres::start());
        let [primary, shard, sink] = [0, 1, 2].map(|index| servers[index].database("graph"));
        Self {
            servers,
            primary,
            shard,
            sink,
        }
    }

    fn tap(&self, yaml: &str) -> Tap {
        let tap = Tap::new(yaml)
            .secret("SINK", &self.sink.url())
            .env("SHARD_URL", &self.shard.url());
        let config = format!(
            "[store.primary]\nconnection = \"{}\"\n[store.vip]\nconnection = \"${{SHARD_URL}}\"\n",
            self.primary.url()
        );
        std::fs::write(tap.dir().join("graph-node.toml"), config).unwrap();
        tap.arg("--graph-node-config=graph-node.toml")
    }
}

#[test]
fn each_shard_has_a_stream_that_goes_on_while_the_primary_is_down() {
    let mut s = Sharded::new();
    let near = Imitation::deploy(&s.primary, "near");
    let far = Imitation::deploy_in_shard(
        &s.primary,
        ("vip", &s.shard),
        "far",
        Layout::v1().on("base"),
    );
    let yaml = mirror_of("subgraphs: [{name: near}, {name: far}]", ACCOUNT, ACCOUNT);
    Tap::new(&yaml)
        .source(&s.primary.url())
        .secret("SINK", &s.sink.url())
        .once()
        .fails(1, &["vip", "--graph-node-config"]);

    let mut run = s.tap(&yaml).run();
    for subgraph in [&near, &far] {
        subgraph.random_blocks(30);
        run.catch_up(&s.sink, subgraph);
    }
    s.servers[0].stop();
    far.revert(20);
    far.random_blocks(5);
    run.catch_up(&s.sink, &far);
    s.servers[0].resume();
    near.random_blocks(5);
    run.catch_up(&s.sink, &near);
    for (subgraph, chain) in [(&near, "devnet"), (&far, "base")] {
        subgraph.assert_latest(
            "account",
            &s.sink,
            &format!("account where _gs_chain = '{chain}'"),
        );
        subgraph.assert_history(
            "account",
            &s.sink,
            &format!("account_history where _gs_chain = '{chain}'"),
        );
    }
    assert!(!run.stderr().contains("reloading"));
}

#[test]
fn a_copy_in_another_shard_takes_over_when_it_is_activated() {
    let s = Sharded::new();
    let original = Imitation::deploy(&s.primary, "demo");
    original.random_blocks(20);
    let mut run = s.tap(&mirror(ACCOUNT, ACCOUNT)).run();
    run.catch_up(&s.sink, &original);
    let copy = original.copy_to("vip", &s.shard);
    copy.finish_copy(20);
    original.random_blocks(2);
    run.catch_up(&s.sink, &original);
    copy.activate();
    run.until_logged("reaches block 22");
    copy.random_blocks(10);
    run.catch_up(&s.sink, &copy);
    copy.revert(25);
    run.catch_up(&s.sink, &copy);
    copy.assert_latest("account", &s.sink, "account");
    copy.assert_history("account", &s.sink, "account_history");
    run.until("the first shard is let go", || {
        !s.primary.has("pg_replication_slots") && !s.primary.has("pg_publication")
    });
}

#[test]
fn pruned_history_outlives_a_new_key_and_a_lost_checkpoint_and_stops_a_replacement() {
    let w = World::new();
    (0..10).for_each(|_| _ = w.subgraph.block(&[set("account", "a")]));
    let yaml = mirror(&[], ACCOUNT);
    let tap = w.tap(&yaml);
    tap.once().succeeds();
    w.subgraph.prune_by_delete(8);
    tap.edit(&yaml.replace(
        "name: demo",
        &format!("name: demo, version: {}", w.subgraph.id),
    ));
    tap.once()
        .fails(1, &["would remove history", "--accept-loss"]);
    tap.edit(&yaml.replace("primary_key: vid", "primary_key: 'id, vid'"));
    tap.once().succeeds().logs(&["loaded"]);
    w.assert_mirrored(&[], ACCOUNT);
    w.sink.run("delete from graphtap.checkpoints");
    tap.once().succeeds().logs(&["loaded"]);
    w.assert_mirrored(&[], ACCOUNT);
}
