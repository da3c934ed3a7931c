//! All that graphtap remembers about one pipeline and one destination. It is stored as JSON, with
//! the data where the sink can do that.
//!
//! `state` has the types that the program works with, and `format` the types that are stored. They
//! are apart so that renaming something in the program cannot change what is stored.

mod format;
mod sent;
mod spelling;
mod state;
mod store;

pub use format::{FORMAT, decode, encode};
pub use sent::Sent;
pub use spelling::Spell;
pub use state::{
    Checkpoint, FeedRecord, Incarnation, Phase, ReadFrom, RetiredFeed, SourceId, StreamRecord,
};
pub use store::{CheckpointStore, Claim};
