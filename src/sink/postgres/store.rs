//! What the table protocol asks of Postgres, each part handed to the file that has its SQL.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use async_trait::async_trait;

use super::bookkeeping::{self, PLACE, TABLES};
use super::catalog::{self, Details, Table, Target, quoted_name};
use super::displaced::Displaced;
use super::errors::read_only;
use super::guard::{Guard, Part};
use super::merge::{self, Merge};
use super::options::PostgresOptions;
use super::request::{Param, Request};
use super::rows::{RowSql, among, join, kept, numbered_columns, options, staging_table};
use super::session::Session;
use super::views::Dependents;
use super::writer::Writer;
use super::{batch, ddl, hazards, hypertable, read_back, types};
use crate::database::{ident, literal};
use crate::model::{Block, Change, Error, FeedId, Result, Type, printable};
use crate::sink::inspect::{RowSummary, Rows, Scope};
use crate::sink::protocol::table::{
    Alteration, Bookkeeping, Commit, Fence, LoadPath, Overrides, Progress, ReadBack, Registration,
    RowSet, SqlType, Tables, place,
};
use crate::sink::{Context, Feed, Keep, unknown_columns, unused_overrides};

pub struct PostgresStore {
    session: Session,
    context: Context,
    claimed: bool,
    /// Whether `graphtap.feeds` has been found to exist.
    has_feeds: bool,
    guard: Guard,
    /// The tables that have been found to belong to no one else.
    permitted: HashSet<String>,
    /// The types that `schema_override` names, by name and by the type that is cast to it.
    resolved: HashMap<(String, Type), SqlType>,
    /// By feed, and by whether it writes to the staging table.
    writers: HashMap<(FeedId, bool), Writer>,
    /// The loads that have ended in this transaction, and are merged together.
    merges: Vec<Merge>,
}

impl PostgresStore {
    pub fn new(session: Session, context: &Context) -> Self {
        Self {
            session,
            context: context.clone(),
            claimed: false,
            has_feeds: false,
            guard: Guard::default(),
            permitted: HashSet::new(),
            resolved: HashMap::new(),
            writers: HashMap::new(),
            merges: Vec::new(),
        }
    }

    fn at(&mut self, feed: &Feed) -> &mut Session {
        self.session.at(place(feed))
    }

    /// Fails while the database takes no writes. Returns those of graphtap's own tables that exist,
    /// and what is wrong with them.
    async fn examine_database(&mut self) -> Result<(Vec<Table>, Vec<Error>)> {
        let session = self.session.at(PLACE);
        if (session.exists("select where current_setting('transaction_read_only')::bool")).await? {
            return Err(read_only());
        }
        let (mut tables, mut problems) = (Vec::new(), Vec::new());
        for (name, ..) in TABLES {
            let table = catalog::describe(session, "graphtap", name).await?;
            let found = table.iter().flat_map(hazards::of_table);
            problems.extend(found.map(|p| p.at(format_args!("table `graphtap.{name}`"))));
            tables.extend(table);
        }
        Ok((tables, problems))
    }

    async fn apply_merges(&mut self) -> Result<()> {
        merge::apply(&mut self.session, std::mem::take(&mut self.merges)).await
    }
}

/// The pipeline's last transaction that saw the table as it was.
fn watched_until(target: &Target) -> Result<String> {
    Ok(match &target.registered()?.unwatched_since {
        Some(xid) => format!("{}::xid", literal(xid)),
        None => format!(
            "(select xmin from graphtap.checkpoints where pipeline = {})",
            literal(&target.pipeline)
        ),
    })
}

fn table_name(feed: &Feed) -> Result<String> {
    options(feed).map(|options| quoted_name(&options.schema, &options.table))
}

#[async_trait]
impl Bookkeeping for PostgresStore {
    async fn checkpoint(&mut self) -> Result<Option<String>> {
        bookkeeping::checkpoint(self.session.at(PLACE), &self.context.pipeline).await
    }

    async fn claim(&mut self) -> Result<Fence> {
        let fence = bookkeeping::claim(self.session.at(PLACE), &self.context.pipeline).await?;
        let (tables, problems) = self.examine_database().await?;
        Error::all(problems)?;
        tables.iter().try_for_each(|table| self.watch(table))?;
        self.claimed = true;
        Ok(fence)
    }

    async fn commit(&mut self, commit: Commit<'_>) -> Result<()> {
        let session = self.session.at("the commit");
        session.queue(self.guard.check(false)).await?;
        bookkeeping::save(session, &self.context.pipeline, &commit).await?;
        session.commit(commit.durable).await?;
        self.guard.end_transaction(true);
        Ok(())
    }

    async fn rollback(&mut self) -> Result<()> {
        self.guard.end_transaction(false);
        self.merges.clear();
        self.writers.clear();
        self.session.rollback().await
    }

    async fn probe(&mut self, fence: Fence) -> Result<Vec<Progress>> {
        let check = self.guard.check(true);
        bookkeeping::probe(self.session.at(PLACE), &self.context.pipeline, fence, check).await
    }

    async fn registration(&mut self, feed: &FeedId) -> Result<Option<Registration>> {
        let request = bookkeeping::registrations_request("feed", &feed.0);
        let reply = self.session.at(PLACE).read([request]).await?;
        Ok(bookkeeping::registrations(&self.session, &reply)?.pop())
    }

    async fn register(&mut self, registration: &Registration) -> Result<()> {
        bookkeeping::register(self.session.at(PLACE), registration.clone()).await
    }

    async fn unregister(&mut self, feed: &FeedId) -> Result<()> {
        bookkeeping::unregister(self.session.at(PLACE), feed).await
    }

    async fn interrupt_others(&mut self, table: &str) -> Result<()> {
        bookkeeping::interrupt_others(self.session.at(PLACE), &self.context.pipeline, table).await
    }
}

#[async_trait]
impl Tables for PostgresStore {
    type Details = Details;

    async fn check(&mut self, feeds: &[Arc<Feed>]) -> Result<Vec<Error>> {
        let mut problems = unknown_columns(
            feeds,
            "conditional_upsert_column",
            |options: &PostgresOptions| Vec::from_iter(&options.conditional_upsert_column),
        );
        problems.extend(unused_overrides(feeds, |options: &PostgresOptions| {
            &options.schema_override
        }));
        ddl::check_may_create(self.session.at(PLACE), "graphtap").await?;
        if !self.claimed {
            problems.extend(self.examine_database().await?.1);
        }
        Ok(problems)
    }

    async fn overrides(&mut self, feed: &Feed) -> Result<Overrides> {
        let mut overrides = Overrides::new();
        for column in &feed.shape.columns {
            let Some(name) = options(feed)?.type_of(column) else {
                continue;
            };
            let key = (name.to_owned(), column.ty);
            let ty = match self.resolved.get(&key).cloned() {
                Some(ty) => ty,
                None => {
                    (types::resolve(self.at(feed), column.ty, name).await).map_err(|error| {
                        let option = format!("`schema_override` of `{}`", printable(&column.name));
                        error.at(option).at(place(feed))
                    })?
                }
            };
            self.resolved.insert(key, ty.clone());
            overrides.insert(column.name.clone(), ty);
        }
        Ok(overrides)
    }

    async fn lock(&mut self, feed: &Feed) -> Result<()> {
        self.at(feed).lock(&table_name(feed)?).await
    }

    async fn describe(&mut self, feed: &Feed) -> Result<Option<Table>> {
        let options = options(feed)?;
        let session = self.session.at(place(feed));
        ddl::check_names(feed)?;
        if !self.permitted.contains(&feed.target) {
            ddl::check_schema(session, feed).await?;
            self.permitted.insert(feed.target.clone());
        }
        hypertable::check_key(feed)?;
        self.has_feeds = self.has_feeds || bookkeeping::has_table(session, "feeds").await?;
        let (schema, table) = (&options.schema, &options.table);
        let mut requests = catalog::requests(schema, table);
        if self.has_feeds {
            requests.insert(
                0,
                bookkeeping::registrations_request("target", &table_name(feed)?),
            );
        }
        let mut replies = session.read_each(requests).await?;
        let reply = replies.pop().unwrap_or_default();
        let mut found = catalog::described(session, schema, table, &reply).await?;
        if let Some((table, reply)) = found
            .as_mut()
            .zip(replies.first().filter(|_| self.has_feeds))
        {
            table.registrations = bookkeeping::registrations(session, reply)?;
        }
        Ok(found)
    }

    async fn may_create(&mut self, feed: &Feed) -> Result<()> {
        let overrides = self.overrides(feed).await?;
        ddl::conversion(self.at(feed), feed, &overrides).await?;
        ddl::check_may_create(self.at(feed), &options(feed)?.schema).await
    }

    async fn hazards(&mut self, target: &Target) -> Result<Vec<Error>> {
        let (session, mut problems) = (self.at(&target.feed), hazards::of_target(target));
        let dependents = Dependents::find(session, target).await?;
        problems.extend(dependents.problems(session, target).await?);
        Ok(problems)
    }

    fn watch(&mut self, table: &Table) -> Result<()> {
        self.guard.watch(&table.name, &table.details.parts)
    }

    async fn has_rows(&mut self, target: &Target, rows: RowSet<'_>) -> Result<bool> {
        let sql = format!("select from {} t where {}", target.table.name, among(rows));
        self.at(&target.feed).exists(&sql).await
    }

    /// `VACUUM FULL`, `CLUSTER` and `SET TABLESPACE` keep each row's `xmin`. Rows that were
    /// rewritten, or put back after a truncate, are all newer than the new file and than the last
    /// commit that saw the old one.
    async fn moved_intact(&mut self, target: &Target, part: u64) -> Result<bool> {
        let watched_until = watched_until(target)?;
        let sql = format!(
            "select from {} where tableoid = {part} and age(xmin) >= age({watched_until})
             and age(xmin) > (select age(xmin) from pg_class where oid = {part})",
            target.table.name
        );
        self.at(&target.feed).exists(&sql).await
    }

    /// A truncate leaves no sign but a new row in `pg_class`, as a grant does too.
    async fn altered_unwatched(&mut self, target: &Target) -> Result<bool> {
        let (table, oid, since) = (&target.table.name, target.table.id, watched_until(target)?);
        let columns = join(
            target.stored().map(|(.., column)| column.id.to_string()),
            ",",
        );
        let sql = format!(
            "select from pg_attribute
              where attrelid = {oid} and attnum = any ('{{{columns}}}') and age(xmin) < age({since})
             union all select from pg_class
              where oid = {oid} and age(xmin) < age({since}) and not exists (table {table})"
        );
        self.at(&target.feed).exists(&sql).await
    }

    async fn create(&mut self, feed: &Feed, overrides: &Overrides) -> Result<()> {
        ddl::create(self.at(feed), feed, overrides).await
    }

    async fn alter(&mut self, target: &Target, what: Alteration<'_>) -> Result<()> {
        // A foreign key is made again when its column is retyped, which shows at both of its ends.
        let foreign_keys = target.table.details.foreign_keys.iter();
        let linked: Vec<_> = foreign_keys
            .map(|k| quoted_name(&k.other_schema, &k.other_table))
            .collect();
        let tables = linked.iter().chain([&target.table.name]);
        let tables: Vec<_> = tables.map(String::as_str).collect();
        let session = self.session.at(place(&target.feed));
        self.guard.lock(session, &tables).await?;
        ddl::alter(session, target, what).await?;
        self.guard.renew(session, &tables).await
    }

    async fn open_staging(&mut self, feed: &Feed, create: bool) -> Result<Option<u64>> {
        let (name, session) = (staging_table(&feed.id), self.at(feed));
        if create {
            let columns = numbered_columns(feed);
            let sql = format!("create table {name} ({columns} collate \"C\", vid bigint)");
            session.run(sql).await?;
            session.revoke_defaults(&name, "").await?;
        }
        let sql = "select json_build_object('oid', oid::int8, 'name', $1, 'file', relfilenode::int8)::text
                   from pg_class where oid = to_regclass($1)";
        let part: Option<Part> = session
            .json([Request::reused(sql, [Param::text(&name)])])
            .await?;
        let file = part.as_ref().and_then(|part| part.file);
        self.guard.set(&name, part.map(|part| vec![part]));
        Ok(file.map(u64::from))
    }

    async fn key_staging(&mut self, feed: &Feed) -> Result<()> {
        let (name, session) = (staging_table(&feed.id), self.at(feed));
        let keyed = format!(
            "select from pg_index where indrelid = {}::regclass",
            literal(&name)
        );
        match session.exists(&keyed).await? {
            true => Ok(()),
            false => {
                ddl::add_key(
                    session,
                    feed,
                    &name,
                    &format!("c{}", feed.shape.gid()),
                    "vid",
                )
                .await
            }
        }
    }

    async fn drop_staging(&mut self, feed: &FeedId) -> Result<()> {
        self.apply_merges().await?;
        let name = staging_table(feed);
        self.guard.set(&name, None);
        let request = Request::once(format!("drop table if exists {name}"), []);
        self.session.at(PLACE).change(request).await
    }

    async fn copy(&mut self, feed: &Feed, path: LoadPath, changes: &[Change]) -> Result<()> {
        let staged = path == LoadPath::Staged;
        let table = if staged {
            staging_table(&feed.id)
        } else {
            let (table, columns) = (table_name(feed)?, feed.shape.columns.iter());
            self.guard.note_write(&table);
            format!("{table} ({})", join(columns.map(|c| ident(&c.name)), ", "))
        };
        let sql = format!("copy {table} from stdin (format binary)");
        for run in batch::split(changes, usize::MAX) {
            let tuples = batch::copy_tuples(&feed.shape, &run, staged);
            self.at(feed).copy(&sql, tuples).await?;
        }
        Ok(())
    }

    async fn write(
        &mut self,
        target: &Arc<Target>,
        staged: bool,
        changes: &[Change],
    ) -> Result<()> {
        self.apply_merges().await?;
        let slot = (target.feed.id.clone(), staged);
        let mut writer = match self.writers.remove(&slot) {
            Some(writer) if Arc::ptr_eq(&writer.target, target) => writer,
            outdated => {
                let held = outdated.map(|mut writer| writer.take_held()).transpose()?;
                if let Some(held) = held.flatten() {
                    self.merges.push(held);
                    self.flush().await?;
                }
                Writer::new(self.at(&target.feed), target, staged).await?
            }
        };
        if !staged {
            self.guard.note_write(&target.table.name);
        }
        writer.write(&mut self.session, changes).await?;
        self.writers.insert(slot, writer);
        Ok(())
    }

    async fn delete(&mut self, table: &str, rows: RowSet<'_>) -> Result<()> {
        self.guard.note_write(table);
        let sql = format!("delete from {table} t where {}", among(rows));
        self.session.at(printable(table)).run(sql).await
    }

    async fn evict(&mut self, target: &Target, gone: &FeedId) -> Result<()> {
        let (table, rows) = (&target.table.name, RowSet::WrittenBy(gone));
        if target.key_has_gid() {
            self.guard.note_write(table);
            self.merges.push(Merge::of_eviction(target, gone));
            return Ok(());
        }
        if target.key().is_some() {
            let sql = RowSql::for_table(target)?;
            let hand_over = Displaced::new(target, &sql)?.hand_over(&among(rows));
            self.at(&target.feed).run(hand_over).await?;
        }
        self.delete(table, rows).await
    }

    async fn clear(&mut self, target: &Target, keep: Keep) -> Result<()> {
        let (table, kept) = (&target.table.name, kept(&target.feed, keep));
        let foreign = among(target.foreign_rows());
        let sql = format!("delete from {table} t where not {foreign} and not {kept}");
        self.at(&target.feed).run(sql).await
    }

    async fn merge(&mut self, target: &Target, keep: Keep, dropped: &[String]) -> Result<()> {
        // The merge drops the staging table, so the commit could not check it. The lock keeps it
        // as it is until then.
        let staging = staging_table(&target.feed.id);
        let session = self.session.at(place(&target.feed));
        self.guard.lock(session, &[&staging]).await?;
        self.guard.set(&staging, None);
        self.guard.note_write(&target.table.name);
        let adopting = self.context.adopting(&target.feed.target);
        self.merges
            .push(Merge::of_load(target, keep, dropped, &adopting)?);
        Ok(())
    }

    async fn flush(&mut self) -> Result<()> {
        for writer in self.writers.values_mut() {
            self.merges.extend(writer.take_held()?);
        }
        self.apply_merges().await
    }
}

#[async_trait]
impl ReadBack for PostgresStore {
    async fn snapshot(&mut self, feed: &Feed, table_exists: bool) -> Result<()> {
        // A table that is rewritten after the snapshot was taken would look empty.
        let lock = format!("lock table {} in access share mode", table_name(feed)?);
        let first = if table_exists { &lock } else { "" };
        self.at(feed).begin_snapshot(first).await
    }

    async fn stored(&mut self, target: &Target, scope: &Scope) -> Result<Rows> {
        read_back::stored(self.at(&target.feed), target, scope).await
    }

    async fn expected(
        &mut self,
        target: &Target,
        scope: &Scope,
        changes: &[Change],
    ) -> Result<Vec<RowSummary>> {
        read_back::expected(self.at(&target.feed), target, scope, changes).await
    }

    async fn foreign(&mut self, target: &Target, scope: &Scope) -> Result<Rows> {
        read_back::foreign(self.at(&target.feed), target, scope).await
    }

    async fn adoption_keys(&mut self, target: &Target, changes: &[Change]) -> Result<Vec<Vec<u8>>> {
        read_back::adoption_keys(self.at(&target.feed), target, changes).await
    }

    async fn digests(
        &mut self,
        target: &Target,
        scope: &Scope,
        pruned: Block,
    ) -> Result<Option<Vec<String>>> {
        read_back::digests(self.at(&target.feed), target, scope, pruned).await
    }
}
