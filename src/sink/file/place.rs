//! One sink's `path`, and the files that graphtap keeps there for itself.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::json;

use super::store::Store;
use super::{join, now_nanos};
use crate::checkpoint::{Checkpoint, FORMAT};
use crate::config::Secret;
use crate::model::{FeedId, Result, digest, printable};
use crate::sink::ENTITY_PLACEHOLDER;
use crate::sink::{Feed, Keep, Load};

/// Readers of Hive's layout skip a folder that starts with `_`.
const OWN_FOLDER: &str = "_graphtap";

pub struct Place {
    pub store: Store,
    /// Names this pipeline and `path` among the others that write here.
    writer: String,
    checkpoint_path: String,
}

/// Shows that a feed's folder is still the one that a checkpoint describes.
#[derive(Serialize, Deserialize)]
struct Token {
    format: u32,
    writer: String,
    made: i64,
}

impl Place {
    /// Shares a bucket's client with the `others`.
    pub fn new(
        pipeline: &str,
        path: &str,
        secret: Option<&Secret>,
        others: &[&Arc<Self>],
    ) -> Result<Self> {
        let root = match path.split_once(ENTITY_PLACEHOLDER) {
            Some((fixed, _)) => fixed.rsplit_once('/').map_or(".", |(root, _)| root),
            None => path,
        };
        let writer = digest([pipeline, path], 12);
        let drafts = own_file(root, &format!("{writer}.drafts"));
        Ok(Self {
            store: Store::new(&drafts, secret, others.iter().map(|other| &other.store))?,
            checkpoint_path: own_file(root, &format!("{writer}.checkpoint")),
            writer,
        })
    }

    pub async fn checkpoint(&self) -> Result<Option<Checkpoint>> {
        let stored = self.store.get(&self.checkpoint_path).await?;
        let checkpoint = stored
            .map(|json| crate::checkpoint::decode(&json))
            .transpose();
        checkpoint.map_err(|error| error.at(printable(&self.checkpoint_path)))
    }

    pub async fn store_checkpoint(&self, json: &str) -> Result<()> {
        self.store.put(&self.checkpoint_path, json).await
    }

    /// When this writer took the feed's folder, if it still has it.
    pub async fn token(&self, feed: &Feed) -> Result<Option<i64>> {
        let stored = self.store.get(&token_path(feed)).await?;
        let token = stored.and_then(|json| serde_json::from_slice::<Token>(&json).ok());
        Ok(token
            .filter(|token| token.writer == self.writer)
            .map(|token| token.made))
    }

    pub async fn new_token(&self, feed: &Feed) -> Result<i64> {
        let token = Token {
            format: FORMAT,
            writer: self.writer.clone(),
            made: now_nanos(),
        };
        self.store
            .put(&token_path(feed), &json!(token).to_string())
            .await?;
        Ok(token.made)
    }

    /// Tells readers that the rows of `rows_of` from before `load` no longer count.
    pub async fn record_load(
        &self,
        feed: &Feed,
        rows_of: &FeedId,
        load: &Load,
        keep: Keep,
    ) -> Result<()> {
        let (voids_below, keeps_closed_by) = match keep {
            Keep::Nothing => (load.epoch, -1),
            Keep::ClosedBy { block, .. } => (load.epoch, block),
            Keep::Everything => (0, -1),
        };
        let record = json!({
            "format": FORMAT,
            "gid_prefix": format!("{rows_of}-"),
            "block": load.block,
            "voids_below": voids_below,
            "keeps_closed_by": keeps_closed_by,
        });
        let path = own_file(&feed.target, &format!("load-{}-{rows_of}.json", load.epoch));
        self.store.put(&path, &format!("{record}\n")).await
    }
}

fn own_file(folder: &str, name: &str) -> String {
    join(folder, &format!("{OWN_FOLDER}/{name}"))
}

fn token_path(feed: &Feed) -> String {
    own_file(&feed.target, &format!("{}.token", feed.id))
}
