//! A number in whichever form it came. Comparing columns and constants allocates nothing.

use std::borrow::Cow;
use std::cmp::Ordering;

use bigdecimal::num_bigint::{BigInt, Sign};
use bigdecimal::{BigDecimal, Signed, ToPrimitive};

use super::decimal::ten_to;
use crate::model::Numeric;

#[derive(Debug, Clone)]
pub enum Number<'a> {
    Small(i64),
    Packed(Numeric<'a>),
    Big(BigDecimal),
}

impl Number<'_> {
    pub fn big(&self) -> Cow<'_, BigDecimal> {
        match self {
            Self::Small(value) => Cow::Owned((*value).into()),
            Self::Packed(value) => Cow::Owned(unpack(value)),
            Self::Big(value) => Cow::Borrowed(value),
        }
    }

    /// The whole part, if it fits.
    pub fn to_i64(&self) -> Option<i64> {
        match self {
            Self::Small(value) => Some(*value),
            _ => self.big().with_scale(0).as_bigint_and_scale().0.to_i64(),
        }
    }

    /// The whole part, or the nearest `i64`.
    pub fn saturated(&self) -> i64 {
        let extreme = || {
            if self.big().is_negative() {
                i64::MIN
            } else {
                i64::MAX
            }
        };
        self.to_i64().unwrap_or_else(extreme)
    }

    /// Plain notation, with all the places of its scale.
    pub fn to_text(&self) -> String {
        match self {
            Self::Small(value) => value.to_string(),
            Self::Packed(value) if value.scale == 0 => value.to_plain_string(),
            _ => self.big().to_plain_string(),
        }
    }

    pub fn into_owned(self) -> Number<'static> {
        match self {
            Self::Small(value) => Number::Small(value),
            Self::Packed(value) => Number::Big(unpack(&value)),
            Self::Big(value) => Number::Big(value),
        }
    }

    #[inline]
    pub fn compare(&self, other: &Number<'_>) -> Ordering {
        match (self, other) {
            (Self::Small(a), Number::Small(b)) => a.cmp(b),
            (Self::Packed(a), Number::Packed(b)) => compare_packed(a, b),
            (Self::Packed(a), Number::Small(b)) => compare_packed(a, &pack(*b, &mut [[0; 2]; 5])),
            (Self::Small(a), Number::Packed(b)) => compare_packed(&pack(*a, &mut [[0; 2]; 5]), b),
            _ => self.big().cmp(&other.big()),
        }
    }
}

fn unpack(value: &Numeric<'_>) -> BigDecimal {
    let groups = value.groups.iter().map(|group| u16::from_be_bytes(*group));
    let pairs = groups.flat_map(|group| [(group / 100) as u8, (group % 100) as u8]);
    let sign = if value.negative {
        Sign::Minus
    } else {
        Sign::Plus
    };
    let units = BigInt::from_radix_be(sign, &pairs.collect::<Vec<_>>(), 100).unwrap_or_default();
    let scale = i64::from(value.scale);
    let units = match 4 * (i64::from(value.weight) + 1 - value.groups.len() as i64) + scale {
        0 => units,
        shift @ 1.. => units * ten_to(shift),
        shift => units / ten_to(-shift),
    };
    BigDecimal::new(units, scale)
}

pub fn pack(value: i64, buffer: &mut [[u8; 2]; 5]) -> Numeric<'_> {
    let (mut rest, mut count) = (value.unsigned_abs(), 0);
    for group in buffer.iter_mut().rev() {
        count += usize::from(rest > 0);
        *group = ((rest % 10_000) as u16).to_be_bytes();
        rest /= 10_000;
    }
    Numeric {
        negative: value < 0,
        weight: count as i32 - 1,
        scale: 0,
        groups: &buffer[buffer.len() - count..],
    }
}

/// Relies on there being no leading group of zeros, as Postgres and [`pack`] ensure.
fn compare_packed(a: &Numeric<'_>, b: &Numeric<'_>) -> Ordering {
    let sign = |value: &Numeric<'_>| match value.groups {
        [] => 0,
        _ if value.negative => -1,
        _ => 1,
    };
    if sign(a) != sign(b) || sign(a) == 0 {
        return sign(a).cmp(&sign(b));
    }
    let group = |value: &Numeric<'_>, index| {
        value
            .groups
            .get(index)
            .map_or(0, |group| u16::from_be_bytes(*group))
    };
    let size = a.weight.cmp(&b.weight).then_with(|| {
        let indexes = 0..a.groups.len().max(b.groups.len());
        let mut orders = indexes.map(|index: usize| group(a, index).cmp(&group(b, index)));
        orders
            .find(|order| order.is_ne())
            .unwrap_or(Ordering::Equal)
    });
    if a.negative { size.reverse() } else { size }
}
