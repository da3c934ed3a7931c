//! The Postgres sink: the [table protocol](super::protocol::table) over one connection, and a
//! second while a large load ends.
//!
//! | File | Job |
//! |---|---|
//! | `store` | The protocol's traits |
//! | `session`, `request`, `batch`, `list_domains`, `errors` | Transactions, statements and their data, fit for a pooler |
//! | `bookkeeping`, `background` | The schema `graphtap`, and the fence |
//! | `catalog`, `hazards`, `guard`, `rewrites` | What a table is like, what may not be so, and noticing a change |
//! | `ddl`, `views`, `types`, `staging` | Creating and altering tables |
//! | `partitions`, `hypertable` | Tables that are partitioned by time, and making TimescaleDB's |
//! | `rows`, `writer`, `merge`, `displaced`, `read_back` | Writing and reading rows |

mod background;
mod batch;
mod bookkeeping;
mod catalog;
mod ddl;
mod displaced;
mod errors;
mod guard;
mod hazards;
mod hypertable;
mod list_domains;
mod merge;
mod options;
mod partitions;
mod read_back;
mod reinsert;
mod request;
mod rewrites;
mod rows;
mod session;
mod staging;
mod store;
mod types;
mod views;
mod writer;

use self::session::Session;
use self::store::PostgresStore;
use super::protocol::table::{CAPABILITIES, TableSink};
use super::{Context, Destination, OptionsFormat, SecretKey, Sink, SinkType};
use crate::database::Database;
use crate::model::Result;

pub static TYPE: SinkType = SinkType {
    name: "postgres",
    options: OptionsFormat::of::<options::PostgresOptions>(),
    secret: SecretKey::Required("The secret that holds the database's URL."),
    presets: &[options::PRESET],
    capabilities: |_| CAPABILITIES,
    connect: |destination, context| Box::pin(connect(destination, context)),
};

pub static HYPERTABLE: SinkType = SinkType {
    name: "timescalehypertable",
    options: options::HYPERTABLE_FORMAT,
    secret: SecretKey::Required("The secret that holds the database's URL."),
    presets: &[options::HYPERTABLE_PRESET],
    capabilities: TYPE.capabilities,
    connect: TYPE.connect,
};

async fn connect(destination: &Destination, context: &Context) -> Result<Box<dyn Sink>> {
    let session = Session::open(&Database::parse(destination.required_secret()?)?).await?;
    let store = PostgresStore::open(session, context, &destination.name).await?;
    Ok(Box::new(TableSink::new(store, context)))
}
