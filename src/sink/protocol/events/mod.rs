//! The event stream protocol, for destinations that take a log of changes and never alter it.
//!
//! | Concern | How it is met |
//! |---|---|
//! | Checkpoints | Written after the events that they cover: in the destination if it has a place for them, else in the source. |
//! | Fencing | Nothing is sent, and no checkpoint written, once the pipeline's lock may have passed to another process. |
//! | Stale rows | A load ends with a marker, which tells readers that the feed's earlier rows no longer count. A log that can be read back gets a delete for each instead. |
//! | Dropped targets | [`EventLog::probe`] fails, and [`EventLog::prepare`] then gives a new incarnation. |
//!
//! A sink that sends JSON somewhere implements [`Transport`], as `print` does, and is built with
//! [`over`]. One with a format or checkpoints of its own implements [`EventLog`], as `file` does,
//! and is built with [`EventStream::boxed`]. A keyed log that can be read back, as `kafka` is,
//! implements the traits of [`read_back`].

mod fence;
mod log;
mod marker;
mod ops;
pub mod read_back;
mod stream;
mod transport;

pub use fence::Fence;
pub use log::{Checkpoints, EventLog, LoadEnd};
pub use ops::Ops;
pub use stream::EventStream;
pub use transport::{Event, EventFormat, Limits, Transport, over};

pub use crate::sink::send_error::SendError;
