//! The write-ahead log: the publication, the slot and its bound, and decoding.

pub mod bound;
pub mod decode;
pub mod head_log;
mod in_progress;
mod parser;
pub mod publication;
pub mod requirements;
mod signature;
pub mod slot;
pub mod stream;
pub mod synchronous;
pub mod watch;
