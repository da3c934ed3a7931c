//! What is certain about an expression before any row is seen, above all whether its value tells
//! which entity or version the row is. All of it holds among the rows of one feed, where
//! `_gs_chain` is a constant.

use super::datum::Datum;

/// A set of the things that a value can depend on.
pub type Inputs = u128;

pub const ID: Inputs = 1;
pub const VID: Inputs = 2;
pub const CHAIN: Inputs = 4;
pub const GID: Inputs = 8;
/// Any other column.
pub const FIELD: Inputs = 16;
/// The clock or chance.
pub const VOLATILE: Inputs = 32;

/// The position of an item in the array of a row's first UNNEST, its second, and so on.
pub const fn position_in(level: usize) -> Inputs {
    64 << level
}

/// Any column of a join, an aggregate or a ranking.
pub const STATE: Inputs = 1 << 15;
/// Each of these stands for a part of a key of such an operator's rows. See `stateful::keys`.
pub const KEY_PARTS: Inputs = !0 << 16;

/// How much of a constant beginning or end is remembered.
pub const AFFIX_BYTES: usize = 64;

#[derive(Debug, Clone, Default)]
pub struct Facts {
    pub reads: Inputs,
    /// Which of [`ID`], [`VID`] and [`GID`] are equal wherever the values are equal and not NULL; and
    /// which positions are, among the rows of one version whose earlier positions are equal.
    pub determines: Inputs,
    /// For a condition: it holds on one chain at most.
    pub pins_chain: bool,
    pub never_null: bool,
    /// NULL would be a fault in the data or the SQL, so the value may be part of a sink's key.
    pub required: bool,
    pub coalesces: Option<JoinedKey>,
    pub is_row_number: bool,
    /// For an array: no item occurs twice.
    pub distinct_items: bool,
    /// For a number: it is never negative.
    pub unsigned: bool,
    /// For text: a bit for each ASCII character that it can hold, if it holds no others.
    pub alphabet: Option<u128>,
    /// For text: it is not empty, and may begin with a minus that `alphabet` leaves out.
    pub leading_minus: bool,
    pub fixed_length: bool,
    /// For a call that puts its arguments one after another.
    pub concat: Option<ConcatKind>,
    pub prefix: Vec<u8>,
    /// Last byte first.
    pub suffix: Vec<u8>,
}

#[derive(Debug, Clone, Copy)]
pub enum ConcatKind {
    /// `||` and `CONCAT`.
    Plain,
    /// `CONCAT_WS`. The first argument goes between the others, of which NULLs are left out.
    WithSeparator,
}

/// Of a column that FULL JOINs have made equal to the keys of other sides. Each row has one of those
/// sides, so the COALESCE of all of them is a key.
#[derive(Debug, Clone, Copy)]
pub struct JoinedKey {
    /// The key part that this determines.
    pub part: Inputs,
    /// A bit for each side that the value takes in, and for each that there is.
    pub sides: u64,
    pub all_sides: u64,
    /// Whether the key of every side is `required`.
    pub required: bool,
}

pub fn alphabet(text: &str) -> Option<u128> {
    let bit = |set: u128, byte: u8| Some(set | 1u128.checked_shl(byte.into())?);
    text.bytes().try_fold(0, bit)
}

impl Facts {
    pub fn reading(reads: Inputs) -> Self {
        Self {
            reads,
            ..Self::default()
        }
    }

    /// A column that every row has: `vid`, the block or its range, `id`, `_gs_chain` or `_gs_gid`.
    pub fn of_system_column(reads: Inputs) -> Self {
        Self {
            determines: if reads == GID {
                ID | GID
            } else {
                reads & (ID | VID)
            },
            never_null: true,
            required: true,
            unsigned: reads != ID,
            fixed_length: reads == GID,
            ..Self::reading(reads)
        }
    }

    pub fn of_constant(value: &Datum<'_>) -> Self {
        let mut facts = Self {
            never_null: !value.is_null(),
            required: !value.is_null(),
            ..Self::default()
        };
        if let Datum::Text(text) = value {
            facts.alphabet = alphabet(text);
            facts.prefix = text.bytes().take(AFFIX_BYTES).collect();
            facts.suffix = text.bytes().rev().take(AFFIX_BYTES).collect();
        }
        facts
    }

    /// Whether no value of one can equal a value of the other, going by how they begin and end.
    pub fn excludes(&self, other: &Self) -> bool {
        let differ = |a: &[u8], b: &[u8]| a.iter().zip(b).any(|(a, b)| a != b);
        differ(&self.prefix, &other.prefix) || differ(&self.suffix, &other.suffix)
    }

    /// Whether it is the same in all the rows of a feed.
    pub fn is_fixed_per_feed(&self) -> bool {
        self.reads & !CHAIN == 0
    }

    pub fn full_alphabet(&self) -> Option<u128> {
        Some(self.alphabet? | u128::from(self.leading_minus) << b'-')
    }

    /// Changing the case loses nothing where no letter can occur in both.
    pub fn with_case(&self, upper: bool) -> Option<Self> {
        const CAPITALS: u128 = ((1 << 26) - 1) << b'A';
        let all = self.alphabet?;
        let (capitals, small) = (all & CAPITALS, all >> 32 & CAPITALS);
        let others = all & !(CAPITALS | CAPITALS << 32);
        let change = if upper {
            <[u8]>::to_ascii_uppercase
        } else {
            <[u8]>::to_ascii_lowercase
        };
        Some(Self {
            determines: if capitals & small == 0 {
                self.determines
            } else {
                0
            },
            alphabet: Some(others | (capitals | small) << if upper { 0 } else { 32 }),
            prefix: change(&self.prefix),
            suffix: change(&self.suffix),
            ..*self
        })
    }
}
