//! Reads a database's checkpoint and tables back, for `verify` and before `--adopt`.

use std::sync::Arc;

use async_trait::async_trait;

use super::description::Dialect;
use super::setup;
use super::store::Store;
use super::target::Target;
use crate::checkpoint::{self, Checkpoint};
use crate::model::{Block, Change, Error, GID_COLUMN, Result};
use crate::sink::Feed;
use crate::sink::inspect::{Inspect, Reading, RowSummary, Rows, Scope};

pub struct Reader<S: Store> {
    pub store: S,
    pipeline: String,
    /// What was last read, unless it does not exist or has no key.
    target: Option<Target<S::Details>>,
}

impl<S: Store> Reader<S> {
    pub fn new(store: S, pipeline: &str) -> Self {
        Self {
            store,
            pipeline: pipeline.into(),
            target: None,
        }
    }

    pub async fn checkpoint(&mut self) -> Result<Option<Checkpoint>> {
        let stored = self.store.checkpoint().await?;
        let decoded = stored.map(|json| checkpoint::decode(json.as_bytes()));
        decoded.transpose()
    }

    /// Opens a snapshot, and reads the table's description and the checkpoint from it.
    async fn snapshot(&mut self, feed: &Arc<Feed>) -> Result<Option<Checkpoint>> {
        // An earlier read may have failed halfway.
        self.store.rollback().await?;
        let exists = self.store.describe(feed).await?.is_some();
        self.store.snapshot(feed, exists).await?;
        let target = setup::find(&mut self.store, &self.pipeline, feed).await?;
        self.target = target.filter(|target| exists && target.key().is_some());
        if let Some(target) = &self.target {
            // Rows that are hidden or rounded would compare as equal.
            Error::all(setup::problems(&mut self.store, target).await?)?;
        }
        self.checkpoint().await
    }
}

#[async_trait]
impl<S: Store> Inspect for Reader<S> {
    async fn rows(&mut self, scope: &Scope) -> Result<Reading<Rows>> {
        let checkpoint = self.snapshot(&scope.feed).await?;
        let content = match &self.target {
            Some(target) => Some(self.store.stored(target, scope).await?),
            None => None,
        };
        self.store.rollback().await?;
        Ok(Reading {
            checkpoint,
            content,
        })
    }

    async fn expect(&mut self, scope: &Scope, changes: Vec<Change>) -> Result<Vec<RowSummary>> {
        match &self.target {
            Some(target) => self.store.expected(target, scope, &changes).await,
            None => Ok(Vec::new()),
        }
    }

    async fn digests(&mut self, scope: &Scope, pruned: Block) -> Result<Reading<Vec<String>>> {
        let checkpoint = self.snapshot(&scope.feed).await?;
        let comparable = |target: &&Target<S::Details>| {
            let gid = target.feed.shape.gid();
            let natural = target.stored().filter(|(n, column, stored)| {
                *n != gid && stored.ty == S::Details::natural(column.ty)
            });
            natural.count() == gid && !target.contested()
        };
        let content = match self.target.as_ref().filter(comparable) {
            Some(target) => self.store.digests(target, scope, pruned).await?,
            None => None,
        };
        self.store.rollback().await?;
        Ok(Reading {
            checkpoint,
            content,
        })
    }

    async fn foreign_rows(&mut self, scope: &Scope) -> Result<Rows> {
        self.snapshot(&scope.feed).await?;
        let adopts = |target: &&Target<_>| target.registration().is_none_or(|own| own.adopting);
        let rows = match self.target.as_ref().filter(adopts) {
            Some(target) => self.store.foreign(target, scope).await?,
            None => Rows::default(),
        };
        self.store.rollback().await.map(|()| rows)
    }

    async fn former_columns(&mut self, feed: &Arc<Feed>) -> Result<Option<Vec<String>>> {
        let Some(table) = self.store.describe(feed).await? else {
            return Ok(Some(Vec::new()));
        };
        // A table that graphtap creates ends with this column. Anyone may have added those after it.
        let gid = table.column(GID_COLUMN).filter(|_| table.created());
        let others = table.columns.iter();
        let others =
            others.filter(|own| !own.generated && feed.shape.position(&own.name).is_none());
        Ok(others
            .map(|own| (own.id < gid?.id).then(|| own.name.clone()))
            .collect())
    }

    async fn adoption_keys(&mut self, scope: &Scope, rows: Vec<Change>) -> Result<Vec<Vec<u8>>> {
        if (self.target.as_ref()).is_none_or(|known| known.feed != scope.feed) {
            self.target = setup::find(&mut self.store, &self.pipeline, &scope.feed).await?;
        }
        match &self.target {
            Some(target) => self.store.adoption_keys(target, &rows).await,
            None => Ok(Vec::new()),
        }
    }
}
