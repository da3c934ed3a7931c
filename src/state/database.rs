//! One folder of state, and what its failures mean.

use std::fs::DirBuilder;
use std::io::ErrorKind;
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use fjall::config::{PartitioningPolicy, PinningPolicy};
use fjall::{Keyspace, KeyspaceCreateOptions, LsmError};

use crate::model::{Error, Result, printable};

const CACHE_BYTES: u64 = 48 << 20;
const MEMTABLE_BYTES: u64 = 16 << 20;
/// The least that fjall takes. A start reads it all.
const JOURNAL_BYTES: u64 = 64 << 20;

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
            fjall::Database::builder(folder)
                .cache_size(CACHE_BYTES)
                .max_journaling_size(JOURNAL_BYTES)
                .max_cached_files(Some(128))
                .worker_threads(2)
                .open()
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

    /// Every failure passes: the caller opens the folder again, which is empty if it was damaged.
    pub(super) fn check<T>(&self, result: fjall::Result<T>) -> Result<T> {
        result.map_err(|error| failure(&self.folder, &error))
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
