//! The `mysql` sink, for MySQL and MariaDB: the [table protocol](super::protocol::table) over one
//! connection.
//!
//! | File | Job |
//! |---|---|
//! | `store` | The protocol's traits |
//! | `secret`, `session`, `errors`, `sql` | The connection, its transactions and errors, and spelling SQL |
//! | `bookkeeping` | graphtap's own tables, and the fence |
//! | `catalog`, `hazards`, `guard` | What a table is like, what may not be so, and noticing a change |
//! | `types`, `ddl` | Column types and their values; creating and altering tables |
//! | `writer`, `merge`, `read_back` | Writing and reading rows |

mod bookkeeping;
mod catalog;
mod ddl;
mod errors;
mod guard;
mod hazards;
mod merge;
mod options;
mod read_back;
mod secret;
mod session;
mod sql;
mod store;
mod types;
mod writer;

use self::session::Session;
use self::store::MySqlStore;
use super::protocol::table::{CAPABILITIES, TableSink};
use super::{OptionsFormat, SecretKey, SinkType};

pub static TYPE: SinkType = SinkType {
    name: "mysql",
    options: OptionsFormat::of::<options::MySqlOptions>(),
    secret: SecretKey::Required("The secret that holds the database's URL."),
    presets: &[options::PRESET],
    capabilities: |_| CAPABILITIES,
    connect: |destination, context| {
        Box::pin(async {
            let session = Session::open(secret::parse(destination.required_secret()?)?).await?;
            context.reserve(session.identity.clone(), &destination.name)?;
            let store = MySqlStore::new(session, context);
            Ok(Box::new(TableSink::new(store, context)) as _)
        })
    },
};
