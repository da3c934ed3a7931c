//! Connections die behind a proxy that keeps TCP alive, so neither end learns of it from the network.

use crate::monitoring::Endpoints;
use crate::positions::{BOTH, ends_exact, started};
use crate::support::*;

#[test]
fn silent_connections_are_noticed_and_replaced() {
    let w = World::on(Postgres::with(&["wal_sender_timeout=0"]), Layout::v1());
    let (proxy, http) = (Proxy::to(w.postgres.port), Endpoints::new());
    let tap = w.tap(&mirror(BOTH, BOTH)).source(&w.source.url_via(&proxy));
    let tap = tap.secret("SINK", &w.sink.url_via(&proxy));
    let mut run = started(&w, &tap.env("GRAPHTAP_LISTEN", &http.address));
    run.until("it streams", || w.source.has("pg_stat_replication"));
    proxy.go_silent();
    w.subgraph.random_blocks(3);
    run.until("it is not ready", || !http.is_ready());
    run.until_logged("stopped answering");
    ends_exact(&w, &mut run);
    // Its own old connection held the lock meanwhile, which is no reason to stand by.
    for word in ["standby", "reloading"] {
        assert!(!run.stderr().contains(word), "{word}");
    }
}

#[test]
fn a_sink_that_goes_silent_in_a_load_gives_up_its_locks() {
    let w = World::new();
    w.postgres.role("owner", "");
    w.postgres.role("writer", "in role owner");
    w.sink
        .run("alter database sink owner to owner; alter role writer set role = owner");
    w.subgraph.bulk("account", 150_000);
    let proxy = Proxy::to(w.postgres.port);
    let url = w.sink.url_as("writer");
    let url = url.replace(
        &format!(":{}/", w.postgres.port),
        &format!(":{}/", proxy.port),
    );
    let mut run = w.tap(&mirror(BOTH, BOTH)).secret("SINK", &url).run();
    run.until("it copies", || {
        w.sink
            .has("pg_stat_progress_copy where command = 'COPY FROM'")
    });
    proxy.go_silent();
    ends_exact(&w, &mut run);
    run.until_logged("is working again");
}

#[test]
fn a_connection_that_waits_for_a_lock_is_left_alone() {
    let w = World::new();
    let mut run = started(&w, &w.tap(&mirror(BOTH, BOTH)));
    let mut blocker = w.sink.client();
    blocker.batch_execute("begin; lock table account").unwrap();
    w.subgraph.block(&[set("account", "a")]);
    run.until("it has waited longer than a silent one lives", || {
        w.sink
            .has("pg_locks where not granted and waitstart < now() - '50s'::interval")
    });
    blocker.batch_execute("commit").unwrap();
    ends_exact(&w, &mut run);
    assert!(!run.stderr().contains("stopped answering"));
}
