//! Event streams into a keyed, partitioned log that has transactions and can be read back.
//!
//! Such a log needs no markers. A reload is compared with the latest record of each key, and only the
//! differences are published. `verify` reads the same records.
//!
//! A sink implements [`RecordLog`] and [`RecordFormat`], whose methods may block, and is built with
//! [`over_records`].

mod diff;
mod encoder;
mod publisher;
mod record_log;
pub mod sharing;
mod summaries;
mod thread;

pub use encoder::text_in;
pub use record_log::{Headers, Loads, NO_ROW, Record, RecordFormat, RecordLog, Visitor};
pub use thread::{CAPABILITIES, over_records};
