//! A model of graph-node's database, which moves on between any two of the engine's calls.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Instant;

use async_trait::async_trait;
use fastrand::Rng;
use futures_util::future::BoxFuture;
use futures_util::stream::{self, BoxStream};
use futures_util::{FutureExt, StreamExt};
use graphtap::engine::WalRetention;
use graphtap::interpret::{Transaction, VersionEvent};
use graphtap::model::{Block, Deployment, DeploymentKey, Error, Lsn, Result, Row, ScanCursor, Xid};
use graphtap::source::{
    BlockRangeRead, BlockRangeRequest, Chunk, Ending, Found, Scan, SnapshotPoint, Source,
    SourceState, WalCoverage, WalSpan,
};
use graphtap::spill::Sorter;

use crate::subgraph::{ACCOUNT, Stored, Subgraph, Write, record};
use crate::trace;

pub const SHARD: &str = "primary";

/// How often each path was taken.
pub type Tally = BTreeMap<&'static str, u64>;

/// What decides how far the slot advances, and what it is judged by.
pub struct SlotKeeper {
    pub retention: WalRetention,
    pub now: Instant,
    /// What the sink's durable checkpoint needs.
    pub needed: Vec<Lsn>,
    /// The slot came to here by force or by a release, whatever the sink needed.
    pub forced_to: Lsn,
    pub released: bool,
    pub was_restored: bool,
    /// Whether the last progress was a load's.
    pub loading: bool,
}

/// All that a backup holds.
#[derive(Clone)]
pub struct Database {
    pub subgraphs: Vec<Subgraph>,
    /// Commits, each ten bytes long, with the subgraph that they wrote.
    log: Vec<(Lsn, usize, Vec<Write>)>,
    pub end: Lsn,
    /// Its generation, and what it has confirmed.
    pub slot: Option<(String, Lsn)>,
    /// Per subgraph and table, since when the log has carried it.
    tapped: BTreeMap<(usize, usize), Lsn>,
    /// Per subgraph and vid, the last transaction to write that account.
    written: BTreeMap<(usize, i64), Xid>,
}

pub struct World {
    pub database: Database,
    pub slot: SlotKeeper,
    pub random: Rng,
    pub tally: Tally,
    /// Whether anything writes or fails by itself.
    pub stormy: bool,
    pub prunes: bool,
    pub guarded: bool,
    pub server: i64,
    pub timeline: i32,
    clock: i64,
    /// The subgraph of the last commit as it was before, while a look-up may still see that.
    unseen: Option<(usize, Subgraph)>,
    /// The truth: per deployment and reorg count, each chain that it had, unpruned.
    chains: BTreeMap<(i32, i32), BTreeMap<i64, Vec<Stored>>>,
}

#[derive(Clone)]
pub struct Model(Arc<Mutex<World>>);

impl Model {
    pub fn new(mut random: Rng) -> Self {
        let database = Database {
            subgraphs: vec![Subgraph::new(1, "note")],
            log: Vec::new(),
            end: Lsn(100),
            slot: None,
            tapped: BTreeMap::new(),
            written: BTreeMap::new(),
        };
        let (prunes, guarded) = (random.bool(), random.bool());
        let (tally, chains) = (Tally::new(), BTreeMap::new());
        Self(Arc::new(Mutex::new(World {
            database,
            slot: SlotKeeper {
                retention: WalRetention::new(1, u64::MAX, Instant::now()),
                now: Instant::now(),
                needed: Vec::new(),
                forced_to: Lsn(0),
                released: false,
                was_restored: false,
                loading: false,
            },
            random,
            tally,
            stormy: true,
            prunes,
            guarded,
            server: 1,
            timeline: 1,
            clock: 0,
            unseen: None,
            chains,
        })))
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

fn index(key: &DeploymentKey) -> usize {
    key.id as usize - 1
}

/// Numbered so that they wrap round early in every run.
fn xid(commit: Lsn) -> Xid {
    Xid((commit.0 as u32).wrapping_sub(300))
}

impl World {
    /// True one time in `odds`, while the storm lasts.
    pub fn happens(&mut self, odds: u32) -> bool {
        self.stormy && self.random.u32(..odds) == 0
    }

    pub fn count(&mut self, path: &'static str) {
        *self.tally.entry(path).or_default() += 1;
    }

    /// Moves the slot as far as the retention lets it, which must not be past what the sink needs.
    pub fn advance_slot(&mut self) {
        let (Some((_, confirmed)), slot) = (&mut self.database.slot, &mut self.slot) else {
            return;
        };
        let end = self.database.end;
        *confirmed = slot.retention.floor(SHARD, *confirmed, end, slot.now);
        if slot.released {
            slot.forced_to = *confirmed;
            slot.released = *confirmed == end;
        }
        let is_long_load = slot.loading && end.since(*confirmed) > 100;
        assert!(
            !slot.loading || !slot.retention.awaits_release(0),
            "a load that progresses was given up"
        );
        self.assert_slot_has_what_is_needed();
        if is_long_load {
            self.count("long load");
        }
    }

    pub fn assert_slot_has_what_is_needed(&self) {
        let confirmed = self
            .database
            .slot
            .as_ref()
            .map_or(Lsn(0), |(_, confirmed)| *confirmed);
        let SlotKeeper {
            needed,
            forced_to,
            was_restored,
            ..
        } = &self.slot;
        let lacks = |from: &Lsn| (*forced_to..confirmed).contains(from);
        assert!(
            *was_restored || !needed.iter().any(lacks),
            "the slot is at {confirmed}, past {needed:?}"
        );
    }

    /// One transaction on some subgraph.
    pub fn write(&mut self) {
        let last = self.database.subgraphs.len() - 1;
        let which = if self.random.bool() {
            last
        } else {
            self.random.usize(..=last)
        };
        let subgraph = &mut self.database.subgraphs[which];
        if subgraph.removed {
            return;
        }
        let before = subgraph.clone();
        let mut writes =
            match subgraph.head.is_some() && subgraph.earliest == 0 && self.random.u8(..150) == 0 {
                true => subgraph.truncate(&mut self.random),
                false => subgraph.anything(self.prunes, &mut self.random),
            };
        if writes.iter().all(|write| matches!(write, Write::Delete(_))) && self.random.bool() {
            // A rebuild prunes with no deletes, and its new table is tapped only by the guard.
            writes.clear();
            if !self.guarded && self.database.tapped.remove(&(which, ACCOUNT)).is_some() {
                self.count("unguarded swap");
            }
        }
        self.commit(which, writes);
        self.unseen = Some((which, before));
    }

    pub fn commit(&mut self, which: usize, mut writes: Vec<Write>) {
        self.unseen = None;
        let Database {
            subgraphs,
            log,
            end,
            tapped,
            written,
            ..
        } = &mut self.database;
        let subgraph = &subgraphs[which];
        trace!(
            "source {end}: sgd{} is at {:?}, {} reorgs, earliest {}: {writes:?}",
            which + 1,
            subgraph.head,
            subgraph.reorgs,
            subgraph.earliest
        );
        for write in &writes {
            if let Write::Insert(row) | Write::Update(row, _) = write
                && row.table == ACCOUNT
            {
                written.insert((which, row.vid), xid(*end));
            }
        }
        writes.retain(|write| {
            write
                .table()
                .is_none_or(|table| tapped.contains_key(&(which, table)))
        });
        log.push((*end, which, writes));
        end.0 += 10;
        let chains = self
            .chains
            .entry((subgraph.deployment.key.id, subgraph.reorgs))
            .or_default();
        chains.insert(self.server, subgraph.unpruned());
    }

    /// The chains that a deployment had at this reorg count: one, unless the source was restored.
    pub fn chains(
        &self,
        deployment: &DeploymentKey,
        reorgs: i32,
    ) -> impl Iterator<Item = &Vec<Stored>> {
        // A restored source may have gone round a reorg and come back to the very same head.
        let most = if self.server > 1 { i32::MAX } else { reorgs };
        self.chains
            .range((deployment.id, reorgs)..=(deployment.id, most))
            .flat_map(|(_, chains)| chains.values())
    }

    pub fn pruned_since_restore(&self, deployment: &DeploymentKey) -> Block {
        if self.server > 1 {
            self.database.subgraphs[index(deployment)].earliest
        } else {
            0
        }
    }

    pub fn transaction(&self, from: Lsn) -> Option<Transaction> {
        let (commit, which, writes) = self
            .database
            .log
            .iter()
            .find(|(commit, ..)| *commit >= from)?;
        let deployments = vec![record(*which as i32 + 1, writes, Sorter::default())];
        Some(Transaction {
            commit: *commit,
            end: Lsn(commit.0 + 10),
            xid: xid(*commit),
            unix_millis: 0,
            deployments,
        })
    }

    pub fn state(&mut self, key: &DeploymentKey) -> SourceState {
        let subgraph = &self.database.subgraphs[index(key)];
        self.clock += 5000;
        SourceState {
            head: subgraph.head.clone(),
            reorgs: subgraph.reorgs,
            revert_floor: subgraph.earliest,
            earliest: subgraph.earliest,
            pruned: subgraph.earliest > 0,
            history_blocks: if self.prunes { 6 } else { i32::MAX },
            lsn: self.database.end,
            xid: xid(self.database.end),
            unix_millis: self.clock,
            postmaster_start: self.server,
            timeline: self.timeline,
        }
    }

    fn chunk(&mut self, scan: &Scan, from: ScanCursor) -> Chunk {
        let (part, key) = (scan.tables[from.table], &scan.deployment.key);
        let rows = self.database.subgraphs[index(key)].rows.iter();
        let mut rows: Vec<Stored> = rows
            .filter(|row| row.table == part.table && row.vid >= from.vid)
            .copied()
            .collect();
        rows.sort();
        let rest = rows.split_off(rows.len().min(self.random.usize(1..12)));
        let next = match rest.first().filter(|row| row.lower <= scan.block) {
            Some(row) => ScanCursor {
                vid: row.vid,
                ..from
            },
            None => ScanCursor {
                table: from.table + 1,
                ..ScanCursor::START
            },
        };
        let wanted = rows
            .iter()
            .filter_map(|row| row.seen_at(scan.block, part.history));
        let versions = wanted
            .filter(|row| Some(row.lower) > part.after)
            .map(|row| row.version())
            .collect();
        Chunk {
            table: part.table,
            versions,
            next,
            progress: 0.0,
            state: self.state(key),
        }
    }

    fn slice(&mut self, request: &BlockRangeRequest) -> BlockRangeRead {
        let (after, through) = (request.after.block, request.through);
        let state = self.state(&request.deployment.key);
        if !state.can_read_as_of(request.after) || state.head.as_ref().unwrap().block < through {
            self.count("refused slice");
            return BlockRangeRead::Refused(state);
        }
        if through - after > 1 && self.happens(2) {
            return BlockRangeRead::TooLarge;
        }
        let mut marks = Sorter::default();
        for part in &request.tables {
            self.count(if part.net { "net slice" } else { "full slice" });
            let rows = &self.database.subgraphs[index(&request.deployment.key)].rows;
            for row in rows.iter().filter(|row| row.table == part.table) {
                let mut version = row.version();
                if part.net && row.lower <= after {
                    let id = &version.fields.encoded()[..4 + version.id().len()];
                    version.fields = Row::from_encoded(id.to_vec().into());
                } else if part.net && row.seen_at(through, false).is_none() {
                    continue;
                }
                for mark in version.events_within(part.table, after, through) {
                    marks
                        .push(if part.net {
                            VersionEvent {
                                block: through,
                                ..mark
                            }
                        } else {
                            mark
                        })
                        .unwrap();
                }
            }
        }
        BlockRangeRead::Read {
            events: marks.finish().unwrap(),
            state,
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
        let tables_from = since.max().unwrap();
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
            let (world, subgraph) = (self.call()?, index(&span.deployment.key));
            let from = |table: &usize| world.database.tapped.get(&(subgraph, *table));
            let mut tables = span.tables.iter();
            Ok(tables.all(|table| from(table).is_some_and(|from| *from <= span.since)))
        };
        spans.iter().map(covers).collect()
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
                .map(|mut world| world.chunk(&scan, from))
                .inspect(|chunk| from = chunk.next)
        };
        stream::repeat_with(next).boxed()
    }

    fn read_blocks(
        &self,
        request: BlockRangeRequest,
    ) -> BoxFuture<'static, Result<BlockRangeRead>> {
        std::future::ready(self.call().map(|mut world| world.slice(&request))).boxed()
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
}
