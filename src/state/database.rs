//! One folder of state, and what its failures mean.

use std::fs::DirBuilder;
use std::io::ErrorKind;
use std::os::unix::fs::DirBuilderExt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};
use std::time::Duration;

use fjall::config::{HashRatioPolicy, PartitioningPolicy, PinningPolicy};
use fjall::{Keyspace, KeyspaceCreateOptions, LsmError, PersistMode};

use super::cache::Value;
use crate::model::{Error, Result, printable};

const BLOCK_CACHE_BYTES: u64 = 32 << 20;
const MEMTABLE_BYTES: u64 = 8 << 20;
/// The least that fjall takes. A start reads it all.
const JOURNAL_BYTES: u64 = 64 << 20;
/// Memtables that are full. fjall stops writes at four, and the last write may still add one.
const MOST_UNFLUSHED: usize = 2;
/// Tables that wait to be compacted, each of which a read may have to ask.
const MOST_UNCOMPACTED: usize = 12;
/// A write of more keys or bytes becomes a table at once, which is several times cheaper than going
/// through the journal and the memtable.
const JOURNAL_WRITE_KEYS: usize = 16_384;
const JOURNAL_WRITE_BYTES: usize = 4 << 20;

#[derive(Clone)]
pub struct Database {
    pub(super) fjall: fjall::Database,
    folder: PathBuf,
}

impl Database {
    /// A damaged folder is emptied.
    pub fn open(folder: &Path) -> Result<Self> {
        let open = || {
            DirBuilder::new()
                .recursive(true)
                .mode(0o700)
                .create(folder)?;
            let builder = fjall::Database::builder(folder)
                .cache_size(BLOCK_CACHE_BYTES)
                .max_journaling_size(JOURNAL_BYTES)
                .max_cached_files(Some(128))
                // With more, the first spins whenever a compaction is waiting.
                .worker_threads(1);
            // fjall asserts some of what it expects to find in a folder.
            catch_unwind(AssertUnwindSafe(|| builder.open()))
                .unwrap_or(Err(fjall::Error::Unrecoverable))
        };
        let opened = open().or_else(|error| {
            let described = failure(folder, &error);
            if !is_damage(&error) {
                return Err(described);
            }
            tracing::warn!("{}", described.message);
            open().map_err(|error| failure(folder, &error))
        });
        let folder = folder.into();
        opened.map(|fjall| Self { fjall, folder })
    }

    pub(super) fn keyspace(&self, name: &str) -> Result<Keyspace> {
        // In parts, so that a state far larger than the cache does not read a whole filter for one key.
        let options = || {
            KeyspaceCreateOptions::default()
                .max_memtable_size(MEMTABLE_BYTES)
                .data_block_hash_ratio_policy(HashRatioPolicy::all(1.33))
                .filter_block_partitioning_policy(PartitioningPolicy::new([false, true]))
                .index_block_partitioning_policy(PartitioningPolicy::new([false, true]))
                .filter_block_pinning_policy(PinningPolicy::new([true, false]))
                .index_block_pinning_policy(PinningPolicy::new([true, false]))
        };
        self.check(self.fjall.keyspace(name, options))
    }

    /// Removes the stores that have other names.
    pub fn retain(&self, is_kept: impl Fn(&str) -> bool) -> Result<()> {
        let names = self.fjall.list_keyspace_names();
        for name in names.iter().filter(|name| !is_kept(name)) {
            self.check(self.fjall.delete_keyspace(self.keyspace(name)?))?;
        }
        Ok(())
    }

    pub fn disk_bytes(&self) -> u64 {
        let names = self.fjall.list_keyspace_names();
        let keyspaces = names.iter().filter_map(|name| self.keyspace(name).ok());
        keyspaces.map(|it| it.disk_space()).sum::<u64>() + self.fjall.write_buffer_size()
    }

    /// Every failure is transient: the caller opens the folder again, which is empty if it was damaged.
    pub(super) fn check<T>(&self, result: fjall::Result<T>) -> Result<T> {
        result.map_err(|error| {
            let is_unexplained = matches!(error, fjall::Error::Poisoned);
            let damage = is_unexplained.then(|| self.find_damage()).flatten();
            failure(&self.folder, &damage.unwrap_or(error))
        })
    }

    /// fjall does not say why its work in the background failed. If it was for a damaged table, it
    /// would fail again after every start.
    fn find_damage(&self) -> Option<fjall::Error> {
        let names = self.fjall.list_keyspace_names();
        let open = |name: &str| self.fjall.keyspace(name, KeyspaceCreateOptions::default);
        let keyspaces = names.iter().filter_map(|name| open(name).ok());
        let mut entries = keyspaces.flat_map(|keyspace| keyspace.iter());
        entries.find_map(|it| it.key().err()).filter(is_damage)
    }

    /// Sets or removes these keys, which are in order, all at once and so as to outlive the process.
    pub(super) fn write(
        &self,
        keyspace: &Keyspace,
        changes: Vec<(Value, Option<Value>)>,
    ) -> Result<()> {
        // fjall's own wait would last for ever if a full disk has ended its threads.
        while keyspace.sealed_memtable_count() >= MOST_UNFLUSHED
            || keyspace.l0_table_count() >= MOST_UNCOMPACTED && self.fjall.active_compactions() > 0
        {
            self.check(self.fjall.persist(PersistMode::Buffer))?;
            std::thread::sleep(Duration::from_millis(5));
        }
        let values = changes.iter().filter_map(|(_, value)| value.as_ref());
        if changes.len() > JOURNAL_WRITE_KEYS
            || values.map(|it| it.len()).sum::<usize>() > JOURNAL_WRITE_BYTES
        {
            self.check(self.fjall.persist(PersistMode::Buffer))?;
            let mut table = self.check(keyspace.start_ingestion())?;
            for (key, value) in changes {
                self.check(match value {
                    Some(value) => table.write(key, value),
                    None => table.write_tombstone(key),
                })?;
            }
            return self.check(table.finish());
        }
        let mut batch = self.fjall.batch().durability(Some(PersistMode::Buffer));
        for (key, value) in changes {
            match value {
                Some(value) => batch.insert(keyspace, key, value),
                None => batch.remove(keyspace, key),
            }
        }
        self.check(batch.commit())
    }
}

fn io_error(error: &fjall::Error) -> Option<&std::io::Error> {
    match error {
        fjall::Error::Io(error) | fjall::Error::Storage(LsmError::Io(error)) => Some(error),
        _ => None,
    }
}

fn is_damage(error: &fjall::Error) -> bool {
    use ErrorKind::{AlreadyExists, InvalidData, InvalidInput, NotFound, Other, UnexpectedEof};
    match io_error(error).map(std::io::Error::kind) {
        Some(kind) => matches!(
            kind,
            NotFound | AlreadyExists | UnexpectedEof | InvalidData | InvalidInput | Other
        ),
        None => !matches!(error, fjall::Error::Locked | fjall::Error::Poisoned),
    }
}

/// Also removes the folder, if it is damaged.
fn failure(folder: &Path, error: &fjall::Error) -> Error {
    let cause = match (error, io_error(error)) {
        _ if is_damage(error) && std::fs::remove_dir_all(folder).is_ok() => {
            "is damaged, and will be built again".into()
        }
        (_, Some(error)) => format!("cannot be written: {error}"),
        (fjall::Error::Locked, _) => "is in use by another process".into(),
        _ => "cannot be written; its disk may be full".into(),
    };
    let folder = printable(&folder.to_string_lossy());
    Error::transient(format!(
        "the state of joins and aggregates in {folder} {cause}"
    ))
    .remedy("free some space there, or give --state-dir another folder")
}
