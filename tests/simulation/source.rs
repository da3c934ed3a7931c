//! The model database as the engine's source. It moves on between any two calls, and fails some.

use std::sync::{Arc, Mutex, MutexGuard};

use async_trait::async_trait;
use fastrand::Rng;
use futures_util::future::BoxFuture;
use futures_util::stream::{self, BoxStream};
use futures_util::{FutureExt, StreamExt};
use graphtap::model::{Block, Deployment, Error, Lsn, Result, Xid};
use graphtap::source::{
    BlockRangeRead, BlockRangeRequest, Chunk, Ending, Found, HeadLog, HeadMoves, HeadNote,
    Rewrites, Scan, ServerHistory, SnapshotPoint, Source, SourceState, WalCoverage, WalSpan,
};

use crate::database::{Database, World, index};
use crate::subgraph::{ACCOUNT, Stored};
use crate::tables;

#[derive(Clone)]
pub struct Model(Arc<Mutex<World>>);

impl Model {
    pub fn new(random: Rng) -> Self {
        Self(Arc::new(Mutex::new(World::new(random))))
    }

    pub fn world(&self) -> MutexGuard<'_, World> {
        self.0.lock().unwrap()
    }

    /// The world as a call finds it, unless the call fails.
    fn call(&self) -> Result<MutexGuard<'_, World>> {
        let mut world = self.world();
        while world.happens(8) {
            world.write();
        }
        if world.happens(10) {
            world.advance_slot();
        }
        if world.happens(60) {
            Err(Error::transient("the source is away"))
        } else {
            Ok(world)
        }
    }
}

#[async_trait]
impl Source for Model {
    async fn states(&self, deployments: &[&Deployment]) -> Vec<Result<Option<SourceState>>> {
        let state = |deployment: &&Deployment| {
            let mut world = self.call()?;
            let removed = world.database.subgraphs[index(&deployment.key)].removed;
            Ok((!removed).then(|| world.state(&deployment.key)))
        };
        deployments.iter().map(state).collect()
    }

    async fn tap(&self, deployment: &Deployment, tables: &[usize]) -> Result<WalCoverage> {
        let mut world = self.call()?;
        let generation = world.random.u64(..).to_string();
        let Database {
            end, slot, tapped, ..
        } = &mut world.database;
        end.0 += 1;
        slot.take_if(|(_, confirmed)| *confirmed > *end);
        let since = tables.iter().map(|table| {
            *tapped
                .entry((index(&deployment.key), *table))
                .or_insert(*end)
        });
        let tables_from = since.max().unwrap_or_default();
        let is_new = slot.is_none();
        let (generation, slot_from) = slot.get_or_insert((generation, *end)).clone();
        if is_new {
            world.slot.forced_to = slot_from;
        }
        Ok(WalCoverage {
            generation,
            slot_from,
            tables_from,
        })
    }

    async fn covers(&self, spans: &[WalSpan]) -> Vec<Result<bool>> {
        let covers = |span: &WalSpan| {
            let (mut world, subgraph) = (self.call()?, index(&span.deployment.key));
            // An answer that came unasked may be from before a swap.
            let was_carried = |(which, carried): &(usize, std::ops::Range<Lsn>)| {
                *which == subgraph
                    && carried.start <= span.since
                    && span.until.is_some_and(|end| end <= carried.end)
            };
            let was_carried = world.database.untapped.iter().any(was_carried);
            if was_carried {
                world.count("early answer");
            }
            let from = |table: &usize| world.database.tapped.get(&(subgraph, *table));
            Ok(span.tables.iter().all(|table| {
                was_carried && *table == ACCOUNT
                    || from(table).is_some_and(|from| *from <= span.since)
            }))
        };
        spans.iter().map(covers).collect()
    }

    fn head_log(&self, _shard: &str, _deployments: Vec<Arc<Deployment>>, mut from: Lsn) -> HeadLog {
        let model = self.clone();
        let next = move || {
            let (mut world, mut transactions) = (model.call()?, Vec::new());
            for _ in 0..world.random.usize(1..30) {
                let next = world.published(from, |write| write.table().is_none());
                from = next.as_ref().map_or(world.database.end, |next| next.end);
                // As when its publication was altered for a while.
                if !world.happens(200) {
                    transactions.extend(next);
                }
            }
            Ok(HeadMoves {
                transactions,
                reached: from,
            })
        };
        stream::repeat_with(next).boxed()
    }

    async fn snapshot_point(&self, deployment: &Deployment) -> Result<SnapshotPoint> {
        let first = self.call()?.state(&deployment.key);
        self.world().unseen = None;
        let state = self.call()?.state(&deployment.key);
        if state.reorgs != first.reorgs {
            return Err(Error::transient("a revert came between"));
        }
        Ok(SnapshotPoint {
            lsn: first.lsn,
            state,
        })
    }

    fn scan(&self, scan: Scan) -> BoxStream<'static, Result<Chunk>> {
        let (model, mut from) = (self.clone(), scan.from);
        let next = move || {
            model
                .call()
                .map(|mut world| tables::chunk(&mut world, &scan, from))
                .inspect(|chunk| from = chunk.next)
        };
        stream::repeat_with(next).boxed()
    }

    fn read_blocks(
        &self,
        request: BlockRangeRequest,
    ) -> BoxFuture<'static, Result<BlockRangeRead>> {
        std::future::ready(
            self.call()
                .map(|mut world| tables::slice(&mut world, &request)),
        )
        .boxed()
    }

    async fn still_live(
        &self,
        deployment: &Deployment,
        endings: &[Ending],
    ) -> Result<Option<(SourceState, Vec<Found>)>> {
        let (mut world, which) = (self.call()?, index(&deployment.key));
        if endings.len() > 1 && world.happens(4) {
            return Ok(None);
        }
        let asked = |row: &&Stored| {
            endings.iter().any(|ending| {
                row.table == ending.table
                    && row.seen_at(ending.block, false).is_some()
                    && row.version().id() == ending.id
            })
        };
        let mut state = world.state(&deployment.key);
        let seen = match &world.unseen {
            Some((last, before)) if *last == which => before,
            _ => &world.database.subgraphs[which],
        };
        (state.head, state.reorgs) = (seen.head.clone(), seen.reorgs);
        let rows = seen.rows.iter().filter(asked);
        let found = Vec::from_iter(rows.map(|row| Found {
            table: row.table,
            version: row.version(),
            written: world.database.written[&(which, row.vid)],
            may_be_copy: row.value % 8 == 0,
        }));
        // The model never has two live versions, so none of these may reach a sink.
        if !found.is_empty() {
            world.count("false survivor");
        }
        Ok(Some((state, found)))
    }

    async fn rewrites(
        &self,
        deployment: &Deployment,
        table: usize,
        through: Block,
        since: Option<Xid>,
    ) -> Result<Rewrites> {
        let (mut world, which) = (self.call()?, index(&deployment.key));
        let database = &world.database;
        let is_newer =
            |xid: Option<&Xid>| since.is_none_or(|since| xid.is_some_and(|it| since.precedes(*it)));
        let is_copy = is_newer(database.rebuilt.get(&which));
        let closes = |newer: bool| {
            let rows = database.subgraphs[which].rows.iter().filter(|row| {
                let written = database.written.get(&(which, row.vid));
                row.table == table && newer == (is_copy || is_newer(written))
            });
            Vec::from_iter(rows.filter_map(|row| row.upper.filter(|block| *block <= through)))
        };
        let first = closes(true).into_iter().min();
        let found = Rewrites {
            last_kept: closes(false).into_iter().max(),
            first_rewritten: first.filter(|_| !is_copy),
            is_untraceable: is_copy && first.is_some(),
        };
        if found.first_rewritten.is_some() {
            world.count("unseen fork");
        }
        Ok(found)
    }

    async fn note_heads(&self, deployments: &[&Deployment]) -> Result<()> {
        let mut world = self.call()?;
        for Deployment { key, .. } in deployments {
            let state = world.state(key);
            let note = state.chain_version().map(|at| HeadNote {
                server: state.server(),
                at,
                written_by: state.head_write,
            });
            let place = (index(key), world.server);
            world.database.notes.extend(note.map(|note| (place, note)));
        }
        Ok(())
    }

    async fn history(&self, deployment: &Deployment, _timelines: bool) -> Result<ServerHistory> {
        let (world, which) = (self.call()?, index(&deployment.key));
        let notes = world.database.notes.range((which, 0)..(which + 1, 0));
        Ok(ServerHistory {
            notes: notes.map(|(_, note)| *note).collect(),
            timelines: world.database.timelines.clone(),
        })
    }

    async fn store_receipt(&self, _folder: &str, text: &str) -> Result<()> {
        self.call()?.database.receipt = Some(text.into());
        Ok(())
    }

    async fn receipt(&self, _folder: &str) -> Result<Option<String>> {
        Ok(self.call()?.database.receipt.clone())
    }
}
