//! A value while SQL works on it. It borrows from the row wherever it can.

use std::borrow::Cow;
use std::cmp::Ordering;

use bigdecimal::BigDecimal;
use bytes::{BufMut, BytesMut};

use super::limits::VALUE_BYTES;
use super::number::Number;
use crate::model::{Error, List, Numeric, Result, RowBuilder, Scalar, Type, Value};

#[derive(Debug, Clone)]
pub enum Datum<'a> {
    Null,
    Boolean(bool),
    Number(Number<'a>),
    Text(Cow<'a, str>),
    Bytes(Cow<'a, [u8]>),
    /// Microseconds since 1970.
    Time(i64),
    List(Vec<Datum<'a>>),
}

/// What a function gives.
pub type Outcome = Result<Datum<'static>>;

/// Refuses to build a value of so many bytes. Call it before allocating.
pub fn check_size(bytes: usize) -> Result<()> {
    if bytes > VALUE_BYTES {
        let limit = VALUE_BYTES >> 20;
        return Err(Error::definite(format!(
            "the result would be larger than {limit} MiB"
        )));
    }
    Ok(())
}

/// Cannot happen in an expression whose types were checked.
pub fn mistyped() -> Error {
    Error::definite("a value does not have the type of its expression")
}

impl<'a> Datum<'a> {
    #[inline]
    pub fn decode(ty: Type, field: Option<&'a [u8]>) -> Result<Self> {
        Ok(match Value::decode(ty, field)? {
            Value::Null => Self::Null,
            Value::Boolean(value) => Self::Boolean(value),
            Value::Int(value) => Self::Number(Number::Small(value.into())),
            Value::Int8(value) => Self::Number(Number::Small(value)),
            Value::Numeric(value) => Self::Number(Number::Packed(value)),
            Value::Text(value) => Self::Text(value.into()),
            Value::Bytes(value) => Self::Bytes(value.into()),
            Value::Timestamp(value) => Self::Time(value),
            Value::List(list) => Self::decode_list(ty.scalar, list)?,
        })
    }

    fn decode_list(scalar: Scalar, list: List<'a>) -> Result<Self> {
        let items = list
            .fields()
            .map(|item| Self::decode(Type::of(scalar), item));
        items.collect::<Result<_>>().map(Self::List)
    }

    /// Appends the value as a field that holds `scalar`, or a list of them.
    pub fn push(&self, scalar: Scalar, out: &mut RowBuilder) -> Result<()> {
        if self.is_null() {
            out.push(None);
            return Ok(());
        }
        out.push_with(|out| self.encode(scalar, out))
    }

    pub fn encode(&self, scalar: Scalar, out: &mut BytesMut) -> Result<()> {
        match self {
            Self::Null => {}
            Self::Boolean(value) => out.put_u8((*value).into()),
            Self::Number(number) => match scalar {
                Scalar::Int => {
                    let value = number.to_i64().and_then(|value| value.try_into().ok());
                    out.put_i32(value.ok_or_else(mistyped)?);
                }
                Scalar::Int8 => out.put_i64(number.to_i64().ok_or_else(mistyped)?),
                _ => Numeric::encode(&number.to_text(), out)?,
            },
            Self::Text(text) => out.put_slice(text.as_bytes()),
            Self::Bytes(bytes) => out.put_slice(bytes),
            Self::Time(micros) => out.put_slice(&Value::encode_timestamp(*micros)),
            Self::List(items) => {
                let mut fields = RowBuilder::default();
                items
                    .iter()
                    .try_for_each(|item| item.push(scalar, &mut fields))?;
                List::encode(scalar, fields.fields(), out);
            }
        }
        Ok(())
    }

    pub fn is_null(&self) -> bool {
        matches!(self, Self::Null)
    }

    pub fn is_true(&self) -> bool {
        matches!(self, Self::Boolean(true))
    }

    /// About the bytes that it takes.
    pub fn size(&self) -> usize {
        match self {
            Self::Text(text) => text.len(),
            Self::Bytes(bytes) => bytes.len(),
            Self::Number(Number::Big(value)) => value.as_bigint_and_scale().0.bits() as usize / 8,
            Self::Number(Number::Packed(value)) => value.groups.len() * 2,
            Self::List(items) => items.iter().map(|item| item.size() + 8).sum(),
            _ => 8,
        }
    }

    /// About the memory that it has allocated, which is none for what it borrows.
    #[inline]
    pub fn allocated(&self) -> usize {
        match self {
            Self::Text(Cow::Owned(_))
            | Self::Bytes(Cow::Owned(_))
            | Self::Number(Number::Big(_)) => self.size(),
            Self::List(items) => {
                size_of_val(&items[..]) + items.iter().map(Self::allocated).sum::<usize>()
            }
            _ => 0,
        }
    }

    pub fn owned(&self) -> Datum<'static> {
        match self {
            Self::Null => Datum::Null,
            Self::Boolean(value) => Datum::Boolean(*value),
            Self::Number(number) => Datum::Number(number.clone().into_owned()),
            Self::Text(text) => text.to_string().into(),
            Self::Bytes(bytes) => bytes.to_vec().into(),
            Self::Time(micros) => Datum::Time(*micros),
            Self::List(items) => Datum::List(items.iter().map(Self::owned).collect()),
        }
    }

    /// A total order on values of one type: text by its bytes, and NULL last.
    #[inline]
    pub fn compare(&self, other: &Datum<'_>) -> Ordering {
        match (self, other) {
            (Self::Number(a), Datum::Number(b)) => a.compare(b),
            (Self::Text(a), Datum::Text(b)) => a.as_bytes().cmp(b.as_bytes()),
            (Self::Bytes(a), Datum::Bytes(b)) => a[..].cmp(b),
            (Self::Boolean(a), Datum::Boolean(b)) => a.cmp(b),
            (Self::Time(a), Datum::Time(b)) => a.cmp(b),
            (Self::List(a), Datum::List(b)) => {
                let mut orders = a.iter().zip(b).map(|(a, b)| a.compare(b));
                orders
                    .find(|order| order.is_ne())
                    .unwrap_or(a.len().cmp(&b.len()))
            }
            _ => self.is_null().cmp(&other.is_null()),
        }
    }
}

macro_rules! datum_from {
    ($($ty:ty: $value:ident => $datum:expr;)*) => {$(
        impl From<$ty> for Datum<'static> {
            fn from($value: $ty) -> Self {
                $datum
            }
        }
    )*};
}

datum_from! {
    bool: value => Self::Boolean(value);
    i64: value => Self::Number(Number::Small(value));
    usize: value => Self::Number(Number::Small(value as i64));
    BigDecimal: value => Self::Number(Number::Big(value));
    String: value => Self::Text(value.into());
    &str: value => Self::Text(value.to_owned().into());
    Vec<u8>: value => Self::Bytes(value.into());
}

impl<T: Into<Self>> From<Option<T>> for Datum<'static> {
    fn from(value: Option<T>) -> Self {
        value.map_or(Self::Null, Into::into)
    }
}

/// The arguments of a call, by the types that its signature promises.
#[derive(Clone, Copy)]
pub struct Args<'a>(pub &'a [Datum<'a>]);

impl<'a> Args<'a> {
    pub fn get(self, index: usize) -> Result<&'a Datum<'a>> {
        self.0.get(index).ok_or_else(mistyped)
    }

    pub fn text(self, index: usize) -> Result<&'a str> {
        match self.get(index)? {
            Datum::Text(text) => Ok(text),
            _ => Err(mistyped()),
        }
    }

    /// Of bytes or of text.
    pub fn bytes(self, index: usize) -> Result<&'a [u8]> {
        match self.get(index)? {
            Datum::Bytes(bytes) => Ok(bytes),
            _ => self.text(index).map(str::as_bytes),
        }
    }

    pub fn number(self, index: usize) -> Result<&'a Number<'a>> {
        match self.get(index)? {
            Datum::Number(number) => Ok(number),
            _ => Err(mistyped()),
        }
    }

    pub fn big(self, index: usize) -> Result<Cow<'a, BigDecimal>> {
        self.number(index).map(Number::big)
    }

    pub fn int(self, index: usize) -> Result<i64> {
        self.number(index).map(Number::saturated)
    }

    pub fn time(self, index: usize) -> Result<i64> {
        match self.get(index)? {
            Datum::Time(micros) => Ok(*micros),
            _ => Err(mistyped()),
        }
    }

    pub fn list(self, index: usize) -> Result<&'a [Datum<'a>]> {
        match self.get(index)? {
            Datum::List(items) => Ok(items),
            _ => Err(mistyped()),
        }
    }

    /// An argument that may be left out.
    pub fn optional<T>(
        self,
        index: usize,
        read: fn(Self, usize) -> Result<T>,
    ) -> Result<Option<T>> {
        (index < self.0.len())
            .then(|| read(self, index))
            .transpose()
    }
}
