//! Cases that a random run meets only once in thousands of seeds. The seed chooses just the rows.

use graphtap::checkpoint::Checkpoint;
use graphtap::engine::Event;
use graphtap::model::Block;

use super::driver::{Run, copy};
use super::sql::{Form, Stream};
use crate::runtime::{CONTINUE, Driver, READ_WAL};
use crate::sink::Kind;
use crate::subgraph::{Subgraph, TRANSFER, Write};

/// Both subgraphs are at block 20, all is delivered, and graphtap is down.
fn stopped(kind: Kind, form: Form, seed: u64) -> Run {
    let mut run = Run::new(kind, seed);
    (run.streams, run.confirmations) = (vec![Stream { form, modulus: 3 }], [0; 2]);
    run.runtime.settings.catch_up_bytes = u64::MAX;
    run.settle();
    run.runtime.restart();
    run
}

fn commit(run: &Run, index: usize, write: fn(&mut Subgraph, &mut fastrand::Rng) -> Vec<Write>) {
    let world = &mut *run.runtime.model.world();
    let writes = write(&mut world.database.subgraphs[index], &mut world.random);
    world.commit(index, writes);
}

fn repeat(run: &mut Run, action: u8, times: usize) {
    (0..times).for_each(|_| run.step(action));
}

fn durable(run: &Run) -> Checkpoint {
    run.runtime.store.lock().unwrap().durable.checkpoint.clone()
}

#[test]
fn a_restored_state_is_not_trusted_for_a_sink_that_is_ahead_of_it() {
    let last_events = |it: &Checkpoint| Vec::from_iter(it.all_feeds().map(|it| it.last_event));
    for (seed, is_snapshot) in (0..4).flat_map(|seed| [(seed, false), (seed, true)]) {
        let mut run = stopped(Kind::Versioned, Form::Across, seed);
        copy(&run.path("state"), &run.path("backup"));
        repeat(&mut run, CONTINUE, 6);
        if is_snapshot {
            copy(&run.path("state"), &run.path("backup"));
        }
        for index in [1, 0, 1, 0, 1, 0] {
            commit(&run, index, |subgraph, random| subgraph.advance(1, random));
        }
        repeat(&mut run, READ_WAL, 10);
        let checkpoint = durable(&run);
        run.handle(Event::Stop);
        assert_ne!(last_events(&durable(&run)), last_events(&checkpoint));

        // As if it had crashed between those changes and their checkpoint.
        run.runtime.store.lock().unwrap().durable.checkpoint = checkpoint;
        run.runtime.crash_sink();
        run.runtime.restart();
        copy(&run.path("backup"), &run.path("state"));
        // From the tables, the same blocks come in another order.
        run.runtime.settings.catch_up_bytes = 0;
        run.settle();
    }
}

#[test]
fn a_revert_also_moves_the_start_of_a_query_whose_load_began_after_it() {
    for seed in 0..3 {
        let mut run = stopped(Kind::Table, Form::Alert, seed);
        commit(&run, 0, |subgraph, random| subgraph.revert(5, random));
        let (form, modulus) = (Form::AlertAcross, 3);
        run.streams.push(Stream { form, modulus });
        run.settle();
        let checkpoint = durable(&run);
        let inputs = checkpoint.served_feeds().filter(|feed| feed.is_input());
        assert_eq!(Vec::from_iter(inputs.filter_map(|feed| feed.after)), [5, 5]);
    }
}

#[test]
fn a_load_that_is_given_up_has_sent_the_alerts_of_all_that_it_replayed() {
    for seed in 0..3 {
        let mut run = stopped(Kind::Forward, Form::Alert, seed);
        std::fs::remove_dir_all(run.path("state")).unwrap();
        commit(&run, 0, |subgraph, random| subgraph.advance(20, random));
        commit(&run, 0, |subgraph, random| subgraph.revert(35, random));
        let rows = run.runtime.model.world().database.subgraphs[0].unpruned();
        let transfers = rows.iter().filter(|row| row.table == TRANSFER);
        let expected = Vec::from_iter(transfers.map(|row| row.lower).filter(|it| *it > 20));
        assert!(!expected.is_empty());
        repeat(&mut run, CONTINUE, 20);
        // The load replays the blocks and the revert, and meets this before any commit.
        commit(&run, 0, Subgraph::truncate);
        repeat(&mut run, READ_WAL, 4);
        run.handle(Event::Stop);

        let contents = run.runtime.store.lock().unwrap().durable.clone();
        let alerts = contents.rows.keys().flat_map(|feed| contents.lines(feed));
        let mut blocks = Vec::from_iter(alerts.map(|alert| alert[1].parse::<Block>().unwrap()));
        blocks.sort_unstable();
        assert_eq!(blocks, expected);
    }
}
