//! Certificates, and handshakes that fail.

use std::io::{Read, Write};
use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::{accounts, admit, refuses, streams, url_at};
use crate::support::*;

/// As in Postgres's manual: the host's name is only a common name, and OpenSSL before 3.2 makes
/// X.509 version 1.
const CERTIFICATES: &str = r#"
    new() { openssl req -new -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -keyout "$1.key" -subj "/CN=$2" "${@:3}"; }
    issue() { new "$1" "$2" | openssl x509 -req -CA ca.pem -CAkey ca.key -CAcreateserial -out "$1.pem"; }
    issue tap tap
    issue plain localhost
    new own localhost -x509 -out own.pem
    new stranger tap -x509 -out stranger.pem
    openssl pkey -in tap.key -aes256 -passout pass:secret -out locked.key
    touch index
    printf '[ca]\ndefault_ca=a\n[a]\ndatabase=index\ndefault_md=sha256\ncrlnumber=number\n' >ca.cnf
    echo 01 >number
    ca=(openssl ca -config ca.cnf -cert ca.pem -keyfile ca.key)
    "${ca[@]}" -gencrl -crldays 1 -out none.crl
    "${ca[@]}" -revoke server.pem
    "${ca[@]}" -gencrl -crldays 1 -out revoked.crl
    mkdir .postgresql
    cp ca.pem .postgresql/root.crt; cp tap.pem .postgresql/postgresql.crt; cp tap.key .postgresql/postgresql.key"#;

fn with_certificates() -> (World, String) {
    let w = World::on(Postgres::with_tls(), Layout::v1());
    let ca = w.postgres.ca_file();
    let folder = ca.parent().unwrap();
    let mut bash = Command::new("bash");
    let made = bash
        .args(["-ec", CERTIFICATES])
        .current_dir(folder)
        .output()
        .unwrap();
    assert!(made.status.success(), "{made:?}");
    (w, folder.to_str().unwrap().into())
}

#[test]
fn a_source_with_a_client_certificate_or_channel_binding() {
    let (mut w, folder) = with_certificates();
    w.postgres.role("tap", "superuser");
    w.postgres
        .settings
        .push(format!("ssl_ca_file={folder}/ca.pem"));
    let hba = "hostssl all tap 127.0.0.1/32 cert\nhostssl all all 127.0.0.1/32 scram-sha-256";
    admit(&mut w.postgres, hba);
    let url = format!("postgresql://tap@127.0.0.1:{}/source", w.source.port);
    let with = |certificate: &str, key: &str| {
        accounts(&w).source(&format!(
            "{url}?sslmode=verify-full&sslrootcert={folder}/ca.pem&sslcert={folder}/{certificate}.pem&sslkey={folder}/{key}.key"
        ))
    };
    streams(&w, &with("tap", "tap")).succeeds();
    let by_default = accounts(&w).source(&url).env("HOME", &folder);
    streams(&w, &by_default.env("PGSSLMODE", "verify-full")).succeeds();
    let bound = w.source.url() + "?sslmode=require&channel_binding=require";
    streams(&w, &accounts(&w).source(&bound)).succeeds();

    refuses(&accounts(&w).source(&url), 1, &["client certificate"]);
    refuses(
        &with("tap", "locked"),
        1,
        &["locked.key", "encrypted", "openssl pkey"],
    );
}

#[test]
fn a_servers_certificate_is_judged_as_libpq_judges_it() {
    let (mut w, folder) = with_certificates();
    let list = |w: &World, keys: &str| {
        let keys = keys.replace("DIR", &folder);
        let port = w.source.port;
        let source = format!(
            "hostaddr=127.0.0.1 port={port} dbname=source user=postgres password=postgres {keys}"
        );
        accounts(w).source(&source).command(&["list"])
    };
    let verified = "host=localhost sslmode=verify-full sslrootcert=DIR/ca.pem";
    list(&w, &format!("{verified} sslcrl=DIR/none.crl")).succeeds();
    list(&w, &format!("{verified} sslcrl=DIR/revoked.crl")).fails(1, &["revoked"]);
    for (name, authority) in [("plain", "ca"), ("own", "own")] {
        w.postgres.settings.extend([
            format!("ssl_cert_file={folder}/{name}.pem"),
            format!("ssl_key_file={folder}/{name}.key"),
        ]);
        w.postgres.restart();
        for version in ["TLSv1.2", "TLSv1.3"] {
            let keys = |host: &str, mode: &str, authority: &str| {
                format!(
                    "host={host} sslmode={mode} sslrootcert=DIR/{authority}.pem ssl_max_protocol_version={version}"
                )
            };
            list(&w, &keys("localhost", "verify-full", authority)).succeeds();
            list(&w, &keys("other.invalid", "verify-ca", authority)).succeeds();
            list(&w, &keys("other.invalid", "verify-full", authority)).fails(1, &["certificate"]);
            list(&w, &keys("localhost", "verify-ca", "stranger")).fails(1, &["certificate"]);
        }
    }
}

/// Agrees to TLS and then answers with something else, on the first `count` connections that ask.
fn spoil_handshakes(port: u16, count: usize) -> u16 {
    let spoiled = AtomicUsize::new(0);
    listen(move |mut client| {
        let mut request = [0; 8];
        let asks_for_tls = client.peek(&mut request).is_ok() && request[..4] == [0, 0, 0, 8];
        if !asks_for_tls || spoiled.fetch_add(1, Relaxed) >= count {
            return forward(client, port, |_| {});
        }
        client.read_exact(&mut request).ok();
        client.write_all(b"SThis is not TLS.").ok();
        std::io::copy(&mut client, &mut std::io::sink()).ok();
    })
}

#[test]
fn a_failed_handshake_falls_back_under_prefer_and_is_otherwise_retried() {
    let w = World::new();
    let port = spoil_handshakes(w.postgres.port, usize::MAX);
    streams(&w, &accounts(&w).source(&url_at(&w.source, port))).succeeds();
    let mut run = (accounts(&w).secret("SINK", &(url_at(&w.sink, port) + "?ssl=true"))).run();
    run.until_logged("retrying");

    // This server takes no plain text.
    let w = World::on(Postgres::with_tls(), Layout::v1());
    let port = spoil_handshakes(w.postgres.port, 2);
    streams(&w, &accounts(&w).source(&url_at(&w.source, port))).logs(&["retrying"]);
}
