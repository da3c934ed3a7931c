//! The wizard's answers, and the pipeline file that they make.

use std::collections::HashSet;
use std::sync::LazyLock;

use clap::ValueEnum;
use clap::builder::PossibleValue;

use crate::pipeline::SubgraphRef;
use crate::sink::{ENTITY_PLACEHOLDER, Preset, SinkType, TYPES};

pub const EVERY_ENTITY: &str = "*";

#[derive(Debug, Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Keep {
    /// The latest state: one row per entity
    Latest,
    /// History: one row per version of each entity
    History,
}

/// A registered sink's preset, as a value of `--sink`.
#[derive(Debug, Clone, Copy)]
pub struct SinkChoice {
    pub kind: &'static SinkType,
    pub preset: &'static Preset,
}

impl ValueEnum for SinkChoice {
    fn value_variants<'a>() -> &'a [Self] {
        static ALL: LazyLock<Vec<SinkChoice>> = LazyLock::new(|| {
            let choices = |&kind: &&'static SinkType| {
                kind.presets
                    .iter()
                    .map(move |preset| SinkChoice { kind, preset })
            };
            TYPES.iter().flat_map(choices).collect()
        });
        &ALL
    }

    fn to_possible_value(&self) -> Option<PossibleValue> {
        Some(PossibleValue::new(self.preset.name).help(self.preset.label))
    }
}

pub struct Draft {
    pub name: String,
    pub subgraph: SubgraphRef,
    /// Table names, or [`EVERY_ENTITY`] alone.
    pub entities: Vec<String>,
    pub keep: Keep,
    /// The tables whose entities are mutable, and so have a `block_range`.
    pub mutable: Vec<String>,
    pub sink: SinkChoice,
    /// The schema, prefix, URL or folder.
    pub target: String,
    pub secret: Option<String>,
}

impl Draft {
    pub fn to_yaml(&self) -> String {
        let name = &self.name;
        let mut taken: HashSet<String> = self.entities.iter().cloned().collect();
        let mut unused = |mut name: String| {
            while !taken.insert(name.clone()) {
                name.push('_');
            }
            name
        };
        let (mut sources, mut transforms, mut sinks) =
            (String::new(), String::new(), String::new());
        for entity in &self.entities {
            let (source, table) = match entity.as_str() {
                EVERY_ENTITY => ("entities", ENTITY_PLACEHOLDER),
                table => (table, table),
            };
            sources += &block(
                source,
                &[
                    ("type", "subgraph_entity".into()),
                    ("name", scalar(entity)),
                    self.subgraph_entry(),
                ],
            );
            let (stream, table) = match self.keep {
                Keep::Latest => (source.to_owned(), table.to_owned()),
                Keep::History => {
                    let stream = unused(format!("{source}_history"));
                    let sql = scalar(&format!("select * from `{source}`"));
                    transforms += &block(&stream, &[("sql", sql), ("primary_key", "vid".into())]);
                    (stream, format!("{table}_history"))
                }
            };
            let mut entries = self.sink_entries(&stream, &table);
            if self.travels_in_time(entity) {
                entries.push(("schema_override", "{block_range: int4range}".into()));
            }
            sinks += &block(&unused(format!("{stream}_sink")), &entries);
        }
        let follows = match self.subgraph {
            SubgraphRef::Name(_) => "The name is followed to each new version that you deploy.",
            SubgraphRef::Deployment(_) => {
                "The deployment is pinned. `subgraphs: [{name: …}]` follows a name instead."
            }
        };
        let mut yaml = format!(
            "# Start it with: graphtap run {name}.yaml\nname: {}\n\n# {follows}\nsources:\n{sources}\n",
            scalar(name)
        );
        if !transforms.is_empty() {
            yaml += &format!(
                "# The key vid keeps every version. The default, id, keeps the latest.\ntransforms:\n{transforms}\n"
            );
        }
        if let Some(secret) = &self.secret {
            yaml +=
                &format!("# {secret} is an environment variable, or a file in --secrets-dir.\n");
        }
        yaml + "sinks:\n" + &sinks
    }

    /// Only Postgres has a type for ranges, which it then indexes.
    fn travels_in_time(&self, entity: &str) -> bool {
        let is_meant = |table: &String| entity == EVERY_ENTITY || entity == table;
        self.keep == Keep::History
            && self.sink.kind.name == "postgres"
            && self.mutable.iter().any(is_meant)
    }

    fn subgraph_entry(&self) -> (&'static str, String) {
        match &self.subgraph {
            SubgraphRef::Name(name) => ("subgraphs", format!("[{{name: {}}}]", scalar(name))),
            SubgraphRef::Deployment(id) => ("deployments", format!("[{{id: {}}}]", scalar(id))),
        }
    }

    fn sink_entries(&self, stream: &str, table: &str) -> Vec<(&'static str, String)> {
        let own_key = match self.keep {
            Keep::Latest => "id",
            Keep::History => "vid",
        };
        let fill = |&(key, value): &(&'static str, &str)| {
            let value = value.replace("{table}", table).replace("{key}", own_key);
            (key, value.replace("{target}", &self.target))
        };
        [
            ("type", self.sink.kind.name.into()),
            ("from", stream.into()),
        ]
        .into_iter()
        .chain(self.sink.preset.keys.iter().map(fill))
        .chain(self.secret.clone().map(|secret| ("secret_name", secret)))
        .map(|(key, value)| (key, scalar(&value)))
        .collect()
    }
}

fn block(name: &str, entries: &[(&str, String)]) -> String {
    let lines: String = entries
        .iter()
        .map(|(key, value)| format!("    {key}: {value}\n"))
        .collect();
    format!("  {}:\n{lines}", scalar(name))
}

/// Bare where YAML reads it as that very text, else quoted.
fn scalar(text: &str) -> String {
    let keywords = [
        "null", "true", "false", "yes", "no", "on", "off", "y", "n", "inf", "nan",
    ];
    let bare = text.starts_with(|c: char| c.is_ascii_alphabetic())
        && text
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || "_-./".contains(c))
        && !keywords.contains(&text.to_lowercase().as_str());
    if bare {
        text.into()
    } else {
        serde_json::Value::from(text).to_string()
    }
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use super::*;
    use crate::sink::{SecretKey, TargetQuestion};
    use crate::transform;

    #[test]
    fn every_mix_of_answers_makes_a_valid_file() {
        let awkward = ["order", "null", "order_history", "order_sink"];
        for &sink in SinkChoice::value_variants() {
            for &keep in Keep::value_variants() {
                for entities in [&[EVERY_ENTITY][..], &awkward] {
                    let draft = Draft {
                        name: "007".into(),
                        subgraph: SubgraphRef::Name("dex/v3".into()),
                        entities: entities.iter().map(ToString::to_string).collect(),
                        keep,
                        mutable: vec!["order".into()],
                        sink,
                        target: if matches!(sink.preset.target, TargetQuestion::Url(_)) {
                            "https://example.com/a#b"
                        } else {
                            "dex"
                        }
                        .into(),
                        secret: (!matches!(sink.kind.secret, SecretKey::None))
                            .then(|| "SINK".into()),
                    };
                    let yaml = draft.to_yaml();
                    let plan = crate::pipeline::parse(&yaml, Path::new("x.yaml"))
                        .unwrap_or_else(|e| panic!("{e}\n{yaml}"));
                    assert_eq!(transform::check_offline(&plan), [], "{yaml}");
                    assert_eq!(
                        (plan.name.as_str(), plan.sinks.len()),
                        ("007", entities.len())
                    );
                }
            }
        }
    }
}
