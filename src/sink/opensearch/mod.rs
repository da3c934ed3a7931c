//! The `opensearch` and `elasticsearch` sinks: the versioned upsert protocol over the part of the
//! REST API that both have. A document's id is its `_gs_gid`, and its external version the rank.

mod bulk;
mod cluster;
mod counts;
mod definition;
mod deletions;
mod index;
mod mapping;
mod options;
mod search;
mod secret;

use std::sync::Arc;

use async_trait::async_trait;
use futures_util::TryFutureExt;
use futures_util::future::try_join_all;
use serde_json::{Map, Value, json};

use self::bulk::Action;
use self::cluster::Cluster;
use self::counts::{Counts, CountsByIndex};
use self::definition::Definition;
use self::deletions::Deletions;
use self::index::{Index, spell};
use self::mapping::VERSION_FIELD;
use self::options::{CHECKPOINTS, DELETIONS, OpenSearchOptions};
use self::search::{Search, count};
use self::secret::Login;
use super::inspect::{RowSummary, Scope};
use super::protocol::upsert::{self, Observation, Scan, Sweep, UpsertSink, UpsertStore};
use super::{
    Context, Destination, Feed, Keep, OptionsFormat, Preset, SecretKey, Sink, SinkType,
    unused_overrides,
};
use crate::model::{Error, Result, digest, printable};

/// The cluster indexes a request on one thread for each shard, so a large insert is sent as several.
const LANES: usize = 4;
const LANE_BYTES: usize = 256 << 10;

pub static OPENSEARCH: SinkType = kind("opensearch", &[options::OPENSEARCH]);
#[cfg(feature = "elasticsearch")]
pub static ELASTICSEARCH: SinkType = kind("elasticsearch", &[options::ELASTICSEARCH]);

const fn kind(name: &'static str, presets: &'static [Preset]) -> SinkType {
    SinkType {
        name,
        options: OptionsFormat::of::<OpenSearchOptions>(),
        secret: SecretKey::Required("The secret that holds the cluster's URL."),
        presets,
        capabilities: |_| upsert::CAPABILITIES,
        connect: |destination, context| Box::pin(connect(destination, context)),
    }
}

async fn connect(destination: &Destination, context: &Context) -> Result<Box<dyn Sink>> {
    let is_elastic = *destination.kind != OPENSEARCH;
    let login = Login::parse(destination.required_secret()?, is_elastic)?;
    let store = OpenSearch {
        cluster: Cluster::connect(login).await?,
        deletions: Deletions::default(),
        counts: CountsByIndex::default(),
    };
    context.reserve(store.cluster.id.clone(), &destination.name)?;
    Ok(Box::new(UpsertSink::new(destination, context, store)))
}

struct OpenSearch {
    cluster: Cluster,
    deletions: Deletions,
    counts: CountsByIndex,
}

impl OpenSearch {
    async fn open_own_indexes(&self, create: bool) -> Result<()> {
        for (name, fields) in [(CHECKPOINTS, Map::new()), (DELETIONS, deletions::fields())] {
            let opened = Definition::open(&self.cluster, name, &fields, create, |_| Ok(())).await;
            opened.map_err(|error| in_index(error, name))?;
        }
        Ok(())
    }

    async fn write(&self, index: &Index, actions: &[Action<'_>], rank: u64) -> Result<()> {
        let blame = |mut error: Error, action: &Action<'_>| {
            if !error.is_transient() && error.remedy.is_none() {
                error = error.remedy("delete the index and give the field a wider type, or leave the row out with a transform");
            }
            let label = match action.deleted {
                true => action.id.into(),
                false => index.label(&action.content.parse().unwrap_or_default()),
            };
            error.at(format_args!("row `{:.200}`", printable(&label)))
        };
        let written = bulk::write(&self.cluster, &index.name, actions, rank, blame).await;
        let gains = written.map_err(|error| in_index(error, &index.name))?;
        self.counts.note(&index.name, actions, &gains);
        Ok(())
    }

    async fn observe_one(&self, name: &str) -> Result<Observation<Option<Counts>>> {
        let found = Definition::find(&self.cluster, name).await?;
        let found = found.ok_or_else(|| Error::transient("it was deleted"))?;
        Ok(Observation {
            id: found.id(),
            definition: found.digest(),
            contents: Some(self.counts.take(&self.cluster, name).await?),
        })
    }

    /// Another program's documents have other ids, so its copy of a row would stay beside graphtap's.
    async fn check_unused(&self, feed: &Feed) -> Result<()> {
        let found = Definition::find(&self.cluster, &feed.target).await?;
        if found.is_none_or(|found| !found.field(VERSION_FIELD).is_null()) {
            return Ok(());
        }
        let key = feed
            .shape
            .key
            .iter()
            .filter_map(|&n| feed.shape.columns.get(n));
        let has_key = Value::from_iter(key.map(|c| json!({"exists": {"field": c.name}})));
        match count(&self.cluster, &feed.target, vec![has_key]).await?[..] {
            [rows] if rows > 0 => Err(Error::definite(format!(
                "another program has written {rows} documents with the stream's key, which would stay beside graphtap's"
            ))
            .remedy("name a new index, and move readers to it once it is loaded; or delete this one")),
            _ => Ok(()),
        }
    }
}

fn in_index(error: Error, name: &str) -> Error {
    error.at(format_args!("index `{}`", printable(name)))
}

#[async_trait]
impl UpsertStore for OpenSearch {
    type Table = Index;
    type Contents = Option<Counts>;

    const NOUN: &str = "index";

    async fn check(&self, feeds: &[Arc<Feed>], all: bool) -> Vec<Error> {
        let mut errors = Vec::from_iter(self.open_own_indexes(false).await.err());
        if all {
            errors.extend(unused_overrides(feeds, |options: &OpenSearchOptions| {
                &options.schema_override
            }));
        }
        errors
    }

    async fn open(&self, feed: &Feed, create: bool) -> Result<Option<Index>> {
        let (fields, fits) = (mapping::fields(feed)?, |found: &_| {
            mapping::check(feed, found)
        });
        let found = Definition::open(&self.cluster, &feed.target, &fields, create, fits).await?;
        if found.is_none() {
            self.check_unused(feed).await?;
        }
        Ok(found.map(|found| Index::new(&feed.target, found.digest(), &feed.shape)))
    }

    fn recall(&self, target: &str, counts: &Option<Counts>) {
        self.counts.set(target, counts.clone().unwrap_or_default());
    }

    async fn observe(&self, targets: &[&str]) -> Result<Vec<Observation<Option<Counts>>>> {
        let observe = |name| self.observe_one(name).map_err(move |e| in_index(e, name));
        try_join_all(Vec::from_iter(targets.iter().copied().map(observe))).await
    }

    async fn insert(&self, index: &Index, rows: Vec<u8>, rank: u64) -> Result<()> {
        let actions = Action::decode_all(&rows)?;
        self.deletions.record(&self.cluster, &actions, rank).await?;
        let width = rows.len().div_ceil(LANE_BYTES).clamp(1, LANES);
        let mut lanes = vec![Vec::new(); width];
        for action in actions {
            // One id's writes stay in one lane, and so in order.
            let sum: usize = action.id.bytes().map(usize::from).sum();
            lanes[sum % width].push(action);
        }
        let writes = Vec::from_iter(lanes.iter().map(|lane| self.write(index, lane, rank)));
        try_join_all(writes).await.map(drop)
    }

    async fn sweep(&self, index: &Index, sweep: &Sweep<'_>) -> Result<()> {
        if sweep.keep == Keep::Everything {
            return Ok(());
        }
        let source = sweep.keep != Keep::Nothing;
        let is_kept =
            |document: &Value| (sweep.keep).keeps(|column| Some(index.text(document, column)));
        let version = spell(sweep.version);
        let older = Some(json!({"lt": version}));
        let mut search =
            Search::start(&self.cluster, &index.name, sweep.feed, older, source.into()).await?;
        while let Some(hits) = search.next_page().await? {
            let stale = hits.iter().filter(|hit| !is_kept(&hit.document));
            let deletes = Vec::from_iter(stale.map(|hit| Action {
                id: &hit.id,
                deleted: true,
                content: &version,
            }));
            self.deletions
                .record(&self.cluster, &deletes, sweep.rank)
                .await?;
            self.write(index, &deletes, sweep.rank).await?;
        }
        Ok(())
    }

    async fn scan(
        &self,
        index: &Index,
        scope: &Scope,
        scan: &Scan,
        visit: &mut (dyn FnMut(RowSummary) -> Result<()> + Send),
    ) -> Result<()> {
        let (names, versions) = match scan {
            Scan::Live => (vec![&*index.name], None),
            Scan::Written(versions) => {
                let versions = json!({"gte": spell(versions.start), "lt": spell(versions.end)});
                // In this order, since a delete is noted before it is made.
                (vec![&*index.name, DELETIONS], Some(versions))
            }
        };
        for name in names {
            if Definition::find(&self.cluster, name).await?.is_none() {
                continue;
            }
            let search = Search::start(
                &self.cluster,
                name,
                &scope.feed.id,
                versions.clone(),
                true.into(),
            );
            let mut search = search.await?;
            while let Some(hits) = search.next_page().await? {
                for hit in hits {
                    visit(index.summary(scope, hit.id.as_bytes(), &hit.document))?;
                }
            }
        }
        Ok(())
    }

    async fn read_state(&self, pipeline: &str) -> Result<Option<(u64, String)>> {
        let path = [CHECKPOINTS, "_doc", &digest([pipeline], 32)];
        let Some(found) = self.cluster.find(&path, "").await? else {
            return Ok(None);
        };
        let text = found["_source"]["checkpoint"].as_str().map(String::from);
        let state = found["_version"].as_u64().zip(text);
        state.ok_or_else(|| self.cluster.unexpected()).map(Some)
    }

    async fn create_state(&self) -> Result<()> {
        self.open_own_indexes(true).await
    }

    async fn write_state(&self, pipeline: &str, rank: u64, text: &str) -> Result<()> {
        let state = Action {
            id: &digest([pipeline], 32),
            deleted: false,
            content: &json!({"pipeline": pipeline, "checkpoint": text}).to_string(),
        };
        let written =
            bulk::write(&self.cluster, CHECKPOINTS, &[state], rank, |error, _| error).await;
        written
            .map(drop)
            .map_err(|error| in_index(error, CHECKPOINTS))
    }
}
