//! What libpq takes for an address.

use std::fs;

use super::{accounts, admit, refuses, streams};
use crate::support::*;

#[test]
fn a_source_on_a_unix_socket_or_among_several_hosts() {
    let mut w = World::new();
    let (folder, port) = (w.postgres.data_dir(), w.postgres.port);
    let folder = folder.parent().unwrap().to_str().unwrap();
    let standby = w.postgres.standby(&[]);
    let (closed, standby) = (free_port(), standby.port);
    for source in [
        format!("postgresql://postgres@/source?host={folder}&port={port}"),
        format!("postgresql://postgres@{}:{port}/source", folder.replace('/', "%2F")),
        format!("postgresql://postgres@127.0.0.1:{closed},127.0.0.1:{standby},127.0.0.1:{port}/source"),
        format!(
            "host=a.invalid,b.invalid hostaddr=127.0.0.1,127.0.0.1 port={standby},{port} user=postgres
             dbname=source target_session_attrs=read-write load_balance_hosts=random"
        ),
    ] {
        streams(&w, &accounts(&w).source(&source)).succeeds();
    }
}

#[test]
fn libpqs_variables_and_files_describe_the_source_and_not_a_sink() {
    let mut w = World::new();
    w.postgres.role("tap", "superuser");
    w.source.run(
        "set password_encryption = md5; create role old superuser login password 'old-password'",
    );
    let hba = "host sink postgres 127.0.0.1/32 trust\nhost source all 127.0.0.1/32 md5";
    admit(&mut w.postgres, hba);
    let (home, port) = (temp_dir(), w.postgres.port.to_string());
    let passwords = format!("127.0.0.1:{port}:source:tap:tap-password\n*:*:*:old:old-password");
    fs::write(home.path().join(".pgpass"), passwords).unwrap();
    let service = format!("[other]\nport=x\n[graph]\nhost=127.0.0.1\nport={port}\ndbname=source");
    fs::write(home.path().join(".pg_service.conf"), service).unwrap();
    let tap = accounts(&w).env("HOME", home.path().to_str().unwrap());

    let with_variables = (tap.clone().source("postgresql://"))
        .env("PGHOST", "127.0.0.1")
        .env("PGPORT", &port)
        .env("PGDATABASE", "source")
        .env("PGUSER", "tap")
        .env("PGOPTIONS", "-c log_replication_commands=on");
    streams(&w, &with_variables).succeeds();
    assert!(
        w.postgres
            .log()
            .contains("replication command: START_REPLICATION")
    );
    streams(&w, &tap.clone().source("service=graph user=old")).succeeds();
    refuses(
        &with_variables.clone().env("PGSSLMODE", "require"),
        1,
        &["no TLS"],
    );
    refuses(
        &tap.clone()
            .source("service=graph user=old require_auth=scram-sha-256"),
        1,
        &["md5", "require_auth"],
    );
    refuses(
        &tap.source("service=graph user=postgres"),
        1,
        &["asks for a password"],
    );

    // This sink's database is the one named after its user, whatever PGDATABASE says.
    let sink = format!("postgresql://postgres@127.0.0.1:{port}");
    refuses(
        &with_variables.secret("SINK", &sink),
        1,
        &["pg_hba.conf", "database \"postgres\""],
    );
}

#[test]
fn what_providers_add_to_a_url_is_taken_and_a_typo_is_named() {
    let w = World::new();
    let added = "?pgbouncer=true&connection_limit=1&supa=base-pooler.x&schema=public&sslsni=1";
    streams(&w, &accounts(&w).secret("SINK", &(w.sink.url() + added))).succeeds();
    let json = |more: &str| {
        format!(
            r#"{{"type": "jdbc", "host": "127.0.0.1", "port": {}, "databaseName": "sink", "user": "postgres", {more}}}"#,
            w.sink.port
        )
    };
    for (sink, code, text) in [
        (w.sink.url() + "?ssl_mode=require", 2, "`ssl_mode`"),
        (json(r#""tls": true"#), 2, "`tls`"),
        (
            json(r#""ssl": true, "sslmode": "disable""#),
            2,
            "sslmode=disable",
        ),
        (json(r#""ssl": true, "sslmode": "prefer""#), 1, "no TLS"),
        (json(r#""ssl": true"#), 1, "no TLS"),
    ] {
        refuses(&accounts(&w).secret("SINK", &sink), code, &[text]);
    }
}
