//! The types of expressions, which are finer than those of columns.

use std::fmt;

use super::limits::{FRACTION_DIGITS, WHOLE_DIGITS};
use crate::model::{Scalar, Type};

/// Among numbers, and among times, a later kind holds every value of an earlier one.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    /// A bare NULL, which fits anywhere.
    Null,
    Boolean,
    Int,
    Int8,
    /// The result of arithmetic on `Int8`: of any size, but it still divides as an integer.
    Integer,
    BigInt,
    Decimal,
    Text,
    Bytes,
    /// Midnight in UTC.
    Date,
    /// With the number of digits that it shows after the seconds.
    Timestamp(u8),
}

impl Kind {
    pub fn is_number(self) -> bool {
        (Self::Int..=Self::Decimal).contains(&self)
    }

    pub fn is_time(self) -> bool {
        self >= Self::Date
    }

    pub const fn one(self) -> SqlType {
        SqlType {
            kind: self,
            list: false,
        }
    }

    pub const fn list(self) -> SqlType {
        SqlType {
            kind: self,
            list: true,
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct SqlType {
    pub kind: Kind,
    pub list: bool,
}

impl SqlType {
    pub fn is_null(self) -> bool {
        self == Kind::Null.one()
    }

    /// The narrowest type that holds the values of both.
    pub fn common(self, other: Self) -> Option<Self> {
        let (low, kind) = (self.kind.min(other.kind), self.kind.max(other.kind));
        let related = low == kind
            || low == Kind::Null
            || low.is_number() && kind.is_number()
            || low.is_time() && kind.is_time();
        let alike = self.list == other.list || self.is_null() || other.is_null();
        let list = self.list || other.list;
        (related && alike).then_some(Self { kind, list })
    }

    /// The type of a column that holds such values.
    pub fn stored(self) -> Type {
        let scalar = match self.kind {
            Kind::Boolean => Scalar::Boolean,
            Kind::Int => Scalar::Int,
            Kind::Int8 => Scalar::Int8,
            Kind::Integer | Kind::BigInt => Scalar::BigInt,
            Kind::Decimal => Scalar::BigDecimal,
            Kind::Null | Kind::Text => Scalar::Text,
            Kind::Bytes => Scalar::Bytes,
            Kind::Date | Kind::Timestamp(_) => Scalar::Timestamp,
        };
        let list = self.list;
        Type { scalar, list }
    }
}

impl From<Type> for SqlType {
    fn from(Type { scalar, list }: Type) -> Self {
        let kind = match scalar {
            Scalar::Boolean => Kind::Boolean,
            Scalar::Int => Kind::Int,
            Scalar::Int8 => Kind::Int8,
            Scalar::BigInt => Kind::BigInt,
            Scalar::BigDecimal => Kind::Decimal,
            Scalar::Text => Kind::Text,
            Scalar::Bytes => Kind::Bytes,
            Scalar::Timestamp => Kind::Timestamp(6),
        };
        Self { kind, list }
    }
}

impl fmt::Display for SqlType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = match self.kind {
            Kind::Null => "NULL",
            Kind::Boolean => "BOOLEAN",
            Kind::Int => "INT",
            Kind::Int8 => "BIGINT",
            Kind::Integer | Kind::BigInt | Kind::Decimal => "DECIMAL",
            Kind::Text => "STRING",
            Kind::Bytes => "BYTES",
            Kind::Date => "DATE",
            Kind::Timestamp(_) => "TIMESTAMP",
        };
        if self.list {
            write!(f, "ARRAY<{name}>")
        } else {
            f.write_str(name)
        }
    }
}

/// What a CAST asks for.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct CastTarget {
    pub ty: SqlType,
    pub bound: CastBound,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum CastBound {
    None,
    /// A signed integer of so many bits.
    Bits(u32),
    /// A number rounded to `scale` places, with at most `whole` digits before them.
    Digits {
        whole: i64,
        scale: i64,
    },
    /// Text or bytes cut to `length` and, if `padded`, filled up to it.
    Length {
        length: usize,
        padded: bool,
    },
}

impl CastTarget {
    pub const NAMES: &str = "STRING, VARCHAR(n), CHAR(n), BYTES, BOOLEAN, TINYINT, SMALLINT, INT, \
        BIGINT, DECIMAL(p, s), DOUBLE, DATE, TIMESTAMP(p), TIMESTAMP_LTZ(p) or ARRAY<type>";

    pub const fn plain(kind: Kind) -> Self {
        Self {
            ty: kind.one(),
            bound: CastBound::None,
        }
    }

    /// Reads a type such as `DECIMAL(38,0)`, in upper case.
    pub fn named(spelling: &str) -> Option<Self> {
        if let Some(item) = spelling.strip_prefix("ARRAY<") {
            let Self { ty, bound } = Self::named(item.strip_suffix('>')?)?;
            let list = ty.kind.list();
            return (!ty.list).then_some(Self { ty: list, bound });
        }
        let spelling = spelling
            .trim_end_matches(" WITH TIME ZONE")
            .trim_end_matches(" WITHOUT TIME ZONE");
        let mut parts = spelling.trim_end_matches(')').split(['(', ',']);
        let name = parts.next()?;
        let numbers: Option<Vec<u32>> = parts.map(|part| part.trim().parse().ok()).collect();
        let length = |length: u32, padded| CastBound::Length {
            length: length as usize,
            padded,
        };
        let (kind, bound) = match (name, &numbers?[..]) {
            ("STRING" | "VARCHAR" | "TEXT", []) => (Kind::Text, CastBound::None),
            ("VARCHAR", &[n]) => (Kind::Text, length(n, false)),
            ("CHAR", []) => (Kind::Text, length(1, true)),
            ("CHAR", &[n]) => (Kind::Text, length(n, true)),
            ("BYTES" | "VARBINARY" | "BYTEA", []) => (Kind::Bytes, CastBound::None),
            ("VARBINARY", &[n]) => (Kind::Bytes, length(n, false)),
            ("BINARY", &[n]) => (Kind::Bytes, length(n, true)),
            ("BOOLEAN", []) => (Kind::Boolean, CastBound::None),
            ("TINYINT", []) => (Kind::Int, CastBound::Bits(8)),
            ("SMALLINT", []) => (Kind::Int, CastBound::Bits(16)),
            ("INT" | "INTEGER", []) => (Kind::Int, CastBound::Bits(32)),
            ("BIGINT", []) => (Kind::Int8, CastBound::Bits(64)),
            ("DOUBLE" | "DOUBLE PRECISION" | "FLOAT" | "REAL", []) => {
                (Kind::Decimal, CastBound::None)
            }
            ("DECIMAL" | "DEC" | "NUMERIC", numbers @ ([] | [_] | [_, _])) => {
                let scale = numbers.get(1).map_or(0, |scale| i64::from(*scale));
                let whole = numbers
                    .first()
                    .map_or(WHOLE_DIGITS, |digits| i64::from(*digits) - scale);
                if whole < 0 || scale > FRACTION_DIGITS {
                    return None;
                }
                let kind = if scale == 0 {
                    Kind::BigInt
                } else {
                    Kind::Decimal
                };
                (kind, CastBound::Digits { whole, scale })
            }
            ("DATE", []) => (Kind::Date, CastBound::None),
            ("TIMESTAMP" | "TIMESTAMP_LTZ", []) => (Kind::Timestamp(6), CastBound::None),
            ("TIMESTAMP" | "TIMESTAMP_LTZ", &[digits @ 0..=9]) => {
                (Kind::Timestamp(digits as u8), CastBound::None)
            }
            _ => return None,
        };
        let ty = kind.one();
        Some(Self { ty, bound })
    }
}

impl fmt::Display for CastTarget {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ty = self.ty;
        match (self.bound, ty.kind) {
            (CastBound::Bits(bits @ ..32), _) => write!(f, "{ty} of {bits} bits"),
            (CastBound::Digits { whole, scale }, _) => {
                write!(f, "{ty}({}, {scale})", whole + scale)
            }
            (
                CastBound::Length {
                    length,
                    padded: true,
                },
                _,
            ) => write!(f, "{ty} of exactly {length}"),
            (CastBound::Length { length, .. }, _) => write!(f, "{ty} of at most {length}"),
            (_, Kind::Timestamp(digits)) => write!(f, "{ty}({digits})"),
            _ => write!(f, "{ty}"),
        }
    }
}
