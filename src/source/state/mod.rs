//! What graphtap keeps in the source.

pub mod lock;
pub mod registry;
pub mod store;
