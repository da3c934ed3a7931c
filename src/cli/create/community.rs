//! Subgraphs that others have published, and deploying one through graph-node's admin API.

use std::path::Path;
use std::time::Duration;

use serde::Deserialize;
use serde_json::{Value, json};
use url::Url;

use crate::model::{Error, Result, causes, printable};
use crate::pipeline::is_deployment_id;
use crate::sink::endpoint;

const BUILT_IN: &str = include_str!("../../../config/community.toml");

/// graph-node fetches the subgraph's files from IPFS before it answers.
const DEPLOY_TIMEOUT: Duration = Duration::from_secs(300);

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    subgraph: Vec<Published>,
}

#[derive(Debug, Clone, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Published {
    pub name: String,
    pub deployment: String,
    pub description: Option<String>,
    pub network: Option<String>,
    /// Where the id was announced.
    pub published: Option<String>,
}

pub fn catalog(path: Option<&Path>) -> Result<Vec<Published>> {
    let Some(path) = path else {
        return parse(BUILT_IN);
    };
    std::fs::read_to_string(path)
        .map_err(|error| Error::invalid(format!("cannot be read: {error}")))
        .and_then(|text| parse(&text))
        .map_err(|error| error.at(path.display()))
}

fn parse(text: &str) -> Result<Vec<Published>> {
    let file: File = toml::from_str(text).map_err(|error| {
        let lines: Vec<String> = error.to_string().lines().map(printable).collect();
        Error::invalid(lines.join("\n"))
            .remedy("each entry is a [[subgraph]] table with a name and a deployment")
    })?;
    for entry in &file.subgraph {
        check_id(&entry.deployment)
            .map_err(|fault| Error::invalid(fault).at(printable(&entry.name)))?;
    }
    Ok(file.subgraph)
}

pub fn check_id(id: &str) -> Result<(), &'static str> {
    is_deployment_id(id)
        .then_some(())
        .ok_or("a deployment id is 46 letters and digits, and begins with Qm")
}

pub struct Admin {
    url: Url,
}

impl Admin {
    pub fn new(url: &str) -> Result<Self> {
        let url =
            Url::parse(url).map_err(|error| Error::invalid(error.to_string()).at("--admin-url"))?;
        Ok(Self { url })
    }

    /// The address without the parts that may hold a secret.
    pub fn origin(&self) -> String {
        endpoint::origin(&self.url)
    }

    pub async fn deploy(&self, name: &str, id: &str) -> Result<()> {
        self.call("subgraph_create", json!({ "name": name }))
            .await?;
        self.call("subgraph_deploy", json!({ "name": name, "ipfs_hash": id }))
            .await
    }

    async fn call(&self, method: &str, params: Value) -> Result<()> {
        let request = json!({ "jsonrpc": "2.0", "id": 1, "method": method, "params": params });
        let exchange = async {
            let client = reqwest::Client::builder().timeout(DEPLOY_TIMEOUT).build()?;
            let response = client.post(self.url.clone()).json(&request).send().await?;
            response.error_for_status()?.json::<Value>().await
        };
        let unreachable = |cause: &str| {
            Error::definite(format!(
                "no admin API answers at {}: {cause}",
                self.origin()
            ))
            .remedy("pass graph-node's admin port, usually 8020, as --admin-url")
        };
        let reply = exchange
            .await
            .map_err(|error| unreachable(&causes(&error.without_url())))?;
        match (reply.pointer("/error/message").and_then(Value::as_str), reply.get("result")) {
            (Some(message), _) => Err(Error::definite(format!("graph-node refused {method}: {}", printable(message)))
                .remedy("graph-node needs a provider for the subgraph's network, and an IPFS node that can find its files")),
            (None, Some(_)) => Ok(()),
            (None, None) => Err(unreachable("the reply is not JSON-RPC")),
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn every_built_in_entry_says_where_it_was_published() {
        let entries = super::catalog(None).unwrap();
        assert!(!entries.is_empty());
        for entry in entries {
            assert!(entry.published.unwrap().starts_with("https://"));
        }
    }
}
