//! A real Kafka broker, read with kcat: a consumer that shares no code of ours.

use std::collections::BTreeMap;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::path::PathBuf;
use std::process::Command;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{LazyLock, Mutex};

use serde_json::{Value, json};
use tempfile::TempDir;

use super::process::stdout_of;
use super::{Process, Proxy, free_port, install, script, temp_dir};

pub struct Kafka {
    /// Plain text, with no login.
    pub port: u16,
    /// TLS and SASL, on a broker from [`Self::with_tls`].
    pub tls_port: u16,
    controller_port: u16,
    options: Vec<String>,
    proxies: Mutex<Vec<Proxy>>,
    process: Option<Process>,
    dir: TempDir,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Record {
    pub partition: i64,
    pub offset: i64,
    pub key: String,
    /// None for a tombstone.
    pub value: Option<Value>,
    pub headers: BTreeMap<String, String>,
}

impl Kafka {
    pub const USER: &str = "graphtap";
    pub const PASSWORD: &str = "graphtap-password";

    /// One broker for the whole test binary, with both listeners. Name topics with [`Self::topic`].
    pub fn shared() -> &'static Self {
        static SHARED: LazyLock<Kafka> = LazyLock::new(|| Kafka::launch(free_port(), 13, &[]));
        &SHARED
    }

    /// A broker of the test's own, with properties such as `message.max.bytes=2000`.
    pub fn with(properties: &[&str]) -> Self {
        Self::launch(0, 0, properties)
    }

    /// The same, with a second listener that takes TLS and SASL PLAIN or SCRAM.
    pub fn with_tls(properties: &[&str]) -> Self {
        Self::launch(free_port(), 0, properties)
    }

    fn launch(tls_port: u16, proxies: usize, properties: &[&str]) -> Self {
        install("kafka");
        let mut options = Vec::new();
        if tls_port != 0 {
            options.extend(["--tls".into(), tls_port.to_string()]);
        }
        let mut proxied = |port: u16| {
            let proxy = Proxy::to(port);
            options.extend(["--behind".into(), port.to_string(), proxy.port.to_string()]);
            proxy
        };
        let proxies = Mutex::new((0..proxies).map(|_| proxied(free_port())).collect());
        options.extend(properties.iter().map(|property| property.to_string()));
        let mut kafka = Self {
            port: free_port(),
            tls_port,
            controller_port: free_port(),
            options,
            proxies,
            process: None,
            dir: temp_dir(),
        };
        kafka.resume();
        kafka
    }

    /// A way to the shared broker that no other test has, and that its clients stay on.
    pub fn proxy(&self) -> Proxy {
        let proxy = self.proxies.lock().unwrap().pop();
        proxy.expect("launch the shared broker with more proxies")
    }

    pub fn bootstrap(&self) -> String {
        format!("127.0.0.1:{}", self.port)
    }

    /// A secret for the plain listener, in Goldsky's JSON.
    pub fn secret(&self) -> String {
        json!({"type": "kafka", "bootstrapServers": self.bootstrap(), "securityProtocol": "PLAINTEXT"}).to_string()
    }

    /// The authority behind the TLS listener's certificate.
    pub fn ca_file(&self) -> PathBuf {
        self.dir.path().join("ca.pem")
    }

    /// A name that no other test has. Pipelines on the shared broker need one too.
    pub fn topic(&self, prefix: &str) -> String {
        static NEXT: AtomicU32 = AtomicU32::new(0);
        format!("{prefix}-{}", NEXT.fetch_add(1, Ordering::Relaxed))
    }

    /// kcat, pointed at the plain listener.
    pub fn kcat(&self) -> Command {
        let mut command = Command::new("kcat");
        command.args(["-b", &self.bootstrap()]);
        command
    }

    /// Each topic's metadata, by name.
    pub fn topics(&self) -> BTreeMap<String, Value> {
        let metadata: Value =
            serde_json::from_str(&stdout_of(self.kcat().args(["-L", "-J"]))).unwrap();
        let named = |topic: &Value| (topic["topic"].as_str().unwrap().into(), topic.clone());
        metadata["topics"]
            .as_array()
            .unwrap()
            .iter()
            .map(named)
            .collect()
    }

    pub fn has_topic(&self, topic: &str) -> bool {
        self.topics().contains_key(topic)
    }

    /// What a `read_committed` consumer sees, a line for each record. A missing topic is empty.
    fn consume(&self, topic: &str, format: &str) -> String {
        if !self.has_topic(topic) {
            return String::new();
        }
        let options = "-C -e -q -X isolation.level=read_committed -X fetch.wait.max.ms=10";
        stdout_of(
            self.kcat()
                .args(options.split(' '))
                .args([format, "-t", topic]),
        )
    }

    /// By partition and offset.
    pub fn records(&self, topic: &str) -> Vec<Record> {
        let lines = self.consume(topic, "-J");
        let mut records: Vec<_> = lines.lines().map(parse_record).collect();
        records.sort_by_key(|record| (record.partition, record.offset));
        records
    }

    /// Of every record, whatever the format of its value.
    pub fn event_ids(&self, topic: &str) -> Vec<String> {
        let id = |headers: &str| {
            let mut headers = headers.split(',');
            let id = headers.find_map(|header| header.strip_prefix("graphtap.event_id="));
            id.unwrap().to_owned()
        };
        self.consume(topic, "-f%h\n").lines().map(id).collect()
    }

    /// The last value of each key that has not been tombstoned.
    pub fn fold(&self, topic: &str) -> BTreeMap<String, Value> {
        let last: BTreeMap<_, _> = self
            .records(topic)
            .into_iter()
            .map(|record| (record.key, record.value))
            .collect();
        last.into_iter()
            .filter_map(|(key, value)| Some((key, value?)))
            .collect()
    }

    /// Lets [`Self::USER`] do something with the resources whose names have a prefix. Neither kcat
    /// nor the client library can, so this writes a CreateAcls request, version 1, by itself.
    pub fn allow(&self, resource: &str, prefix: &str, operations: &[&str]) {
        const PREFIXED: u8 = 4;
        const ALLOW: u8 = 3;
        let code = |name, codes: [(&str, u8); 3]| BTreeMap::from(codes)[name];
        let string = |text: &str| [&(text.len() as u16).to_be_bytes(), text.as_bytes()].concat();
        let mut request = [&[0, 30, 0, 1, 0, 0, 0, 0][..], &string("harness")].concat();
        request.extend((operations.len() as u32).to_be_bytes());
        for operation in operations {
            request.push(code(
                resource,
                [("TOPIC", 2), ("GROUP", 3), ("TRANSACTIONAL_ID", 5)],
            ));
            request.extend(string(prefix));
            request.push(PREFIXED);
            request.extend([string(&format!("User:{}", Self::USER)), string("*")].concat());
            request.extend([
                code(operation, [("READ", 3), ("WRITE", 4), ("CREATE", 5)]),
                ALLOW,
            ]);
        }
        let mut broker = TcpStream::connect(self.bootstrap()).unwrap();
        broker
            .write_all(&[&(request.len() as u32).to_be_bytes()[..], &request].concat())
            .unwrap();
        let mut reply = [0; 18];
        broker.read_exact(&mut reply).unwrap();
        assert_eq!(reply[16..], [0, 0], "the first ACL's error code");
    }

    /// A clean shutdown, waited for.
    pub fn stop(&mut self) {
        let mut process = self.process.take().expect("the broker is stopped");
        process.signal("TERM");
        process.wait();
    }

    pub fn crash(&mut self) {
        self.process = None;
    }

    /// Starts again, on the same ports, after `stop` or `crash`.
    pub fn resume(&mut self) {
        let mut command = script("services/kafka");
        command
            .arg(self.dir.path())
            .args([self.port, self.controller_port].map(|port| port.to_string()));
        let mut process = Process::spawn("Kafka", command.args(&self.options));
        process.until("Kafka is up", || self.lists_broker(1));
        self.process = Some(process);
    }

    /// Another broker of this cluster, for as long as the result is kept.
    pub fn add_broker(&self, id: u32) -> (Process, TempDir) {
        let (dir, port) = (temp_dir(), free_port());
        let meta = std::fs::read_to_string(self.dir.path().join("data/meta.properties")).unwrap();
        let cluster = meta
            .lines()
            .find_map(|line| line.strip_prefix("cluster.id="));
        let mut command = script("services/kafka");
        command
            .env("KAFKA_CLUSTER_ID", cluster.unwrap())
            .arg(dir.path())
            .args([port, self.controller_port].map(|port| port.to_string()))
            .args(&self.options)
            .args(["process.roles=broker", &format!("node.id={id}")])
            .arg(format!("listeners=PLAINTEXT://127.0.0.1:{port}"));
        let mut process = Process::spawn("Kafka", &mut command);
        process.until("the broker has joined", || self.lists_broker(id));
        (process, dir)
    }

    fn lists_broker(&self, id: u32) -> bool {
        let listed = self.kcat().args(["-L", "-m", "1"]).output().unwrap().stdout;
        String::from_utf8_lossy(&listed).contains(&format!("broker {id} at"))
    }

    pub fn restart(&mut self) {
        self.stop();
        self.resume();
    }
}

fn parse_record(line: &str) -> Record {
    let record: Value = serde_json::from_str(line).unwrap();
    let text = |value: &Value| value.as_str().unwrap_or_default().to_string();
    let headers = record["headers"]
        .as_array()
        .map(Vec::as_slice)
        .unwrap_or_default();
    Record {
        partition: record["partition"].as_i64().unwrap(),
        offset: record["offset"].as_i64().unwrap(),
        key: text(&record["key"]),
        value: record["payload"]
            .as_str()
            .map(|payload| serde_json::from_str(payload).unwrap()),
        headers: headers
            .chunks(2)
            .map(|pair| (text(&pair[0]), text(&pair[1])))
            .collect(),
    }
}
