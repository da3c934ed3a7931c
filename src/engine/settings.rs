//! What an engine is told when it opens.

use std::path::PathBuf;

use super::consent::Consent;
use crate::checkpoint::SourceId;
use crate::sink::Capabilities;

#[derive(Debug, Clone, Default)]
pub struct Settings {
    /// Recorded in every checkpoint.
    pub source: SourceId,
    pub capabilities: Capabilities,
    pub consent: Consent,
    /// A backlog of more log than this is read from the tables, where they allow it.
    pub catch_up_bytes: u64,
    /// The last connection to the sink failed. Its targets are checked again, and the first changes
    /// are made durable at once, to learn whether it works.
    pub recovering: bool,
    /// For the state of its joins and aggregates, and used by nothing else.
    pub state_folder: Option<PathBuf>,
}
