//! Values in Avro, framed as Confluent's clients do: a zero byte, the schema's id, and the record.

mod decode;
mod encode;
mod registry;
mod schema;

pub use decode::Decoder;
pub use encode::Encoder;
pub use registry::{Address, Registry};

/// The schema's id and the record, if the value is framed. JSON never starts with a zero byte.
pub fn unframe(value: &[u8]) -> Option<(u32, &[u8])> {
    let (id, record) = value.strip_prefix(&[0])?.split_first_chunk()?;
    Some((u32::from_be_bytes(*id), record))
}
