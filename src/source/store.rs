//! A pipeline's records in the primary: its identity, checkpoints, status, and requests for repairs.

use std::collections::BTreeMap;
use std::sync::Arc;

use async_trait::async_trait;
use futures_util::future::try_join;
use tokio_postgres::Row;

use super::shard::Shard;
use super::state::claim::SessionClaim;
use super::state::identity::Identity;
use super::state::origin;
use crate::checkpoint::{self, Checkpoint, CheckpointStore, Claim, SourceId};
use crate::database::column;
use crate::model::{FeedId, Result};

/// The stored identity, and for a pipeline that has none, the subgraphs that its report and its
/// tapped tables show.
const IDENTITY: &str = "
    select coalesce(p.plan, ''),
           array(select jsonb_path_query(p.status, '$.destinations[*].tracks[*].lane.subgraph') #>> '{}'),
           array(select jsonb_path_query(p.status, '$.destinations[*].tracks[*].deployment.hash') #>> '{}'
                 union
                 select d.subgraph::text from graphtap.tapped t
                   join public.deployment_schemas d on d.name = t.schema_name where t.slot = p.slot)
      from graphtap.pipelines p where p.name = $1";

#[derive(Clone)]
pub struct Store(pub Arc<Shard>);

impl Store {
    /// Fails unless this process surely has the pipeline's lock. It costs no round trip.
    pub fn check_lock(&self) -> Result<()> {
        self.0.locker.session().map(drop)
    }

    /// Changes nothing, and needs no set-up. Compare two with [`SourceId::is_same_source`].
    pub async fn source_id(&self) -> Result<SourceId> {
        origin::source_id(&self.0.db, &self.0.pipeline).await
    }

    /// The same, with a token that outlives every deployment.
    pub async fn mark_source(&self) -> Result<SourceId> {
        let mark = origin::mark(&self.0.db, &self.0.pipeline);
        // Joined statements are sent in their order, so the second sees the mark.
        Ok(try_join(mark, self.source_id()).await?.1)
    }

    /// Refuses a file that is unrelated to the stored pipeline of its name.
    pub fn check_identity(&self, identity: &Identity, stored: Option<&Identity>) -> Result<()> {
        stored.map_or(Ok(()), |stored| {
            identity.check_against(stored, &self.0.pipeline)
        })
    }

    /// For the lock's new holder.
    pub async fn record_identity(&self, identity: &Identity) -> Result<()> {
        let Shard { db, pipeline, .. } = &*self.0;
        let json = serde_json::to_string(identity).unwrap_or_default();
        let sql = "update graphtap.pipelines set plan = $2 where name = $1";
        db.query(sql, &[pipeline, &json]).await.map(drop)
    }

    /// Whether the lock's latest holder had another plan.
    pub async fn runs_other_plan(&self, identity: &Identity) -> Result<bool> {
        let stored = self.identity().await?;
        Ok(stored.is_some_and(|stored| !stored.has_plan_of(identity)))
    }

    /// As the lock's latest holder recorded it.
    pub async fn identity(&self) -> Result<Option<Identity>> {
        let Shard { db, pipeline, .. } = &*self.0;
        let Some(row) = db.query_stored(IDENTITY, &[pipeline]).await?.pop() else {
            return Ok(None);
        };
        let plan: String = column(&row, 0)?;
        Ok(match serde_json::from_str(&plan) {
            Ok(identity) => Some(identity),
            Err(_) if plan.is_empty() => None,
            Err(_) => Some(Identity::inferred(plan, column(&row, 1)?, column(&row, 2)?)),
        })
    }

    /// Leaves the pipeline's report, as JSON, for `graphtap status`; unless another process runs it.
    pub async fn report(&self, status: &str) -> Result<()> {
        let Shard { db, pipeline, .. } = &*self.0;
        if self.check_lock().is_err() && self.0.is_locked().await? {
            return Ok(());
        }
        let sql = "update graphtap.pipelines set status = $2::text::jsonb, reported_at = now() where name = $1";
        db.query(sql, &[pipeline, &status]).await.map(drop)
    }

    /// Asks the pipeline's writer to reload a feed whose latest load had this epoch.
    pub async fn request_repair(&self, feed: &FeedId, epoch: u32) -> Result<()> {
        let Shard { db, pipeline, .. } = &*self.0;
        let sql = "insert into graphtap.repairs values ($1, $2, $3)
                   on conflict (pipeline, feed) do update set epoch = greatest(repairs.epoch, excluded.epoch)";
        let epoch = i64::from(epoch);
        db.query(sql, &[pipeline, &feed.0, &epoch]).await.map(drop)
    }

    pub async fn repairs(&self) -> Result<BTreeMap<FeedId, u32>> {
        let Shard { db, pipeline, .. } = &*self.0;
        let sql = "select feed, epoch from graphtap.repairs where pipeline = $1";
        let rows = db.query_stored(sql, &[pipeline]).await?;
        let repair = |row: &Row| Ok((FeedId(column(row, 0)?), column::<i64>(row, 1)? as u32));
        rows.iter().map(repair).collect()
    }
}

#[async_trait]
impl CheckpointStore for Store {
    async fn read(&self, destination: &str) -> Result<Option<Checkpoint>> {
        let Shard { db, pipeline, .. } = &*self.0;
        let sql =
            "select checkpoint from graphtap.positions where pipeline = $1 and destination = $2";
        let row = db.query_stored(sql, &[pipeline, &destination]).await?.pop();
        let stored = row.map(|row| checkpoint::decode(column::<&str>(&row, 0)?.as_bytes()));
        let latest = |stored| self.0.written.latest(destination, stored);
        Ok(stored.transpose()?.map(latest))
    }

    fn claim(&self, destination: &str) -> Result<Box<dyn Claim>> {
        let Shard { db, pipeline, .. } = &*self.0;
        let session = self.0.locker.session()?;
        let written = self.0.written.clone();
        let claim = SessionClaim::new(db.clone(), written, &session, pipeline, destination);
        Ok(Box::new(claim))
    }
}
