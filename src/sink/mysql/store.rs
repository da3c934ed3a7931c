//! What the table protocol asks of MySQL, each part handed to the file that has its SQL.
//!
//! DDL commits the open transaction. So the merges of a load wait until its last `ALTER` is done, and
//! its staging tables are dropped after the commit.

use std::sync::Arc;

use async_trait::async_trait;

use super::bookkeeping::{self, TABLES};
use super::catalog::{self, Details, Table, Target};
use super::guard::Guard;
use super::options::MySqlOptions;
use super::read_back::Reader;
use super::session::{SCAN_TIMEOUT, Session, lock_name};
use super::sql::{Name, among, ident, kept, literal, staging_table};
use super::types::Slot;
use super::writer::Writer;
use super::{ddl, hazards, merge};
use crate::model::{Change, Error, FeedId, GID_COLUMN, Result};
use crate::sink::inspect::{RowSummary, Rows, Scope};
use crate::sink::protocol::table::{
    Alteration, Bookkeeping, Commit, Fence, LoadPath, Overrides, Progress, ReadBack, Registration,
    RowSet, Tables, place,
};
use crate::sink::{Context, Feed, Keep, unused_overrides};

pub struct MySqlStore {
    session: Session,
    context: Context,
    guard: Guard,
    /// The place of the last write, whose error may be yet to come.
    writing: String,
    /// Statements for the next `flush`, each with its feed.
    held: Vec<(Arc<Feed>, String)>,
    /// The feeds whose staging tables go once the transaction commits.
    merged: Vec<FeedId>,
}

fn at(feed: &Feed) -> impl Fn(Error) -> Error {
    move |error| error.at(place(feed))
}

impl MySqlStore {
    pub fn new(session: Session, context: &Context) -> Self {
        Self {
            session,
            context: context.clone(),
            guard: Guard::default(),
            writing: String::new(),
            held: Vec::new(),
            merged: Vec::new(),
        }
    }

    fn own_table(&self, table: String) -> Name {
        let schema = self.session.database.clone();
        Name { schema, table }
    }

    fn hold(&mut self, target: &Target, statements: impl IntoIterator<Item = String>) {
        self.held
            .extend(statements.into_iter().map(|sql| (target.feed.clone(), sql)));
    }

    async fn settle(&mut self) -> Result<()> {
        let settled = self.session.settle().await;
        settled.map_err(|error| error.at(&self.writing))
    }

    async fn send(&mut self, feed: &Feed, writer: &Writer<'_>, changes: &[Change]) -> Result<()> {
        let place = place(feed);
        if place != self.writing {
            self.settle().await?;
            self.writing = place;
        }
        writer
            .write(&mut self.session, changes)
            .await
            .map_err(at(feed))
    }

    async fn may_write(&mut self, table: &str) -> Result<()> {
        let upsert = format!(
            "INSERT INTO {table} ({GID_COLUMN}) VALUES ('') ON DUPLICATE KEY UPDATE {GID_COLUMN} = ''"
        );
        self.session.may(&upsert).await?;
        self.session
            .may(&format!("DELETE FROM {table} WHERE {GID_COLUMN} = ''"))
            .await
    }
}

#[async_trait]
impl Bookkeeping for MySqlStore {
    async fn checkpoint(&mut self) -> Result<Option<String>> {
        bookkeeping::checkpoint(&mut self.session, &self.context.pipeline).await
    }

    async fn claim(&mut self) -> Result<Fence> {
        bookkeeping::claim(&mut self.session, &self.context.pipeline).await
    }

    async fn commit(&mut self, commit: Commit<'_>) -> Result<()> {
        self.guard.check(&mut self.session, false).await?;
        bookkeeping::save(&mut self.session, &self.context.pipeline, &commit).await?;
        self.session.commit().await?;
        for feed in std::mem::take(&mut self.merged) {
            self.drop_staging(&feed).await?;
        }
        Ok(())
    }

    async fn rollback(&mut self) -> Result<()> {
        self.held.clear();
        self.merged.clear();
        self.session.rollback().await
    }

    async fn probe(&mut self, fence: Fence) -> Result<Vec<Progress>> {
        self.guard.check(&mut self.session, true).await?;
        bookkeeping::probe(&mut self.session, &self.context.pipeline, fence).await
    }

    async fn registration(&mut self, feed: &FeedId) -> Result<Option<Registration>> {
        let Some(own) = bookkeeping::registrations(&mut self.session, "feed", &feed.0)
            .await?
            .pop()
        else {
            return Ok(None);
        };
        let quoted = "CONCAT('`', REPLACE(table_schema, '`', '``'), '`.`', REPLACE(table_name, '`', '``'), '`')";
        let exists = format!(
            "SELECT 1 FROM information_schema.tables WHERE CAST({quoted} AS BINARY) = {}",
            literal(&own.table)
        );
        Ok(self.session.rows(&exists).await?.first().map(|_| own))
    }

    async fn register(&mut self, registration: &Registration) -> Result<()> {
        bookkeeping::register(&mut self.session, registration).await
    }

    async fn unregister(&mut self, feed: &FeedId) -> Result<()> {
        bookkeeping::unregister(&mut self.session, "feed", &feed.0).await
    }

    async fn interrupt_others(&mut self, table: &str) -> Result<()> {
        bookkeeping::interrupt_others(&mut self.session, &self.context.pipeline, table).await
    }
}

#[async_trait]
impl Tables for MySqlStore {
    type Details = Details;

    async fn check(&mut self, feeds: &[Arc<Feed>]) -> Result<Vec<Error>> {
        let unused = unused_overrides(feeds, |options: &MySqlOptions| &options.schema_override);
        let mut problems = Vec::from_iter(unused);
        // This fails without PROCESS, where MariaDB's list of tables would only be empty.
        let shows = ["SHOW ENGINE INNODB MUTEX", "SHOW GRANTS"];
        let [_, grants] = self.session.results(shows).await?;
        self.session
            .may("CREATE TABLE graphtap_load_0 (c0 int)")
            .await?;
        self.session
            .may("DROP TABLE IF EXISTS graphtap_load_0")
            .await?;
        let grants = grants.concat();
        let names = feeds.iter().filter_map(|feed| Name::of(feed).ok());
        let mut blind = names.filter_map(|name| hazards::hidden_triggers(&grants, &name));
        problems.extend(blind.next());
        let own = TABLES.map(|(name, _)| self.own_table(name.into()));
        for table in catalog::describe(&mut self.session, &own).await? {
            let (name, found) = (
                &table.details.name.table,
                hazards::of_table(&table).into_iter(),
            );
            problems.extend(found.map(|problem| problem.at(format_args!("table `{name}`"))));
        }
        Ok(problems)
    }

    async fn overrides(&mut self, feed: &Feed) -> Result<Overrides> {
        let slots = Slot::all(feed).map_err(at(feed))?.into_iter();
        let overridden = slots.filter(|slot| slot.is_overridden);
        Ok(overridden.map(|slot| (slot.column.name, slot.ty)).collect())
    }

    async fn lock(&mut self, feed: &Feed) -> Result<()> {
        let name = lock_name(&["table", &Name::of(feed)?.quoted()]);
        self.session.lock(name).await.map_err(at(feed))
    }

    async fn describe(&mut self, feed: &Feed) -> Result<Option<Table>> {
        ddl::check_names(feed).map_err(at(feed))?;
        let found = catalog::describe(&mut self.session, &[Name::of(feed)?]).await;
        let Some(mut table) = found.map_err(at(feed))?.pop() else {
            return Ok(None);
        };
        table.registrations =
            bookkeeping::registrations(&mut self.session, "target", &table.name).await?;
        // The table's comment says so, since a crash can come between CREATE and the registration.
        for registration in &mut table.registrations {
            registration.created_table = table.details.is_marked();
        }
        Ok(Some(table))
    }

    async fn may_create(&mut self, feed: &Feed) -> Result<()> {
        let create = ddl::create(&self.session, feed)?;
        self.session.may(&create).await.map_err(at(feed))
    }

    async fn hazards(&mut self, target: &Target) -> Result<Vec<Error>> {
        let mut problems = hazards::of_target(target, self.session.exact_collation());
        problems.extend(self.may_write(&target.table.name).await.err());
        Ok(problems)
    }

    fn watch(&mut self, table: &Table) -> Result<()> {
        self.guard.watch(&table.details)
    }

    async fn has_rows(&mut self, target: &Target, rows: RowSet<'_>) -> Result<bool> {
        let sql = format!(
            "SELECT 1 FROM {} t WHERE {} LIMIT 1",
            target.table.name,
            among(rows)
        );
        let mut any = false;
        let take = |_| {
            any = true;
            Ok(())
        };
        self.session
            .for_each(&sql, SCAN_TIMEOUT, take)
            .await
            .map_err(at(&target.feed))?;
        Ok(any)
    }

    async fn create(&mut self, tables: &[(&Feed, &Overrides)]) -> Result<()> {
        for (feed, _) in tables {
            let (name, session) = (Name::of(feed)?, &mut self.session);
            let created = async {
                bookkeeping::unregister(session, "target", &name.quoted()).await?;
                let database = format!("CREATE DATABASE IF NOT EXISTS {}", ident(&name.schema));
                let table = ddl::create(session, feed)?;
                session.define(&format!("{database}; {table}")).await
            };
            created.await.map_err(at(feed))?;
        }
        Ok(())
    }

    async fn alter(&mut self, target: &Target, what: Alteration<'_>) -> Result<()> {
        let (table, feed) = (&target.table, &*target.feed);
        if !matches!(what, Alteration::Columns) {
            let remedy = format!("make `{GID_COLUMN}` its primary key again");
            return Err(at(feed)(
                Error::definite("it has lost its key").remedy(remedy),
            ));
        }
        self.guard.note_write(&table.details.name);
        self.guard.check(&mut self.session, false).await?;
        self.session
            .define(&ddl::alter_columns(target)?)
            .await
            .map_err(at(feed))?;
        self.guard.forget(&table.details.name);
        Ok(())
    }

    async fn open_staging(&mut self, feeds: &[&Feed], create: bool) -> Result<Vec<Option<u64>>> {
        let mut files = Vec::new();
        for feed in feeds {
            if create {
                let sql = ddl::create_staging(&self.session, feed)?;
                self.session.define(&sql).await.map_err(at(feed))?;
            }
            let name = self.own_table(staging_table(&feed.id));
            let table = catalog::describe(&mut self.session, &[name]).await?.pop();
            table.iter().try_for_each(|table| self.watch(table))?;
            files.push(table.and_then(|table| table.details.ids.first().copied()));
        }
        Ok(files)
    }

    /// It has had its key from the start, and the copy is in order of vid.
    async fn key_staging(&mut self, _feed: &Feed) -> Result<()> {
        Ok(())
    }

    async fn drop_staging(&mut self, feed: &FeedId) -> Result<()> {
        self.flush().await?;
        self.merged.retain(|merged| merged != feed);
        let name = self.own_table(staging_table(feed));
        self.guard.forget(&name);
        // A DROP would commit a part of the block.
        if self.session.holds_block {
            self.merged.push(feed.clone());
            return Ok(());
        }
        // Looks first, since even a DROP of nothing would commit.
        let (facts, _) = catalog::look(&mut self.session, &[&name], &[]).await?;
        if facts.iter().any(|facts| !facts.is_empty()) {
            self.session
                .define(&format!("DROP TABLE {}", name.quoted()))
                .await?;
        }
        Ok(())
    }

    async fn copy(&mut self, feed: &Feed, path: LoadPath, changes: &[Change]) -> Result<()> {
        let staged = path == LoadPath::Staged;
        if !staged {
            self.guard.note_write(&Name::of(feed)?);
        }
        self.send(feed, &Writer::new(feed, staged)?, changes).await
    }

    async fn write(
        &mut self,
        target: &Arc<Target>,
        staged: bool,
        changes: &[Change],
    ) -> Result<()> {
        if staged {
            return self.copy(&target.feed, LoadPath::Staged, changes).await;
        }
        if !self.held.is_empty() {
            self.flush().await?;
        }
        self.guard.note_write(&target.table.details.name);
        self.session.holds_block = true;
        self.send(&target.feed, &Writer::for_table(target)?, changes)
            .await
    }

    async fn delete(&mut self, table: &str, rows: RowSet<'_>) -> Result<()> {
        let sql = format!("DELETE t FROM {table} t WHERE {}", among(rows));
        self.session.change(&sql, SCAN_TIMEOUT).await.map(drop)
    }

    async fn evict(&mut self, target: &Target, gone: &FeedId) -> Result<()> {
        let (table, rows) = (&target.table.name, among(RowSet::WrittenBy(gone)));
        self.hold(target, [format!("DELETE t FROM {table} t WHERE {rows}")]);
        Ok(())
    }

    async fn clear(&mut self, target: &Target, keep: Keep) -> Result<()> {
        let (table, own, kept) = (
            &target.table.name,
            among(target.own_rows()),
            kept(&target.feed, keep),
        );
        self.hold(
            target,
            [format!(
                "DELETE t FROM {table} t WHERE {own} AND NOT {kept}"
            )],
        );
        Ok(())
    }

    async fn merge(&mut self, target: &Target, keep: Keep, dropped: &[String]) -> Result<()> {
        let adopting = self.context.adopting(&target.feed.target);
        self.hold(target, merge::statements(target, keep, dropped, &adopting)?);
        self.merged.push(target.feed.id.clone());
        // Another table's ALTER could commit the record that the adoption is done.
        match target.registered()?.adopting {
            true => self.flush().await,
            false => Ok(()),
        }
    }

    async fn flush(&mut self) -> Result<()> {
        self.settle().await?;
        for (feed, sql) in std::mem::take(&mut self.held) {
            self.guard.note_write(&Name::of(&feed)?);
            self.session
                .change(&sql, SCAN_TIMEOUT)
                .await
                .map_err(at(&feed))?;
        }
        Ok(())
    }
}

#[async_trait]
impl ReadBack for MySqlStore {
    /// A table that is rebuilt after this makes the read fail, with an error that passes.
    async fn snapshot(&mut self, _feed: &Feed, _table_exists: bool) -> Result<()> {
        self.session.begin_snapshot();
        Ok(())
    }

    async fn stored(&mut self, target: &Target, scope: &Scope) -> Result<Rows> {
        let reader = Reader::new(target)?;
        reader
            .stored(&mut self.session, scope)
            .await
            .map_err(at(&target.feed))
    }

    async fn expected(
        &mut self,
        target: &Target,
        scope: &Scope,
        changes: &[Change],
    ) -> Result<Vec<RowSummary>> {
        let reader = Reader::new(target)?;
        changes
            .iter()
            .map(|change| reader.expected(scope, change))
            .collect()
    }

    async fn foreign(&mut self, target: &Target, scope: &Scope) -> Result<Rows> {
        let reader = Reader::new(target)?;
        reader
            .foreign(&mut self.session, scope)
            .await
            .map_err(at(&target.feed))
    }

    async fn adoption_keys(&mut self, target: &Target, changes: &[Change]) -> Result<Vec<Vec<u8>>> {
        let reader = Reader::new(target)?;
        changes
            .iter()
            .map(|change| reader.adoption_key(change))
            .collect()
    }
}
