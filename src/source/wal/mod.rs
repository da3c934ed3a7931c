//! The write-ahead log: the publication, the slot, and decoding.

pub mod decode;
mod in_progress;
pub mod publication;
pub mod slot;
pub mod stream;
