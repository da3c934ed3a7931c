//! The `kafka` sink. Records and the checkpoint commit in one transaction, so a `read_committed`
//! consumer sees each event once. `docs/kafka.md` is its manual.

mod avro;
mod checkpoints;
mod claims;
mod cluster;
mod errors;
mod format;
mod log;
mod options;
mod prepared;
mod producer;
mod records;
mod secret;
mod settings;
mod tags;
mod topic;
mod upgrade;

use self::log::KafkaLog;
use self::options::KafkaOptions;
use self::settings::Settings;
use super::protocol::events::read_back::{CAPABILITIES, over_records};
use super::{Context, Destination, OptionsFormat, SecretKey, Sink, SinkType};
use crate::model::Result;

pub static TYPE: SinkType = SinkType {
    name: "kafka",
    options: OptionsFormat::of::<KafkaOptions>(),
    secret: SecretKey::Required("The secret that names the brokers."),
    presets: &[options::PRESET],
    capabilities: |_| CAPABILITIES,
    connect: |destination, context| Box::pin(async { connect(destination, context) }),
};

fn connect(destination: &Destination, context: &Context) -> Result<Box<dyn Sink>> {
    let settings = Settings::new(destination, context)?;
    // Keeps OpenSSL from freeing its state at exit, under librdkafka's threads.
    openssl_sys::init();
    let place = format!("Kafka at {}", settings.brokers());
    let runtime = tokio::runtime::Handle::current();
    over_records(context, destination, place, |closed| {
        KafkaLog::connect(settings, closed, runtime)
    })
}
