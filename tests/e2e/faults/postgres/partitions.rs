//! Tables that are partitioned by a column outside the stream's key, and hypertables.

use serde_json::json;

use super::{assert_refused, with_accounts};
use crate::support::*;
use crate::verify::problems;

const ACCOUNT: &str =
    "vid bigint, block_range text, id text, name text, balance numeric, tier text, _gs_gid text";

/// Two partitions, between which about half of all changes to the column move a row.
fn partition(db: &Db, table: &str, definition: &str, column: &str) {
    db.run(&format!(
        "drop table if exists {table}; create table {table} ({definition}) partition by hash ({column});
         create table {table}_0 partition of {table} for values with (modulus 2, remainder 0);
         create table {table}_1 partition of {table} for values with (modulus 2, remainder 1)"
    ));
}

#[test]
fn they_equal_a_real_graph_node_through_reorgs_and_kills() {
    let postgres = Postgres::start();
    let sink = postgres.database("sink");
    partition(
        &sink,
        "account",
        &format!("{ACCOUNT}, primary key (id, balance)"),
        "balance",
    );
    partition(
        &sink,
        "account_history",
        &format!("{ACCOUNT}, primary key (_gs_gid, block_range)"),
        "block_range",
    );
    sink.run(
        "create table tick (vid bigint, block integer, id bigint, timestamp timestamptz, price numeric,
                            primary key (id, timestamp)) partition by range (timestamp);
         create table old partition of tick for values from (minvalue) to ('2020-01-01');
         create table new partition of tick default",
    );
    sink.run(
        "create table hypertable (like tick including all) partition by range (timestamp);
         create table chunk partition of hypertable default",
    );
    let hypertable = "sinks:
  hypertable: {type: timescalehypertable, from: tick, schema: public, table: hypertable, secret_name: SINK,
    timestamp_column: timestamp, primary_key: id}";
    let file = mirror(&["account", "tick"], &["account"]).replace("sinks:", hypertable);
    through_reorgs_and_kills(
        &Tap::new(&file).secret("SINK", &sink.url()),
        || sink.has("account"),
        |demo| {
            demo.assert_latest("account", &sink, "account");
            demo.assert_latest("tick", &sink, "tick");
            demo.assert_latest("tick", &sink, "hypertable");
            demo.assert_history("account", &sink, "account_history");
        },
    );
}

#[test]
fn rows_move_in_a_reload_and_under_other_constraints() {
    let w = World::new();
    partition(
        &w.sink,
        "account",
        &format!("{ACCOUNT}, primary key (id, balance), unique (vid, balance)"),
        "balance",
    );
    let tap = w.tap(&mirror(&["account"], &[]));
    through_a_reload(&w, &tap);
    w.assert_mirrored(&["account"], &[]);
    assert_eq!(problems(&tap, &[]), json!({}));
}

#[test]
fn a_row_whose_partitioning_column_is_null_is_not_repeated() {
    let layout = Layout::entity("Note", "note", "fee: Int", "fee integer");
    let w = World::on(Postgres::start(), layout);
    let definition =
        "vid bigint, block_range text, id text, fee integer, _gs_gid text, unique (id, fee)";
    partition(&w.sink, "note", definition, "fee");
    let tap = w.tap(&mirror(&["note"], &[]));
    for _ in 0..2 {
        w.subgraph.block(&[set("note", "a").null("fee")]);
        tap.once().succeeds();
    }
    assert_eq!(w.sink.column("select id from note"), ["a"]);
    w.assert_mirrored(&["note"], &[]);
}

#[test]
fn a_row_that_changes_partition_keeps_the_users_own_columns() {
    let layout = Layout::entity("Note", "note", "fee: Int", "fee integer");
    for constraint in ["", ", unique (vid, fee)"] {
        let w = World::on(Postgres::start(), layout.clone());
        let definition = format!(
            "vid bigint, block_range text, id text, fee integer, _gs_gid text, mine text,
             serial bigserial, doubled integer generated always as (fee * 2) stored,
             unique (id, fee) {constraint}"
        );
        partition(&w.sink, "note", &definition, "fee");
        let tap = w.tap(&mirror(&["note"], &[]));
        let save = |id: &str, fee: Option<u32>| match fee {
            Some(fee) => set("note", id).with("fee", fee),
            None => set("note", id).null("fee"),
        };
        w.subgraph.block(&[save("a", Some(0)), save("b", Some(0))]);
        tap.once().succeeds();
        w.sink.run("update note set mine = 'of ' || id");
        let own = "select concat_ws(' ', id, mine, serial) from note where id < 'c' order by 1";
        let before = w.sink.column(own);

        for (n, fee) in [Some(1), Some(2), None, None, Some(3)].iter().enumerate() {
            for reloads in [false, true] {
                if reloads {
                    lose_slot(&w.source);
                }
                let fee = fee.map(|fee| fee + 10 * u32::from(reloads));
                let new = save(&format!("new {n} {reloads}"), fee);
                w.subgraph.block(&[save("a", fee), save("b", Some(0)), new]);
                tap.once().succeeds();
                w.assert_mirrored(&["note"], &[]);
                assert_eq!(w.sink.column(own), before, "{fee:?}{constraint}");
            }
        }
    }
}

#[test]
fn a_partitioning_that_cannot_work_is_named() {
    let w = with_accounts();
    let tap = w.tap(&mirror(&["account"], &[]));
    for (definition, column, cause) in [
        (
            "at timestamptz default now(), primary key (id, at)",
            "at",
            "which the stream does not have",
        ),
        (
            "primary key (id, balance, name)",
            "balance",
            "the stream's key is (id)",
        ),
        ("primary key (balance, id)", "balance", "CREATE INDEX ON"),
    ] {
        partition(
            &w.sink,
            "account",
            &format!("{ACCOUNT}, {definition}"),
            column,
        );
        assert_refused(&w, &tap, &[cause]);
    }
    w.sink.run("create index on account (id)");
    tap.once().succeeds();
    w.assert_mirrored(&["account"], &[]);
}

/// Has the arguments and the view that TimescaleDB documents, and its rule about keys.
const STAND_IN: &str = "
    insert into pg_extension select 99999, 'timescaledb', extowner, 'public'::regnamespace, false, '2'
    from pg_extension where extname = 'plpgsql';
    create schema timescaledb_information;
    create table timescaledb_information.dimensions (hypertable_schema name, hypertable_name name,
        column_name name, integer_interval bigint, function regproc);
    create function create_hypertable(relation regclass, time_column_name name,
        chunk_time_interval anyelement = null::bigint, time_partitioning_func regproc = null)
    returns void language plpgsql as $$ begin
        assert exists (select from pg_index join pg_attribute on attrelid = indrelid and attnum = any (indkey)
                       where indrelid = relation and indisprimary and attname = time_column_name);
        insert into timescaledb_information.dimensions
        values ('public', relation::text, time_column_name, chunk_time_interval, time_partitioning_func);
    end $$;
    create function seconds(numeric) returns timestamptz immutable return to_timestamp($1)";

#[test]
fn a_hypertable_is_created_with_its_time_in_the_key() {
    let w = World::new();
    w.subgraph.block(&[set("tick", "1"), set("pool", "\\x01")]);
    let tap = w.tap(include_str!("../../../../config/timescale.yaml"));
    assert_refused(&w, &tap, &["CREATE EXTENSION timescaledb"]);
    w.sink.run(STAND_IN);
    tap.once().succeeds();
    w.assert_mirrored(&["tick", "pool"], &[]);

    let create = "create past --subgraph demo --entities tick --keep history --sink timescale --target public --secret SINK";
    tap.command(&Vec::from_iter(create.split(' '))).succeeds();
    tap.command(&["run", "--once", "past.yaml"]).succeeds();
    w.assert_mirrored(&[], &["tick"]);

    let accounts = |keys: &str| {
        let sink = format!("type: timescaleHypertable, schema: public, secret_name: SINK, {keys}");
        w.tap(&format!(
            "name: accounts\n{}",
            pipeline_to(&sink, &["account"], &[])
        ))
    };
    for (keys, cause) in [
        (
            "table: a, timestamp_column: balanse, primary_key: id",
            "`balance`",
        ),
        (
            "table: a, timestamp_column: name, primary_key: id",
            "of type text",
        ),
        (
            "table: a, timestamp_column: balance, primary_key: name",
            "the stream's key is (id)",
        ),
    ] {
        accounts(keys).validate().fails(1, &[cause]);
    }
    let keys = "table: account, timestamp_column: balance, primary_key: 'id, balance'";
    for balance in [1, 2] {
        w.subgraph
            .block(&[set("account", "a").with("balance", balance)]);
        accounts(keys).once().succeeds();
        w.assert_mirrored(&["account"], &[]);
    }
    accounts("table: adapted, timestamp_column: balance, primary_key: id, timestamp_data_type_adapter_func_name: seconds")
        .once()
        .succeeds();
    let dimensions =
        "select concat_ws(' ', hypertable_name, column_name, integer_interval, function)
                      from timescaledb_information.dimensions order by 1";
    assert_eq!(
        w.sink.column(dimensions),
        [
            "account balance 604800",
            "adapted balance seconds",
            "tick timestamp",
            "tick_history timestamp"
        ]
    );
}
