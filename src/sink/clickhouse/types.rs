//! ClickHouse's column types, and values in its RowBinary format. The server wraps or rounds what
//! does not fit, so every conversion is checked here.

use bigdecimal::num_bigint::{BigInt, Sign};

use crate::model::{Error, Result, Scalar, Type, Value, printable};
use crate::sink::encoding::JsonValues;
use crate::sink::json::{write_bare, write_value};
use crate::sink::varint;

const MICROS_SCALE: usize = 6;

/// A type that holds every value of `ty`. An array cannot be NULL.
pub fn default_name(ty: Type, nullable: bool) -> String {
    let scalar = match ty.scalar {
        Scalar::Boolean => "Bool",
        Scalar::Int => "Int32",
        Scalar::Int8 => "Int64",
        Scalar::Timestamp => "DateTime64(6, 'UTC')",
        Scalar::BigInt | Scalar::BigDecimal | Scalar::Text | Scalar::Bytes => "String",
    };
    match (ty.list, nullable) {
        (true, _) => format!("Array(Nullable({scalar}))"),
        (false, true) => format!("Nullable({scalar})"),
        (false, false) => scalar.into(),
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ColumnType {
    nullable: bool,
    kind: Kind,
}

#[derive(Debug, Clone, PartialEq, Eq)]
enum Kind {
    Bool,
    String,
    FixedString(usize),
    /// An integer or a decimal.
    Number(Number),
    /// Seconds since 1970.
    Time(Number),
    Array(Box<ColumnType>),
}

/// A little-endian integer that counts units of 10^-`scale`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
struct Number {
    bytes: usize,
    signed: bool,
    scale: usize,
    digits: usize,
}

impl ColumnType {
    /// Reads a name as the server spells it. `None` if the type cannot hold `ty`'s values exactly.
    pub fn parse(name: &str, ty: Type) -> Option<Self> {
        use Scalar::{BigDecimal, BigInt, Boolean, Bytes, Int, Int8, Text, Timestamp};
        let (family, inner) = match name.split_once('(') {
            Some((family, rest)) => (family, rest.strip_suffix(')')?),
            None => (name, ""),
        };
        let argument = |index| inner.split(',').nth(index)?.trim().parse::<usize>().ok();
        let number = |bytes, signed, scale| Number {
            bytes,
            signed,
            scale,
            digits: 78,
        };
        let kind = match (family, ty.scalar) {
            ("LowCardinality", _) => return Self::parse(inner, ty),
            ("Nullable", _) => {
                return Some(Self {
                    nullable: true,
                    ..Self::parse(inner, ty)?
                });
            }
            ("String", _) => Kind::String,
            ("Array", _) if ty.list => Kind::Array(Self::parse(inner, Type::of(ty.scalar))?.into()),
            _ if ty.list => return None,
            ("Bool", Boolean) => Kind::Bool,
            ("FixedString", Bytes | Text) => Kind::FixedString(argument(0)?),
            ("DateTime", Int | Int8 | BigInt | Timestamp) => Kind::Time(number(4, false, 0)),
            ("DateTime64", Int | Int8 | BigInt | Timestamp) => {
                Kind::Time(number(8, true, argument(0)?))
            }
            ("Decimal", Int | Int8 | BigInt | BigDecimal) => {
                let digits = argument(0)?;
                let widths = [(9, 4), (18, 8), (38, 16), (76, 32)];
                let (_, bytes) = widths.into_iter().find(|(most, _)| digits <= *most)?;
                Kind::Number(Number {
                    digits,
                    ..number(bytes, true, argument(1)?)
                })
            }
            (_, Int | Int8 | BigInt | BigDecimal | Timestamp) => {
                let bits: usize = family
                    .trim_start_matches('U')
                    .strip_prefix("Int")?
                    .parse()
                    .ok()?;
                Kind::Number(number(bits / 8, !family.starts_with('U'), 0))
            }
            _ => return None,
        };
        Some(Self {
            nullable: false,
            kind,
        })
    }

    /// Whether the two differ at most in taking NULL.
    pub fn matches(&self, other: &Self) -> bool {
        match (&self.kind, &other.kind) {
            (Kind::Array(mine), Kind::Array(theirs)) => mine.matches(theirs),
            (mine, theirs) => mine == theirs,
        }
    }

    pub fn is_array(&self) -> bool {
        matches!(self.kind, Kind::Array(_))
    }

    /// Appends NULL, or else zero, for a column that has no value.
    pub fn write_blank(&self, out: &mut Vec<u8>) {
        let zeros = match self.kind {
            _ if self.nullable => return out.push(1),
            Kind::Bool | Kind::String | Kind::Array(_) => 1,
            Kind::FixedString(length) => length,
            Kind::Number(number) | Kind::Time(number) => number.bytes,
        };
        out.resize(out.len() + zeros, 0);
    }

    pub fn write(&self, value: Value<'_>, scalar: Scalar, out: &mut Vec<u8>) -> Result<()> {
        if self.nullable {
            out.push(matches!(value, Value::Null).into());
        }
        let fits = match (&self.kind, value) {
            (_, Value::Null) => self.nullable,
            (Kind::Array(item), Value::List(list)) => {
                write_length(list.fields().count(), out);
                return list
                    .items()
                    .try_for_each(|value| item.write(value?, scalar, out));
            }
            (Kind::String, _) => return write_as_string(value, scalar, out),
            (Kind::Bool, Value::Boolean(value)) => {
                out.push(value.into());
                true
            }
            (Kind::FixedString(length), Value::Bytes(bytes)) => {
                out.extend_from_slice(bytes);
                bytes.len() == *length
            }
            (Kind::FixedString(length), Value::Text(text)) => {
                out.extend_from_slice(text.as_bytes());
                text.len() == *length
            }
            (Kind::Time(number), Value::Timestamp(micros)) => {
                number.write_small(micros, MICROS_SCALE, out)
            }
            (Kind::Number(number) | Kind::Time(number), _) => match value {
                Value::Int(value) => number.write_small(value.into(), 0, out),
                Value::Int8(value) | Value::Timestamp(value) => number.write_small(value, 0, out),
                Value::Numeric(value) => number.write_plain(&value.to_plain_string(), out),
                _ => false,
            },
            _ => false,
        };
        if fits { Ok(()) } else { Err(misfit(value)) }
    }
}

fn misfit(value: Value<'_>) -> Error {
    let mut text = String::new();
    if matches!(value, Value::Null) || value.write_text(&mut text).is_err() {
        text = "NULL".into();
    }
    let shown: String = printable(&text).chars().take(100).collect();
    let more = if shown.len() < text.len() { "…" } else { "" };
    Error::definite(format!("{shown}{more} does not fit"))
}

impl Number {
    /// Appends `value` × 10^-`scale`, and returns whether it fits.
    fn write_small(self, value: i64, scale: usize, out: &mut Vec<u8>) -> bool {
        let fits = self.bytes == 8 || self.bytes == 4 && i32::try_from(value).is_ok();
        if fits && self.signed && self.scale == scale && self.digits > 19 {
            out.extend(value.to_le_bytes().into_iter().take(self.bytes));
            return true;
        }
        let decimal = bigdecimal::BigDecimal::new(value.into(), scale as i64);
        self.write_plain(&decimal.normalized().to_plain_string(), out)
    }

    /// The same for plain notation with no trailing zeros after the point.
    fn write_plain(self, plain: &str, out: &mut Vec<u8>) -> bool {
        let (whole, fraction) = plain.split_once('.').unwrap_or((plain, ""));
        let units = format!("{whole}{fraction:0<0$}", self.scale);
        if fraction.len() > self.scale || units.trim_start_matches(['-', '0']).len() > self.digits {
            return false;
        }
        let Ok(units) = units.parse::<BigInt>() else {
            return false;
        };
        let negative = units.sign() == Sign::Minus;
        let mut bytes = if self.signed {
            units.to_signed_bytes_le()
        } else {
            units.to_bytes_le().1
        };
        let fits = bytes.len() <= self.bytes && (self.signed || !negative);
        bytes.resize(self.bytes, if negative { 0xff } else { 0 });
        out.extend_from_slice(&bytes);
        fits
    }
}

pub fn write_length(length: usize, out: &mut Vec<u8>) {
    varint::write(length as u64, out);
}

pub fn write_string(text: &[u8], out: &mut Vec<u8>) {
    write_length(text.len(), out);
    out.extend_from_slice(text);
}

/// As GraphQL spells it.
fn write_as_string(value: Value<'_>, scalar: Scalar, out: &mut Vec<u8>) -> Result<()> {
    if let Value::Text(text) = value {
        write_string(text.as_bytes(), out);
        return Ok(());
    }
    // The length goes first, but is known last.
    let start = out.len();
    match value {
        Value::List(_) => write_value(value, scalar, JsonValues::Graphql, out)?,
        _ => write_bare(value, scalar, JsonValues::Graphql, out)?,
    }
    let length = out.len() - start;
    write_length(length, out);
    out[start..].rotate_left(length);
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::Numeric;

    const MAX: &str =
        "115792089237316195423570985008687907853269984665640564039457584007913129639935";

    fn number(name: &str, plain: &str) -> Option<Vec<u8>> {
        let (ty, mut field, mut out) = (Type::of(Scalar::BigInt), Vec::new(), Vec::new());
        Numeric::encode(plain, &mut field).unwrap();
        let value = Value::decode(ty, Some(&field)).unwrap();
        let column = ColumnType::parse(name, ty).unwrap();
        column.write(value, ty.scalar, &mut out).ok().map(|()| out)
    }

    #[test]
    fn numbers_fit_exactly_or_not_at_all() {
        assert_eq!(number("UInt256", MAX), Some(vec![0xff; 32]));
        assert_eq!(number("Nullable(Int16)", "-32768"), Some(vec![0, 0, 0x80]));
        assert_eq!(
            number("Decimal(9, 2)", "-0.5"),
            Some((-50_i32).to_le_bytes().into())
        );
        assert_eq!(
            number("DateTime64(3, 'UTC')", "2"),
            Some(2000_i64.to_le_bytes().into())
        );
        assert_eq!(number("String", "12"), Some(b"\x0212".into()));
        for (name, plain) in [
            ("Int256", MAX),
            ("UInt256", &MAX.replace("935", "936")),
            ("UInt256", "-1"),
            ("Int16", "32768"),
            ("Int64", "0.5"),
            ("Decimal(9, 2)", "0.001"),
            ("Decimal(4, 2)", "100"),
            ("DateTime", "4294967296"),
        ] {
            assert_eq!(number(name, plain), None, "{plain} in {name}");
        }
    }

    #[test]
    fn a_time_is_never_rounded() {
        let column = ColumnType::parse("DateTime", Type::of(Scalar::Timestamp)).unwrap();
        let mut out = Vec::new();
        column
            .write(Value::Timestamp(70_000_000), Scalar::Timestamp, &mut out)
            .unwrap();
        assert_eq!(out, [70, 0, 0, 0]);
        assert!(
            column
                .write(Value::Timestamp(1), Scalar::Timestamp, &mut out)
                .is_err()
        );
    }

    #[test]
    fn inexact_types_are_refused() {
        for name in ["Float64", "Array(String)", "Bool", "IntervalDay"] {
            assert_eq!(ColumnType::parse(name, Type::of(Scalar::BigDecimal)), None);
        }
    }
}
