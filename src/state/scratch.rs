//! A folder for a state that one command makes and throws away.

use std::fs::{self, File};
use std::io;
use std::path::Path;

use tempfile::TempDir;

/// A pipeline's own folder has just one hyphen, so it is never taken for one of these.
const PREFIX: &str = "graphtap-scratch-";

/// It is locked while in use, so one that can be locked was left by a process that was killed.
pub struct Scratch {
    folder: TempDir,
    _lock: Option<File>,
}

impl Scratch {
    /// Also removes those that were left behind. Where folders cannot be locked, they stay.
    pub fn new(parent: &Path) -> io::Result<Self> {
        fs::create_dir_all(parent)?;
        // Keeps others from finding the new folder before it is locked.
        let turn = File::open(parent).and_then(|it| it.lock().map(|()| it));
        let folder = TempDir::with_prefix_in(PREFIX, parent)?;
        let _lock = try_lock(folder.path());
        let entries = fs::read_dir(parent).into_iter().flatten().flatten();
        let left = entries.filter(|entry| {
            (turn.is_ok() && _lock.is_some())
                && entry.file_name().to_string_lossy().starts_with(PREFIX)
                && entry.file_type().is_ok_and(|it| it.is_dir())
        });
        let left = Vec::from_iter(left.filter_map(|it| Some((it.path(), try_lock(&it.path())?))));
        drop(turn);
        for (path, _lock) in left {
            // What cannot be removed only takes space.
            let _ = fs::remove_dir_all(path);
        }
        Ok(Self { folder, _lock })
    }

    pub fn path(&self) -> &Path {
        self.folder.path()
    }
}

fn try_lock(folder: &Path) -> Option<File> {
    File::open(folder).ok().filter(|it| it.try_lock().is_ok())
}
