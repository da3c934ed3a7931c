//! Turns values of one type into another, by Flink's rules, except that a number never wraps or
//! loses whole digits.

use bigdecimal::{RoundingMode, Zero};

use super::time_format::{self, DAY};
use crate::model::{Error, Result, printable};
use crate::transform::datum::{Datum, Outcome, check_size, mistyped};
use crate::transform::decimal;
use crate::transform::number::Number;
use crate::transform::types::{CastBound, CastTarget, Kind};

/// A literal has the narrowest type that holds it.
pub fn number(text: &str) -> Option<(Datum<'static>, Kind)> {
    Some(match text.parse::<i64>() {
        Ok(value) if i32::try_from(value).is_ok() => (value.into(), Kind::Int),
        Ok(value) => (value.into(), Kind::Int8),
        Err(_) if text.contains(['.', 'e', 'E']) => (decimal::parse(text)?.into(), Kind::Decimal),
        Err(_) => (decimal::parse(text)?.into(), Kind::BigInt),
    })
}

/// A constant text that stands beside values of `kind`.
pub fn literal_as(text: &str, kind: Kind) -> Option<(Datum<'static>, Kind)> {
    match kind {
        Kind::Boolean => Some((boolean(text)?.into(), kind)),
        Kind::Bytes => Some((hex::decode(text.strip_prefix("0x")?).ok()?.into(), kind)),
        _ if kind.is_time() => {
            let micros = time_format::parse_plain(text)?;
            Some((
                Datum::Time(micros),
                if micros % DAY == 0 {
                    Kind::Date
                } else {
                    Kind::Timestamp(6)
                },
            ))
        }
        _ => number(text.trim()),
    }
}

/// Text that Postgres can hold.
pub fn utf8(bytes: Vec<u8>) -> Result<String> {
    String::from_utf8(bytes)
        .ok()
        .filter(|text| !text.contains('\0'))
        .ok_or_else(|| {
            Error::definite("the bytes are not UTF-8 text, or hold a zero byte")
                .remedy("spell them as hex with CONCAT('0x', LOWER(HEX(bytes)))")
        })
}

fn boolean(text: &str) -> Option<bool> {
    match text.trim().to_ascii_lowercase().as_str() {
        "true" | "t" | "yes" | "y" | "1" => Some(true),
        "false" | "f" | "no" | "n" | "0" => Some(false),
        _ => None,
    }
}

pub fn to_text(value: &Datum<'_>, kind: Kind) -> Result<String> {
    Ok(match value {
        Datum::Null => "NULL".into(),
        Datum::Boolean(value) => if *value { "TRUE" } else { "FALSE" }.into(),
        Datum::Number(number) => number.to_text(),
        Datum::Text(text) => text.to_string(),
        Datum::Bytes(bytes) => utf8(bytes.to_vec())?,
        Datum::Time(micros) => time_format::plain(*micros, kind)?,
        Datum::List(items) => format!(
            "[{}]",
            join(items.iter().map(|item| to_text(item, kind)), ", ")?
        ),
    })
}

pub fn convert(value: &Datum<'_>, from: Kind, target: CastTarget) -> Outcome {
    let failure = || {
        let text = to_text(value, from).unwrap_or_default();
        let shown = printable(&text.chars().take(80).collect::<String>());
        let cut = if text.chars().nth(80).is_some() {
            "..."
        } else {
            ""
        };
        Error::definite(format!("`{shown}{cut}` cannot be cast to {target}"))
            .remedy("cast to a type that holds it, or use TRY_CAST to get NULL instead")
    };
    let converted = match (value, target.ty.kind) {
        (Datum::Null, _) => Some(Datum::Null),
        (Datum::List(items), _) if target.ty.list => {
            let mut size = 0;
            let items = items.iter().map(|item| {
                let item = convert(item, from, target)?;
                size += item.size();
                check_size(size).map(|()| item)
            });
            Some(Datum::List(items.collect::<Result<_>>()?))
        }
        (_, Kind::Text) => Some(fit_text(to_text(value, from)?, target.bound)?.into()),
        (Datum::Text(text), Kind::Bytes) => Some(fit_bytes(text.as_bytes(), target.bound)?.into()),
        (Datum::Bytes(bytes), _) => Some(fit_bytes(bytes, target.bound)?.into()),
        (Datum::Text(text), Kind::Boolean) => boolean(text).map(Datum::from),
        (Datum::Number(number), Kind::Boolean) => Some((!number.big().is_zero()).into()),
        (Datum::Text(text), kind) if kind.is_time() => {
            time_format::parse_plain(text).map(|micros| fit_time(micros, kind))
        }
        (Datum::Time(micros), kind) => Some(fit_time(*micros, kind)),
        (Datum::Text(text), _) => {
            decimal::parse(text.trim()).and_then(|big| fit_number(&Number::Big(big), target.bound))
        }
        (Datum::Boolean(value), _) => fit_number(&Number::Small((*value).into()), target.bound),
        (Datum::Number(number), _) => fit_number(number, target.bound),
        (Datum::List(_), _) => return Err(mistyped()),
    };
    converted.ok_or_else(failure)
}

fn fit_number(number: &Number<'_>, bound: CastBound) -> Option<Datum<'static>> {
    match bound {
        CastBound::Bits(bits) => number
            .to_i64()
            .filter(|value| matches!(value >> (bits - 1), 0 | -1))
            .map(Datum::from),
        CastBound::Digits { whole, scale } => {
            let rounded = decimal::round(&number.big(), scale, RoundingMode::HalfUp).ok()?;
            (rounded.is_zero() || decimal::magnitude(&rounded) <= whole).then(|| rounded.into())
        }
        _ => Some(Datum::Number(number.clone().into_owned())),
    }
}

fn fit_text(text: String, bound: CastBound) -> Result<String> {
    let CastBound::Length { length, padded } = bound else {
        return Ok(text);
    };
    let padding = if padded { length } else { 0 };
    check_size(padding)?;
    Ok(text
        .chars()
        .chain(std::iter::repeat_n(' ', padding))
        .take(length)
        .collect())
}

fn fit_bytes(bytes: &[u8], bound: CastBound) -> Result<Vec<u8>> {
    let mut bytes = bytes.to_vec();
    if let CastBound::Length { length, padded } = bound
        && (padded || length < bytes.len())
    {
        check_size(length)?;
        bytes.resize(length, 0);
    }
    Ok(bytes)
}

pub fn fit_time(micros: i64, kind: Kind) -> Datum<'static> {
    let step = match kind {
        Kind::Timestamp(digits) => 10i64.pow(6u32.saturating_sub(digits.into())),
        _ => DAY,
    };
    Datum::Time(micros.saturating_sub(micros.rem_euclid(step)))
}

/// Stops as soon as the result passes the size limit.
pub fn join<S: AsRef<str>>(
    parts: impl Iterator<Item = Result<S>>,
    separator: &str,
) -> Result<String> {
    let mut joined = String::new();
    for (index, part) in parts.enumerate() {
        if index > 0 {
            joined.push_str(separator);
        }
        joined.push_str(part?.as_ref());
        check_size(joined.len())?;
    }
    Ok(joined)
}
