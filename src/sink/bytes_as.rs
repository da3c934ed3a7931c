use schemars::JsonSchema;
use serde::Deserialize;

/// How a table holds Bytes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum BytesAs {
    /// In the database's binary type.
    Raw,
    /// As text: `0x` and lower-case hex.
    Hex,
}
