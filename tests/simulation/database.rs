//! A model of graph-node's database: its subgraphs, its log and the slot.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Instant;

use fastrand::Rng;
use graphtap::engine::WalRetention;
use graphtap::interpret::Transaction;
use graphtap::model::{Block, DeploymentKey, HeadWrite, Lsn, Xid};
use graphtap::source::{HeadNote, SourceState};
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
    pub log: Vec<(Lsn, usize, Vec<Write>)>,
    pub end: Lsn,
    /// Its generation, and what it has confirmed.
    pub slot: Option<(String, Lsn)>,
    /// Per subgraph and table, since when the log has carried it.
    pub tapped: BTreeMap<(usize, usize), Lsn>,
    /// Each stretch of the log that carried a subgraph's accounts, up to an unguarded swap.
    pub untapped: Vec<(usize, Range<Lsn>)>,
    /// Per subgraph and vid, the last transaction to write that account.
    pub written: BTreeMap<(usize, i64), Xid>,
    /// Per subgraph, the last transaction to rebuild its accounts, which wrote them all.
    pub rebuilt: BTreeMap<usize, Xid>,
    /// Per subgraph and server.
    pub notes: BTreeMap<(usize, i64), HeadNote>,
    /// Each earlier timeline, and its end.
    pub timelines: Vec<(i32, Lsn)>,
    pub receipt: Option<String>,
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
    /// Whether it says that vids begin with their block.
    block_vids: bool,
    pub server: i64,
    pub timeline: i32,
    clock: i64,
    /// The subgraph of the last commit as it was before, while a look-up may still see that.
    pub unseen: Option<(usize, Subgraph)>,
    /// The truth: per deployment and reorg count, each chain that it had, unpruned.
    chains: BTreeMap<(i32, i32), BTreeMap<i64, Vec<Stored>>>,
}

pub fn index(key: &DeploymentKey) -> usize {
    key.id as usize - 1
}

/// Numbered so that they wrap round early in every run.
fn xid(commit: Lsn) -> Xid {
    Xid((commit.0 as u32).wrapping_sub(300))
}

impl World {
    pub fn new(mut random: Rng) -> Self {
        let database = Database {
            subgraphs: vec![Subgraph::new(1, "note")],
            log: Vec::new(),
            end: Lsn(100),
            slot: None,
            tapped: BTreeMap::new(),
            untapped: Vec::new(),
            written: BTreeMap::new(),
            rebuilt: BTreeMap::new(),
            notes: BTreeMap::new(),
            timelines: Vec::new(),
            receipt: None,
        };
        let (prunes, guarded, block_vids) = (random.bool(), random.bool(), random.bool());
        let (tally, chains) = (Tally::new(), BTreeMap::new());
        Self {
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
            block_vids,
            guarded,
            server: 1,
            timeline: 1,
            clock: 0,
            unseen: None,
            chains,
        }
    }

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
            (self.database.rebuilt).insert(which, xid(self.database.end));
            if !self.guarded
                && let Some(since) = self.database.tapped.remove(&(which, ACCOUNT))
            {
                self.database
                    .untapped
                    .push((which, since..self.database.end));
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
        self.published(from, |_| true)
    }

    /// The next transaction, with just the writes that a publication has.
    pub fn published(&self, from: Lsn, has: fn(&Write) -> bool) -> Option<Transaction> {
        let (commit, which, writes) = self
            .database
            .log
            .iter()
            .find(|(commit, ..)| *commit >= from)?;
        let writes = Vec::from_iter(writes.iter().filter(|write| has(write)).cloned());
        let deployments = vec![record(*which as i32 + 1, &writes, Sorter::default())];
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
        let moves_head = |(_, which, writes): &&(Lsn, usize, Vec<Write>)| {
            *which == index(key) && writes.iter().any(|write| matches!(write, Write::Head(..)))
        };
        let last_move = self.database.log.iter().rfind(moves_head);
        SourceState {
            head: subgraph.head.clone(),
            reorgs: subgraph.reorgs,
            revert_floor: subgraph.earliest,
            earliest: subgraph.earliest,
            pruned: subgraph.earliest > 0,
            start_block: 0,
            block_vids_after: self.block_vids.then_some(-1),
            history_blocks: if self.prunes { 6 } else { i32::MAX },
            lsn: self.database.end,
            xid: xid(self.database.end),
            head_write: HeadWrite {
                xid: xid(last_move.map_or(Lsn(0), |(commit, ..)| *commit)),
                table_oid: 1,
            },
            unix_millis: self.clock,
            postmaster_start: self.server,
            timeline: self.timeline,
        }
    }
}
