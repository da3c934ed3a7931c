//! A stand-in for a schema registry, and Confluent's client as the reader of Avro topics.

use std::process::Command;

use serde_json::{Value, json};

use super::process::{http, stdout_of, tool};
use super::{Kafka, Process, free_port, install};

pub struct Registry {
    pub port: u16,
    _process: Process,
}

fn python(program: &str) -> Command {
    let mut python = tool("avro/bin/python");
    python.env_clear().args(["-c", program]);
    python
}

impl Registry {
    pub const PASSWORD: &str = "hunter2%41+/";

    pub fn start() -> Self {
        install("avro");
        let (port, mut command) = (free_port(), python(include_str!("registry.py")));
        command.args([port.to_string(), format!("me:{}", Self::PASSWORD)]);
        let mut process = Process::spawn("the registry", &mut command);
        process.until_listening(port);
        Self {
            port,
            _process: process,
        }
    }

    pub fn url(&self) -> String {
        format!("http://127.0.0.1:{}", self.port)
    }

    /// For this registry and the shared broker.
    pub fn secret(&self) -> String {
        json!({
            "type": "kafka", "bootstrapServers": Kafka::shared().bootstrap(),
            "schemaRegistryUrl": self.url(),
            "schemaRegistryUsername": "me", "schemaRegistryPassword": Self::PASSWORD,
        })
        .to_string()
    }

    pub fn subjects(&self) -> Vec<String> {
        let request = http().get(self.url() + "/subjects");
        let request = request.basic_auth("me", Some(Self::PASSWORD));
        request.send().unwrap().json().unwrap()
    }

    /// Each topic's keys and values. A tombstone's value is null.
    pub fn records(&self, topics: &[String]) -> Vec<Vec<(String, Value)>> {
        let login = format!("me:{}", Self::PASSWORD);
        let mut reader = python(include_str!("avro_records.py"));
        reader.args([Kafka::shared().bootstrap(), self.url(), login]);
        serde_json::from_str(&stdout_of(reader.args(topics))).unwrap()
    }
}
