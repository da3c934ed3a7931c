//! Applies one feed's changes to its table or its staging table.

use super::catalog::Target;
use super::options::options;
use super::session::Session;
use super::sql::{Name, ident, list, staging_table};
use super::types::Slot;
use crate::model::{Change, Error, GID_COLUMN, Op, Result, printable};
use crate::sink::Feed;

/// One round trip takes about this much, or one row.
const PACKET_BYTES: usize = 1 << 20;
/// The server's parse tree for much more no longer fits its processor's cache.
const STATEMENT_BYTES: usize = 96 << 10;
/// The server gives up an index for a much longer list of keys.
const KEYS_PER_DELETE: usize = 1_000;

pub struct Writer<'a> {
    feed: &'a Feed,
    table: String,
    slots: Vec<Slot>,
    /// Each slot's column, quoted, if the table has it.
    columns: Vec<Option<String>>,
    /// The slots that a delete goes by: `_gs_gid`, and those that lead to the row.
    key: Vec<usize>,
    /// The slots whose columns the table has yet to get.
    absent: Vec<usize>,
    max_rows: usize,
}

impl<'a> Writer<'a> {
    /// For the staging table, or a table that graphtap has just made.
    pub fn new(feed: &'a Feed, staged: bool) -> Result<Self> {
        let columns = feed.shape.columns.iter().enumerate();
        let columns = columns.map(|(n, c)| {
            Some(if staged {
                format!("c{n}")
            } else {
                ident(&c.name)
            })
        });
        let max_rows = options(feed)?.batch_size;
        Ok(Self {
            feed,
            table: if staged {
                staging_table(&feed.id)
            } else {
                Name::of(feed)?.quoted()
            },
            slots: Slot::all(feed)?,
            columns: columns.collect(),
            key: vec![feed.shape.gid()],
            absent: Vec::new(),
            max_rows: max_rows.map_or(usize::MAX, |rows| rows.get() as usize),
        })
    }

    pub fn for_table(target: &'a Target) -> Result<Self> {
        let (mut writer, shape) = (Self::new(&target.feed, false)?, &target.feed.shape);
        for (quoted, column) in writer.columns.iter_mut().zip(&shape.columns) {
            quoted.take_if(|_| target.table.column(&column.name).is_none());
        }
        let key = target
            .key()
            .unwrap_or_default()
            .iter()
            .filter(|name| *name != GID_COLUMN);
        writer
            .key
            .extend(key.filter_map(|name| shape.position(name)));
        writer.absent.extend(
            target
                .missing()
                .filter_map(|column| shape.position(&column.name)),
        );
        Ok(writer)
    }

    /// Of two upserts of one key, the later wins.
    pub async fn write(&self, session: &mut Session, changes: &[Change]) -> Result<()> {
        let (deletes, upserts): (Vec<_>, Vec<_>) = changes.iter().partition(|c| c.op == Op::Delete);
        for deletes in deletes.chunks(self.max_rows.min(KEYS_PER_DELETE)) {
            session.queue(self.delete(deletes)).await?;
        }
        let columns = || self.columns.iter().flatten();
        let head = format!(
            "INSERT INTO {} ({}) VALUES ",
            self.table,
            list(columns().cloned())
        );
        // MySQL has deprecated the only form that MariaDB has.
        let (alias, set) = match session.is_mariadb {
            true => (
                "",
                list(columns().map(|name| format!("{name} = VALUES({name})"))),
            ),
            false => (
                "AS _gs_new",
                list(columns().map(|name| format!("{name} = _gs_new.{name}"))),
            ),
        };
        let tail = format!(" {alias} ON DUPLICATE KEY UPDATE {set}");
        let room = session.max_bytes.saturating_sub(head.len() + tail.len());
        let next_statement = format!("{tail};{head}");
        // The packet's last statement has `rows` and `bytes`, and no tail yet.
        let (mut packet, mut rows, mut bytes, mut row) = (String::new(), 0, 0, String::new());
        for change in upserts {
            row.clear();
            // Growing would double a large row.
            row.reserve(change.row.encoded().len() * 9 / 8 + head.len() + tail.len());
            let written = self.write_row(change, room, &mut row);
            written.map_err(|error| self.feed.in_row(error, change))?;
            if !packet.is_empty() && packet.len() + row.len() >= room.min(PACKET_BYTES) {
                session.queue(std::mem::take(&mut packet) + &tail).await?;
            }
            if row.len() >= PACKET_BYTES {
                // It is copied on its way, so nothing else is made meanwhile.
                row.insert_str(0, &head);
                session.queue(std::mem::take(&mut row) + &tail).await?;
                session.settle().await?;
                continue;
            }
            if packet.is_empty() || rows == self.max_rows || bytes >= STATEMENT_BYTES {
                packet.push_str(if packet.is_empty() {
                    &head
                } else {
                    &next_statement
                });
                (rows, bytes) = (0, 0);
            }
            packet.extend([if rows > 0 { "," } else { "" }, &row]);
            (rows, bytes) = (rows + 1, bytes + row.len());
        }
        if !packet.is_empty() {
            session.queue(packet + &tail).await?;
        }
        Ok(())
    }

    fn write_row(&self, change: &Change, room: usize, out: &mut String) -> Result<()> {
        let fields = self
            .slots
            .iter()
            .zip(&self.columns)
            .zip(change.row.fields());
        for (n, ((slot, column), field)) in fields.enumerate() {
            if column.is_some() {
                out.push(if out.is_empty() { '(' } else { ',' });
                slot.write(field, out)?;
            } else if field.is_some() && self.absent.contains(&n) {
                let cause = format!("the table has no column `{}`", printable(&slot.column.name));
                return Err(
                    Error::definite(cause).remedy("add the column again, and graphtap fills it")
                );
            }
        }
        out.push(')');
        if out.len() > room {
            let cause = format!(
                "it takes {} bytes, more than the server takes at once",
                out.len()
            );
            return Err(Error::definite(cause)
                .remedy("raise max_allowed_packet, or leave the value out with a transform"));
        }
        Ok(())
    }

    /// `_gs_gid` decides, since the other columns' comparisons need not be exact.
    fn delete(&self, changes: &[&Change]) -> String {
        let mut conditions = Vec::new();
        for &n in &self.key {
            let (Some(slot), Some(Some(column))) = (self.slots.get(n), self.columns.get(n)) else {
                continue;
            };
            let mut values = String::from("NULL");
            for change in changes {
                let mut value = String::from(",");
                // A key that does not fit is in no row.
                if slot.write(change.row.field(n), &mut value).is_ok() {
                    values.push_str(&value);
                }
            }
            conditions.push(format!("{column} IN ({values})"));
        }
        format!(
            "DELETE FROM {} WHERE {}",
            self.table,
            conditions.join(" AND ")
        )
    }
}
