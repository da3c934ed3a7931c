//! One record in `graphtap.positions` for each folder of state that has a receipt.

use crate::database::column;
use crate::model::Result;
use crate::source::connections::Connections;

/// It may be written for each block, so it waits for no disk.
pub async fn store(db: &Connections, pipeline: &str, folder: &str, text: &str) -> Result<()> {
    let sql = "insert into graphtap.positions select $1::text, 'receipt ' || $2::text, $3::text
                where set_config('synchronous_commit', 'off', true) is not null
                   on conflict (pipeline, destination) do update set checkpoint = excluded.checkpoint";
    db.query(sql, &[&pipeline, &folder, &text]).await.map(drop)
}

pub async fn read(db: &Connections, pipeline: &str, folder: &str) -> Result<Option<String>> {
    let sql = "select checkpoint from graphtap.positions
                where pipeline = $1 and destination = 'receipt ' || $2::text";
    let row = db.query_stored(sql, &[&pipeline, &folder]).await?.pop();
    row.map(|row| column(&row, 0)).transpose()
}
