//! Reads single fields, for the transforms and encodings that need to. Numbers stay exact.

use bytes::BufMut;

use super::{Error, Fields, Result, Scalar, Type};

/// Postgres counts time from 2000-01-01.
pub const POSTGRES_EPOCH_MICROS: i64 = 946_684_800_000_000;

#[derive(Debug, Clone, Copy)]
pub enum Value<'a> {
    Null,
    Boolean(bool),
    Int(i32),
    Int8(i64),
    /// A BigInt or a BigDecimal.
    Numeric(Numeric<'a>),
    Text(&'a str),
    Bytes(&'a [u8]),
    /// Microseconds since 1970.
    Timestamp(i64),
    List(List<'a>),
}

fn malformed(ty: impl std::fmt::Debug) -> Error {
    Error::definite(format!("a value is not a valid {ty:?}"))
}

impl<'a> Value<'a> {
    #[inline]
    pub fn decode(ty: Type, field: Option<&'a [u8]>) -> Result<Self> {
        let Some(bytes) = field else {
            return Ok(Self::Null);
        };
        if ty.list {
            return List::decode(ty.scalar, bytes).map(Self::List);
        }
        let int8 = || bytes.try_into().ok().map(i64::from_be_bytes);
        match ty.scalar {
            Scalar::Boolean => bytes.first().map(|byte| Self::Boolean(*byte != 0)),
            Scalar::Int => bytes.try_into().ok().map(i32::from_be_bytes).map(Self::Int),
            Scalar::Int8 => int8().map(Self::Int8),
            Scalar::BigInt | Scalar::BigDecimal => Numeric::decode(bytes).map(Self::Numeric),
            Scalar::Text => std::str::from_utf8(bytes).ok().map(Self::Text),
            Scalar::Bytes => Some(Self::Bytes(bytes)),
            Scalar::Timestamp => int8()
                .and_then(|t| t.checked_add(POSTGRES_EPOCH_MICROS))
                .map(Self::Timestamp),
        }
        .ok_or_else(|| malformed(ty.scalar))
    }

    /// The field for a time in microseconds since 1970.
    pub fn encode_timestamp(micros: i64) -> [u8; 8] {
        micros.saturating_sub(POSTGRES_EPOCH_MICROS).to_be_bytes()
    }

    /// Appends the value as GraphQL spells it, without quotes. NULL is nothing.
    pub fn write_text(&self, out: &mut String) -> Result<()> {
        match self {
            Self::Null => {}
            Self::Boolean(value) => out.push_str(if *value { "true" } else { "false" }),
            Self::Int(value) => out.push_str(itoa::Buffer::new().format(*value)),
            Self::Int8(value) | Self::Timestamp(value) => {
                out.push_str(itoa::Buffer::new().format(*value));
            }
            Self::Numeric(value) => out.push_str(&value.to_plain_string()),
            Self::Text(value) => out.push_str(value),
            Self::Bytes(value) => {
                out.push_str("0x");
                out.push_str(&hex::encode(value));
            }
            Self::List(list) => {
                out.push('[');
                for (n, item) in list.items().enumerate() {
                    if n > 0 {
                        out.push(',');
                    }
                    item?.write_text(out)?;
                }
                out.push(']');
            }
        }
        Ok(())
    }
}

/// A finite Postgres `numeric`: groups of four decimal digits, the first worth 10000^`weight`.
#[derive(Debug, Clone, Copy)]
pub struct Numeric<'a> {
    pub negative: bool,
    pub weight: i32,
    /// How many places after the point Postgres shows.
    pub scale: u16,
    pub groups: &'a [[u8; 2]],
}

impl<'a> Numeric<'a> {
    const NEGATIVE: u16 = 0x4000;
    const MAX_SCALE: usize = 16383;

    fn decode(bytes: &'a [u8]) -> Option<Self> {
        let ([_count, weight, sign, scale, groups @ ..], []) = bytes.as_chunks::<2>() else {
            return None;
        };
        let sign = u16::from_be_bytes(*sign);
        (sign == 0 || sign == Self::NEGATIVE).then_some(Self {
            negative: sign != 0,
            weight: i16::from_be_bytes(*weight).into(),
            scale: u16::from_be_bytes(*scale),
            groups,
        })
    }

    fn digits(&self, index: i32) -> [u8; 4] {
        let group = usize::try_from(index)
            .ok()
            .and_then(|index| self.groups.get(index));
        let group = group.map_or(0, |group| u16::from_be_bytes(*group));
        [group / 1000, group / 100, group / 10, group].map(|digit| b'0' + (digit % 10) as u8)
    }

    /// Appends plain notation with no trailing zeros after the point, as graph-node prints it.
    pub fn write_plain(&self, out: &mut Vec<u8>) {
        if self.negative {
            out.push(b'-');
        }
        let first = if self.weight < 0 {
            [b'0'; 4]
        } else {
            self.digits(0)
        };
        let zeros = first
            .iter()
            .take(3)
            .take_while(|digit| **digit == b'0')
            .count();
        out.extend_from_slice(&first[zeros..]);
        for index in 1..=self.weight {
            out.extend_from_slice(&self.digits(index));
        }
        let point = out.len();
        out.push(b'.');
        for index in self.weight + 1..self.groups.len() as i32 {
            out.extend_from_slice(&self.digits(index));
        }
        while out.len() > point && matches!(out.last(), Some(b'0' | b'.')) {
            out.pop();
        }
    }

    pub fn to_plain_string(&self) -> String {
        let mut out = Vec::new();
        self.write_plain(&mut out);
        String::from_utf8(out).unwrap_or_default()
    }

    /// Appends the field for a number in plain notation, such as `-12.50`, keeping its scale.
    pub fn encode(plain: &str, out: &mut impl BufMut) -> Result<()> {
        let unsigned = plain.strip_prefix('-').unwrap_or(plain);
        let (whole, fraction) = unsigned.split_once('.').unwrap_or((unsigned, ""));
        let lead = whole.len().next_multiple_of(4) - whole.len();
        let tail = fraction.len().next_multiple_of(4) - fraction.len();
        let padded = [&"000"[..lead], whole, fraction, &"000"[..tail]].concat();
        let padded = padded.as_bytes();
        if padded.is_empty() || !padded.iter().all(u8::is_ascii_digit) {
            return Err(malformed(Scalar::BigDecimal));
        }
        let mut groups: Vec<u16> = padded
            .chunks(4)
            .map(|group| {
                group
                    .iter()
                    .fold(0, |sum, digit| sum * 10 + u16::from(digit - b'0'))
            })
            .collect();
        while groups.pop_if(|group| *group == 0).is_some() {}
        let skipped = groups.iter().take_while(|group| **group == 0).count();
        let groups = &groups[skipped..];
        let weight = whole.len().div_ceil(4) as i64 - 1 - skipped as i64;
        let weight = i16::try_from(if groups.is_empty() { 0 } else { weight });
        let (Ok(weight), true) = (weight, fraction.len() <= Self::MAX_SCALE) else {
            return Err(Error::definite(
                "a number has more than 131072 digits before the point or 16383 after it",
            ));
        };
        let negative = unsigned.len() < plain.len() && !groups.is_empty();
        out.put_u16(groups.len() as u16);
        out.put_i16(weight);
        out.put_u16(if negative { Self::NEGATIVE } else { 0 });
        out.put_u16(fraction.len() as u16);
        groups.iter().for_each(|group| out.put_u16(*group));
        Ok(())
    }
}

/// A one-dimensional Postgres array.
#[derive(Debug, Clone, Copy)]
pub struct List<'a> {
    scalar: Scalar,
    items: Fields<'a>,
}

impl<'a> List<'a> {
    fn decode(scalar: Scalar, bytes: &'a [u8]) -> Result<Self> {
        let items = match bytes
            .first_chunk::<4>()
            .map(|count| i32::from_be_bytes(*count))
        {
            Some(0) => Some(&[][..]),
            Some(1) => bytes.get(20..),
            _ => None,
        };
        let items = items.ok_or_else(|| malformed(Type::list_of(scalar)))?;
        Ok(Self {
            scalar,
            items: Fields(items),
        })
    }

    pub fn fields(&self) -> Fields<'a> {
        self.items
    }

    pub fn items(&self) -> impl Iterator<Item = Result<Value<'a>>> + use<'a> {
        let ty = Type::of(self.scalar);
        self.items.map(move |field| Value::decode(ty, field))
    }

    /// Appends the field for a list whose items are encoded like the fields of a row.
    pub fn encode(scalar: Scalar, items: Fields<'_>, out: &mut impl BufMut) {
        let count = items.count() as i32;
        out.put_i32(count.min(1));
        out.put_i32(items.into_iter().any(|item| item.is_none()).into());
        out.put_u32(scalar.postgres_oids().0);
        if count > 0 {
            out.put_i32(count);
            out.put_i32(1);
        }
        out.put_slice(items.rest());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn round_trip(plain: &str) -> String {
        let mut field = Vec::new();
        Numeric::encode(plain, &mut field).unwrap();
        Numeric::decode(&field).unwrap().to_plain_string()
    }

    #[test]
    fn numbers_survive_encoding() {
        let tiny = format!("0.{}1", "0".repeat(6142));
        let huge = format!("-{}", "9".repeat(1000));
        for plain in [
            "0",
            "7",
            "-10000",
            "100000000.0001",
            "0.00001",
            "1234.5",
            &tiny,
            &huge,
        ] {
            assert_eq!(round_trip(plain), plain);
        }
    }

    #[test]
    fn numbers_print_without_padding() {
        assert_eq!(round_trip("-0.00"), "0");
        assert_eq!(round_trip("0012.500"), "12.5");
        assert_eq!(round_trip("100.0"), "100");
    }
}
