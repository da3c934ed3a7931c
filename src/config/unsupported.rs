//! Goldsky's types and keys that graphtap lacks, each with its nearest alternative.

type Alternatives = &'static [(&'static str, &'static str)];

const SUBGRAPH: &str = "a source is a subgraph's entity, so index that data with a subgraph";
const NEWEST: &str = "remove the key; a file sink keeps every change, and the query in docs/file.md picks each key's last";
const BLOCKS: &str = "use a `filter` on `block` or `block_range`, or `start_at: latest`";

pub const TYPES: Alternatives = &[
    ("dataset", SUBGRAPH),
    (
        "dynamodb",
        "the nearest is `sqs`, with a Lambda function that writes the items",
    ),
    (
        "eventbridge_partner",
        "the nearest is `sqs`, which EventBridge Pipes can read",
    ),
    ("file", SUBGRAPH),
    (
        "goldskyclickhouse",
        "the nearest is `clickhouse`, with a server of your own",
    ),
    ("kafka", SUBGRAPH),
    (
        "pubsub",
        "the nearest is `kafka`, which Pub/Sub can import from, or `webhook`",
    ),
    ("rockset", "the nearest is `clickhouse`"),
];

pub const KEYS: Alternatives = &[
    ("dedup_column", NEWEST),
    ("dedup_ttl_minutes", NEWEST),
    ("end_block", BLOCKS),
    ("lww_column", NEWEST),
    ("lww_ttl_minutes", NEWEST),
    ("start_block", BLOCKS),
];

/// `name` may be in either dialect's spelling.
pub fn remedy(alternatives: Alternatives, name: &str) -> Option<&'static str> {
    let letters = |name: &str| name.replace('_', "").to_lowercase();
    let name = letters(name);
    let found = alternatives
        .iter()
        .find(|(known, _)| letters(known) == name);
    found.map(|(_, remedy)| *remedy)
}
