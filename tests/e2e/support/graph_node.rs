//! The real graph-node, indexing `tests/subgraph` on a local chain.

use std::sync::Mutex;

use graphql_parser::schema::{Definition, Type, TypeDefinition};
use inflector::Inflector;
use reqwest::blocking::Client;
use serde_json::{Value, json};
use tempfile::TempDir;

use super::process::{http, stdout_of};
use super::{
    Db, Deployment, Process, assert_same_rows, deployment_id, free_port, ident, install, script,
    temp_dir,
};

pub struct GraphNode {
    db: Db,
    node: Mutex<Process>,
    chain: Process,
    chain_port: u16,
    graphql_port: u16,
    admin_port: u16,
    http: Client,
    dir: TempDir,
}

impl GraphNode {
    /// For [`Self::with`]: every prune swaps the tables for copies.
    pub const PRUNE_BY_REBUILD: &[(&str, &str)] = &[
        ("GRAPH_STORE_HISTORY_REBUILD_THRESHOLD", "0.01"),
        ("GRAPH_STORE_HISTORY_DELETE_THRESHOLD", "0.001"),
    ];
    /// For [`Self::with`]: every prune deletes.
    pub const PRUNE_BY_DELETE: &[(&str, &str)] = &[
        ("GRAPH_STORE_HISTORY_REBUILD_THRESHOLD", "1.0"),
        ("GRAPH_STORE_HISTORY_DELETE_THRESHOLD", "0.001"),
    ];

    /// On an empty database. Beside what is deployed later it has the idle `subgraph-0`.
    pub fn start(db: &Db) -> Self {
        Self::with(db, &db.url(), &[])
    }

    /// Connecting by a URL, as for a role of its own, and with environment variables.
    pub fn with(db: &Db, url: &str, env: &[(&str, &str)]) -> Self {
        install("graph-node");
        let ports @ [chain_port, graphql_port, admin_port, _, _] =
            std::array::from_fn(|_| free_port());

        let mut chain = Process::spawn(
            "the chain",
            script("services/chain").arg(chain_port.to_string()),
        );
        chain.until_listening(chain_port);
        let dir = temp_dir();
        let mut command = script("services/graph-node");
        command
            .arg(dir.path())
            .arg(url)
            .args(ports.map(|port| port.to_string()));
        let mut node = Process::spawn(
            "graph-node",
            command.env("GRAPH_LOG", "info").envs(env.iter().copied()),
        );
        node.until("graph-node is up", || db.has("subgraphs.subgraph_version"));

        Self {
            db: db.clone(),
            node: node.into(),
            chain,
            chain_port,
            graphql_port,
            admin_port,
            http: http(),
            dir,
        }
    }

    /// Deploys under a name, which moves if it exists. The options are those of
    /// `scripts/services/deploy`: `--v2`, `--prune BLOCKS`, `--graft BASE_ID BLOCK`.
    pub fn deploy(&self, name: &str, options: &[&str]) -> Deployment {
        let id = deployment_id(&format!("{name} {}", self.db.count("deployment_schemas")));
        let mut command = script("services/deploy");
        stdout_of(
            command
                .arg(self.dir.path())
                .args([&self.admin_port.to_string(), name, &id])
                .args(options),
        );
        let number = self.db.value(&format!(
            "select id from deployment_schemas where subgraph = '{id}'"
        ));
        Deployment::new(&self.db, &id, number.parse().unwrap())
    }

    /// Makes a deployment's files available under a new id, as if on IPFS, and returns that id.
    pub fn publish_copy_of(&self, deployment: &Deployment, label: &str) -> String {
        let (id, files) = (deployment_id(label), self.dir.path().join("build"));
        std::fs::copy(files.join(&deployment.id), files.join(&id)).unwrap();
        id
    }

    pub fn admin_url(&self) -> String {
        format!("http://127.0.0.1:{}", self.admin_port)
    }

    #[track_caller]
    fn post(&self, port: u16, path: &str, body: Value) -> Value {
        let url = format!("http://127.0.0.1:{port}{path}");
        let reply: Value = self
            .http
            .post(url)
            .json(&body)
            .send()
            .unwrap()
            .json()
            .unwrap();
        assert!(
            reply.get("error").or(reply.get("errors")).is_none(),
            "{body} gave {reply}"
        );
        reply
    }

    fn call_chain(&self, method: &str, params: Value) -> Value {
        let call = json!({"jsonrpc": "2.0", "id": 1, "method": method, "params": params});
        self.post(self.chain_port, "/", call)["result"].take()
    }

    /// Makes blocks 20 minutes apart, so that aggregations fill. graph-node writes a batch when it
    /// is over ten blocks behind.
    pub fn mine(&self, blocks: u32) {
        self.call_chain("anvil_mine", json!([blocks, 1200]));
    }

    /// Replaces up to ten of the newest blocks and adds one. graph-node reverts only what it has
    /// indexed, so `sync` first.
    pub fn reorg(&self, depth: u32) {
        self.call_chain("anvil_reorg", json!([depth, []]));
        self.mine(1);
    }

    /// Waits until the deployment has indexed the chain's newest block, and returns its number.
    #[track_caller]
    pub fn sync(&self, deployment: &Deployment) -> i32 {
        let block = self.call_chain("eth_getBlockByNumber", json!(["latest", false]));
        let hash = &block["hash"].as_str().unwrap()[2..];
        self.node
            .lock()
            .unwrap()
            .until("graph-node has synced", || deployment.head_hash() == hash);
        deployment.head().unwrap()
    }

    #[track_caller]
    pub fn graphql(&self, deployment: &Deployment, query: &str) -> Value {
        self.post(
            self.graphql_port,
            &format!("/subgraphs/id/{}", deployment.id),
            json!({"query": query}),
        )["data"]
            .take()
    }

    /// GraphQL's answer for a table's entities at the head: objects keyed by column name.
    /// References are left out, because GraphQL resolves them and ours may dangle.
    pub fn entities(&self, deployment: &Deployment, table: &str) -> Vec<Value> {
        self.entities_at(deployment, table, deployment.head().unwrap())
    }

    pub fn entities_at(&self, deployment: &Deployment, table: &str, block: i32) -> Vec<Value> {
        let (entity, interval) = entity_of(table);
        let list = match interval {
            Some(interval) => format!(
                "{}_collection(interval: {interval},",
                entity.to_camel_case()
            ),
            None => format!("{}s(", entity.to_camel_case()),
        };
        let fields = fields(deployment, table)
            .into_iter()
            .map(|(name, _, _)| format!("{}: {name} ", name.to_snake_case()));
        let query = format!(
            "{{ rows: {list} first: 1000, block: {{number: {block}}}) {{ {} }} }}",
            fields.collect::<String>()
        );
        // The query side learns of a new head a moment after the commit.
        let indexed = || {
            self.graphql(deployment, "{ _meta { block { number } } }")["_meta"]["block"]["number"]
                .as_i64()
        };
        self.node
            .lock()
            .unwrap()
            .until("GraphQL has the block", || indexed() >= Some(block.into()));
        let rows = self.graphql(deployment, &query)["rows"]
            .as_array()
            .unwrap()
            .clone();
        assert!(rows.len() < 1000, "more than one page of {table}");
        rows
    }

    /// Checks a Postgres sink's latest state against GraphQL. `from` is SQL: a table's name,
    /// perhaps with a `where`.
    #[track_caller]
    pub fn assert_graphql(&self, deployment: &Deployment, table: &str, sink: &Db, from: &str) {
        self.assert_graphql_at(deployment, table, deployment.head().unwrap(), sink, from);
    }

    #[track_caller]
    pub fn assert_graphql_at(
        &self,
        deployment: &Deployment,
        table: &str,
        block: i32,
        sink: &Db,
        from: &str,
    ) {
        let spell = |kind: &str, value: &str| match kind {
            "Int" | "Boolean" => value.to_string(),
            "Bytes" => format!("'0x' || encode({value}, 'hex')"),
            "Timestamp" => format!("(extract(epoch from {value}) * 1000000)::int8::text"),
            "BigDecimal" => format!("trim_scale({value})::text"),
            _ => format!("{value}::text"),
        };
        let pair = |(name, kind, list): (String, String, bool)| {
            let column = ident(&name.to_snake_case());
            let value = match list {
                true => format!(
                    "case when {column} is not null then array(select {} from unnest({column}) item) end",
                    spell(&kind, "item")
                ),
                false => spell(&kind, &column),
            };
            format!("'{}', {value}", name.to_snake_case())
        };
        let pairs: Vec<_> = fields(deployment, table).into_iter().map(pair).collect();
        let rows = sink.column(&format!(
            "select json_build_object({}) from {from}",
            pairs.join(", ")
        ));
        let actual: Vec<_> = rows
            .iter()
            .map(|row| sorted(serde_json::from_str(row).unwrap()))
            .collect();
        let expected: Vec<_> = self
            .entities_at(deployment, table, block)
            .into_iter()
            .map(sorted)
            .collect();
        assert_same_rows(&format!("{from}, by GraphQL,"), &expected, &actual);
    }
}

fn sorted(mut value: Value) -> Value {
    value.sort_all_objects();
    value
}

/// The GraphQL type behind a table, and an aggregation's interval.
fn entity_of(table: &str) -> (String, Option<&str>) {
    match table.rsplit_once('_') {
        Some((name, interval @ ("hour" | "day"))) => (name.to_pascal_case(), Some(interval)),
        _ => (table.to_pascal_case(), None),
    }
}

/// The fields that are no references: name, type, and whether it is a list.
fn fields(deployment: &Deployment, table: &str) -> Vec<(String, String, bool)> {
    let text = deployment.db.value(&format!(
        "select schema from subgraphs.subgraph_manifest where id = {}",
        deployment.number
    ));
    let schema = graphql_parser::parse_schema::<String>(&text).unwrap();
    let objects = Vec::from_iter(schema.definitions.iter().filter_map(
        |definition| match definition {
            Definition::TypeDefinition(TypeDefinition::Object(object)) => Some(object),
            _ => None,
        },
    ));
    let entity = objects
        .iter()
        .find(|object| object.name == entity_of(table).0)
        .expect("no such entity");
    let field = |name: &String, kind: &Type<String>| {
        let kind = kind.to_string();
        (
            name.clone(),
            kind.trim_matches(['[', ']', '!']).to_string(),
            kind.starts_with('['),
        )
    };
    let fields = entity
        .fields
        .iter()
        .map(|found| field(&found.name, &found.field_type));
    fields
        .filter(|(_, kind, _)| objects.iter().all(|object| object.name != *kind))
        .collect()
}
