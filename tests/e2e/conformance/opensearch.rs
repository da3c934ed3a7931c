use serde_json::json;

use super::{Subject, balances};
use crate::support::*;

pub struct Index<const ELASTIC: bool>(OpenSearch, Proxy);

impl<const ELASTIC: bool> Subject for Index<ELASTIC> {
    const COMMIT: &str = "_account/_bulk";

    fn start(_: &World) -> Self {
        let search = OpenSearch::new();
        let proxy = Proxy::to(search.port);
        Self(search, proxy)
    }

    fn proxy(&self) -> &Proxy {
        &self.1
    }

    fn keys(&self) -> String {
        let (kind, prefix) = (kind(ELASTIC), &self.0.prefix);
        format!("type: {kind}, index: {prefix}_account, secret_name: SUBJECT")
    }

    fn secret(&self) -> String {
        let host = format!("http://127.0.0.1:{}", self.1.port);
        json!({"type": kind(ELASTIC), "host": host, "username": "me", "password": "mine"})
            .to_string()
    }

    fn accounts(&self) -> Vec<String> {
        balances(&self.0.state("account"))
    }
}

/// As Goldsky spells it.
fn kind(elastic: bool) -> &'static str {
    if elastic {
        "elasticSearch"
    } else {
        "opensearch"
    }
}

conformance!(Index<false>);
