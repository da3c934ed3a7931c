//! One target's folder: the files that graphtap keeps there for itself, and the check that a reader
//! would still find what was written.
//!
//! | Exactness rests on | Known from | If it fails |
//! |---|---|---|
//! | The folder being the one that was loaded, not deleted, nor since written under another `path` | Each feed's token | The feed is loaded afresh |
//! | Every data file still being there and whole, despite lifecycle rules, clean-ups and restores | A listing, against the number and size stored with the checkpoint | The feed is reloaded |
//! | Every load's record still being there | The listing, against copies stored with the checkpoint | The record is written again |
//! | No other pipeline, nor this one under another name for the folder, writing the same entity of the same subgraph | An owner file for each | A new feed is refused |
//! | Readers passing over other files, and the folders of other sinks within this one | The documented query, which counts only feeds that have a load's record here | |
//!
//! A file that is rewritten at no less than its size, or moved to an archive class, is not noticed.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::options::FileOptions;
use super::root::{OWN_FOLDER, Root, own_file};
use crate::checkpoint::{FORMAT, Incarnation};
use crate::model::{Error, FeedId, Result, digest, printable};
use crate::sink::protocol::events::LoadEnd;
use crate::sink::{Feed, Keep};

/// What a folder should hold. It is stored, so its names must not change.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Inventory {
    feeds: BTreeMap<String, Files>,
    /// Each load's record, by its file's name.
    loads: BTreeMap<String, String>,
}

/// A feed's data files whose sequence numbers are from `first` to `last`.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
struct Files {
    /// As in the feed's token.
    made: i64,
    /// Zero until files go missing. The reload that follows does without all earlier ones.
    first: i64,
    last: i64,
    count: u64,
    bytes: u64,
}

impl Files {
    fn add(&mut self, sequence: i64, size: u64) {
        self.last = self.last.max(sequence);
        self.count += 1;
        self.bytes += size;
    }
}

#[derive(Serialize, Deserialize)]
struct Token {
    format: u32,
    writer: String,
    made: i64,
}

#[derive(Serialize, Deserialize)]
struct Owner {
    format: u32,
    pipeline: String,
    path: String,
}

/// Tallies a folder's files as they are listed, since there may be millions.
#[derive(Default)]
struct Listing {
    expected: BTreeMap<String, Files>,
    /// By feed: the files that were expected, and those together with any that came later.
    found: BTreeMap<String, (Files, Files)>,
    own_files: BTreeSet<String>,
    /// What comes before `=` in the first level of partition folders.
    partition_keys: BTreeSet<String>,
}

impl Extend<(String, u64)> for Listing {
    fn extend<T: IntoIterator<Item = (String, u64)>>(&mut self, files: T) {
        for (path, size) in files {
            let (folder, name) = path.rsplit_once('/').unwrap_or(("", &path));
            if folder == OWN_FOLDER {
                self.own_files.insert(name.into());
            } else if let Some((sequence, feed)) = parse_data_name(name) {
                let expected = self.expected.get(feed).copied().unwrap_or_default();
                let (earlier, all) = self.found.entry(feed.into()).or_default();
                if (expected.first..=expected.last).contains(&sequence) {
                    earlier.add(sequence, size);
                }
                if sequence >= expected.first {
                    all.add(sequence, size);
                }
                self.partition_keys
                    .extend(folder.split_once('=').map(|(key, _)| key.into()));
            }
        }
    }
}

impl Listing {
    fn lacks_files_of(&self, feed: &str) -> bool {
        let expected = self.expected.get(feed).copied().unwrap_or_default();
        let (found, _) = self.found.get(feed).copied().unwrap_or_default();
        found.count < expected.count || found.bytes < expected.bytes
    }
}

pub fn data_name(sequence: i64, feed: &FeedId, extension: &str) -> String {
    format!("{sequence}-{feed}.{extension}")
}

fn parse_data_name(name: &str) -> Option<(i64, &str)> {
    let (sequence, feed) = name.split_once('.')?.0.split_once('-')?;
    Some((sequence.parse().ok()?, feed)).filter(|_| feed.len() == FeedId::LENGTH)
}

pub struct Folder {
    root: Arc<Root>,
    path: String,
    pub inventory: Inventory,
    pub partition_keys: BTreeSet<String>,
    /// The feeds whose files are watched.
    watched: BTreeSet<String>,
    /// The feeds that lacked files when the folder was opened.
    incomplete: BTreeSet<String>,
}

impl Folder {
    /// Lists the folder, and restores the records of loads.
    pub async fn open(root: &Arc<Root>, path: &str, mut inventory: Inventory) -> Result<Self> {
        let listing = list(root, path, &inventory).await?;
        let has_token = listing
            .own_files
            .iter()
            .any(|name| name.ends_with(".token"));
        if listing.found.is_empty() && !has_token {
            inventory = Inventory::default();
        }
        for (name, record) in &inventory.loads {
            if !listing.own_files.contains(name) {
                root.put(&own_file(path, name), record).await?;
            }
        }
        // A crash or an earlier release leaves files that the inventory does not have yet.
        for name in listing
            .own_files
            .iter()
            .filter(|name| name.starts_with("load-"))
        {
            if !inventory.loads.contains_key(name)
                && let Some(record) = root.get(&own_file(path, name)).await?
            {
                inventory
                    .loads
                    .insert(name.clone(), String::from_utf8_lossy(&record).into());
            }
        }
        let mut incomplete = BTreeSet::from_iter(inventory.feeds.keys().cloned());
        incomplete.retain(|feed| listing.lacks_files_of(feed));
        for (feed, (_, all)) in listing.found {
            if !incomplete.contains(&feed) {
                let files = inventory.feeds.entry(feed).or_default();
                (files.last, files.count, files.bytes) = (all.last, all.count, all.bytes);
            }
        }
        Ok(Self {
            root: root.clone(),
            path: path.into(),
            inventory,
            partition_keys: listing.partition_keys,
            watched: BTreeSet::new(),
            incomplete,
        })
    }

    /// Takes the folder for a feed whose next file will have a sequence number above `sequence`.
    pub async fn prepare(
        &mut self,
        pipeline: &str,
        root: &Root,
        feed: &Feed,
        sequence: i64,
    ) -> Result<Incarnation> {
        let options: &FileOptions = feed.options.get()?;
        let files = self.inventory.feeds.entry(feed.id.0.clone()).or_default();
        let made = match read::<Token>(root, &token_path(feed)).await? {
            Some(token) if token.writer == root.writer => token.made,
            other => {
                let was_only_deleted = other.is_none() && files.made != 0;
                let made = if was_only_deleted {
                    files.made
                } else {
                    sequence
                };
                let token = Token {
                    format: FORMAT,
                    writer: root.writer.clone(),
                    made,
                };
                root.put(&token_path(feed), json!(token).to_string())
                    .await?;
                made
            }
        };
        if std::mem::replace(&mut files.made, made) != made {
            let owner = Owner {
                format: FORMAT,
                pipeline: pipeline.into(),
                path: feed.target.clone(),
            };
            root.put(&owner_path(feed), json!(owner).to_string())
                .await?;
        }
        if !options.allow_deleted_files {
            self.watched.insert(feed.id.0.clone());
            if self.incomplete.remove(&feed.id.0) {
                tracing::warn!(
                    "{}: reloading, because files were deleted or cut short; if that is meant, set `allow_deleted_files: true`",
                    printable(&feed.target)
                );
                *files = Files {
                    made,
                    first: sequence,
                    ..Files::default()
                };
            }
        }
        // Files in another format are no use to a reader of this one.
        let rows = json!([made, options.format, options.encoding().values]);
        Ok(Incarnation {
            rows: digest([rows.to_string()], 16),
            revision: if files.first == 0 {
                String::new()
            } else {
                files.first.to_string()
            },
        })
    }

    pub fn add_file(&mut self, feed: &FeedId, sequence: i64, size: u64) {
        let files = self.inventory.feeds.entry(feed.0.clone()).or_default();
        files.add(sequence, size);
    }

    pub async fn record_load(&mut self, end: &LoadEnd) -> Result<()> {
        let (voids_below, keeps_closed_by) = match end.keep {
            Keep::Nothing => (end.load.epoch, -1),
            Keep::ClosedBy { block, .. } => (end.load.epoch, block),
            Keep::Everything => (0, -1),
        };
        let record = json!({
            "format": FORMAT,
            "gid_prefix": format!("{}-", end.feed),
            "block": end.load.block,
            "voids_below": voids_below,
            "keeps_closed_by": keeps_closed_by,
        });
        let (name, record) = (
            format!("load-{}-{}.json", end.load.epoch, end.feed),
            format!("{record}\n"),
        );
        self.root.put(&own_file(&self.path, &name), &record).await?;
        self.inventory.loads.insert(name, record);
        Ok(())
    }

    /// Fails if the folder must be opened again. Returns a pause before the next listing that keeps
    /// the cost per second the same however many files there are.
    pub async fn probe(&self) -> Result<Duration> {
        let listing = list(&self.root, &self.path, &self.inventory).await?;
        let is_listed = |name: &String| listing.own_files.contains(name);
        let is_whole = |feed: &String| !listing.lacks_files_of(feed);
        if !(self.inventory.loads.keys().all(is_listed) && self.watched.iter().all(is_whole)) {
            return Err(Error::transient("files have vanished").at(printable(&self.path)));
        }
        let count: u64 = listing.found.values().map(|(_, all)| all.count).sum();
        // S3 bills each request.
        let least = if self.root.bucket.is_some() { 3000 } else { 0 };
        Ok(Duration::from_millis(least + 5 * count))
    }
}

/// Refuses a feed that is new to its folder, if readers would find its rows there twice.
pub async fn check_owner(pipeline: &str, root: &Root, feed: &Feed) -> Result<()> {
    let owner = read::<Owner>(root, &owner_path(feed)).await?;
    let other = owner.filter(|owner| owner.pipeline != pipeline || owner.path != feed.target);
    match other {
        Some(other) if root.get(&token_path(feed)).await?.is_none() => {
            let cause = format!(
                "{}: pipeline `{}` has written `{}` of {} here, under the path `{}`, so readers would find each row twice",
                feed.target, other.pipeline, feed.entity, feed.subgraph, other.path
            );
            let remedy = format!(
                "use that name and path, or an empty folder; if the two pipelines select different rows, delete {}",
                owner_path(feed)
            );
            Err(Error::refusal(cause, remedy))
        }
        _ => Ok(()),
    }
}

async fn list(root: &Root, path: &str, inventory: &Inventory) -> Result<Listing> {
    let listing = Listing {
        expected: inventory.feeds.clone(),
        ..Listing::default()
    };
    root.list(path, listing).await
}

/// A file that cannot be parsed counts as missing.
async fn read<T: DeserializeOwned>(root: &Root, path: &str) -> Result<Option<T>> {
    let json = root.get(path).await?;
    Ok(json.and_then(|json| serde_json::from_slice(&json).ok()))
}

fn token_path(feed: &Feed) -> String {
    own_file(&feed.target, &format!("{}.token", feed.id))
}

fn owner_path(feed: &Feed) -> String {
    let rows = digest([&feed.deployment.network, &feed.subgraph, &feed.entity], 12);
    own_file(&feed.target, &format!("{rows}.owner"))
}
