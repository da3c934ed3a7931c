//! The Postgres sink: one connection, and one transaction from commit to commit that holds the
//! rows, the checkpoint and the progress. So every change is applied exactly once.

mod fit;
mod inspect;
mod ledger;
mod load;
mod merge;
mod options;
mod session;
mod setup;
mod table;
mod types;
mod writer;

use std::collections::HashMap;
use std::sync::Arc;

use async_trait::async_trait;

use self::fit::Fit;
use self::ledger::{Feeder, Ledger, Route};
use self::session::Session;
use self::setup::place;
use self::table::Table;
use self::writer::{Mapping, Writer};
use super::inspect::Inspect;
use super::{Capabilities, Context, Feed, Flush, Keep, Load, Sink, Stage};
use super::{OptionsFormat, SecretKey, SinkType};
use crate::checkpoint::{Checkpoint, Incarnation};
use crate::config::Secret;
use crate::database::Database;
use crate::model::{Change, Error, FeedId, Result, printable};

pub static TYPE: SinkType = SinkType {
    name: "postgres",
    options: OptionsFormat::of::<options::PostgresOptions>(),
    secret: SecretKey::Required("The secret that holds the database's URL."),
    presets: &[options::PRESET],
    capabilities: |_| CAPABILITIES,
    connect: |destination, context| {
        Box::pin(async {
            Ok(
                Box::new(PostgresSink::connect(destination.required_secret()?, context).await?)
                    as _,
            )
        })
    },
};

const CAPABILITIES: Capabilities = Capabilities {
    atomic: true,
    state_only: true,
    stages: true,
    keeps_events: false,
    commit_every: None,
};

pub struct PostgresSink {
    context: Context,
    session: Session,
    ledger: Ledger,
    /// The OID of each prepared table, by its quoted name.
    tables: HashMap<String, u32>,
    /// The loads in progress.
    routes: HashMap<FeedId, Route>,
    /// By feed, and by whether it writes to the staging table.
    writers: HashMap<(FeedId, bool), Writer>,
    /// Deletes that wait for the commit, so that a load may first take over the rows in place.
    evictions: Vec<String>,
    /// The table that `verify` last read.
    inspected: Option<Table>,
}

impl PostgresSink {
    pub async fn connect(secret: &Secret, context: &Context) -> Result<Self> {
        Ok(Self {
            context: context.clone(),
            session: Session::open(&Database::parse(secret)?).await?,
            ledger: Ledger::new(&context.pipeline),
            tables: HashMap::new(),
            routes: HashMap::new(),
            writers: HashMap::new(),
            evictions: Vec::new(),
            inspected: None,
        })
    }

    fn set_route(&mut self, feed: &FeedId, route: Option<Route>) {
        match route {
            Some(route) => self.routes.insert(feed.clone(), route),
            None => self.routes.remove(feed),
        };
    }

    /// Drops the statements that were made for the table as it was.
    fn forget_writers(&mut self, feed: &Feed) {
        self.writers
            .retain(|_, writer| writer.target() != feed.target);
    }

    /// Ends a transaction that only set-up has opened. The next commit may be far off, and until
    /// then the transaction would hold its locks and stall the creation of replication slots.
    async fn end_setup(&mut self, was_in_transaction: bool) -> Result<()> {
        match was_in_transaction {
            true => Ok(()),
            false => self.session.commit(false).await,
        }
    }

    async fn apply(&mut self, feed: &Arc<Feed>, staged: bool, changes: &[Change]) -> Result<()> {
        let slot = (feed.id.clone(), staged);
        if let Some(writer) = self.writers.get(&slot).filter(|known| known.serves(feed)) {
            return writer.write(&mut self.session, changes).await;
        }
        let mapping = if staged {
            Mapping::for_staging(load::staging_table(&feed.id), feed)
        } else {
            let (table, _) = &Table::of_prepared(&mut self.session, feed).await?;
            let pipeline = &self.context.pipeline;
            Mapping::for_table(&Fit {
                table,
                feed,
                pipeline,
            })?
        };
        let writer = Writer::new(&mut self.session, feed, mapping).await?;
        writer.write(&mut self.session, changes).await?;
        self.writers.insert(slot, writer);
        Ok(())
    }

    async fn finish(&mut self, feed: &Feed, keep: Keep) -> Result<()> {
        let session = &mut self.session;
        let (table, mut feeder) = Table::of_prepared(session, feed).await?;
        if feeder.route == Some(Route::Staging) {
            session.lock(&table.name).await?;
            merge::merge(session, &self.context.pipeline, feed, keep).await?;
            load::discard(session, &feed.id, None).await?;
        }
        (feeder.loaded, feeder.adopting) = (true, false);
        (feeder.load, feeder.route) = (None, None);
        feeder.save(session).await
    }
}

/// Names the feed's table in an error, unless it is a queued statement's and names its own.
fn at(feed: &Feed) -> impl FnOnce(Error) -> Error {
    move |error| match error.message.starts_with("table `") {
        true => error,
        false => error.at(place(feed)),
    }
}

#[async_trait]
impl Sink for PostgresSink {
    async fn check(&mut self, feeds: &[Arc<Feed>]) -> Vec<Error> {
        setup::check(&mut self.session, &self.context, feeds).await
    }

    async fn checkpoint(&mut self) -> Result<Option<Checkpoint>> {
        self.ledger.read(&mut self.session).await
    }

    async fn claim(&mut self) -> Result<Option<Checkpoint>> {
        self.ledger.claim(&mut self.session).await
    }

    async fn prepare(&mut self, feed: &Arc<Feed>) -> Result<Incarnation> {
        let was_in_transaction = self.session.in_transaction();
        let prepared = setup::prepare(&mut self.session, &self.context, feed).await;
        let (table, feeder) = prepared.map_err(at(feed))?;
        self.end_setup(was_in_transaction).await?;
        self.forget_writers(feed);
        self.set_route(&feed.id, feeder.route);
        self.tables.insert(table.name, table.oid);
        Ok(Incarnation::of_rows(feeder.incarnation))
    }

    async fn begin_load(&mut self, feed: &Arc<Feed>, load: &Load, resume: bool) -> Result<bool> {
        let was_in_transaction = self.session.in_transaction();
        let pipeline = &self.context.pipeline;
        let begun = load::begin(&mut self.session, pipeline, feed, load, resume).await;
        let route = begun.map_err(at(feed))?;
        self.end_setup(was_in_transaction).await?;
        self.forget_writers(feed);
        if route.is_some() {
            self.set_route(&feed.id, route);
        }
        Ok(route.is_some())
    }

    async fn write(&mut self, feed: &Arc<Feed>, stage: Stage, changes: Vec<Change>) -> Result<()> {
        let written = match (stage, self.routes.get(&feed.id).copied()) {
            (Stage::Live, None | Some(Route::Staging)) | (Stage::Replay, Some(Route::Direct)) => {
                self.apply(feed, false, &changes).await
            }
            (Stage::Replay, Some(Route::Staging)) => self.apply(feed, true, &changes).await,
            (Stage::Copy, Some(route @ (Route::Staging | Route::Keyless))) => {
                let (sql, tuples) = load::copy(feed, route, &changes)?;
                self.session.copy(&place(feed).into(), &sql, tuples).await
            }
            // The table is new, and the load that fills it brings these changes too.
            (Stage::Live, Some(Route::Keyless | Route::Direct)) => Ok(()),
            (Stage::Copy | Stage::Replay, _) => Err(Error::transient("its load is out of step")),
        };
        written.map_err(at(feed))
    }

    async fn end_copy(&mut self, feed: &Arc<Feed>, _load: &Load) -> Result<()> {
        let route = load::end_copy(&mut self.session, &self.context.pipeline, feed).await;
        self.set_route(&feed.id, route.map_err(at(feed))?);
        Ok(())
    }

    async fn finish_load(
        &mut self,
        feed: &Arc<Feed>,
        _load: &Load,
        keep: Keep,
        _dropped: &[String],
    ) -> Result<()> {
        self.set_route(&feed.id, None);
        self.forget_writers(feed);
        self.finish(feed, keep).await.map_err(at(feed))
    }

    async fn abandon_load(&mut self, feed: &FeedId) -> Result<()> {
        let was_in_transaction = self.session.in_transaction();
        self.set_route(feed, None);
        let feeder = Feeder::find(&mut self.session, feed).await?;
        load::discard(&mut self.session, feed, feeder.as_ref()).await?;
        if let Some(mut feeder) = feeder {
            (feeder.load, feeder.route) = (None, None);
            feeder.save(&mut self.session).await?;
        }
        self.end_setup(was_in_transaction).await
    }

    async fn evict(&mut self, feed: &Arc<Feed>, gone: &FeedId, _load: &Load) -> Result<()> {
        let (session, pipeline) = (&mut self.session, &self.context.pipeline);
        let (table, _) = &Table::of_prepared(session, feed).await.map_err(at(feed))?;
        Feeder::remove(session, gone).await?;
        // Without `_gs_gid` every row is the one feeder's, whose load reconciles them.
        if table.has_gid() {
            let delete = format!(
                "delete from {} t where {}",
                table.name,
                table.written_by(gone)
            );
            if (Fit {
                table,
                feed,
                pipeline,
            })
            .exclusive()
            {
                self.evictions.push(delete);
            } else {
                session.execute(&delete).await.map_err(at(feed))?;
            }
        }
        Ok(())
    }

    async fn commit(&mut self, checkpoint: &Checkpoint, flush: Flush) -> Result<bool> {
        for delete in std::mem::take(&mut self.evictions) {
            self.session.execute(&delete).await?;
        }
        let durable = flush != Flush::Quick;
        self.ledger.save(&mut self.session, checkpoint).await?;
        self.session.commit(durable).await?;
        Ok(durable)
    }

    fn inspect(&mut self) -> Option<&mut dyn Inspect> {
        Some(self)
    }

    async fn probe(&mut self) -> Result<()> {
        let (names, oids): (Vec<&String>, Vec<u32>) = self.tables.iter().unzip();
        let sql = "select name from unnest($1::text[], $2::oid[]) as known (name, oid)
                   where to_regclass(name)::oid is distinct from oid";
        let dropped = match self.session.query(sql, &[&names, &oids]).await?.first() {
            Some(row) => format!("the table {}", printable(row.get(0))),
            None if ledger::is_complete(&mut self.session).await? => return Ok(()),
            None => "a table of the schema `graphtap`".into(),
        };
        Err(Error::transient(format!("{dropped} has been dropped")))
    }
}
