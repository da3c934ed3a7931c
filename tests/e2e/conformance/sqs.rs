use super::{Subject, balances};
use crate::support::*;

struct Fifo(Queue, Proxy);

impl Subject for Fifo {
    const COMMIT: &str = "_gs_event_id";

    fn start(_: &World) -> Self {
        let queue = Queue::fifo();
        let proxy = Proxy::to(queue.port);
        Self(queue, proxy)
    }

    fn proxy(&self) -> &Proxy {
        &self.1
    }

    fn keys(&self) -> String {
        let url = self.0.url_on(self.1.port);
        format!("type: sqs, queue_url: '{url}', secret_name: SUBJECT")
    }

    fn secret(&self) -> String {
        Queue::SECRET.into()
    }

    fn accounts(&self) -> Vec<String> {
        balances(&self.0.state())
    }

    fn unique_event_ids(&self) -> Vec<String> {
        let events = self.0.events().into_iter();
        events
            .map(|event| event["_gs_event_id"].to_string())
            .collect()
    }
}

conformance!(Fifo);
