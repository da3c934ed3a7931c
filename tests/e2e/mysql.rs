//! The MySQL sink, on a real MySQL and a real MariaDB.

use serde_json::json;

use crate::support::*;
use crate::verify::problems;

/// Makes a test of each scenario on each server.
macro_rules! on_both {
    ($($scenario:ident),* $(,)?) => {
        $(mod $scenario {
            #[test]
            fn on_mysql() {
                super::$scenario(super::Flavor::MySql);
            }

            #[test]
            fn on_mariadb() {
                super::$scenario(super::Flavor::MariaDb);
            }
        })*
    };
}

on_both! {
    the_default_types_lose_nothing,
    a_reload_is_exact_and_verify_finds_damage,
    it_follows_changes_to_its_table_and_a_new_version,
    a_table_that_cannot_stay_exact_is_named_before_any_write,
    goldskys_rows_are_adopted_in_place,
    pipelines_share_a_table_whose_types_widen,
    bad_settings_are_named,
    tls_is_used_unless_it_is_turned_off,
    a_load_and_a_start_take_few_round_trips,
}

fn setup(
    flavor: Flavor,
    more_keys: &str,
    latest: &[&str],
    history: &[&str],
) -> (World, MySql, Tap) {
    let (w, db) = (World::new(), MySql::new(flavor));
    let tap = w.tap(&db.pipeline(more_keys, latest, history));
    let tap = tap.secret("MYSQL", &db.url());
    (w, db, tap)
}

fn agrees(subgraph: &Imitation, db: &MySql) -> bool {
    subgraph.lines_of("account", &db.state("account")) == subgraph.latest("account")
}

fn a_load_and_a_start_take_few_round_trips(flavor: Flavor) {
    let (w, db, tap) = setup(flavor, "", &["account"], &[]);
    w.subgraph.random_blocks(5);
    let proxy = Proxy::to(db.port);
    let tap = tap.secret("MYSQL", &db.url_on(proxy.port));
    let [load, start] = [(); 2].map(|()| proxy.round_trips(|| _ = tap.once().succeeds()));
    assert!(
        (10..90).contains(&load) && (10..50).contains(&start),
        "{load}, {start}"
    );
    assert!(agrees(&w.subgraph, &db));
}

#[test]
fn both_equal_a_real_graph_node_through_reorgs_and_kills() {
    let both = [Flavor::MySql, Flavor::MariaDb].map(MySql::new);
    let [first, second] = both
        .each_ref()
        .map(|db| db.pipeline("", ENTITIES, &["pool"]));
    let second = second.split_once("sinks:\n").unwrap().1;
    let second = second.replace("to_", "maria_").replace("MYSQL", "MARIADB");
    let tap = Tap::new(&(first + &second)).secret("MYSQL", &both[0].url());
    through_reorgs_and_kills(
        &tap.secret("MARIADB", &both[1].url()),
        || !both[0].state("account").is_empty(),
        |demo| {
            for db in &both {
                for table in ENTITIES {
                    demo.assert_latest_rows(table, &db.state(table));
                }
                demo.assert_history_rows("pool", &db.state("pool_history"));
                assert_eq!(
                    db.run("SELECT block_number, LOWER(HEX(block_hash)) FROM graphtap_progress"),
                    [format!("{}\t{}", demo.head().unwrap(), demo.head_hash())]
                );
            }
        },
    );
}

fn the_default_types_lose_nothing(flavor: Flavor) {
    let (w, db, tap) = setup(flavor, "batch_size: 5", &["account", "specimen"], &[]);
    let long = "x".repeat(2_000);
    let ids = [
        "a",
        "A",
        "a ",
        "á",
        "'\\",
        &format!("{long}1"),
        &format!("{long}2"),
    ];
    write_awkward_values(&w.subgraph);
    w.subgraph.block(&ids.map(|id| set("account", id)));
    tap.once().succeeds();
    w.subgraph.block(&[
        remove("account", "A"),
        set("account", "a ").with("name", "🦀\\'); --"),
    ]);
    tap.once().succeeds();
    w.subgraph
        .assert_latest_rows("specimen", &db.state("specimen"));
    w.subgraph
        .assert_latest_rows("account", &db.state("account"));
    assert_eq!(db.run("SELECT COUNT(*) FROM account WHERE id = 'a'"), ["1"]);
    assert_eq!(problems(&tap, &[]), json!({}));
}

fn a_reload_is_exact_and_verify_finds_damage(flavor: Flavor) {
    let (w, db, tap) = setup(flavor, "", &["account"], &["account"]);
    through_a_reload(&w, &tap);
    w.subgraph
        .assert_latest_rows("account", &db.state("account"));
    w.subgraph
        .assert_history_rows("account", &db.state("account_history"));
    assert!(db.run("SHOW TABLES LIKE 'graphtap_load%'").is_empty());

    w.subgraph.block(&["b", "c"].map(|id| set("account", id)));
    tap.once().succeeds();
    db.run("DELETE FROM account WHERE id = 'b'; UPDATE account SET name = 'wrong' WHERE id = 'c'");
    let table = format!("{}.account", db.database);
    assert_eq!(
        problems(&tap, &[]),
        json!({table: {"missing": ["b"], "changed": ["c"]}})
    );
    assert_eq!(problems(&tap, &["--repair"]), json!({}));
}

fn it_follows_changes_to_its_table_and_a_new_version(flavor: Flavor) {
    let (w, db, tap) = setup(flavor, "", &["account"], &[]);
    w.subgraph.bulk("account", 20);
    tap.once().succeeds();
    db.run("ALTER TABLE account DROP COLUMN name; ALTER TABLE account ADD COLUMN name longtext");
    let mut run = tap.run();
    run.until("it has refilled the column", || agrees(&w.subgraph, &db));
    for change in ["TRUNCATE account", "DROP TABLE account"] {
        db.run(change);
        w.subgraph.block(&[set("account", "always")]);
        run.until("it has reloaded", || agrees(&w.subgraph, &db));
    }
    let next = Imitation::deploy_with(&w.source, "demo", Layout::v2());
    next.skip_to(9);
    next.block(&[set("account", "new").with("nickname", "n")]);
    run.until("it has switched", || agrees(&next, &db));

    db.run("CREATE TRIGGER mine BEFORE INSERT ON account FOR EACH ROW SET NEW.name = 'mine'");
    next.block(&[set("account", "late")]);
    run.wait().fails(1, &["BEFORE trigger `mine`"]);
    assert!(
        db.run("SELECT id FROM account WHERE name = 'mine'")
            .is_empty()
    );
}

const COLUMNS: &str =
    "vid bigint, block_range longtext, id varchar(66) NOT NULL, name longtext, balance longtext,
    tier longtext, note varchar(9) DEFAULT 'mine', _gs_chain longtext, _gs_gid varchar(255)";
const OVERRIDE: &str = "schema_override: {id: varchar(66)}";

fn a_table_that_cannot_stay_exact_is_named_before_any_write(flavor: Flavor) {
    let (w, db, tap) = setup(flavor, OVERRIDE, &["account"], &[]);
    w.subgraph.bulk("account", 3);
    let exact = if flavor == Flavor::MySql {
        "utf8mb4_0900_bin"
    } else {
        "utf8mb4_nopad_bin"
    };
    let fitting = format!(
        "DROP TABLE IF EXISTS account; CREATE TABLE account ({COLUMNS}, PRIMARY KEY (id)) COLLATE {exact}"
    );
    db.run("CREATE TABLE parent (vid bigint PRIMARY KEY)");
    for (from, to, cause) in [
        (
            exact,
            "utf8mb4_general_ci",
            "different ids would be one row",
        ),
        (
            "balance longtext",
            "balance decimal(65,0)",
            "MODIFY `balance` longtext",
        ),
        (", _gs_gid varchar(255)", "", "no column `_gs_gid`"),
        ("(id))", "(id)) ENGINE = MyISAM", "ENGINE = InnoDB"),
        ("(id))", "(id), UNIQUE (vid))", "overwrite another row"),
        (
            "(id))",
            "(id), FOREIGN KEY (vid) REFERENCES parent (vid))",
            "DROP FOREIGN KEY",
        ),
    ] {
        db.run(&fitting.replace(from, to));
        tap.once().fails(1, &[".account`", cause]);
    }
    w.assert_untouched();
    assert_eq!(db.run("SHOW TABLES"), ["account", "parent"]);
    db.run(&fitting);
    through_a_reload(&w, &tap);
    w.subgraph
        .assert_latest_rows("account", &db.state("account"));
}

fn goldskys_rows_are_adopted_in_place(flavor: Flavor) {
    let (w, db, tap) = setup(flavor, OVERRIDE, &["account"], &[]);
    w.subgraph.block(&["a", "b"].map(|id| set("account", id)));
    let chain = w.source.value("select network from deployment_schemas");
    db.run(&format!(
        "CREATE TABLE account ({COLUMNS}, PRIMARY KEY (_gs_gid));
         INSERT INTO account (id, note, _gs_chain, _gs_gid)
         VALUES ('a', 'kept', '{chain}', 'g1'), ('B', 'other', '{chain}', 'g2')"
    ));
    tap.once().fails(1, &["--adopt"]);
    tap.clone().arg("--adopt").once().succeeds();
    w.subgraph
        .assert_latest_rows("account", &db.state("account"));
    assert_eq!(
        db.run("SELECT id, note FROM account ORDER BY id"),
        ["a\tkept", "b\tmine"]
    );
}

fn pipelines_share_a_table_whose_types_widen(flavor: Flavor) {
    let layout = |ty: &str, column: &str| {
        Layout::entity(
            "Note",
            "note",
            &format!("fee: {ty}"),
            &format!("fee {column}"),
        )
    };
    let (w, db) = (
        World::on(Postgres::start(), layout("Int", "integer")),
        MySql::new(flavor),
    );
    let other = Imitation::deploy_with(&w.source, "other", layout("Int", "integer").on("base"));
    let yaml = db.pipeline("", &["note"], &[]);
    let [first, second] = [
        yaml.clone(),
        format!(
            "name: second\n{}",
            yaml.replace("name: demo", "name: other")
        ),
    ]
    .map(|yaml| w.tap(&yaml).secret("MYSQL", &db.url()));
    let fees = || {
        db.try_run("SELECT id, fee FROM note ORDER BY id, LENGTH(fee), fee")
            .unwrap_or_default()
    };
    w.subgraph.block(&[
        set("note", "a").with("fee", 1),
        set("note", "b").with("fee", 1),
    ]);
    other.block(&[set("note", "a").with("fee", 2)]);
    first.once().succeeds();
    let mut run = second.run();
    run.until("it has joined", || fees() == ["a\t1", "a\t2", "b\t1"]);

    let (next, huge) = (
        Imitation::deploy_with(&w.source, "demo", layout("BigInt", "numeric")),
        "9".repeat(78),
    );
    next.skip_to(3);
    next.block(&[set("note", "a").with("fee", &huge)]);
    first.once().succeeds();
    other.block(&[set("note", "c").with("fee", 3)]);
    run.until("it has gone on", || {
        fees() == ["a\t2", &format!("a\t{huge}"), "c\t3"]
    });
    assert_eq!(problems(&first, &[]), json!({}));
    assert_eq!(problems(&second, &[]), json!({}));
}

#[test]
fn a_write_that_the_server_refuses_commits_nothing_and_a_read_only_spell_passes() {
    let (w, db, tap) = setup(Flavor::MySql, "batch_size: 1", &["account", "pool"], &[]);
    w.subgraph.block(&[set("account", "a")]);
    tap.once().succeeds();
    db.run("ALTER TABLE account ADD CONSTRAINT polite CHECK (name <> 'rude')");
    tap.once().succeeds();
    w.subgraph.block(&[
        // Its statement is not the first of its packet.
        set("account", "a"),
        set("account", "b").with("name", "rude"),
        set("account", "c"),
        set("pool", "\\x01"),
    ]);
    tap.once()
        .fails(1, &[".account`", "polite", "drop or loosen it"]);
    let seen = "SELECT block_number, (SELECT COUNT(*) FROM pool) FROM graphtap_progress";
    assert_eq!(db.run(seen), ["1\t0"]);

    db.run(&format!(
        "ALTER TABLE account DROP CHECK polite; ALTER DATABASE {} READ ONLY = 1",
        db.database
    ));
    let mut run = tap.run();
    run.until_logged("read only");
    db.run(&format!("ALTER DATABASE {} READ ONLY = 0", db.database));
    run.until("it has caught up", || {
        db.run(seen) == ["2\t1"] && agrees(&w.subgraph, &db)
    });
}

fn bad_settings_are_named(flavor: Flavor) {
    let (w, db, tap) = setup(flavor, "", &["account"], &[]);
    w.subgraph.bulk("account", 1);
    let with_secret = |secret: &str| tap.clone().secret("MYSQL", secret);
    for (secret, cause) in [
        (
            db.url().replace("secret", "hunter2"),
            "correct the user and password",
        ),
        (format!("{}?ssl=true", db.url()), "SSL_CERT_FILE"),
        (format!("{}?useSSL=hunter2", db.url()), "unknown key"),
    ] {
        assert!(
            !with_secret(&secret)
                .once()
                .fails(1, &[cause])
                .stderr
                .contains("hunter2")
        );
    }
    for privilege in ["PROCESS ON *.*", "CREATE ON *", "TRIGGER ON *"] {
        db.run(&format!("REVOKE {privilege} FROM {}", db.database));
        tap.once()
            .fails(1, &["GRANT", privilege.split_once(' ').unwrap().0]);
        db.run(&format!("GRANT {privilege} TO {}", db.database));
    }
    for (keys, cause) in [
        (
            "schema_override: {balanse: bigint}",
            "nearest names are `balance`",
        ),
        (
            "schema_override: {balance: double}",
            "cannot write a BigInt as `double`",
        ),
    ] {
        tap.edit(&db.pipeline(keys, &["account"], &[]));
        tap.once().fails(1, &[cause]);
    }
    w.assert_untouched();
    assert!(db.run("SHOW TABLES").is_empty());

    db.run(&format!("ALTER USER {} REQUIRE SSL", db.database));
    let name = &db.database;
    tap.edit(
        &db.pipeline("", &["account"], &[])
            .replace("table: account", "table: \"it's `a-b\""),
    );
    let secret = json!({
        "type": "jdbc", "protocol": "mysql", "host": "127.0.0.1", "port": db.port,
        "databaseName": name, "user": name, "password": "secret", "ssl": true,
    });
    let tap =
        with_secret(&secret.to_string()).env("SSL_CERT_FILE", db.authority().to_str().unwrap());
    tap.once().succeeds();
    w.subgraph
        .assert_latest_rows("account", &db.state("it's ``a-b"));
}

fn tls_is_used_unless_it_is_turned_off(flavor: Flavor) {
    let (w, db, tap) = setup(flavor, "", &["account"], &[]);
    w.subgraph.bulk("account", 1);
    db.run(&format!("ALTER USER {} REQUIRE SSL", db.database));
    tap.once().succeeds();
    assert!(agrees(&w.subgraph, &db));
    let tap = tap.secret("MYSQL", &format!("{}?ssl=false", db.url()));
    tap.once().fails(1, &["remove `ssl=false`"]);
}

#[test]
fn a_server_without_tls_is_refused_only_if_tls_is_required() {
    let (w, db, tap) = setup(Flavor::MariaDb, "", &["account"], &[]);
    w.subgraph.bulk("account", 1);
    let url = db.url_on(db.port_without_tls());
    let required = tap.clone().secret("MYSQL", &format!("{url}?ssl=true"));
    required.once().fails(1, &["turn on TLS"]);
    tap.secret("MYSQL", &url).once().succeeds();
    assert!(agrees(&w.subgraph, &db));
}

#[test]
fn dropping_a_staging_table_commits_no_part_of_a_block() {
    let (w, db, tap) = setup(Flavor::MySql, "", &["account"], &[]);
    w.subgraph.block(&[set("account", "a")]);
    tap.once().succeeds();
    let (mut run, next) = (
        tap.run(),
        Imitation::deploy_pending(&w.source, "demo", Layout::v1()),
    );
    for id in ["copied", "replayed"] {
        next.block(&[set("account", id)]);
        run.until("the next version is staged", || {
            let staged = db.run("SHOW TABLES LIKE 'graphtap_load%'").concat();
            let rows = db.try_run(&format!("SELECT * FROM {staged}"));
            rows.is_ok_and(|rows| rows.concat().contains(id))
        });
    }
    // The checkpoint cannot commit, so nor may the block that comes with the end of that load.
    db.run("ALTER TABLE graphtap_progress ADD CONSTRAINT early CHECK (block_number < 2)");
    let block = w.subgraph.batch_sql(&[vec![set("account", "b")]]);
    w.source
        .run(&format!("{block}; truncate {}", next.table("account")));
    let output = run.wait();
    assert!(
        !output
            .fails(1, &["early"])
            .stderr
            .contains("middle of a block")
    );
    assert_eq!(db.run("SELECT id FROM account"), ["a"]);
    db.run("ALTER TABLE graphtap_progress DROP CHECK early");
    tap.once().succeeds();
    assert!(agrees(&w.subgraph, &db));
}

#[test]
fn a_value_that_does_not_fit_is_named_and_not_lost() {
    let (w, db, tap) = setup(
        Flavor::MySql,
        "schema_override: {big_decimal: 'decimal(9,2)'}",
        &["specimen"],
        &[],
    );
    w.subgraph
        .block(&[set("specimen", "1").with("big_decimal", "-100.5")]);
    tap.once().succeeds();
    assert_eq!(problems(&tap, &[]), json!({}));
    w.subgraph
        .block(&[set("specimen", "2").with("big_decimal", "0.001")]);
    tap.once().fails(
        1,
        &[
            "specimen `2` at block 2",
            "`big_decimal` does not fit decimal(9,2)",
        ],
    );
    tap.edit(&db.pipeline(
        "schema_override: {big_decimal: longtext}",
        &["specimen"],
        &[],
    ));
    tap.once().succeeds();
    w.subgraph
        .assert_latest_rows("specimen", &db.state("specimen"));
}

#[test]
fn readers_see_whole_blocks() {
    let (w, db, tap) = setup(Flavor::MySql, "batch_size: 1", &["account"], &[]);
    w.subgraph.bulk("account", 20);
    tap.once().succeeds();
    let (_run, mut seen) = (tap.run(), Vec::new());
    let snapshot = "START TRANSACTION WITH CONSISTENT SNAPSHOT;
        SELECT block_number, LOWER(HEX(block_hash)) FROM graphtap_progress; SELECT vid FROM account ORDER BY vid";
    for _ in 0..12 {
        w.subgraph.random_blocks(3);
        seen.push(db.run(snapshot));
    }
    eventually("it has moved on", || db.run(snapshot)[0] != seen[0][0]);
    for lines in seen {
        let (block, table) = (
            lines[0].split_once('\t').unwrap().0,
            w.subgraph.table("account"),
        );
        let live =
            format!("select vid::text from {table} t where block_range @> {block} order by t.vid");
        assert_eq!(lines[1..], w.source.column(&live), "at block {block}");
    }
}

#[test]
fn the_example_and_the_wizards_file_run() {
    let (w, db, tap) = setup(Flavor::MySql, "", &[], &[]);
    w.subgraph.block(&[
        set("account", "a"),
        set("transfer", "\\x01").with("amount", -7),
    ]);
    let create = format!(
        "create a --subgraph demo --entities account --sink mysql --target {} --secret MYSQL",
        db.database
    );
    tap.command(&Vec::from_iter(create.split(' '))).succeeds();
    tap.command(&["run", "--once", "a.yaml"]).succeeds();
    assert!(agrees(&w.subgraph, &db));

    db.run(&format!("GRANT ALL ON demo.* TO {}", db.database));
    tap.edit(include_str!("../../config/mysql.yaml"));
    tap.once().succeeds();
    assert_eq!(db.run("SELECT amount * 2 FROM demo.transfer"), ["-14"]);
}
