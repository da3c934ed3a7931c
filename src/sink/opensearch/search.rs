//! Counts documents, and reads a feed's in order of id, in pages of a bounded size.

use reqwest::Method;
use serde::Deserialize;
use serde_json::{Value, json};

use super::cluster::{Cluster, MAX_REPLY_BYTES};
use super::mapping::VERSION_FIELD;
use crate::model::{Error, FeedId, GID_COLUMN, Result};

const PAGE_BYTES: usize = 2 << 20;
const FIRST_PAGE: usize = 8;
const MAX_PAGE: usize = 2_000;

#[derive(Deserialize)]
pub struct Hit {
    #[serde(rename = "_id")]
    pub id: String,
    #[serde(rename = "_source", default)]
    pub document: Value,
    sort: Value,
}

#[derive(Deserialize)]
struct Page {
    timed_out: bool,
    hits: Hits,
    #[serde(default)]
    aggregations: Value,
}

impl Page {
    fn complete(self) -> Result<Self> {
        match self.timed_out {
            true => Err(Error::transient("a search timed out")),
            false => Ok(self),
        }
    }
}

#[derive(Deserialize)]
struct Hits {
    hits: Vec<Hit>,
}

pub fn of_feed(feed: &FeedId) -> Value {
    json!({"prefix": {GID_COLUMN: format!("{feed}-")}})
}

async fn refresh(cluster: &Cluster, index: &str) -> Result<()> {
    let request = cluster.request(Method::POST, &[index, "_refresh"], "");
    match cluster.call::<Value>(request).await?["_shards"]["failed"] == 0 {
        true => Ok(()),
        false => Err(Error::transient(
            "some of its shards could not be refreshed",
        )),
    }
}

/// For each list of queries, how many of the documents written by now match them all. The cluster
/// caches the answer until the index changes.
pub async fn count(cluster: &Cluster, index: &str, lists: Vec<Value>) -> Result<Vec<i64>> {
    refresh(cluster, index).await?;
    let filters = Vec::from_iter(lists.iter().map(|all| json!({"bool": {"filter": all}})));
    let counts = json!({"counts": {"filters": {"filters": filters}}});
    let body = json!({"size": 0, "track_total_hits": false, "aggs": counts});
    let request = cluster.request(Method::POST, &[index, "_search"], cluster.exact_search);
    let page = cluster
        .call::<Page>(request.json(&body))
        .await?
        .complete()?;
    let count = |n: usize| page.aggregations["counts"]["buckets"][n]["doc_count"].as_i64();
    let counts = Option::from_iter((0..lists.len()).map(count));
    counts.ok_or_else(|| cluster.unexpected())
}

pub struct Search<'a> {
    cluster: &'a Cluster,
    index: &'a str,
    body: Value,
    size: usize,
}

impl<'a> Search<'a> {
    /// Finds at least what has been written by now. `versions` is the body of a `range` query, and
    /// `source` says which fields to fetch.
    pub async fn start(
        cluster: &'a Cluster,
        index: &'a str,
        feed: &FeedId,
        versions: Option<Value>,
        source: Value,
    ) -> Result<Self> {
        refresh(cluster, index).await?;
        let mut filters = vec![of_feed(feed)];
        filters.extend(versions.map(|range| json!({"range": {VERSION_FIELD: range}})));
        let body = json!({
            "query": {"bool": {"filter": filters}},
            "sort": [GID_COLUMN],
            "track_total_hits": false,
            "_source": source,
        });
        Ok(Self {
            cluster,
            index,
            body,
            size: FIRST_PAGE,
        })
    }

    pub async fn next_page(&mut self) -> Result<Option<Vec<Hit>>> {
        let (cluster, query) = (self.cluster, self.cluster.exact_search);
        let (reply, bytes) = loop {
            self.body["size"] = self.size.into();
            let request = cluster.request(Method::POST, &[self.index, "_search"], query);
            let limit = if self.size == 1 {
                usize::MAX
            } else {
                MAX_REPLY_BYTES
            };
            let reply = cluster.send(request.json(&self.body), limit).await?;
            match reply.body.as_ref().map(Vec::len) {
                Some(bytes) => break (reply, bytes),
                None => self.size = self.size.div_ceil(8),
            }
        };
        let Page { hits, .. } = cluster.read::<Page>(reply)?.complete()?;
        let Some(last) = hits.hits.last() else {
            return Ok(None);
        };
        self.body["search_after"] = last.sort.clone();
        self.size = (hits.hits.len() * PAGE_BYTES / bytes).clamp(1, MAX_PAGE.min(self.size * 8));
        Ok(Some(hits.hits))
    }
}
