//! Poolers and proxies that speak Postgres's protocol.

use std::io::{Read, Write};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::{accounts, refuses, streams, url_at};
use crate::support::*;

#[test]
fn a_pooled_source_is_refused_before_anything_is_set() {
    let w = World::on(Postgres::with(&["log_statement=all"]), Layout::v1());
    w.subgraph.random_blocks(3);
    let before = w.postgres.log().len();
    for settings in [
        &["default_pool_size=1"][..],
        &["server_round_robin=0"],
        &["min_pool_size=2"],
        &["pool_mode=statement"],
    ] {
        let pooler = PgBouncer::with(&w.postgres, settings);
        let tap = accounts(&w).source(&pooler.url(&w.source));
        refuses(&tap, 1, &["pooler", "PgBouncer"]);
        tap.command(&["list"]).fails(1, &["pooler"]);
        for command in ["status", "verify"] {
            tap.on_file(&[command]).fails(1, &["pooler"]);
        }
        tap.on_file(&["delete", "--yes"]).fails(1, &["pooler"]);
    }
    // PgBouncer itself sets each client's application_name.
    let log = w.postgres.log()[before..].to_lowercase();
    let log = log.replace("set application_name", "");
    assert!(!log.contains(": set ") && !log.contains("advisory"));

    // This one keeps sessions, but has no replication.
    let pooler = PgBouncer::with(&w.postgres, &["pool_mode=session"]);
    refuses(
        &accounts(&w).source(&pooler.url(&w.source)),
        1,
        &["pooler", "replication"],
    );
    w.assert_untouched();
}

/// A proxy like Neon's: it keeps sessions, makes up process ids, and answers the first logins with
/// the code that it has for all its own errors.
fn hosted_proxy(port: u16, code: &'static str) -> u16 {
    let logins = AtomicUsize::new(0);
    listen(move |mut client| {
        if logins.fetch_add(1, Relaxed) < 2 {
            let fields = format!("SFATAL\0C{code}\0Mnot now\0\0");
            let length = (fields.len() as u32 + 4).to_be_bytes();
            client.read_exact(&mut [0; 8]).ok();
            client
                .write_all(&[b"E", &length[..], fields.as_bytes()].concat())
                .ok();
            std::io::copy(&mut client, &mut std::io::sink()).ok();
            return;
        }
        let mut is_login = true;
        forward(client, port, |reply| {
            if let Some(at) = memchr::memmem::find(reply, b"K\0\0\0\x0c").filter(|_| is_login) {
                (reply[at + 5], is_login) = (0x55, false);
            }
        });
    })
}

#[test]
fn a_proxys_error_for_a_restart_or_a_full_pool_is_retried() {
    let w = World::new();
    for code in ["XX000", "08P01"] {
        let via_proxy = |db: &Db| url_at(db, hosted_proxy(db.port, code)) + "?sslmode=disable";
        let tap = accounts(&w).source(&via_proxy(&w.source));
        streams(&w, &tap.secret("SINK", &via_proxy(&w.sink))).logs(&["not now; retrying"]);
    }
}

#[test]
fn a_wrong_password_for_a_pooler_is_not_retried() {
    let w = World::new();
    let pooler = PgBouncer::with(&w.postgres, &["auth_type=scram-sha-256"]);
    let wrong = pooler.url(&w.sink).replace(":postgres@", ":wrong@");
    refuses(&accounts(&w).secret("SINK", &wrong), 1, &["password"]);
}
