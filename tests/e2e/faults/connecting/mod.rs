//! Ways to reach Postgres, and its errors.

mod addresses;
mod poolers;
mod replication;
mod slow;
mod tls;

use std::io::{Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::Arc;
use std::thread;

use crate::support::*;

const ACCOUNT: &[&str] = &["account"];

fn accounts(w: &World) -> Tap {
    w.tap(&mirror(ACCOUNT, &[]))
}

/// Both ordinary and replication connections work: a revert can only come through the log.
#[track_caller]
fn streams(w: &World, tap: &Tap) -> Output {
    w.subgraph.block(&[set("account", "a")]);
    let mut run = tap.run();
    run.catch_up(&w.sink, &w.subgraph);
    w.subgraph.block(&[set("account", "b")]);
    w.subgraph.revert(1);
    w.subgraph.block(&[set("account", "c")]);
    run.catch_up(&w.sink, &w.subgraph);
    w.assert_mirrored(ACCOUNT, &[]);
    run.terminate()
}

/// `validate` and `run` both refuse.
#[track_caller]
fn refuses(tap: &Tap, code: i32, texts: &[&str]) {
    tap.run().wait().fails(code, texts);
    let mut validation = tap.validate();
    validation.stderr += &validation.stdout;
    validation.fails(code, texts);
}

/// Listens on a port of its own, and gives each connection to `serve` on a thread.
fn listen(serve: impl Fn(TcpStream) + Send + Sync + 'static) -> u16 {
    let (port, serve) = (free_port(), Arc::new(serve));
    let listener = TcpListener::bind(("127.0.0.1", port)).unwrap();
    thread::spawn(move || {
        for client in listener.incoming().flatten() {
            let serve = serve.clone();
            thread::spawn(move || serve(client));
        }
    });
    port
}

/// Joins a client to a loopback port. `reply` sees, and may change or delay, what the server sends.
fn forward(mut client: TcpStream, port: u16, mut reply: impl FnMut(&mut [u8])) {
    let Ok(mut server) = TcpStream::connect(("127.0.0.1", port)) else {
        return;
    };
    let (mut from, mut to) = (client.try_clone().unwrap(), server.try_clone().unwrap());
    for socket in [&from, &to] {
        socket.set_nodelay(true).ok();
    }
    thread::spawn(move || {
        std::io::copy(&mut from, &mut to).ok();
        to.shutdown(Shutdown::Write).ok();
    });
    let mut buffer = [0; 16 << 10];
    while let Ok(length @ 1..) = server.read(&mut buffer) {
        reply(&mut buffer[..length]);
        if client.write_all(&buffer[..length]).is_err() {
            break;
        }
    }
    client.shutdown(Shutdown::Both).ok();
}

fn url_at(db: &Db, port: u16) -> String {
    db.url()
        .replace(&format!(":{}/", db.port), &format!(":{port}/"))
}

/// Replaces pg_hba.conf, but for the line that the harness needs.
fn admit(postgres: &mut Postgres, lines: &str) {
    let file = postgres.data_dir().join("own_hba.conf");
    std::fs::write(&file, format!("local all postgres trust\n{lines}\n")).unwrap();
    postgres
        .settings
        .push(format!("hba_file={}", file.display()));
    postgres.restart();
}
