//! An index as the cluster describes it: making one, and all about it that exactness rests on.

use std::time::Duration;

use reqwest::Method;
use serde_json::{Map, Value, json};

use super::cluster::Cluster;
use crate::compare::fingerprint;
use crate::model::{Error, Result, printable};

/// The cluster's default for how long a delete outranks a late write.
const LEAST_GC_DELETES: Duration = Duration::from_secs(60);

/// Whether a setting's value is safe.
type IsSafe = fn(&str) -> bool;

/// Each with what an unsafe value does, and what to do about it.
const SETTINGS: &[(&str, IsSafe, &str, &str)] = &[
    (
        "index.default_pipeline",
        |v| v == "_none",
        "can change or drop documents",
        RESET,
    ),
    (
        "index.final_pipeline",
        |v| v == "_none",
        "can change or drop documents",
        RESET,
    ),
    (
        "index.translog.durability",
        |v| v.eq_ignore_ascii_case("request"),
        "lets a crash lose acknowledged writes",
        RESET,
    ),
    (
        "index.gc_deletes",
        outlasts_a_request,
        "lets a late write undo a delete",
        RESET,
    ),
    (
        "index.mode",
        |v| matches!(v, "standard" | "lookup"),
        "does not keep documents as they are",
        REMAKE,
    ),
    (
        "index.mapping.source.mode",
        |v| v.eq_ignore_ascii_case("stored"),
        "does not keep documents as they are",
        REMAKE,
    ),
    (
        "index.derived_source.enabled",
        |v| v == "false",
        "does not keep documents as they are",
        REMAKE,
    ),
    (
        "index.append_only.enabled",
        |v| v == "false",
        "forbids updates and deletes",
        REMAKE,
    ),
];
const RESET: &str = "set it to null, with PUT /INDEX/_settings";
const REMAKE: &str = "delete the index, and mend any template that matches its name; graphtap then makes and loads it";

fn outlasts_a_request(value: &str) -> bool {
    humantime::parse_duration(value).is_ok_and(|time| time >= LEAST_GC_DELETES)
}

/// graphtap writes only through this alias. A write to a deleted index would make it again with
/// guessed mappings, but no index can have a capital in its name.
pub fn alias(index: &str) -> String {
    format!("Graphtap-{index}")
}

pub struct Definition {
    name: String,
    /// Its `aliases`, `mappings` and flat `settings`.
    parts: Value,
}

impl Definition {
    pub async fn find(cluster: &Cluster, name: &str) -> Result<Option<Self>> {
        let Some(mut found) = cluster.find(&[name], "flat_settings=true").await? else {
            return Ok(None);
        };
        let parts = found.get_mut(name).map(Value::take).ok_or_else(|| {
            Error::definite("it is an alias or a data stream, where an id may repeat")
                .remedy("name an index, and point your alias at that")
        })?;
        let name = name.into();
        Ok(Some(Self { name, parts }))
    }

    /// The index, once it has these fields and its alias. Only with `create` are they added.
    pub async fn open(
        cluster: &Cluster,
        name: &str,
        fields: &Map<String, Value>,
        create: bool,
        fits: impl Fn(&Self) -> Result<()>,
    ) -> Result<Option<Self>> {
        let (alias, mut asked) = (alias(name), Vec::new());
        loop {
            let found = Self::find(cluster, name).await?;
            if let Some(found) = &found {
                found.check().and_then(|()| fits(found))?;
            }
            let mut missing = fields.clone();
            missing.retain(|field, _| found.as_ref().is_none_or(|f| f.field(field).is_null()));
            let (path, body) = match found {
                None => {
                    let mappings = json!({"dynamic": false, "properties": fields});
                    (
                        vec![name],
                        json!({"mappings": mappings, "aliases": {&alias: {}}}),
                    )
                }
                Some(_) if !missing.is_empty() => {
                    (vec![name, "_mapping"], json!({"properties": missing}))
                }
                Some(found) if found.parts["aliases"][&alias] != json!({}) => {
                    (vec![name, "_alias", &alias], json!({}))
                }
                Some(found) if create => {
                    return found.reclaim_alias(cluster).await.map(|()| Some(found));
                }
                Some(found) => return Ok(Some(found)),
            };
            if !create || asked.contains(&path) {
                return Ok(None);
            }
            let request = cluster.request(Method::PUT, &path, "").json(&body);
            cluster.call::<Value>(request).await?;
            asked.push(path);
        }
    }

    /// A copy of the index, such as a snapshot restored under another name, may have its alias too.
    async fn reclaim_alias(&self, cluster: &Cluster) -> Result<()> {
        let alias = alias(&self.name);
        let holders = cluster.find(&["_alias", &alias], "").await?;
        let holders = holders.iter().filter_map(Value::as_object).flatten();
        for copy in Vec::from_iter(holders.filter(|(name, _)| **name != self.name)) {
            let request = cluster.request(Method::DELETE, &[copy.0, "_alias", &alias], "");
            let (copy, alias) = (printable(copy.0), printable(&alias));
            cluster.call::<Value>(request).await.map_err(|error| {
                let error = error.at(format_args!("its copy `{copy}` has its alias `{alias}`"));
                error.remedy(format!("DELETE /{copy}/_alias/{alias}"))
            })?;
            tracing::info!("took graphtap's alias `{alias}` off the index `{copy}`");
        }
        Ok(())
    }

    /// Null if it is not mapped.
    pub fn field(&self, name: &str) -> &Value {
        &self.parts["mappings"]["properties"][name]
    }

    fn setting(&self, name: &str) -> Option<&str> {
        self.parts["settings"][name].as_str()
    }

    /// A snapshot that is restored over an index keeps the first UUID, and changes the second.
    pub fn id(&self) -> String {
        let uuids = ["index.uuid", "index.history.uuid"].map(|name| self.setting(name));
        String::from_iter(uuids.into_iter().flatten())
    }

    /// Leaves out the fields, whose types cannot change, and to which other pipelines may add.
    pub fn digest(&self) -> u64 {
        let settings = Vec::from_iter(SETTINGS.iter().map(|(name, ..)| self.setting(name)));
        let (mappings, alias) = (
            &self.parts["mappings"],
            &self.parts["aliases"][alias(&self.name)],
        );
        let parts = json!([settings, mappings["_source"], mappings["_routing"], alias]);
        let digest = fingerprint(parts.to_string().as_bytes());
        digest.first_chunk().copied().map_or(0, u64::from_be_bytes)
    }

    fn check(&self) -> Result<()> {
        for (name, is_safe, harm, remedy) in SETTINGS {
            if let Some(value) = self.setting(name).filter(|value| !is_safe(value)) {
                let cause = format!("its setting `{name}: {}` {harm}", printable(value));
                return Err(Error::definite(cause).remedy(remedy.replace("INDEX", &self.name)));
            }
        }
        let (source, routing) = (
            &self.parts["mappings"]["_source"],
            &self.parts["mappings"]["_routing"],
        );
        let is_filtered = ["includes", "excludes"]
            .iter()
            .any(|key| !source[key][0].is_null());
        let cause = if is_filtered || source["enabled"] == false || source["mode"] == "synthetic" {
            "its `_source` does not keep documents as they are"
        } else if routing["required"] == true {
            "it requires `_routing`, and graphtap routes by id"
        } else {
            return Ok(());
        };
        Err(Error::definite(cause).remedy(REMAKE))
    }
}
