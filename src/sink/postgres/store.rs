//! What the table protocol asks of Postgres, each part handed to the file that has its SQL.

use std::collections::{HashMap, HashSet};
use std::slice::from_ref;
use std::sync::Arc;

use async_trait::async_trait;

use super::bookkeeping::{self, PLACE};
use super::catalog::{self, Details, Table, Target, quoted_name, table_name};
use super::displaced::Displaced;
use super::guard::Guard;
use super::merge::{self, Merge};
use super::options::PostgresOptions;
use super::request::Request;
use super::rows::{RowSql, among, join, kept, options, staging_table};
use super::session::Session;
use super::views::Dependents;
use super::writer::Writer;
use super::{background, batch, ddl, hazards, hypertable, read_back, rewrites, staging, types};
use crate::database::ident;
use crate::model::{Block, Change, Error, FeedId, Result, Type, printable};
use crate::sink::inspect::{RowSummary, Rows, Scope};
use crate::sink::protocol::table::{
    Alteration, Bookkeeping, Commit, Fence, LoadPath, Loan, Overrides, Progress, ReadBack,
    Registration, RowSet, SqlType, Tables, place, place_of_all,
};
use crate::sink::{Context, Feed, Keep, unknown_columns, unused_overrides};

pub struct PostgresStore {
    session: Session,
    context: Context,
    claimed: bool,
    /// It works beside the writer, and has no part in the checkpoint.
    in_background: bool,
    /// What [`catalog::survey`] found, and those of graphtap's tables that were found since.
    found: HashSet<String>,
    guard: Guard,
    /// The schemas in which the last `check` found that tables may be created.
    creatable: HashSet<String>,
    /// The types that `schema_override` names, by name and by the type that is cast to it.
    resolved: HashMap<(String, Type), SqlType>,
    /// By feed, and by whether it writes to the staging table.
    writers: HashMap<(FeedId, bool), Writer>,
    /// The loads that have ended in this transaction, and are merged together.
    merges: Vec<Merge>,
}

impl PostgresStore {
    pub async fn open(mut session: Session, context: &Context, destination: &str) -> Result<Self> {
        let (database, found) = catalog::survey(&mut session).await?;
        context.reserve(database, destination)?;
        Ok(Self::new(session, context, found))
    }

    fn new(session: Session, context: &Context, found: HashSet<String>) -> Self {
        Self {
            session,
            context: context.clone(),
            claimed: false,
            in_background: false,
            found,
            guard: Guard::default(),
            creatable: HashSet::new(),
            resolved: HashMap::new(),
            writers: HashMap::new(),
            merges: Vec::new(),
        }
    }

    fn at(&mut self, feed: &Feed) -> &mut Session {
        self.session.at(place(feed))
    }

    /// Whether this table of graphtap's own exists.
    async fn has_table(&mut self, name: &str) -> Result<bool> {
        Ok(self.found.contains(name)
            || catalog::exists(&mut self.session, "graphtap", name).await?)
    }

    /// Returns those of graphtap's own tables that exist, and what is wrong with them.
    async fn examine_database(&mut self) -> Result<(Vec<Table>, Vec<Error>)> {
        let (mut tables, mut problems) = (Vec::new(), Vec::new());
        for (name, table) in bookkeeping::describe(self.session.at(PLACE)).await? {
            self.found.insert(name.into());
            let found = hazards::of_table(&table).into_iter();
            problems.extend(found.map(|p| p.at(format_args!("table `graphtap.{name}`"))));
            tables.push(table);
        }
        Ok((tables, problems))
    }

    /// Fails if the feed may not have the table that it names.
    fn check_target(&self, feed: &Feed) -> Result<()> {
        ddl::check_names(feed)?;
        ddl::check_schema(feed, self.found.contains("deployment_schemas"))?;
        hypertable::check_key(feed)
    }

    async fn apply_merges(&mut self) -> Result<()> {
        merge::apply(&mut self.session, std::mem::take(&mut self.merges)).await
    }
}

#[async_trait]
impl Bookkeeping for PostgresStore {
    async fn checkpoint(&mut self) -> Result<Option<String>> {
        self.session.at(PLACE);
        match self.has_table("checkpoints").await? {
            true => bookkeeping::checkpoint(&mut self.session, &self.context.pipeline).await,
            false => Ok(None),
        }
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
        if !self.in_background {
            bookkeeping::save(session, &self.context.pipeline, &commit).await?;
        }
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
        let request = bookkeeping::registrations_request("feed", from_ref(&feed.0));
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

    /// Each new table takes about five of the server's locks, of which it has 6,400 by default.
    const FEEDS_AT_ONCE: usize = 100;

    async fn check(&mut self, feeds: &[Arc<Feed>]) -> Result<Vec<Error>> {
        let mut problems = unknown_columns(
            feeds,
            "conditional_upsert_column",
            |options: &PostgresOptions| Vec::from_iter(&options.conditional_upsert_column),
        );
        problems.extend(unused_overrides(feeds, |options: &PostgresOptions| {
            &options.schema_override
        }));
        self.creatable.clear();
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
        self.describe_all(&[feed]).await?.pop().unwrap_or(Ok(None))
    }

    async fn describe_all(&mut self, feeds: &[&Feed]) -> Result<Vec<Result<Option<Table>>>> {
        let (mut checked, mut names) = (Vec::new(), Vec::new());
        for feed in feeds {
            let (options, result) = (options(feed)?, self.check_target(feed));
            names.extend(
                result
                    .is_ok()
                    .then_some([&*options.schema, &*options.table]),
            );
            checked.push(result);
        }
        self.session.at(place_of_all(feeds));
        let has_feeds = self.has_table("feeds").await?;
        let session = &mut self.session;
        let quoted = Vec::from_iter(
            names
                .iter()
                .map(|[schema, table]| quoted_name(schema, table)),
        );
        let request = has_feeds.then(|| bookkeeping::registrations_request("target", &quoted));
        let (mut tables, reply) = catalog::describe(session, &names, request).await?;
        if has_feeds {
            let all = bookkeeping::registrations(session, &reply)?;
            for table in tables.iter_mut().flatten().flatten() {
                let own = all.iter().filter(|feed| feed.table == table.name);
                table.registrations = own.cloned().collect();
            }
        }
        let mut tables = tables.into_iter();
        let table = |checked: Result<()>| checked.and_then(|()| tables.next().unwrap_or(Ok(None)));
        Ok(checked.into_iter().map(table).collect())
    }

    async fn may_create(&mut self, feed: &Feed) -> Result<()> {
        let (overrides, schema) = (self.overrides(feed).await?, &options(feed)?.schema);
        ddl::conversion(self.at(feed), feed, &overrides).await?;
        if !self.creatable.contains(schema) {
            ddl::check_may_create(self.at(feed), schema).await?;
            self.creatable.insert(schema.clone());
        }
        Ok(())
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

    async fn have_any_rows(&mut self, targets: &[&Target]) -> Result<Vec<bool>> {
        let feeds = Vec::from_iter(targets.iter().map(|target| &*target.feed));
        let first_row = |target: &&Target| {
            Request::once(format!("select from {} limit 1", target.table.name), [])
        };
        let session = self.session.at(place_of_all(&feeds));
        let replies = session
            .read_each(targets.iter().map(first_row).collect())
            .await?;
        Ok(replies.iter().map(|rows| !rows.is_empty()).collect())
    }

    async fn moved_intact(&mut self, target: &Target, part: u64) -> Result<bool> {
        self.at(&target.feed)
            .exists(&rewrites::moved_intact(target, part)?)
            .await
    }

    async fn altered_unwatched(&mut self, target: &Target) -> Result<bool> {
        self.at(&target.feed)
            .exists(&rewrites::altered(target)?)
            .await
    }

    async fn create(&mut self, tables: &[(&Feed, &Overrides)]) -> Result<()> {
        ddl::create(&mut self.session, tables).await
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

    async fn open_staging(&mut self, feeds: &[&Feed], create: bool) -> Result<Vec<Option<u64>>> {
        let session = self.session.at(place_of_all(feeds));
        staging::open(session, &mut self.guard, feeds, create).await
    }

    async fn key_staging(&mut self, feed: &Feed) -> Result<()> {
        staging::add_key(self.at(feed), feed).await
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

    async fn split(&mut self, fence: Fence, loans: &[Loan]) -> Result<Option<Self>> {
        let (session, pipeline) = (self.session.at(PLACE), &self.context.pipeline);
        let Some(session) = background::open(session, pipeline, fence, loans).await? else {
            return Ok(None);
        };
        let mut other = Self {
            in_background: true,
            ..Self::new(session, &self.context, self.found.clone())
        };
        for loan in loans {
            self.guard
                .pass_to(&mut other.guard, &loan.table, loan.alters);
            self.guard
                .pass_to(&mut other.guard, &staging_table(&loan.feed), true);
        }
        Ok(Some(other))
    }

    fn rejoin(&mut self, other: Self) {
        self.guard.take_from(other.guard);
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
