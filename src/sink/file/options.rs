use std::collections::BTreeMap;
use std::path::{Component, Path, PathBuf};
use std::time::Duration;

use bytesize::ByteSize;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::number_type::NumberType;
use crate::checkpoint::Spell;
use crate::config::{Columns, Node, Problem};
use crate::sink::encoding::{Encoding, Envelope, JsonValues};
use crate::sink::{AnyOptions, Preset, SinkOptions, TargetQuestion};

pub const PARQUET: Preset = Preset {
    name: "parquet",
    label: "Parquet files, in a folder, on S3 or on Google Cloud Storage",
    target: TargetQuestion::Path("Folder, s3://BUCKET/PREFIX or gs://BUCKET/PREFIX:"),
    keys: &[("path", "{target}/{table}"), ("format", "parquet")],
    secret_name: |path| match path.split_once("://")?.0 {
        "s3" | "s3a" => Some("S3_SINK"),
        "gs" => Some("GCS_SINK"),
        _ => None,
    },
    secret_example: r#"{"type":"s3","accessKeyId":"ID","secretAccessKey":"KEY","region":"REGION"}"#,
};

pub const CSV: Preset = Preset {
    name: "csv",
    label: "CSV files, in a folder, on S3 or on Google Cloud Storage",
    keys: &[("path", "{target}/{table}"), ("format", "csv")],
    ..PARQUET
};

#[derive(Debug, Clone, PartialEq, Deserialize, JsonSchema)]
pub struct FileOptions {
    /// A folder, `s3://bucket/prefix` or `gs://bucket/prefix`. `{entity}` stands for the entity's table name.
    pub path: String,
    pub format: FileFormat,
    /// Each adds a level of `by_COLUMN=value` folders.
    partition_columns: Option<Columns>,
    /// Parquet types for numbers, by column: `int`, `bigint`, `double` or `decimal(P, S)`.
    schema_override: Option<BTreeMap<String, String>>,
    /// The size at which a file is published, such as `128MB`.
    #[schemars(extend("type" = ["string", "integer"]))]
    batch_size: Option<String>,
    /// The longest that a change waits to be published, such as `1min`.
    #[schemars(extend("type" = ["string", "integer"]))]
    batch_flush_interval: Option<String>,
    /// Readers or a lifecycle rule delete files, and graphtap is not to reload because of it.
    #[serde(default)]
    #[schemars(with = "Option<bool>")]
    pub allow_deleted_files: bool,
    /// Must be `row`.
    envelope: Option<Envelope>,
    /// How a CSV file spells values.
    json_values: Option<JsonValues>,
    /// `schema_override`, parsed.
    #[serde(skip)]
    pub number_types: BTreeMap<String, NumberType>,
    /// No effect: a file is never rewritten.
    auto_compaction: Option<bool>,
    /// No effect.
    shuffle_by_partition: Option<bool>,
    /// No effect.
    #[schemars(extend("type" = ["string", "integer"]))]
    rolling_policy_check_interval: Option<String>,
    /// `batch_size`, parsed.
    #[serde(skip)]
    pub file_size: u64,
    /// `batch_flush_interval`, parsed.
    #[serde(skip)]
    pub flush_interval: Duration,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum FileFormat {
    Parquet,
    Csv,
}

impl FileOptions {
    pub fn partition_columns(&self) -> Vec<String> {
        let names = self.partition_columns.as_ref().map(Columns::names);
        names.unwrap_or_default()
    }

    pub fn encoding(&self) -> Encoding {
        Encoding::new(None, self.json_values)
    }
}

impl SinkOptions for FileOptions {
    fn check(&mut self, node: &Node) -> Result<(), Problem> {
        if self.envelope == Some(Envelope::Debezium) {
            return node.refuse(
                "envelope",
                "a file sink does not support `envelope: debezium`",
                "remove the key; each row carries its operation, block and event id",
            );
        }
        if let Some((scheme, rest)) = self.path.split_once("://") {
            let bucket = rest.split('/').next().unwrap_or_default();
            let is_bucket =
                !bucket.is_empty() && !bucket.contains(':') && !rest.contains(['@', '?']);
            if !(scheme == "file" || matches!(scheme, "s3" | "s3a" | "gs") && is_bucket) {
                return node.refuse(
                    "path",
                    "`path` must be a folder, `s3://bucket/prefix` or `gs://bucket/prefix`",
                    "credentials and another store's endpoint go in the secret",
                );
            }
        }
        self.path = plain_path(&self.path);
        for (column, name) in self.schema_override.iter().flatten() {
            let (message, remedy) = match (self.format, NumberType::named(name)) {
                (FileFormat::Parquet, Some(ty)) => {
                    self.number_types.insert(column.clone(), ty);
                    continue;
                }
                (FileFormat::Parquet, None) => (
                    format!("`{column}` cannot be given the type `{name}`"),
                    format!("use {}", NumberType::NAMES),
                ),
                (FileFormat::Csv, _) => (
                    "a CSV file has no types".into(),
                    "remove `schema_override`, or write Parquet".into(),
                ),
            };
            return node.refuse("schema_override", &message, &remedy);
        }
        self.file_size = match self.batch_size.as_deref().map(str::parse::<ByteSize>) {
            None => 128 << 20,
            Some(Ok(size)) if size.0 > 0 => size.0,
            _ => return node.refuse("batch_size", "expected a file size", "write it as `128MB`"),
        };
        let text = self.batch_flush_interval.as_deref().unwrap_or("1min");
        self.flush_interval = node.duration("batch_flush_interval", text)?;
        Ok(())
    }

    fn target_key(&mut self) -> Option<(&'static str, &mut String)> {
        Some(("path", &mut self.path))
    }

    fn target(&self) -> Option<String> {
        Some(self.path.clone())
    }

    fn fingerprint(&self) -> String {
        let format = match self.format {
            FileFormat::Parquet => "Parquet",
            FileFormat::Csv => "Csv",
        };
        let encoding = self.encoding().fingerprint();
        let types = self.number_types.iter();
        let types =
            String::from_iter(types.map(|(column, ty)| format!(" {} {ty}", column.spell())));
        format!(
            "{encoding} {format} {}{types}",
            self.partition_columns().spell()
        )
    }

    fn shares_destination(&self, _other: &AnyOptions) -> bool {
        true
    }
}

/// One spelling for one folder, since a feed's identity follows from it.
fn plain_path(path: &str) -> String {
    let path = path.strip_prefix("file://").unwrap_or(path);
    if path.contains("://") {
        return path.trim_end_matches('/').into();
    }
    let parts = Path::new(path)
        .components()
        .filter(|part| *part != Component::CurDir);
    let path = parts.collect::<PathBuf>().to_string_lossy().into_owned();
    if path.is_empty() { ".".into() } else { path }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::yaml;

    #[test]
    fn a_folder_has_one_spelling() {
        for path in ["lake/account", "./lake//account/", "file://lake/account"] {
            assert_eq!(plain_path(path), "lake/account");
        }
        assert_eq!(plain_path("s3://bucket/lake/"), "s3://bucket/lake");
    }

    #[test]
    fn it_takes_sizes_and_durations() {
        let keys = "path: s3://b/p\nformat: csv\npartitionColumns: a,b\nrollingPolicyFileSize: 2MB\nrollingPolicyRolloverInterval: 2 min";
        let node = yaml::parse(keys).unwrap();
        let mut file: FileOptions = node.decode().unwrap();
        file.check(&node).unwrap();
        assert_eq!(file.partition_columns(), ["a", "b"]);
        assert_eq!(file.file_size, 2_000_000);
        assert_eq!(file.flush_interval, Duration::from_secs(120));
    }
}
