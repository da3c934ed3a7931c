//! Sorts the log's rows by deployment, and hands them to the interpreter as versions.

use std::sync::Arc;

use hashbrown::HashMap;

use crate::interpret::{DeploymentTransaction, Recorder, ReloadReason, Version};
use crate::model::{Block, Deployment, Error, Head, Result, RowBuilder, Scalar};
use crate::spill::Sorter;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Cell<'a> {
    Null,
    Value(&'a [u8]),
    /// A large value that an update left as it was.
    Unsent,
}

pub(super) trait Tuple {
    fn cell(&self, index: usize) -> Cell<'_>;

    fn bytes(&self, index: usize) -> Option<&[u8]> {
        match self.cell(index) {
            Cell::Value(bytes) => Some(bytes),
            _ => None,
        }
    }

    fn int4(&self, index: usize) -> Option<i32> {
        self.bytes(index)?.try_into().ok().map(i32::from_be_bytes)
    }
}

enum Relation {
    Head {
        id: usize,
        number: usize,
        hash: usize,
    },
    Deployment {
        id: usize,
        reorg_count: usize,
    },
    Entity(Entity),
}

struct Entity {
    deployment: i32,
    table: usize,
    immutable: bool,
    vid: usize,
    blocks: usize,
    /// Where each of the table's columns is in the log's rows, and whether it is a list of text.
    columns: Vec<(usize, bool)>,
}

const UNREADABLE: ReloadReason = ReloadReason::Unexplained("the log lacks part of a changed row");

pub struct Decoder {
    deployments: Vec<Arc<Deployment>>,
    relations: HashMap<u32, Relation>,
    recorders: Recorders,
    rows: RowBuilder,
}

#[derive(Default)]
struct Recorders(Vec<Recorder>);

impl Recorders {
    fn of(&mut self, deployment: i32) -> &mut Recorder {
        let known = self
            .0
            .iter()
            .position(|recorder| recorder.deployment() == deployment);
        let index = known.unwrap_or_else(|| {
            self.0.push(Recorder::new(deployment, Sorter::default()));
            self.0.len() - 1
        });
        &mut self.0[index]
    }
}

impl Decoder {
    /// Rows of any other deployment are passed over.
    pub fn new(deployments: Vec<Arc<Deployment>>) -> Self {
        Self {
            deployments,
            relations: HashMap::new(),
            recorders: Recorders::default(),
            rows: RowBuilder::default(),
        }
    }

    pub(super) fn relation(
        &mut self,
        oid: u32,
        schema: &str,
        name: &str,
        columns: &[&str],
    ) -> Result<()> {
        let at = |column: &str| {
            columns
                .iter()
                .position(|known| *known == column)
                .ok_or_else(|| {
                    // A publication's column list does this, and the next set-up mends or names it.
                    Error::transient(format!("{schema}.{name} has no column {column} in the log"))
                })
        };
        let mut deployments = self
            .deployments
            .iter()
            .filter(|deployment| deployment.schema == schema);
        let entity = deployments.find_map(|deployment| {
            let (index, table) = deployment
                .tables
                .iter()
                .enumerate()
                .find(|(_, table)| table.name == name)?;
            Some((deployment.key.id, index, table))
        });
        let relation = match (schema, name, entity) {
            ("subgraphs", "head", _) => Relation::Head {
                id: at("id")?,
                number: at("block_number")?,
                hash: at("block_hash")?,
            },
            ("subgraphs", "deployment", _) => Relation::Deployment {
                id: at("id")?,
                reorg_count: at("reorg_count")?,
            },
            (_, _, Some((deployment, index, table))) => Relation::Entity(Entity {
                deployment,
                table: index,
                immutable: table.immutable,
                vid: at("vid")?,
                blocks: at(if table.immutable {
                    "block$"
                } else {
                    "block_range"
                })?,
                columns: (table.columns.iter())
                    .map(|c| Ok((at(&c.name)?, c.ty.list && c.ty.scalar == Scalar::Text)))
                    .collect::<Result<_>>()?,
            }),
            _ => {
                self.relations.remove(&oid);
                return Ok(());
            }
        };
        self.relations.insert(oid, relation);
        Ok(())
    }

    pub(super) fn insert(&mut self, oid: u32, new: &impl Tuple) -> Result<()> {
        self.whole_row(oid, Some(new), Recorder::insert)
    }

    pub(super) fn delete(&mut self, oid: u32, old: Option<&impl Tuple>) -> Result<()> {
        self.whole_row(oid, old, Recorder::delete)
    }

    fn whole_row(
        &mut self,
        oid: u32,
        tuple: Option<&impl Tuple>,
        record: impl FnOnce(&mut Recorder, usize, Version) -> Result<()>,
    ) -> Result<()> {
        if let Some(Relation::Entity(entity)) = self.relations.get(&oid) {
            let recorder = self.recorders.of(entity.deployment);
            match tuple.and_then(|tuple| entity.version(tuple, &mut self.rows)) {
                Some(version) => record(recorder, entity.table, version)?,
                None => recorder.require_reload(UNREADABLE),
            }
        }
        Ok(())
    }

    pub(super) fn update<T: Tuple>(&mut self, oid: u32, old: Option<&T>, new: &T) -> Result<()> {
        let id = match self.relations.get(&oid) {
            None => return Ok(()),
            Some(Relation::Head { id, .. } | Relation::Deployment { id, .. }) => new.int4(*id),
            Some(Relation::Entity(entity)) => Some(entity.deployment),
        };
        let Some(id) = id.filter(|id| self.deployments.iter().any(|known| known.key.id == *id))
        else {
            return Ok(());
        };
        let recorder = self.recorders.of(id);
        match (self.relations.get(&oid), old) {
            (Some(&Relation::Head { number, hash, .. }), Some(old)) => {
                let head = |tuple: &T| {
                    let hash = hex::encode(tuple.bytes(hash).unwrap_or_default());
                    Some(Head {
                        block: tuple.int4(number)?,
                        hash,
                    })
                };
                recorder.head(head(old), head(new));
            }
            (Some(&Relation::Deployment { reorg_count, .. }), Some(old)) => {
                let count = |tuple: &T| tuple.int4(reorg_count).unwrap_or_default();
                recorder.reorg_count(count(old), count(new));
            }
            (Some(Relation::Entity(entity)), Some(old)) => {
                let kept =
                    |index| new.cell(index) == Cell::Unsent || new.cell(index) == old.cell(index);
                let same_row =
                    kept(entity.vid) && entity.columns.iter().all(|(index, _)| kept(*index));
                match (entity.version(old, &mut self.rows), entity.range(new)) {
                    (Some(old), Some((lower, upper))) if same_row && lower == old.lower => {
                        recorder.update(entity.table, old, upper)?;
                    }
                    _ => recorder
                        .require_reload(ReloadReason::Unexplained("a version was edited in place")),
                }
            }
            _ => recorder.require_reload(UNREADABLE),
        }
        Ok(())
    }

    pub(super) fn truncate(&mut self, oid: u32) {
        if let Some(Relation::Entity(entity)) = self.relations.get(&oid) {
            self.recorders
                .of(entity.deployment)
                .require_reload(ReloadReason::Truncated);
        }
    }

    pub(super) fn commit(&mut self) -> Result<Vec<DeploymentTransaction>> {
        self.recorders.0.drain(..).map(Recorder::finish).collect()
    }
}

impl Entity {
    fn range(&self, tuple: &impl Tuple) -> Option<(Block, Option<Block>)> {
        if self.immutable {
            return Some((tuple.int4(self.blocks)?, None));
        }
        // An int4range is a byte of flags, then each finite bound after its length.
        match *tuple.bytes(self.blocks)? {
            [0x12, _, _, _, _, a, b, c, d] => Some((Block::from_be_bytes([a, b, c, d]), None)),
            [0x02, _, _, _, _, a, b, c, d, _, _, _, _, e, f, g, h] => Some((
                Block::from_be_bytes([a, b, c, d]),
                Some(Block::from_be_bytes([e, f, g, h])),
            )),
            _ => None,
        }
    }

    fn version(&self, tuple: &impl Tuple, rows: &mut RowBuilder) -> Option<Version> {
        let vid = i64::from_be_bytes(tuple.bytes(self.vid)?.try_into().ok()?);
        let (lower, upper) = self.range(tuple)?;
        rows.clear();
        for &(index, text_list) in &self.columns {
            match tuple.cell(index) {
                // A list of enums names the enum's OID as its item type.
                Cell::Value(list) if text_list && list.len() >= 12 => rows.push_with(|out| {
                    out.extend_from_slice(&list[..8]);
                    out.extend_from_slice(&Scalar::Text.postgres_oids().0.to_be_bytes());
                    out.extend_from_slice(&list[12..]);
                }),
                Cell::Value(value) => rows.push(Some(value)),
                Cell::Null => rows.push(None),
                Cell::Unsent => return None,
            }
        }
        Some(Version {
            vid,
            lower,
            upper,
            fields: rows.finish(),
        })
    }
}
