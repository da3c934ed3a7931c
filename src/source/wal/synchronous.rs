//! Keeps graphtap from becoming graph-node's synchronous standby.
//!
//! Postgres takes any WAL sender that `synchronous_standby_names` matches, as `*` does, once that has
//! confirmed some WAL. Commits would then wait for the sinks, and count as safe without the real
//! standby. So there graphtap confirms nothing on the stream, and advances the slot between streams.

use crate::database::column;
use crate::model::Result;
use crate::source::connections::Connections;

pub async fn would_be_chosen(db: &Connections) -> Result<bool> {
    let sql = r#"select current_setting('synchronous_standby_names') ~* '(^|[\s,("])(\*|graphtap)($|[\s,)"])'"#;
    column(&db.query_one(sql, &[]).await?, 0)
}
