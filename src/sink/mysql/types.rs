//! Which types hold which values, and each value as the server spells it.
//!
//! The server rounds a decimal and cuts trailing spaces with only a note, so values are checked here.

use std::borrow::Cow;
use std::sync::LazyLock;

use chrono::{DateTime, Datelike};
use regex::Regex;

use super::options::options;
use super::sql::write_literal;
use crate::model::{Column, Error, GID_COLUMN, Result, Scalar, Type, Value, printable};
use crate::sink::Feed;
use crate::sink::encoding::JsonValues;
use crate::sink::json::write_value;
use crate::sink::protocol::table::SqlType;

/// The length of a `_gs_gid`.
pub const GID_LENGTH: usize = 43;

/// A uint256 has 78 digits and a DECIMAL at most 65, so big numbers are text.
pub fn natural(ty: Type) -> SqlType {
    parse(match ty.scalar {
        _ if ty.list => "longtext",
        Scalar::Boolean => "tinyint(1)",
        Scalar::Int => "int",
        Scalar::Int8 => "bigint",
        Scalar::BigInt | Scalar::BigDecimal | Scalar::Text => "longtext",
        Scalar::Bytes => "longblob",
        Scalar::Timestamp => "datetime(6)",
    })
}

pub fn holds(wide: &str, narrow: &str) -> bool {
    wide == narrow
        || matches!(
            (narrow, wide),
            ("int", "bigint") | ("int" | "bigint", "longtext")
        )
}

/// Brings a user's or the catalog's name for a type into one spelling.
pub fn parse(name: &str) -> SqlType {
    let name = name.trim().to_lowercase().replace(", ", ",");
    let base = String::from_iter(name.split(['(', ')']).step_by(2));
    // MariaDB shows an integer's display width.
    let full = if matches!(&*base, "int" | "bigint") {
        base.clone()
    } else {
        name
    };
    SqlType { full, base }
}

pub fn is_limited(ty: &SqlType) -> bool {
    let unlimited = ["tinyint", "int", "bigint", "longtext", "longblob"];
    !unlimited.contains(&&*ty.base) && ty.full != "datetime(6)"
}

/// The numbers in its brackets.
pub fn arguments(ty: &SqlType) -> Option<Vec<usize>> {
    static FORM: LazyLock<Option<Regex>> =
        LazyLock::new(|| Regex::new(r"^[a-z]+(?:\(([0-9,]+)\))?$").ok());
    let numbers = FORM.as_ref()?.captures(&ty.full)?.get(1);
    let numbers = numbers
        .into_iter()
        .flat_map(|numbers| numbers.as_str().split(','));
    numbers.map(|number| number.parse().ok()).collect()
}

#[derive(Clone, Copy)]
enum Limit {
    None,
    Characters(usize),
    Bytes(usize),
    /// Before and after the point.
    Digits(usize, usize),
    Int,
    BigInt,
}

impl Limit {
    /// `None` if `schema_override` may not give such values that type.
    fn of(ty: Type, to: &SqlType) -> Option<Self> {
        use Scalar::{BigDecimal, BigInt, Bytes, Int, Int8, Timestamp};
        let scalar = Some(ty.scalar).filter(|_| !ty.list);
        let (is_bytes, is_number) = (
            scalar == Some(Bytes),
            matches!(scalar, Some(Int | Int8 | BigInt | BigDecimal)),
        );
        Some(match (&*to.base, &arguments(to)?[..], is_bytes) {
            _ if *to == natural(ty) => Self::None,
            ("longtext", [], false) => Self::None,
            ("varchar", &[length], false) => Self::Characters(length),
            ("varbinary", &[length], true) => Self::Bytes(length),
            ("text", [], false) | ("blob", [], true) => Self::Bytes((1 << 16) - 1),
            ("mediumtext", [], false) | ("mediumblob", [], true) => Self::Bytes((1 << 24) - 1),
            ("decimal", &[precision @ 1..=65, scale @ 0..=30], _) if is_number => {
                Self::Digits(precision.checked_sub(scale)?, scale)
            }
            ("int", [], _) if is_number => Self::Int,
            ("bigint", [], _) if is_number || scalar == Some(Timestamp) => Self::BigInt,
            _ => return None,
        })
    }

    fn admits(self, cell: &[u8]) -> bool {
        let text = || String::from_utf8_lossy(cell);
        match self {
            Self::None => true,
            Self::Characters(most) => text().chars().count() <= most,
            Self::Bytes(most) => cell.len() <= most,
            Self::Digits(before, after) => {
                let text = text();
                let (whole, fraction) = text.split_once('.').unwrap_or((&text, ""));
                whole.trim_start_matches(['-', '0']).len() <= before && fraction.len() <= after
            }
            Self::Int => text().parse::<i32>().is_ok(),
            Self::BigInt => text().parse::<i64>().is_ok(),
        }
    }
}

/// One of a feed's columns, with the type that its sink gives it.
pub struct Slot {
    pub column: Column,
    pub ty: SqlType,
    pub is_overridden: bool,
    limit: Limit,
}

impl Slot {
    pub fn all(feed: &Feed) -> Result<Vec<Self>> {
        let overrides = &options(feed)?.schema_override;
        let slot = |column: &Column| {
            let named = overrides
                .get(&column.name)
                .filter(|_| column.name != GID_COLUMN);
            let ty = named.map_or_else(|| natural(column.ty), |name| parse(name));
            let Some(limit) = Limit::of(column.ty, &ty) else {
                let (name, from, to) = (&column.name, column.ty, &ty.full);
                let cause = format!(
                    "`schema_override` of `{name}`: graphtap cannot write a {from} as `{to}` exactly"
                );
                let remedy = "use int, bigint or decimal(P,S) for numbers, varbinary(N) or a blob type for bytes, \
                              and varchar(N) or a text type for all else";
                return Err(Error::definite(printable(&cause)).remedy(remedy));
            };
            Ok(Self {
                column: column.clone(),
                ty,
                is_overridden: named.is_some(),
                limit,
            })
        };
        feed.shape.columns.iter().map(slot).collect()
    }

    pub fn is_binary(&self) -> bool {
        self.column.ty == Type::of(Scalar::Bytes)
    }

    /// The value as the server will give it back, but for a decimal's trailing zeros.
    pub fn cell<'a>(&self, field: Option<&'a [u8]>) -> Result<Option<Cow<'a, [u8]>>> {
        let mut spelled = Vec::new();
        let cell: Cow<'a, [u8]> = match Value::decode(self.column.ty, field)? {
            Value::Null => return Ok(None),
            Value::Text(text) => text.as_bytes().into(),
            Value::Bytes(bytes) => bytes.into(),
            Value::Boolean(value) => (if value { b"1" } else { b"0" }).into(),
            Value::Timestamp(micros) if self.ty.base == "datetime" => {
                let time = DateTime::from_timestamp_micros(micros);
                let time = time.filter(|time| (1..=9999).contains(&time.year()));
                let time = time.ok_or_else(|| self.misfit())?;
                time.format("%F %T%.6f").to_string().into_bytes().into()
            }
            value => {
                let spelling = if self.column.ty.list {
                    JsonValues::Graphql
                } else {
                    JsonValues::Goldsky
                };
                write_value(value, self.column.ty.scalar, spelling, &mut spelled)?;
                spelled.into()
            }
        };
        self.limit
            .admits(&cell)
            .then_some(Some(cell))
            .ok_or_else(|| self.misfit())
    }

    /// A stored value in the spelling of [`cell`](Self::cell).
    pub fn unpadded<'a>(&self, mut cell: &'a [u8]) -> &'a [u8] {
        while self.ty.base == "decimal"
            && cell.contains(&b'.')
            && let [rest @ .., b'0' | b'.'] = cell
        {
            cell = rest;
        }
        cell
    }

    pub fn write(&self, field: Option<&[u8]>, out: &mut String) -> Result<()> {
        match self.cell(field)? {
            None => out.push_str("NULL"),
            Some(bytes) if self.is_binary() => out.extend(["x'", &hex::encode(bytes), "'"]),
            Some(text) => write_literal(&String::from_utf8_lossy(&text), out),
        }
        Ok(())
    }

    fn misfit(&self) -> Error {
        let cause = format!(
            "the value of `{}` does not fit {}",
            self.column.name, self.ty.full
        );
        Error::definite(printable(&cause)).remedy(
            "give the column a wider type in `schema_override`; longtext holds all but bytes",
        )
    }
}
