//! Where a pipeline's joins and aggregates keep their state.

use std::path::{Path, PathBuf};

use crate::checkpoint::SourceId;
use crate::model::digest;
use crate::sink::Destination;

/// It has a folder for each destination that needs one. Names from the pipeline file reach the path
/// only as letters, digits and digests.
pub struct StateFolder(PathBuf);

impl StateFolder {
    pub fn new(state_dir: &Path, source: &SourceId, pipeline: &str) -> Self {
        // Without hyphens of its own, no name can be taken for that of a scratch folder.
        let letters = pipeline.chars().filter(char::is_ascii_alphanumeric);
        let name = String::from_iter(letters.take(40));
        Self(state_dir.join(format!("{name}-{}", digest([&source.name, pipeline], 12))))
    }

    pub fn of(&self, destination: &Destination) -> PathBuf {
        self.0.join(digest([&destination.name], 12))
    }

    /// Removes the state of every other destination. What cannot be removed only takes space.
    pub fn retain(&self, destinations: &[Destination]) {
        for entry in std::fs::read_dir(&self.0).into_iter().flatten().flatten() {
            if destinations.iter().all(|own| self.of(own) != entry.path()) {
                let _ = std::fs::remove_dir_all(entry.path());
            }
        }
        let _ = std::fs::remove_dir(&self.0);
    }
}
