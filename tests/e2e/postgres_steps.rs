//! The Postgres sink, driven step by step, for the orders of events that a whole run hits only by
//! chance.

use std::slice::from_ref;
use std::sync::Arc;

use graphtap::checkpoint::Checkpoint;
use graphtap::config::{Secret, Secrets};
use graphtap::model::{
    Cause, Change, Column, DeploymentKey, EventId, FeedId, Op, Result, RowBuilder, Scalar, Shape,
    Type, digest,
};
use graphtap::sink::{
    CheckpointStore, Context, Destination, Feed, Flush, Keep, Load, LoadedFeed, Sink, Stage,
};

use crate::support::{Db, Postgres, eventually};

struct NoStore;

#[async_trait::async_trait]
impl CheckpointStore for NoStore {
    async fn read(&self, _: &str) -> Result<Option<Checkpoint>> {
        unreachable!("Postgres keeps its own checkpoint")
    }

    fn claim(&self, _: &str) -> Result<Box<dyn graphtap::checkpoint::Claim>> {
        unreachable!("Postgres keeps its own checkpoint")
    }
}

/// One pipeline's connection, with one feed of (vid, id, _gs_gid) into the table `note`.
struct Writer {
    sink: Box<dyn Sink>,
    feed: Arc<Feed>,
    checkpoint: Checkpoint,
    incarnation: String,
    runtime: tokio::runtime::Runtime,
}

const LOAD: Load = Load { epoch: 1, block: 1 };

impl Writer {
    fn try_start(db: &Db, pipeline: &str) -> Result<Self> {
        let file = crate::support::pipeline_to(
            "type: postgres, schema: public, table: note, secret_name: SINK",
            &["note"],
            &[],
        );
        let sinks = graphtap::pipeline::parse(&file, "pipeline.yaml".as_ref())?.sinks;
        let columns = [
            ("vid", Scalar::Int8),
            ("id", Scalar::Text),
            ("_gs_gid", Scalar::Text),
        ];
        let feed = Arc::new(Feed {
            id: FeedId(digest([pipeline], FeedId::LENGTH)),
            sink: "notes".into(),
            options: sinks[0].options.clone(),
            target: "public.note".into(),
            shared: false,
            keys_overlap: false,
            keyed_by_chain: false,
            shape: Shape {
                columns: columns
                    .map(|(name, ty)| Column::new(name, Type::of(ty)))
                    .into(),
                key: vec![1],
                widens: true,
            },
            history: false,
            subgraph: "demo".into(),
            deployment: DeploymentKey {
                id: 1,
                hash: "Qm".into(),
                shard: "primary".into(),
                network: "devnet".into(),
            },
            entity: "note".into(),
        });
        let destination = Destination {
            name: "notes".into(),
            kind: sinks[0].kind,
            sinks,
            secret: Some(Secret::new(db.url())),
            ordinal: 0,
        };
        let context = Context::new(pipeline, Secrets::default(), false, Arc::new(NoStore));
        let runtime = tokio::runtime::Runtime::new().unwrap();
        let mut sink = runtime.block_on(destination.connect(&context))?;
        Ok(Self {
            checkpoint: runtime.block_on(sink.claim())?.unwrap_or_default(),
            incarnation: runtime
                .block_on(sink.prepare(from_ref(&feed)))?
                .remove(0)
                .rows,
            sink,
            feed,
            runtime,
        })
    }

    /// Waits for the server to notice that the last one has gone.
    fn start(db: &Db, pipeline: &str) -> Self {
        let mut started = None;
        eventually("the pipeline's lock", || {
            match Self::try_start(db, pipeline) {
                Ok(writer) => started = Some(writer),
                Err(error) => assert!(error.is_transient(), "{error}"),
            }
            started.is_some()
        });
        started.unwrap()
    }

    fn begin(&mut self, resume: bool) -> bool {
        let begin = self.sink.begin_load(from_ref(&self.feed), &LOAD, resume);
        self.runtime.block_on(begin).unwrap()
    }

    /// A negative vid is a delete.
    fn write(&mut self, stage: Stage, rows: &[(i64, &str)]) {
        let change = |&(vid, id): &(i64, &str)| {
            let mut row = RowBuilder::default();
            row.push(Some(&vid.to_be_bytes()));
            row.push(Some(id.as_bytes()));
            row.push(Some(
                format!("{}-{}", self.feed.id, digest([id], 32)).as_bytes(),
            ));
            Change {
                op: if vid < 0 { Op::Delete } else { Op::Update },
                row: row.finish(),
                before: None,
                id: EventId {
                    epoch: 1,
                    undone: 0,
                    block: 1,
                    vid,
                    item: 0,
                    cause: Cause::Block,
                },
                unix_millis: 0,
            }
        };
        let write = self
            .sink
            .write(&self.feed, stage, rows.iter().map(change).collect());
        self.runtime.block_on(write).unwrap();
    }

    fn end_copy(&mut self) {
        self.runtime
            .block_on(self.sink.end_copy(from_ref(&self.feed), &LOAD))
            .unwrap();
    }

    fn commit(&mut self) -> Result<bool> {
        self.checkpoint.sequence += 1;
        self.runtime
            .block_on(self.sink.commit(&self.checkpoint, Flush::Durable))
    }

    fn finish(&mut self) {
        self.commit().unwrap();
        let loaded = [LoadedFeed {
            feed: self.feed.clone(),
            keep: Keep::Nothing,
            dropped: Vec::new(),
        }];
        let finish = self.sink.finish_load(&loaded, &LOAD);
        self.runtime.block_on(finish).unwrap();
        self.commit().unwrap();
    }

    fn load(&mut self, rows: &[(i64, &str)]) {
        self.begin(false);
        self.write(Stage::Copy, rows);
        self.end_copy();
        self.finish();
    }
}

fn notes(db: &Db) -> String {
    db.value("select coalesce(string_agg(id || vid, ' ' order by id, vid), '') from note")
}

fn sink_database() -> (Postgres, Db) {
    let postgres = Postgres::start();
    let db = postgres.database("sink");
    (postgres, db)
}

#[test]
fn a_load_resumes_and_the_newest_of_a_repeated_key_wins() {
    let (_postgres, db) = sink_database();
    // The first load goes into the table, and the second through a staging table.
    for base in [10, 20] {
        let mut writer = Writer::start(&db, "p");
        writer.begin(false);
        writer.write(
            Stage::Copy,
            &[(base, "a"), (base + 1, "b"), (base + 2, "c")],
        );
        writer.commit().unwrap();
        writer.write(Stage::Copy, &[(base + 3, "lost")]);
        drop(writer);

        let mut writer = Writer::start(&db, "p");
        assert!(writer.begin(true));
        writer.write(Stage::Copy, &[(base + 4, "a")]);
        writer.end_copy();
        writer.write(
            Stage::Replay,
            &[(-1, "b"), (-1, "unknown"), (base + 5, "c")],
        );
        writer.finish();
        assert_eq!(notes(&db), format!("a{} c{}", base + 4, base + 5));
        assert!(!writer.begin(true));
    }
    assert!(!db.has("pg_tables where tablename like 'load%'"));
}

#[test]
fn a_table_serves_while_it_reloads_and_only_differences_are_written() {
    let (_postgres, db) = sink_database();
    let mut writer = Writer::start(&db, "p");
    writer.load(&[(1, "same"), (2, "changed"), (3, "gone")]);
    let version = || db.value("select xmin::text from note where id = 'same'");
    let before = version();

    writer.begin(false);
    writer.write(Stage::Copy, &[(1, "same"), (5, "changed")]);
    writer.write(Stage::Live, &[(4, "changed")]);
    writer.write(Stage::Copy, &[(6, "new")]);
    writer.end_copy();
    writer.commit().unwrap();
    assert_eq!(notes(&db), "changed4 gone3 same1");
    writer.finish();
    assert_eq!(notes(&db), "changed5 new6 same1");
    assert_eq!(version(), before);
}

#[test]
fn a_first_load_keeps_its_key_until_it_is_large_and_resumes_on_either_side() {
    let (_postgres, db) = sink_database();
    let has_key = || db.has("pg_index where indrelid = 'note'::regclass");
    let ids = Vec::from_iter((0..10_010).map(|n| format!("n{n}")));
    let rows = Vec::from_iter((1..).zip(ids.iter().map(String::as_str)));
    let mut writer = Writer::start(&db, "p");
    writer.begin(false);
    for (rows, keyed) in [(&rows[..5], true), (&rows[5..], false)] {
        writer.write(Stage::Copy, rows);
        writer.commit().unwrap();
        assert_eq!(has_key(), keyed);
        writer = Writer::start(&db, "p");
        assert!(writer.begin(true));
    }
    writer.end_copy();
    writer.finish();
    assert!(has_key());
    assert_eq!(db.count("note"), rows.len());
}

#[test]
fn a_load_never_drops_a_key_that_another_pipeline_has_come_to_use() {
    let (_postgres, db) = sink_database();
    let mut first = Writer::start(&db, "first");
    first.begin(false);
    first.write(Stage::Copy, &[(1, "a"), (2, "stale")]);
    first.commit().unwrap();
    drop(first);
    Writer::start(&db, "second").load(&[(7, "a")]);
    let mut first = Writer::start(&db, "first");
    assert!(!first.begin(true));
    first.load(&[(3, "a"), (4, "a")]);
    assert_eq!(notes(&db), "a4 a7");
}

#[test]
fn a_pipeline_joins_a_table_during_its_first_load() {
    let (_postgres, db) = sink_database();
    let mut first = Writer::start(&db, "first");
    first.begin(false);
    first.write(Stage::Copy, &[(1, "a"), (2, "a"), (3, "stale")]);
    first.commit().unwrap();
    Writer::start(&db, "second").load(&[(7, "a")]);

    first.write(Stage::Copy, &[(4, "a")]);
    assert!(first.commit().unwrap_err().is_transient());
    drop(first);
    let mut first = Writer::start(&db, "first");
    assert!(!first.begin(true));
    first.load(&[(4, "a")]);
    assert_eq!(notes(&db), "a4 a7");
    first.write(Stage::Live, &[(-1, "a")]);
    first.commit().unwrap();
    assert_eq!(notes(&db), "a7");
}

#[test]
fn an_abandoned_first_load_leaves_no_rows() {
    let (_postgres, db) = sink_database();
    let mut writer = Writer::start(&db, "p");
    writer.begin(false);
    writer.write(Stage::Copy, &[(1, "a")]);
    writer.commit().unwrap();
    let abandon = writer.sink.abandon_load(&writer.feed.id);
    writer.runtime.block_on(abandon).unwrap();
    writer.commit().unwrap();
    assert_eq!(notes(&db), "");
    writer.load(&[(2, "b")]);
    writer.write(Stage::Live, &[(3, "b")]);
    writer.commit().unwrap();
    assert_eq!(notes(&db), "b3");
}

#[test]
fn one_writer_at_a_time_and_none_past_a_moved_checkpoint() {
    let (_postgres, db) = sink_database();
    let mut writer = Writer::start(&db, "p");
    writer.load(&[(1, "a")]);
    let mut earlier = std::mem::replace(&mut writer, Writer::start(&db, "p"));
    earlier.write(Stage::Live, &[(2, "a")]);
    assert!(earlier.commit().unwrap_err().is_transient());
    assert_eq!(notes(&db), "a1");

    db.run("update graphtap.checkpoints set sequence = sequence + 1");
    writer.write(Stage::Live, &[(2, "a")]);
    assert!(writer.commit().unwrap_err().is_transient());
    assert_eq!(notes(&db), "a1");
}

#[test]
fn a_dropped_table_is_noticed_and_comes_back_as_a_new_incarnation() {
    let (_postgres, db) = sink_database();
    let mut writer = Writer::start(&db, "p");
    writer.load(&[(1, "a")]);
    let first = writer.incarnation.clone();
    drop(writer);
    let mut writer = Writer::start(&db, "p");
    assert_eq!(writer.incarnation, first);
    writer.runtime.block_on(writer.sink.probe()).unwrap();

    db.run("drop table note");
    let probe = writer.runtime.block_on(writer.sink.probe());
    assert!(probe.unwrap_err().is_transient());
    drop(writer);
    assert_ne!(Writer::start(&db, "p").incarnation, first);
}

#[test]
fn pipelines_that_start_together_share_one_new_table() {
    let (_postgres, db) = sink_database();
    std::thread::scope(|scope| {
        for pipeline in ["a", "b", "c", "d", "e", "f"] {
            let db = &db;
            scope.spawn(move || Writer::try_start(db, pipeline).map(drop).unwrap());
        }
    });
    assert_eq!(db.count("graphtap.feeds"), 6);
    let key = "select pg_get_constraintdef(oid) from pg_constraint where conname = 'note_pkey'";
    assert_eq!(db.value(key), "PRIMARY KEY (id, _gs_gid)");
}
