//! What a database supplies. Whatever changes something does so in the open transaction or a new
//! one, and may leave its error to a later call. A read leaves no transaction open. Errors name
//! their table.

use std::sync::Arc;

use async_trait::async_trait;

use super::description::{Dialect, Overrides, Table};
use super::progress::Progress;
use super::registration::{LoadPath, Registration};
use super::target::{RowSet, Target};
use crate::model::{Block, Change, Error, FeedId, Result, StreamKey};
use crate::sink::inspect::{RowSummary, Rows, Scope};
use crate::sink::{Feed, Keep};

/// The number that is stored beside the checkpoint.
#[derive(Debug, Clone, Copy, Default)]
pub struct Fence(pub i64);

#[derive(Default)]
pub struct Commit<'a> {
    /// What the stored fence must be. The commit raises it by one.
    pub fence: Fence,
    pub checkpoint: Option<String>,
    pub progress: Vec<&'a Progress>,
    /// If given, the progress rows of all other keys go.
    pub keys: Option<Vec<&'a StreamKey>>,
    /// The feeds that are no longer [`Registration::empty`].
    pub filled: Vec<FeedId>,
    pub durable: bool,
}

/// graphtap's own tables, as far as they concern this pipeline.
#[async_trait]
pub trait Bookkeeping: Send {
    async fn checkpoint(&mut self) -> Result<Option<String>>;

    /// Creates the tables, ends an earlier writer's transaction, sets [`Registration::unwatched_since`]
    /// where it is unset, and commits a new fence.
    async fn claim(&mut self) -> Result<Fence>;

    /// Fails, and changes nothing, if the fence has moved or a watched table has changed.
    async fn commit(&mut self, commit: Commit<'_>) -> Result<()>;

    async fn rollback(&mut self) -> Result<()>;

    /// Fails as a commit would, and otherwise reads the progress rows.
    async fn probe(&mut self, fence: Fence) -> Result<Vec<Progress>>;

    /// The feed's registration, if its table still exists.
    async fn registration(&mut self, feed: &FeedId) -> Result<Option<Registration>>;

    /// Replaces any other of the same feed, but leaves `empty` as it is stored.
    async fn register(&mut self, registration: &Registration) -> Result<()>;

    async fn unregister(&mut self, feed: &FeedId) -> Result<()>;

    /// Moves the fences of the table's other pipelines, so that they examine it again.
    async fn interrupt_others(&mut self, table: &str) -> Result<()>;
}

pub enum Alteration<'a> {
    /// Adds the target's missing columns, and retypes its mistyped ones.
    Columns,
    DropKey,
    /// Replaces the primary key. Where a key repeats, the newest row stays.
    Key(&'a [String]),
}

/// A feed's table and staging table, as a second connection is to work on them.
pub struct Loan {
    pub feed: FeedId,
    pub table: String,
    /// The table's description may change.
    pub alters: bool,
}

/// The feeds' tables. A staging table has a feed's columns and each row's vid.
///
/// A method for many feeds is never given none. Where it has a default, that takes one after
/// another, and a database replaces it to save round trips.
#[async_trait]
pub trait Tables: Send {
    type Details: Dialect;

    /// How many tables one transaction sets up. More than one needs DDL that a rollback undoes.
    const FEEDS_AT_ONCE: usize = 1;

    /// What stands in the way of these feeds, whatever their tables are like.
    async fn check(&mut self, feeds: &[Arc<Feed>]) -> Result<Vec<Error>>;

    async fn overrides(&mut self, feed: &Feed) -> Result<Overrides>;

    /// Until the transaction ends, no other pipeline sets up or alters the feed's table.
    async fn lock(&mut self, feed: &Feed) -> Result<()>;

    async fn describe(&mut self, feed: &Feed) -> Result<Option<Table<Self::Details>>>;

    async fn describe_all(
        &mut self,
        feeds: &[&Feed],
    ) -> Result<Vec<Result<Option<Table<Self::Details>>>>> {
        let mut tables = Vec::new();
        for feed in feeds {
            tables.push(self.describe(feed).await);
        }
        Ok(tables)
    }

    /// Fails if the feed's table, which does not exist, could not be created.
    async fn may_create(&mut self, feed: &Feed) -> Result<()>;

    /// Whatever, beyond columns and key, could make its rows wrong or stop its alteration.
    async fn hazards(&mut self, target: &Target<Self::Details>) -> Result<Vec<Error>>;

    /// Holds the table to this description from now on. Fails if it is held to another.
    fn watch(&mut self, table: &Table<Self::Details>) -> Result<()>;

    async fn has_rows(&mut self, target: &Target<Self::Details>, rows: RowSet<'_>) -> Result<bool>;

    async fn have_any_rows(&mut self, targets: &[&Target<Self::Details>]) -> Result<Vec<bool>> {
        let mut answers = Vec::new();
        for target in targets {
            answers.push(self.has_rows(target, RowSet::All).await?);
        }
        Ok(answers)
    }

    /// Whether this part of the table's storage, which has a new file, is known to hold the rows
    /// that it had when it was last watched.
    async fn moved_intact(&mut self, _target: &Target<Self::Details>, _part: u64) -> Result<bool> {
        Ok(false)
    }

    /// For a table that has no baseline: whether it may have been emptied or altered meanwhile.
    async fn altered_unwatched(&mut self, _target: &Target<Self::Details>) -> Result<bool> {
        Ok(true)
    }

    async fn create(&mut self, tables: &[(&Feed, &Overrides)]) -> Result<()>;

    /// Alters the table, and watches it as it then is.
    async fn alter(&mut self, target: &Target<Self::Details>, what: Alteration<'_>) -> Result<()>;

    /// Watches each feed's staging table, which with `create` is new, and returns its file.
    async fn open_staging(&mut self, feeds: &[&Feed], create: bool) -> Result<Vec<Option<u64>>>;

    /// Gives it `_gs_gid` as its key, if it has none. Where one repeats, the highest vid stays.
    async fn key_staging(&mut self, feed: &Feed) -> Result<()>;

    async fn drop_staging(&mut self, feed: &FeedId) -> Result<()>;

    /// Adds a load's rows, in order of vid. The table has its key only on [`LoadPath::InPlace`].
    async fn copy(&mut self, feed: &Feed, path: LoadPath, changes: &[Change]) -> Result<()>;

    /// Upserts and deletes, in the table or the staging table. No `_gs_gid` occurs twice.
    async fn write(
        &mut self,
        target: &Arc<Target<Self::Details>>,
        staged: bool,
        changes: &[Change],
    ) -> Result<()>;

    async fn delete(&mut self, table: &str, rows: RowSet<'_>) -> Result<()>;

    /// Removes the rows of `gone`, by the next `flush`. Their keys go to the rows that wait for them:
    /// see [`Target::overlaps`].
    async fn evict(&mut self, target: &Target<Self::Details>, gone: &FeedId) -> Result<()>;

    /// Deletes the feed's rows that are not to be kept.
    async fn clear(&mut self, target: &Target<Self::Details>, keep: Keep) -> Result<()>;

    /// Makes the feed's rows equal to its staging table, touching only those that differ, and drops
    /// that. An adopting feed takes over the foreign rows that match.
    async fn merge(
        &mut self,
        target: &Target<Self::Details>,
        keep: Keep,
        dropped: &[String],
    ) -> Result<()>;

    /// Applies the merges and writes that were held back to be applied together, for the sake of
    /// constraints between rows.
    async fn flush(&mut self) -> Result<()>;

    /// A second connection, unless there is none to be had or the tables are too small to need one.
    /// Its one transaction has found `fence`, is ended by a claim, and commits no checkpoint. It watches
    /// the tables, and until `rejoin` this one does not watch those that it may alter or drop.
    async fn split(&mut self, _fence: Fence, _loans: &[Loan]) -> Result<Option<Self>>
    where
        Self: Sized,
    {
        Ok(None)
    }

    fn rejoin(&mut self, _other: Self)
    where
        Self: Sized,
    {
    }
}

/// Reading a table back, for [`Inspect`](crate::sink::inspect::Inspect).
#[async_trait]
pub trait ReadBack: Tables {
    /// Makes the reads until the next `rollback` see one moment.
    async fn snapshot(&mut self, feed: &Feed, table_exists: bool) -> Result<()>;

    /// The summaries of the feed's own rows and the stray ones, and of all where keys are contested.
    async fn stored(&mut self, target: &Target<Self::Details>, scope: &Scope) -> Result<Rows>;

    async fn expected(
        &mut self,
        target: &Target<Self::Details>,
        scope: &Scope,
        changes: &[Change],
    ) -> Result<Vec<RowSummary>>;

    /// The foreign rows, each under the key that a merge would match it by.
    async fn foreign(&mut self, target: &Target<Self::Details>, scope: &Scope) -> Result<Rows>;

    /// That key, for each of these rows.
    async fn adoption_keys(
        &mut self,
        target: &Target<Self::Details>,
        changes: &[Change],
    ) -> Result<Vec<Vec<u8>>>;

    /// Asked only if no key is contested and every column has its natural type.
    async fn digests(
        &mut self,
        _target: &Target<Self::Details>,
        _scope: &Scope,
        _pruned: Block,
    ) -> Result<Option<Vec<String>>> {
        Ok(None)
    }
}

/// All that [`TableSink`](super::TableSink) needs.
pub trait Store: Bookkeeping + ReadBack + 'static {}

impl<S: Bookkeeping + ReadBack + 'static> Store for S {}
