use super::Subject;
use crate::support::*;

struct Topic(String, Proxy);

impl Subject for Topic {
    /// The header of an EndTxn request: API key 26, version 1.
    const COMMIT: &str = "\0\x1a\0\x01";

    fn start(_: &World) -> Self {
        Self(
            Kafka::shared().topic("conformance"),
            Kafka::shared().proxy(),
        )
    }

    fn proxy(&self) -> &Proxy {
        &self.1
    }

    fn keys(&self) -> String {
        format!(
            "type: kafka, topic: {}, topic_partitions: 3, secret_name: SUBJECT",
            self.0
        )
    }

    fn secret(&self) -> String {
        format!("kafka://127.0.0.1:{}", self.1.port)
    }

    fn accounts(&self) -> Vec<String> {
        let rows = Kafka::shared().fold(&self.0).into_iter();
        rows.map(|(id, row)| format!("{id} {}", row["balance"].as_str().unwrap()))
            .collect()
    }

    fn unique_event_ids(&self) -> Vec<String> {
        Kafka::shared().event_ids(&self.0)
    }
}

conformance!(Topic);

mod avro {
    use std::collections::BTreeMap;

    use super::*;
    use crate::conformance::balances;

    /// Read by Confluent's client.
    struct AvroTopic(Topic, Registry);

    impl Subject for AvroTopic {
        const COMMIT: &str = Topic::COMMIT;

        fn start(world: &World) -> Self {
            Self(Topic::start(world), Registry::start())
        }

        fn proxy(&self) -> &Proxy {
            self.0.proxy()
        }

        fn keys(&self) -> String {
            self.0.keys() + ", data_format: avro"
        }

        fn secret(&self) -> String {
            let broker = format!("127.0.0.1:{}", self.proxy().port);
            self.1
                .secret()
                .replace(&Kafka::shared().bootstrap(), &broker)
        }

        fn accounts(&self) -> Vec<String> {
            let records = self.1.records(std::slice::from_ref(&self.0.0)).concat();
            let mut rows = Vec::from_iter(BTreeMap::from_iter(records).into_values());
            rows.retain(|row| !row.is_null());
            balances(&rows)
        }

        fn unique_event_ids(&self) -> Vec<String> {
            self.0.unique_event_ids()
        }
    }

    conformance!(AvroTopic);
}
