//! Opens the second connection, on which a large load ends.

use super::bookkeeping::{self, PLACE};
use super::request::{Param, Request};
use super::rows::staging_table;
use super::session::Session;
use crate::model::Result;
use crate::sink::protocol::table::{Fence, Loan};

/// Tables up to this size are keyed or merged in a fraction of a second.
const QUICK_BYTES: u64 = 4 << 20;

const SIZE: &str = "select coalesce(sum(pg_table_size(to_regclass(name))), 0)::text
                    from json_array_elements_text($1) name";

/// `None` if the tables are small, or the server refuses.
pub async fn open(
    writer: &mut Session,
    pipeline: &str,
    fence: Fence,
    loans: &[Loan],
) -> Result<Option<Session>> {
    let tables = loans
        .iter()
        .flat_map(|loan| [loan.table.clone(), staging_table(&loan.feed)]);
    let size = Request::once(SIZE, [Param::json(&Vec::from_iter(tables))]);
    if writer.json::<u64>([size]).await? <= QUICK_BYTES {
        return Ok(None);
    }
    match Session::open(&writer.database).await {
        Ok(mut session) => {
            bookkeeping::begin_background(session.at(PLACE), pipeline, fence).await?;
            Ok(Some(session))
        }
        Err(error) => {
            tracing::warn!("the other tables wait while a load ends: {}", error.message);
            Ok(None)
        }
    }
}
