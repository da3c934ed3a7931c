//! Values as keys of the store. Equal values have equal bytes, whatever their types and scales, and
//! the bytes sort as the values do. `_gs_gid` is made of them, so they must never change.

use bytes::BytesMut;
use sha2::{Digest as _, Sha256};

use crate::model::{Error, Fields, Numeric, Result, Scalar, Type};
use crate::transform::datum::{Datum, mistyped};
use crate::transform::limits::ORDER_BYTES;
use crate::transform::number::{Number, pack};
use crate::transform::syntax::Direction;

/// Stands for a value of any size. Whoever writes to the chain chooses values, so it must be
/// cryptographic.
pub type Digest = [u8; 16];

pub fn digest(bytes: &[u8]) -> Digest {
    Sha256::digest(bytes)
        .first_chunk()
        .copied()
        .unwrap_or_default()
}

/// Of the next fields, which have these types. Also says whether any is NULL.
pub fn digest_of(types: &[Type], fields: &mut Fields<'_>) -> Result<(Digest, bool)> {
    let (mut bytes, mut has_null) = (Vec::with_capacity(128), false);
    for (ty, field) in types.iter().zip(fields) {
        has_null |= field.is_none();
        write(*ty, field, Direction::default(), &mut bytes)?;
    }
    Ok((digest(&bytes), has_null))
}

/// No value's bytes begin with another's, so several can follow one another.
pub fn write(
    ty: Type,
    field: Option<&[u8]>,
    direction: Direction,
    out: &mut Vec<u8>,
) -> Result<()> {
    if field.is_none() {
        out.push(if direction.nulls_last { 2 } else { 0 });
        return Ok(());
    }
    out.push(1);
    let start = out.len();
    write_value(&Datum::decode(ty, field)?, out)?;
    if direction.descending {
        invert(&mut out[start..]);
    }
    Ok(())
}

pub fn check_length(key: &[u8]) -> Result<()> {
    if key.len() <= ORDER_BYTES {
        return Ok(());
    }
    let cause = format!("a row is ordered by values of more than {ORDER_BYTES} bytes");
    Err(Error::definite(cause).remedy(
        "cut long text with LEFT(text, 1000) before ORDER BY, MIN, MAX or a list aggregate",
    ))
}

fn invert(bytes: &mut [u8]) {
    bytes.iter_mut().for_each(|byte| *byte = !*byte);
}

fn write_value(value: &Datum<'_>, out: &mut Vec<u8>) -> Result<()> {
    match value {
        Datum::Boolean(value) => out.push((*value).into()),
        Datum::Time(micros) => out.extend((micros ^ i64::MIN).to_be_bytes()),
        Datum::Number(Number::Small(value)) => write_number(&pack(*value, &mut [[0; 2]; 5]), out),
        Datum::Number(Number::Packed(value)) => write_number(value, out),
        Datum::Text(text) => write_bytes(text.as_bytes(), out),
        Datum::Bytes(bytes) => write_bytes(bytes, out),
        Datum::List(items) => {
            for item in items {
                out.push(if item.is_null() { 2 } else { 1 });
                if !item.is_null() {
                    write_value(item, out)?;
                }
            }
            out.push(0);
        }
        Datum::Null | Datum::Number(Number::Big(_)) => return Err(mistyped()),
    }
    Ok(())
}

fn write_bytes(bytes: &[u8], out: &mut Vec<u8>) {
    for (index, part) in bytes.split(|byte| *byte == 0).enumerate() {
        if index > 0 {
            out.extend([0, 1]);
        }
        out.extend_from_slice(part);
    }
    out.extend([0, 0]);
}

fn write_number(number: &Numeric<'_>, out: &mut Vec<u8>) {
    let Some(last) = number.groups.iter().rposition(|group| *group != [0; 2]) else {
        return out.push(1);
    };
    out.push(if number.negative { 0 } else { 2 });
    let start = out.len();
    out.extend(((number.weight + (1 << 15)) as u16).to_be_bytes());
    for group in &number.groups[..=last] {
        out.extend((u16::from_be_bytes(*group) + 1).to_be_bytes());
    }
    out.extend([0; 2]);
    if number.negative {
        invert(&mut out[start..]);
    }
}

/// The one spelling of a value that stands for all that equal it: 1.50 becomes 1.5. Which of them
/// came first then makes no difference.
pub fn canonical(ty: Type, field: &[u8]) -> Result<Vec<u8>> {
    fn trimmed(value: Datum<'_>) -> Datum<'_> {
        match value {
            Datum::Number(Number::Packed(number)) if number.scale > 0 => {
                Number::Packed(number).big().normalized().into()
            }
            Datum::List(items) => Datum::List(items.into_iter().map(trimmed).collect()),
            other => other,
        }
    }
    if ty.scalar != Scalar::BigDecimal {
        return Ok(field.into());
    }
    let mut out = BytesMut::new();
    trimmed(Datum::decode(ty, Some(field))?).encode(ty.scalar, &mut out)?;
    Ok(out.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn number(plain: &str, direction: Direction) -> Vec<u8> {
        let (mut field, mut out) = (Vec::new(), Vec::new());
        Numeric::encode(plain, &mut field).unwrap();
        write(
            Type::of(Scalar::BigDecimal),
            Some(&field),
            direction,
            &mut out,
        )
        .unwrap();
        out
    }

    #[test]
    fn numbers_sort_by_value() {
        let rising =
            "-100000000 -10000.5 -10000 -9999 -1 -0.00001 0 0.00001 0.5 1 1.0001 9999 10000";
        let keys = |direction| Vec::from_iter(rising.split(' ').map(|it| number(it, direction)));
        assert!(keys(Direction::default()).is_sorted_by(|a, b| a < b));
        assert!(keys(Direction::DESCENDING).is_sorted_by(|a, b| a > b));
    }

    /// Sinks store digests of these.
    #[test]
    fn the_bytes_of_a_key_are_pinned() {
        let bytes = |scalar, field: Option<&[u8]>| {
            let mut out = Vec::new();
            write(Type::of(scalar), field, Direction::default(), &mut out).unwrap();
            hex::encode(out)
        };
        assert_eq!(bytes(Scalar::Text, None), "00");
        assert_eq!(bytes(Scalar::Bytes, Some(b"a\0b")), "01610001620000");
        assert_eq!(bytes(Scalar::Boolean, Some(&[1])), "0101");
        assert_eq!(
            bytes(Scalar::Int, Some(&7i32.to_be_bytes())),
            "0102800000080000"
        );
        assert_eq!(
            hex::encode(number("7.00", Direction::default())),
            "0102800000080000"
        );
        assert_eq!(hex::encode(digest(b"")), "e3b0c44298fc1c149afbf4c8996fb924");
    }
}
