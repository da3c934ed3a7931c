//! What graphtap keeps in the source.

mod claim;
pub mod identity;
pub mod lock;
mod origin;
pub mod registry;
pub mod schema;
pub mod store;
