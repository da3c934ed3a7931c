//! The Parquet types that `schema_override` can give a number.

use std::fmt;

use bigdecimal::num_bigint::{BigInt, Sign};
use bigdecimal::{BigDecimal, RoundingMode, ToPrimitive};

use crate::model::{Error, Result};

/// Arrow's widest decimal.
const MAX_PRECISION: u8 = 76;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum NumberType {
    Int,
    BigInt,
    Double,
    Decimal { precision: u8, scale: u8 },
}

impl NumberType {
    pub const NAMES: &str = "`int`, `bigint`, `double`, or `decimal(P, S)` with P from 1 to 76";

    pub fn named(name: &str) -> Option<Self> {
        let name = name.to_lowercase().replace(' ', "");
        Some(match name.as_str() {
            "int" | "integer" | "int32" => Self::Int,
            "bigint" | "int64" => Self::BigInt,
            "double" => Self::Double,
            _ => {
                let size = name.strip_prefix("decimal(")?.strip_suffix(')')?;
                let (precision, scale) = size.split_once(',').unwrap_or((size, "0"));
                let (precision, scale) = (precision.parse().ok()?, scale.parse().ok()?);
                let is_valid = (1..=MAX_PRECISION).contains(&precision) && scale <= precision;
                is_valid.then_some(Self::Decimal { precision, scale })?
            }
        })
    }

    /// The bytes of a decimal with so many digits.
    pub fn width(precision: u8) -> usize {
        if precision <= 38 { 16 } else { 32 }
    }

    /// Returns an integer, or a double's bits. A decimal is appended to `bytes`, and then this returns
    /// where it ends.
    pub fn encode(self, plain: &str, bytes: &mut Vec<u8>) -> Result<i64> {
        let encoded = match self {
            Self::Int => units(plain, 0).and_then(|n| n.to_i32()).map(i64::from),
            Self::BigInt => units(plain, 0).and_then(|n| n.to_i64()),
            Self::Double => {
                let double = plain.parse().ok().filter(|double: &f64| double.is_finite());
                double.map(|double| double.to_bits().cast_signed())
            }
            Self::Decimal { precision, scale } => {
                let limit = BigInt::from(10).pow(precision.into());
                let units = units(plain, scale).filter(|n| n.magnitude() < limit.magnitude());
                units.map(|units| {
                    let digits = units.to_signed_bytes_be();
                    let fill = if units.sign() == Sign::Minus { 0xff } else { 0 };
                    bytes.resize(bytes.len() + Self::width(precision) - digits.len(), fill);
                    bytes.extend(digits);
                    bytes.len() as i64
                })
            }
        };
        encoded.ok_or_else(|| {
            let cut = if plain.len() > 80 { "…" } else { "" };
            Error::definite(format!("{plain:.80}{cut} does not fit {self}"))
                .remedy("name a wider type in `schema_override`, or scale the value in a transform")
        })
    }
}

/// The number in units of its last place.
fn units(plain: &str, scale: u8) -> Option<BigInt> {
    let number: BigDecimal = plain.parse().ok()?;
    let rounded = number.with_scale_round(scale.into(), RoundingMode::HalfUp);
    Some(rounded.into_bigint_and_scale().0)
}

/// Fingerprints have this spelling, so a change to it reloads users' sinks.
impl fmt::Display for NumberType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Int => f.write_str("int"),
            Self::BigInt => f.write_str("bigint"),
            Self::Double => f.write_str("double"),
            Self::Decimal { precision, scale } => write!(f, "decimal({precision},{scale})"),
        }
    }
}
