//! End-to-end tests: the graphtap binary against real servers. One module per topic, and one
//! binary for all of them, so that they link once and share a broker.

#[cfg(feature = "webhook")]
mod alerts;
mod backlog;
#[cfg(feature = "clickhouse")]
mod clickhouse;
mod commands;
mod conformance;
mod costs;
mod data;
mod demo;
mod everyday;
mod faults;
#[cfg(feature = "file")]
mod file;
mod handler;
mod harness;
mod help;
#[cfg(feature = "kafka")]
mod kafka;
mod large_loads;
mod lifecycle;
mod loading;
mod mirroring;
mod monitoring;
#[cfg(feature = "mysql")]
mod mysql;
#[cfg(feature = "elasticsearch")]
mod opensearch;
mod positions;
mod postgres_steps;
mod postgres_tables;
mod queries;
mod real_indexing;
mod real_versions;
mod refusals;
#[cfg(all(
    feature = "clickhouse",
    feature = "file",
    feature = "kafka",
    feature = "webhook"
))]
mod released;
mod servers;
mod silence;
#[cfg(feature = "kafka")]
mod soak;
mod sql;
#[cfg(feature = "sqs")]
mod sqs;
mod support;
mod usable_values;
mod verify;
#[cfg(feature = "webhook")]
mod webhook;
mod wizard;
