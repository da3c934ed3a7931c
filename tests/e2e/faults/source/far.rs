//! A far source, which says unasked that the log carries its tables.

use std::time::Duration;

use super::*;

#[test]
fn a_far_source_is_not_asked_before_each_commit_and_still_hides_no_swap() {
    const BLOCKS: usize = 15;
    let w = World::on(Postgres::with(&["log_statement=all"]), Layout::v1());
    let proxy = Proxy::to(w.postgres.port);
    let mut run = started(&w, &accounts(&w).source(&w.source.url_via(&proxy)));
    w.source.run("alter event trigger graphtap_guard disable");
    run.until("it streams", || w.source.has("pg_stat_replication"));
    proxy.delay(Duration::from_millis(40));
    let block = |run: &mut Running| {
        save(&w.subgraph, 1);
        run.catch_up(&w.sink, &w.subgraph);
    };
    block(&mut run);
    run.until("it watches", || w.postgres.log().contains("graphtap.heads"));

    // The periodic checks ask too, so some blocks have a question beside them.
    let asked = || w.postgres.log().matches("unnest($2::text[]").count();
    let unasked = (0..BLOCKS).filter(|_| {
        let before = asked();
        block(&mut run);
        asked() == before
    });
    assert!(unasked.count() >= BLOCKS / 3);

    w.subgraph.prune_by_rebuild(5);
    proxy.delay(Duration::from_millis(5));
    block(&mut run);
    w.subgraph.assert_latest("account", &w.sink, "account");
}
