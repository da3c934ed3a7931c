//! Ways to lose data, serve wrong rows, harm others or mislead, each shown not to happen.

#[cfg(feature = "clickhouse")]
mod clickhouse;
mod connecting;
#[cfg(all(feature = "file", feature = "webhook"))]
mod events;
#[cfg(feature = "file")]
mod file;
#[cfg(feature = "webhook")]
mod forks;
mod health;
#[cfg(feature = "kafka")]
mod kafka;
mod loss;
mod memory;
mod postgres;
mod source;
mod sql;
mod verify;
#[cfg(feature = "webhook")]
mod webhook;
