//! A reply's JSON values as fields. No number passes through a float.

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
    let quoted = json
        .starts_with('"')
        .then(|| serde_json::from_str::<String>(json));
    let quoted = quoted.transpose().ok()?;
    let text = quoted.as_deref().unwrap_or(json);
    match ty.scalar {
        // Postgres could not store it.
        Scalar::Text if text.contains('\0') => return None,
        Scalar::Text => out.push(Some(text.as_bytes())),
        Scalar::Boolean => out.push(Some(&[text.parse::<bool>().ok()?.into()])),
        Scalar::Int => out.push(Some(&plain(text)?.parse::<i32>().ok()?.to_be_bytes())),
        Scalar::Int8 => out.push(Some(&plain(text)?.parse::<i64>().ok()?.to_be_bytes())),
        Scalar::BigInt | Scalar::BigDecimal => {
            let fits = |plain: &String| ty.scalar == Scalar::BigDecimal || !plain.contains('.');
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
fn plain(text: &str) -> Option<String> {
    let number: BigDecimal = (text.len() <= MOST_DIGITS).then(|| text.parse().ok())??;
    let is_small = number.fractional_digit_count().unsigned_abs() <= MOST_DIGITS as u64;
    is_small.then(|| number.normalized().to_plain_string())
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
