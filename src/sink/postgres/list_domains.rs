//! A statement takes one array for each column, and an array cannot hold arrays. It can hold values
//! of a domain over one, which spares the server the parsing of each list from text.

use crate::model::{Scalar, Type};

/// BigDecimal shares BigInt's.
pub const ITEMS: [Scalar; 7] = [
    Scalar::Boolean,
    Scalar::Int,
    Scalar::Int8,
    Scalar::BigInt,
    Scalar::Text,
    Scalar::Bytes,
    Scalar::Timestamp,
];

pub fn name(item: Scalar) -> String {
    format!("graphtap.{}_list", item.postgres_name().replace(' ', "_"))
}

/// No column has such a type, so nothing depends on the ones that this replaces.
pub fn create() -> String {
    String::from_iter(ITEMS.map(|item| {
        let (name, list) = (name(item), Type::list_of(item).postgres_name());
        format!("drop domain if exists {name}; create domain {name} as {list};")
    }))
}
