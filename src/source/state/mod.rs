//! What graphtap keeps in the source.

pub mod claim;
pub mod history;
pub mod identity;
pub mod lock;
pub mod origin;
pub mod receipts;
pub mod registry;
pub mod schema;
