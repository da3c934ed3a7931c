//! What holds for every sink that has no transactions.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread::sleep;
use std::time::Duration;

use crate::support::*;

/// Freezes a process and ends its sessions, as a cut network does in time.
fn cut_off(w: &World, run: &mut Running) {
    run.process.signal("STOP");
    w.source.run("select pg_terminate_backend(pid) from pg_stat_activity where application_name = 'graphtap'");
}

#[test]
fn a_process_that_lost_the_lock_posts_no_more_and_writes_no_checkpoint() {
    let w = World::new();
    let from_old = Arc::new(AtomicUsize::new(0));
    let count = from_old.clone();
    let receiver = Receiver::answering(move |headers, _| {
        if headers["x-process"] == "old" {
            count.fetch_add(1, Ordering::SeqCst);
            sleep(Duration::from_millis(20));
        }
        (200, String::new())
    });
    let keys = format!(
        "type: webhook, url: '{}', one_row_per_request: true, secret_name: WHO",
        receiver.url()
    );
    let tap = w.tap(&pipeline_to(&keys, &["account"], &[]));
    let start = |name: &str| {
        let secret = format!(r#"{{"secretKey": "X-Process", "secretValue": "{name}"}}"#);
        tap.clone().secret("WHO", &secret).run()
    };
    w.subgraph.bulk("account", 500);
    let mut old = start("old");
    old.until("it posts", || from_old.load(Ordering::SeqCst) > 3);
    cut_off(&w, &mut old);

    let mut new = start("new");
    let head = w.subgraph.block(&[set("account", "later")]);
    let at_head =
        format!("graphtap.positions where checkpoint::jsonb @? '$.**.block ? (@ == {head})'");
    new.until("it is at the head", || w.source.has(&at_head));
    let before = from_old.load(Ordering::SeqCst);
    old.process.signal("CONT");
    old.until_logged("standby");
    assert!(
        from_old.load(Ordering::SeqCst) <= before + 1,
        "the old process went on"
    );
    assert!(w.source.has(&at_head));
    w.subgraph
        .assert_latest_rows("account", &rows_by_recipe(&receiver.events()));
}

#[test]
fn a_process_that_lost_the_lock_uploads_no_more() {
    let (w, s3) = (World::new(), S3::shared());
    let keys =
        "type: file, format: csv, path: s3://lake/fenced, secret_name: S3, partition_columns: id";
    let tap = w.tap(&pipeline_to(keys, &["account"], &[]));
    let proxy = Proxy::to(s3.port);
    w.subgraph.bulk("account", 200);
    let mut old = tap.clone().secret("S3", &S3::secret_on(proxy.port)).run();
    old.until("it uploads files side by side", || proxy.connections() > 3);
    proxy.stall();
    cut_off(&w, &mut old);

    let mut new = tap.secret("S3", &s3.secret()).run();
    new.until_logged("streaming");
    let files = || Lake(s3.download("fenced").path()).files().len();
    let before = files();
    assert!(before < 350, "the old process was cut off too late");
    old.process.signal("CONT");
    proxy.resume();
    old.until_logged("standby");
    assert!(files() <= before + 8, "more than were under way");
    w.subgraph
        .assert_latest_rows("account", &Lake(s3.download("fenced").path()).csv_state());
}

#[test]
fn large_values_take_bounded_memory() {
    const COUNT: usize = 60;
    let w = World::on(
        Postgres::start(),
        Layout::entity("Note", "note", "body: String", "body text"),
    );
    w.subgraph.block(&[]);
    let receiver = Receiver::accepting();
    let file = "type: file, path: lake, batch_flush_interval: 1s";
    let sinks = [
        format!("type: webhook, url: '{}'", receiver.url()),
        format!("{file}, format: parquet"),
        format!("{file}, format: csv, partition_columns: id"),
    ];
    let runs = sinks.iter().enumerate().map(|(n, keys)| {
        let tap = w.tap(&format!(
            "name: p{n}\n{}",
            pipeline_to(keys, &["note"], &[])
        ));
        let mut run = tap.run();
        run.until_logged("streaming");
        (run, tap)
    });
    let runs = Vec::from_iter(runs);
    let writes = (0..COUNT).map(|id| set("note", &id.to_string()).with("body", "LARGE"));
    let sql = w.subgraph.batch_sql(&[writes.collect()]);
    w.source
        .run(&sql.replace("'LARGE'", "repeat('0123456789', 1000000)"));

    let at_head = format!("\"block\":{}", w.subgraph.head().unwrap());
    for ((mut run, tap), keys) in runs.into_iter().zip(&sinks) {
        let has_delivered = || match std::fs::read_dir(tap.dir().join("lake/_graphtap")) {
            Ok(own) => own.flatten().any(|file| {
                std::fs::read_to_string(file.path()).is_ok_and(|text| text.contains(&at_head))
            }),
            Err(_) => receiver.call_count() >= COUNT,
        };
        run.until("it has delivered the block", has_delivered);
        let peak = run.peak_data();
        println!("{keys}: {} MB", peak / 1_000_000);
        assert!(peak < super::memory::DATA_LIMIT, "{keys}: {peak} bytes");
    }
    assert_eq!(receiver.call_count(), COUNT);
}
