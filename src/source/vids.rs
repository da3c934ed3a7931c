//! Which vids the versions of some blocks have, so that the primary key finds them.
//!
//! A mutable table's only index on the block is BRIN, which covers nothing that was written since
//! the last vacuum: by it, one block of a large table costs thousands of pages.
//!
//! From spec 1.3.0 a vid begins with its block, above a graft's block. Other vids come from a
//! sequence, and a copy may have given them out in any order. Such a table is *surveyed* for the
//! lowest and highest vid in each zone of blocks, which then serves many reads. A survey that
//! reaches the head also finds a *floor*: the highest vid below those of all later blocks. Whatever
//! graph-node writes afterwards has a higher vid, unless a revert has first undone the floor's own
//! block. So the next survey reads only what is above the floor.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::sync::Arc;

use crate::model::{Block, ChainVersion};

/// A survey covers so many reads of the size that it is made for.
const READS_PER_SURVEY: i64 = 64;
const ZONES_PER_SURVEY: i64 = 256;

/// What a reader knows of a deployment's mutable tables. It must be forgotten after a revert below
/// the reader's block, and whenever the server may have changed.
#[derive(Debug, Clone, Default)]
pub struct VidRanges {
    /// Vids begin with their block after this one.
    pub by_block_after: Option<Block>,
    /// How far the reads stay behind the head.
    pub confirmations: u32,
    tables: BTreeMap<usize, Surveyed>,
}

#[derive(Debug, Clone)]
struct Surveyed {
    /// The zones are whole up to this block, until the next revert.
    through: ChainVersion,
    zones: Arc<[Zone]>,
    floor: Option<i64>,
}

#[derive(Debug, Clone)]
pub struct Zone {
    pub blocks: RangeInclusive<Block>,
    pub vids: RangeInclusive<i64>,
}

/// Asks for the zones of the versions that began after one block and up to another.
#[derive(Debug, Clone, Copy)]
pub struct Survey {
    pub after: ChainVersion,
    pub through: Block,
    pub blocks_per_zone: i64,
    /// They all have higher vids than this.
    pub floor: Option<i64>,
}

pub struct SurveyAnswer {
    pub zones: Vec<Zone>,
    /// The highest vid below all the zones'.
    pub below: Option<i64>,
    pub head: Block,
}

impl VidRanges {
    fn are_by_block(&self, after: Block) -> bool {
        self.by_block_after.is_some_and(|first| first <= after)
    }

    /// The survey that must come before [`Self::range`], if any.
    pub fn survey(&self, table: usize, after: ChainVersion, through: Block) -> Option<Survey> {
        let known = self.tables.get(&table);
        let covers = |known: &Surveyed| {
            known.through.reorgs == after.reorgs && known.through.block >= through
        };
        if self.are_by_block(after.block) || known.is_some_and(covers) {
            return None;
        }
        let first = i64::from(after.block);
        let blocks =
            READS_PER_SURVEY * (i64::from(through) - first) + 2 * i64::from(self.confirmations);
        Some(Survey {
            after,
            through: Block::try_from(first + blocks).unwrap_or(Block::MAX),
            blocks_per_zone: blocks / ZONES_PER_SURVEY + 1,
            floor: known.and_then(|known| known.floor),
        })
    }

    pub fn record(&mut self, table: usize, survey: &Survey, answer: SurveyAnswer) {
        let surveyed = Surveyed {
            through: ChainVersion {
                block: survey.through.min(answer.head),
                ..survey.after
            },
            zones: answer.zones.into(),
            floor: answer.below.filter(|_| survey.through >= answer.head),
        };
        self.tables.insert(table, surveyed);
    }

    /// Holds the vids of all versions that began in these blocks. `None` if none did.
    pub fn range(&self, table: usize, after: Block, through: Block) -> Option<RangeInclusive<i64>> {
        if self.are_by_block(after) {
            let last_of = |block: Block| (i64::from(block) << 32) + i64::from(u32::MAX);
            return Some(last_of(after) + 1..=last_of(through));
        }
        let Some(known) = self.tables.get(&table) else {
            return Some(i64::MIN..=i64::MAX);
        };
        let zones = known.zones.iter();
        let zones =
            zones.filter(|zone| *zone.blocks.end() > after && *zone.blocks.start() <= through);
        let lowest = zones.clone().map(|zone| *zone.vids.start()).min()?;
        Some(lowest..=zones.map(|zone| *zone.vids.end()).max()?)
    }
}
