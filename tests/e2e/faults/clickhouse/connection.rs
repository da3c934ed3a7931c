//! The secret, the user's profile, and the server's errors.

use super::{Setup, TABLE};
use crate::support::*;

#[test]
fn a_secret_is_honoured_or_refused_whole() {
    let s = Setup::new();
    let (url, ClickHouse { port, database }) = (s.clickhouse.url(), &s.clickhouse);
    let with = |secret: &str| s.tap.clone().secret("CLICKHOUSE", secret);
    // The server speaks plain HTTP, so whatever asks for TLS must fail.
    for (secret, cause) in [
        (format!("{url}?secure=1"), "https://127.0.0.1"),
        (
            format!(r#"{{"url": "{url}", "ssl": true}}"#),
            "https://127.0.0.1",
        ),
        (format!("{url}?sslmode=hunter2"), "`sslmode`"),
        (
            format!(r#"{{"url": "{url}", "pasword": "hunter2"}}"#),
            "`pasword`",
        ),
        (format!(r#"{{"type": "jdbc", "url": "{url}"}}"#), "`jdbc`"),
    ] {
        let output = with(&secret).validate();
        output.fails(1, &[cause]);
        assert!(!output.stderr.contains("hunter2") && !output.stderr.contains("graphtap-password"));
    }
    let parameters = format!("user=graphtap&password=graphtap-password&database={database}");
    with(&format!("http://127.0.0.1:{port}?{parameters}"))
        .once()
        .succeeds();
    s.assert_exact();
}

#[test]
fn the_users_profile_changes_nothing() {
    let s = Setup::new();
    s.clickhouse.run(&format!("{TABLE} PARTITION BY vid % 5"));
    let limited = s.clickhouse.url().replace("//graphtap:", "//limited:");
    let tap = s.tap.clone().secret("CLICKHOUSE", &limited);
    let ids = ["a", "b", "c", "d", "e"];
    s.w.subgraph.block(&ids.map(|id| set("account", id)));
    tap.once().succeeds();
    s.clickhouse.run("TRUNCATE TABLE DB.graphtap_checkpoints");
    s.w.subgraph.block(&ids.map(|id| remove("account", id)));
    tap.once().succeeds();
    s.assert_exact();
    tap.on_file(&["verify"]).succeeds();
}

#[test]
fn an_error_that_would_recur_stops_the_sink_and_one_that_may_pass_does_not() {
    let s = Setup::new();
    s.clickhouse.run(&TABLE.replace(
        "tier String",
        "tier String, n UInt8 DEFAULT intDiv(1, vid - vid)",
    ));
    s.tap.once().fails(1, &["ILLEGAL_DIVISION"]);

    s.clickhouse
        .run(&format!("{TABLE} SETTINGS parts_to_throw_insert = 1"));
    s.clickhouse
        .run("INSERT INTO DB.account (is_deleted) VALUES (1)");
    let mut run = s.tap.run();
    run.until_logged("TOO_MANY_PARTS");
    s.clickhouse
        .run("ALTER TABLE DB.account RESET SETTING parts_to_throw_insert");
    run.until("it has loaded", || s.is_exact());
}
