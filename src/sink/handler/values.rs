//! A reply's JSON values as fields. No number passes through a float.

use std::borrow::Cow;

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use bigdecimal::BigDecimal;
use serde_json::value::RawValue;

use crate::model::{List, Numeric, RowBuilder, Scalar, Type, Value};
use crate::sink::encoding::JsonValues;

/// More than Postgres stores, and few enough to write out.
const MOST_DIGITS: usize = 150_000;

/// Appends the value, or returns `None` if it is not of this type.
pub fn push(json: &RawValue, ty: Type, spelling: JsonValues, out: &mut RowBuilder) -> Option<()> {
    let json = json.get();
    if json == "null" {
        out.push(None);
        return Some(());
    }
    if ty.list {
        let mut items = RowBuilder::default();
        for item in serde_json::from_str::<Vec<&RawValue>>(json).ok()? {
            push(item, Type::of(ty.scalar), spelling, &mut items)?;
        }
        out.push_with(|out| List::encode(ty.scalar, items.fields(), out));
        return Some(());
    }
    // A number may be quoted or not, and text may be any JSON.
    let text: Cow<'_, str> = match json.strip_prefix('"').and_then(|s| s.strip_suffix('"')) {
        Some(text) if text.contains('\\') => serde_json::from_str::<String>(json).ok()?.into(),
        Some(text) => text.into(),
        None => json.into(),
    };
    let text = &*text;
    match ty.scalar {
        // Postgres could not store it.
        Scalar::Text if text.contains('\0') => return None,
        Scalar::Text => out.push(Some(text.as_bytes())),
        Scalar::Boolean => out.push(Some(&[text.parse::<bool>().ok()?.into()])),
        Scalar::Int => out.push(Some(&plain(text)?.parse::<i32>().ok()?.to_be_bytes())),
        Scalar::Int8 => out.push(Some(&plain(text)?.parse::<i64>().ok()?.to_be_bytes())),
        Scalar::BigInt | Scalar::BigDecimal => {
            let fits =
                |plain: &Cow<'_, str>| ty.scalar == Scalar::BigDecimal || !plain.contains('.');
            let plain = plain(text).filter(fits)?;
            out.push_with(|out| Numeric::encode(&plain, out)).ok()?;
        }
        Scalar::Bytes => out.push(Some(&match spelling {
            JsonValues::Graphql => hex::decode(text.strip_prefix("0x")?).ok()?,
            JsonValues::Goldsky => STANDARD.decode(text).ok()?,
        })),
        Scalar::Timestamp => {
            let date = || chrono::DateTime::parse_from_rfc3339(text).ok();
            let micros = text
                .parse()
                .ok()
                .or_else(|| Some(date()?.timestamp_micros()));
            out.push(Some(&Value::encode_timestamp(micros?)));
        }
    }
    Some(())
}

/// The number without an exponent, or zeros at the end of its fraction.
fn plain(text: &str) -> Option<Cow<'_, str>> {
    if text.len() > MOST_DIGITS {
        return None;
    }
    let is_digits = |part: &str| !part.is_empty() && part.bytes().all(|b| b.is_ascii_digit());
    let unsigned = text.strip_prefix('-').unwrap_or(text);
    let is_plain = match unsigned.split_once('.') {
        Some((whole, fraction)) => is_digits(whole) && is_digits(fraction) && !text.ends_with('0'),
        None => is_digits(unsigned),
    };
    if is_plain {
        return Some(text.into());
    }
    let number: BigDecimal = text.parse().ok()?;
    let is_small = number.fractional_digit_count().unsigned_abs() <= MOST_DIGITS as u64;
    is_small.then(|| number.normalized().to_plain_string().into())
}

/// What a value of this type may be, for an error.
pub fn expected(ty: Type, spelling: JsonValues) -> String {
    let scalar = match ty.scalar {
        Scalar::Text => "text without a NUL character",
        Scalar::Boolean => "true or false",
        Scalar::Int => "a whole number of 32 bits",
        Scalar::Int8 => "a whole number of 64 bits",
        Scalar::BigInt => "a whole number",
        Scalar::BigDecimal => "a number",
        Scalar::Bytes if spelling == JsonValues::Graphql => "bytes as `0x` and hex",
        Scalar::Bytes => "bytes in base64",
        Scalar::Timestamp => "microseconds since 1970, or a time in RFC 3339",
    };
    match ty.list {
        true => format!("a list whose items are each {scalar}"),
        false => scalar.into(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_of_a_number_gives_one_field() {
        let field = |json: &str| {
            let (json, mut out) = (serde_json::from_str(json).unwrap(), RowBuilder::default());
            push(
                json,
                Type::of(Scalar::BigDecimal),
                JsonValues::Graphql,
                &mut out,
            )?;
            Some(out.finish())
        };
        for spellings in [
            ["-1.5", r#""-0001.5""#, "-1.50", r#""-15\u0065-1""#],
            ["0", "-0", r#""00000""#, "0.0"],
            ["10000", r#""010000""#, "10000.00", "1e4"],
        ] {
            assert_eq!(spellings.map(field), [spellings[3]; 4].map(field));
            assert!(field(spellings[0]).is_some());
        }
        assert_eq!(
            [r#""""#, r#""-""#, r#""1.2.3""#].map(field),
            [None, None, None]
        );
    }
}
