//! A real OpenSearch.

use std::sync::LazyLock;
use std::sync::atomic::{AtomicU32, Ordering};

use reqwest::blocking::Client;
use serde_json::{Value, json};
use tempfile::TempDir;

use super::process::http;
use super::{Process, free_port, install, pipeline_to, script, temp_dir};

static CLIENT: LazyLock<Client> = LazyLock::new(http);

static SERVER: LazyLock<(u16, Process, TempDir)> = LazyLock::new(|| {
    install("opensearch");
    let (port, dir) = (free_port(), temp_dir());
    let mut command = script("services/opensearch");
    command.arg(dir.path());
    command.args([port, free_port()].map(|port| port.to_string()));
    let mut process = Process::spawn("opensearch", &mut command);
    let health =
        format!("http://127.0.0.1:{port}/_cluster/health?wait_for_status=green&timeout=1s");
    process.until("it is ready", || {
        (CLIENT.get(&health).send()).is_ok_and(|reply| reply.status().is_success())
    });
    (port, process, dir)
});

/// Indexes of the test's own, on a shared cluster.
pub struct OpenSearch {
    pub port: u16,
    /// Of its indexes' names, and the name of its pipeline.
    pub prefix: String,
}

impl OpenSearch {
    pub fn new() -> Self {
        static TESTS: AtomicU32 = AtomicU32::new(0);
        Self {
            port: SERVER.0,
            prefix: format!("test{}", TESTS.fetch_add(1, Ordering::Relaxed)),
        }
    }

    pub fn url(&self) -> String {
        format!("http://127.0.0.1:{}", self.port)
    }

    /// As [`pipeline_to`], to the cluster in the secret `SEARCH`.
    pub fn pipeline(&self, more_keys: &str, latest: &[&str], history: &[&str]) -> String {
        let name = &self.prefix;
        let keys =
            format!("type: opensearch, index: {name}_STREAM, secret_name: SEARCH, {more_keys}");
        format!("name: {name}\n{}", pipeline_to(&keys, latest, history))
    }

    /// `request` is such as `PUT ~account/_settings`, where `~` stands for the prefix.
    pub fn try_call(&self, request: &str, body: Value) -> Result<Value, Value> {
        let (method, path) = request.split_once(' ').unwrap();
        let path = path.replace('~', &format!("{}_", self.prefix));
        let mut request = CLIENT.request(method.parse().unwrap(), format!("{}/{path}", self.url()));
        if !body.is_null() {
            request = request.json(&body);
        }
        let reply = request.send().unwrap();
        match reply.status().is_success() {
            true => Ok(reply.json().unwrap()),
            false => Err(reply.json().unwrap()),
        }
    }

    #[track_caller]
    pub fn call(&self, request: &str, body: Value) -> Value {
        self.try_call(request, body).unwrap()
    }

    /// The documents that a query finds, or none if there is no such index.
    pub fn find(&self, index: &str, query: Value) -> Vec<Value> {
        let search = json!({"query": query, "size": 10_000});
        let found = self
            .try_call(&format!("POST ~{index}/_refresh"), Value::Null)
            .and_then(|_| self.try_call(&format!("POST ~{index}/_search"), search))
            .unwrap_or_default();
        let hits = found["hits"]["hits"].as_array().into_iter().flatten();
        hits.map(|hit| hit["_source"].clone()).collect()
    }

    pub fn state(&self, index: &str) -> Vec<Value> {
        self.find(index, json!({"match_all": {}}))
    }
}
