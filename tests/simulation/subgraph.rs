//! A model of one deployment, which writes as graph-node does.

use std::sync::Arc;

use fastrand::Rng;
use graphtap::interpret::{DeploymentTransaction, Recorder, ReloadReason, Version};
use graphtap::model::{
    Block, Column, Deployment, DeploymentKey, Head, Row, RowBuilder, Scalar, Table, Type,
};
use graphtap::spill::Sorter;

pub const ACCOUNT: usize = 0;
pub const TRANSFER: usize = 1;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Stored {
    pub table: usize,
    pub vid: i64,
    pub id: u32,
    pub value: i32,
    pub lower: Block,
    pub upper: Option<Block>,
}

impl Stored {
    /// Reads back `vid, block_range or block, id, amount`.
    pub fn parse(row: &Row, table: usize) -> Option<Self> {
        let text = |index| std::str::from_utf8(row.field(index)?).ok();
        let int = |index| Some(i32::from_be_bytes(row.field(index)?.try_into().ok()?));
        let range =
            text(1).and_then(|range| range.strip_prefix('[')?.strip_suffix(')')?.split_once(','));
        Some(Self {
            table,
            vid: i64::from_be_bytes(row.field(0)?.try_into().ok()?),
            id: text(2)?.parse().ok()?,
            value: int(3)?,
            lower: range.map_or_else(|| int(1), |(lower, _)| lower.parse().ok())?,
            upper: range.and_then(|(_, upper)| upper.parse().ok()),
        })
    }

    pub fn version(&self) -> Version {
        let mut fields = RowBuilder::default();
        fields.push(Some(self.id.to_string().as_bytes()));
        fields.push(Some(&self.value.to_be_bytes()));
        fields.push(None);
        Version {
            vid: self.vid,
            lower: self.lower,
            upper: self.upper,
            fields: fields.finish(),
        }
    }

    /// The row as a reader at `block` should have it, if at all.
    pub fn seen_at(self, block: Block, history: bool) -> Option<Self> {
        let upper = self.upper.filter(|upper| *upper <= block);
        (self.lower <= block && (history || upper.is_none())).then_some(Self { upper, ..self })
    }
}

/// A row change, as the log has it.
#[derive(Debug, Clone)]
pub enum Write {
    Insert(Stored),
    Update(Stored, Option<Block>),
    Delete(Stored),
    Truncate(usize),
    Head(Option<Head>, Head),
    ReorgCount(i32),
}

impl Write {
    pub fn table(&self) -> Option<usize> {
        match self {
            Self::Insert(row) | Self::Update(row, _) | Self::Delete(row) => Some(row.table),
            Self::Truncate(table) => Some(*table),
            Self::Head(..) | Self::ReorgCount(_) => None,
        }
    }
}

pub fn record(
    deployment: i32,
    writes: &[Write],
    store: Sorter<graphtap::interpret::VersionEvent>,
) -> DeploymentTransaction {
    let mut recorder = Recorder::new(deployment, store);
    for write in writes {
        match write {
            Write::Insert(row) => recorder.insert(row.table, row.version()).unwrap(),
            Write::Update(row, upper) => recorder.update(row.table, row.version(), *upper).unwrap(),
            Write::Delete(row) => recorder.delete(row.table, row.version()).unwrap(),
            Write::Truncate(_) => recorder.require_reload(ReloadReason::Truncated),
            Write::Head(old, new) => recorder.head(old.clone(), Some(new.clone())),
            Write::ReorgCount(new) => recorder.reorg_count(new - 1, *new),
        }
    }
    recorder.finish().unwrap()
}

#[derive(Clone)]
pub struct Subgraph {
    pub deployment: Arc<Deployment>,
    /// What the tables hold.
    pub rows: Vec<Stored>,
    /// What pruning has taken from them.
    pruned: Vec<Stored>,
    pub head: Option<Head>,
    /// The hash of each block of the current chain.
    hashes: Vec<u32>,
    pub reorgs: i32,
    /// The block that each revert went to.
    pub revert_targets: Vec<Block>,
    pub was_truncated: bool,
    /// The count of reverts before each truncate.
    pub truncates: Vec<i32>,
    pub earliest: Block,
    pub removed: bool,
}

impl Subgraph {
    /// A version that names its last field otherwise has dropped the one before.
    pub fn new(id: i32, last_field: &str) -> Self {
        let table = |name: &str, immutable| Table {
            required: Vec::new(),
            name: name.into(),
            entity: name.into(),
            immutable,
            columns: vec![
                Column::new("id", Type::of(Scalar::Text)),
                Column::new("amount", Type::of(Scalar::Int)),
                Column::new(last_field, Type::of(Scalar::Text)),
            ],
        };
        let key = DeploymentKey {
            id,
            hash: format!("Qm{id}"),
            shard: "primary".into(),
            network: "devnet".into(),
        };
        let tables = vec![table("account", false), table("transfer", true)];
        Self {
            deployment: Arc::new(Deployment {
                key,
                schema: format!("sgd{id}"),
                tables,
            }),
            rows: Vec::new(),
            pruned: Vec::new(),
            head: None,
            hashes: vec![0],
            reorgs: 0,
            revert_targets: Vec::new(),
            truncates: Vec::new(),
            was_truncated: false,
            earliest: 0,
            removed: false,
        }
    }

    /// Starts from the base's rows, without what pruning has taken from those.
    pub fn graft(&mut self, base: &Self) {
        *self = Self {
            deployment: self.deployment.clone(),
            reorgs: 0,
            revert_targets: Vec::new(),
            truncates: Vec::new(),
            ..base.clone()
        };
    }

    pub fn block(&self) -> Block {
        self.hashes.len() as Block - 1
    }

    /// Every version of the current chain, pruned or not.
    pub fn unpruned(&self) -> Vec<Stored> {
        [&self.rows[..], &self.pruned].concat()
    }

    fn move_head(&mut self) -> Write {
        let new = Head {
            block: self.block(),
            hash: self.hashes[self.hashes.len() - 1].to_string(),
        };
        Write::Head(self.head.replace(new.clone()), new)
    }

    /// One transaction: closes first, then inserts, of which the superseded are already closed.
    pub fn advance(&mut self, blocks: usize, random: &mut Rng) -> Vec<Write> {
        let before = self.rows.clone();
        for _ in 0..blocks {
            self.hashes.push(random.u32(..));
            let block = self.block();
            let mut ids: Vec<u32> = (0..6).collect();
            random.shuffle(&mut ids);
            // Vids restart with each block, so after a revert they go to other entities.
            for (n, id) in ids.into_iter().take(random.usize(..4)).enumerate() {
                let live = self
                    .rows
                    .iter_mut()
                    .find(|row| row.table == ACCOUNT && row.id == id && row.upper.is_none());
                let removed =
                    live.map(|row| row.upper = Some(block)).is_some() && random.u8(..3) == 0;
                let vid = (i64::from(block) << 32) + n as i64;
                let row = Stored {
                    table: ACCOUNT,
                    vid,
                    id,
                    value: random.i32(0..100),
                    lower: block,
                    upper: None,
                };
                if !removed {
                    self.rows.push(row);
                }
                if random.u8(..4) == 0 {
                    self.rows.push(Stored {
                        table: TRANSFER,
                        id: block as u32 * 10 + id,
                        ..row
                    });
                }
            }
        }
        let closes = before
            .iter()
            .zip(&self.rows)
            .filter(|(old, new)| old != new);
        let closes = closes.map(|(old, new)| Write::Update(*old, new.upper));
        let mut writes: Vec<Write> = closes
            .chain(self.rows[before.len()..].iter().copied().map(Write::Insert))
            .collect();
        writes.push(self.move_head());
        writes
    }

    /// Goes to `target`, which a rewind may put above the head.
    pub fn revert(&mut self, target: Block, random: &mut Rng) -> Vec<Write> {
        self.revert_targets.push(target);
        self.hashes
            .resize_with(target as usize + 1, || random.u32(..));
        self.reorgs += 1;
        let mut writes = vec![Write::ReorgCount(self.reorgs), self.move_head()];
        writes.extend(
            self.rows
                .extract_if(.., |row| row.lower > target)
                .map(Write::Delete),
        );
        for row in self.rows.iter_mut().filter(|row| row.upper > Some(target)) {
            writes.push(Write::Update(*row, None));
            row.upper = None;
        }
        writes
    }

    pub fn truncate(&mut self, random: &mut Rng) -> Vec<Write> {
        self.was_truncated = true;
        self.truncates.push(self.reorgs);
        let mut writes = self.revert(0, random);
        writes.retain(|write| write.table().is_none());
        writes.extend([Write::Truncate(ACCOUNT), Write::Truncate(TRANSFER)]);
        writes
    }

    /// Keeps `history` blocks, and returns the deletes that do it.
    pub fn prune(&mut self, history: Block) -> Vec<Write> {
        self.earliest = self.earliest.max(self.block() - history);
        let earliest = self.earliest;
        let gone: Vec<Stored> = self
            .rows
            .extract_if(.., |row| row.upper.is_some_and(|upper| upper <= earliest))
            .collect();
        self.pruned.extend(&gone);
        gone.into_iter().map(Write::Delete).collect()
    }

    /// A block, a batch, a revert, a rewind or a prune.
    pub fn anything(&mut self, prunes: bool, random: &mut Rng) -> Vec<Write> {
        let (head, floor) = (self.block(), self.earliest);
        match random.u8(..20) {
            0..3 if self.head.is_some() => {
                self.revert((head - random.i32(1..4)).max(floor), random)
            }
            3 if self.head.is_some() && random.u8(..3) == 0 => {
                self.revert(random.i32(floor..head + 3), random)
            }
            4..6 if prunes => self.prune(6),
            6..9 => self.advance(random.usize(2..7), random),
            _ => self.advance(1, random),
        }
    }
}
