//! A feed whose id or fingerprint changes is loaded again, and one whose checkpoint cannot be read
//! stops.

use graphtap::checkpoint::{decode, encode};
use serde_json::Value;

use super::files::fixture_lines;
use super::servers::{Servers, feeds};
use crate::support::*;

/// The feeds that a first run stores for a pipeline with every kind of sink, option and SQL.
pub fn stored_feeds() -> Vec<String> {
    let mut servers = Servers::start("identities", Layout::v1());
    let other =
        Imitation::deploy_with(&servers.world.source, "acme/other", Layout::v2().on("base"));
    servers.world.subgraph.block(&[]);
    other.block(&[]);
    servers.run_once();
    feeds(&servers.checkpoints(), &["target", "id", "fingerprint"])
}

#[test]
fn feed_ids_and_fingerprints_stay_the_same() {
    let released = fixture_lines("identities", "feeds.txt");
    assert_same_rows("the list of feeds", &released, &stored_feeds());
}

#[test]
fn checkpoints_of_every_phase_are_read_whole() {
    let stored = ["serving", "loading"].map(|name| fixture_lines(name, "checkpoints.jsonl"));
    let stored = stored.concat();
    let phases = ["wait", "copy", "replay", "serve"];
    for word in [&phases[..], &["exact_at", "after", "history_from"]].concat() {
        let quoted = format!("\"{word}\"");
        assert!(stored.iter().any(|json| json.contains(&quoted)), "{word}");
    }
    for json in stored {
        let again = encode(&decode(json.as_bytes()).unwrap());
        let [old, new] = [json, again].map(|json| json.parse::<Value>().unwrap());
        assert_kept("checkpoint", &old["checkpoint"], &new["checkpoint"]);
    }
}

/// The new value may have more fields than the old.
fn assert_kept(path: &str, old: &Value, new: &Value) {
    match (old, new) {
        (Value::Object(fields), Value::Object(_)) => {
            for (name, old) in fields {
                assert_kept(&format!("{path}.{name}"), old, &new[name]);
            }
        }
        (Value::Array(old), Value::Array(new)) if old.len() == new.len() => {
            for (old, new) in old.iter().zip(new) {
                assert_kept(path, old, new);
            }
        }
        _ => assert_eq!(old, new, "{path}"),
    }
}
