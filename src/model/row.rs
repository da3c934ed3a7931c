//! Rows stay in the form that Postgres sends and takes: per field a big-endian `i32` length (-1 for
//! NULL) and the value's binary form. Copying a row into Postgres is then a `memcpy`.

use bytes::{BufMut, Bytes, BytesMut};

use super::{CHAIN_COLUMN, Result, Scalar, Shape, Value};

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Default)]
pub struct Row(Bytes);

impl Row {
    /// Wraps fields that are already in this module's form.
    pub fn from_encoded(fields: Bytes) -> Self {
        Self(fields)
    }

    pub fn copied(fields: &[u8]) -> Self {
        Self(Bytes::copy_from_slice(fields))
    }

    /// Without the last so many bytes, which are whole fields.
    pub fn without_last(&self, bytes: usize) -> Self {
        Self(self.0.slice(..self.0.len().saturating_sub(bytes)))
    }

    /// A tuple of a binary `COPY`, less its leading field count.
    pub fn encoded(&self) -> &[u8] {
        &self.0
    }

    pub fn fields(&self) -> Fields<'_> {
        Fields(&self.0)
    }

    /// `None` for NULL. Takes time in proportion to `index`.
    pub fn field(&self, index: usize) -> Option<&[u8]> {
        self.fields().nth(index).flatten()
    }

    /// The given columns as bare text, joined with `:`. Where that could also spell another key, it is
    /// a JSON array instead, whose colons are escaped. No two keys are then equal: only bare text has
    /// a colon, and only one of its parts may add more.
    pub fn key_text(&self, shape: &Shape, key: &[usize]) -> Result<String> {
        let values = key.iter().filter_map(|&index| {
            let column = shape.columns.get(index)?;
            Some((index, Value::decode(column.ty, self.field(index))))
        });
        let (mut text, mut is_ambiguous) = (String::new(), false);
        let may_be_ambiguous = key.len() > 1 && !key.contains(&shape.gid());
        for (n, (index, value)) in values.clone().enumerate() {
            if n > 0 {
                text.push(':');
            }
            let (value, start) = (value?, text.len());
            value.write_text(&mut text)?;
            is_ambiguous |= may_be_ambiguous
                && (text[start..].contains(':') && Some(index) != part_with_colons(shape, key)
                    || reads_as_another(&value) && shape.columns[index].name != "id");
        }
        if !is_ambiguous {
            return Ok(text);
        }
        let parts = values.map(|(_, value)| key_part(&value?));
        let parts = serde_json::Value::Array(parts.collect::<Result<_>>()?);
        Ok(parts.to_string().replace(':', "\\u003a"))
    }
}

/// The one column of a key that may hold colons in bare text: the likeliest to have any.
fn part_with_colons(shape: &Shape, key: &[usize]) -> Option<usize> {
    let columns = key
        .iter()
        .filter_map(|&index| Some((index, shape.columns.get(index)?)));
    let texts = columns.filter(|(_, column)| column.ty.scalar == Scalar::Text);
    let likeliest =
        texts.max_by_key(|(_, column)| (column.name == "id", column.name != CHAIN_COLUMN));
    likeliest.map(|(index, _)| index)
}

/// As bare text, the empty text is NULL, and the items of a list can run together.
fn reads_as_another(value: &Value<'_>) -> bool {
    match value {
        Value::Text(text) => text.is_empty(),
        Value::List(list) => list.items().flatten().any(|item| match item {
            Value::Text(text) => text.is_empty() || text.contains(','),
            item => matches!(item, Value::Null),
        }),
        _ => false,
    }
}

fn key_part(value: &Value<'_>) -> Result<serde_json::Value> {
    let mut text = String::new();
    match value {
        Value::Null => Ok(serde_json::Value::Null),
        Value::List(list) => list.items().map(|item| key_part(&item?)).collect(),
        _ => value.write_text(&mut text).map(|()| text.into()),
    }
}

/// The fields of a row, or the items of a list; `None` is NULL.
#[derive(Debug, Clone, Copy)]
pub struct Fields<'a>(pub(super) &'a [u8]);

impl<'a> Fields<'a> {
    pub fn over(encoded: &'a [u8]) -> Self {
        Self(encoded)
    }

    /// The fields not yet read, still encoded.
    pub fn rest(&self) -> &'a [u8] {
        self.0
    }
}

impl<'a> Iterator for Fields<'a> {
    type Item = Option<&'a [u8]>;

    #[inline]
    fn next(&mut self) -> Option<Self::Item> {
        let (length, rest) = self.0.split_first_chunk::<4>()?;
        let Ok(length) = usize::try_from(i32::from_be_bytes(*length)) else {
            self.0 = rest;
            return Some(None);
        };
        let (value, rest) = rest.split_at_checked(length)?;
        self.0 = rest;
        Some(Some(value))
    }
}

/// Builds rows one after another. They share allocations, so keep one builder for many rows.
#[derive(Debug, Default)]
pub struct RowBuilder(BytesMut);

impl RowBuilder {
    const ALLOCATION: usize = 32 * 1024;

    #[inline]
    pub fn push(&mut self, field: Option<&[u8]>) {
        match field {
            Some(value) => {
                self.0.put_i32(value.len() as i32);
                self.0.extend_from_slice(value);
            }
            None => self.0.put_i32(-1),
        }
    }

    /// Appends a field that `write` produces in place.
    pub fn push_with<T>(&mut self, write: impl FnOnce(&mut BytesMut) -> T) -> T {
        let start = self.0.len();
        self.0.put_i32(0);
        let result = write(&mut self.0);
        let length = (self.0.len() - start - 4) as i32;
        self.0[start..start + 4].copy_from_slice(&length.to_be_bytes());
        result
    }

    /// Appends whole fields that are already encoded.
    #[inline]
    pub fn extend(&mut self, encoded: &[u8]) {
        self.0.extend_from_slice(encoded);
    }

    /// The fields of the unfinished row.
    pub fn fields(&self) -> Fields<'_> {
        Fields(&self.0)
    }

    /// Drops the unfinished row.
    pub fn clear(&mut self) {
        self.0.clear();
    }

    pub fn finish(&mut self) -> Row {
        let row = self.0.split().freeze();
        if row.len() > Self::ALLOCATION {
            // The rest of its allocation would keep a large row in memory.
            self.0 = BytesMut::new();
        } else if self.0.capacity() < row.len() {
            self.0.reserve(Self::ALLOCATION);
        }
        Row(row)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;
    use crate::model::{Column, GID_COLUMN, Type};

    fn key_of(names: &[&str], parts: &[Option<&str>]) -> String {
        let (mut names, key) = (names.to_vec(), Vec::from_iter(0..names.len()));
        names.extend((names.last() != Some(&GID_COLUMN)).then_some(GID_COLUMN));
        let column = |name| Column::new(name, Type::of(Scalar::Text));
        let columns = names.into_iter().map(column).collect();
        let shape = Shape {
            columns,
            key,
            widens: false,
        };
        let mut row = RowBuilder::default();
        parts
            .iter()
            .for_each(|part| row.push(part.map(str::as_bytes)));
        row.finish().key_text(&shape, &shape.key).unwrap()
    }

    #[test]
    fn different_keys_have_different_texts() {
        let texts = [
            "",
            "a",
            ":",
            "a:",
            ":a",
            "\\",
            "\\u003a",
            "[\"\",\"a\",\"a\"]",
        ];
        let parts = Vec::from_iter(texts.map(Some).into_iter().chain([None]));
        let mut keys = BTreeSet::new();
        for a in &parts {
            for b in &parts {
                for c in &parts {
                    let key = key_of(&["a", "b", "c"], &[*a, *b, *c]);
                    assert!(keys.insert(key), "{a:?} {b:?} {c:?}");
                }
            }
        }
    }

    #[test]
    fn a_key_that_has_one_reading_is_bare_text() {
        for (names, parts, key) in [
            (&["id"][..], &[Some("a:b")][..], "a:b"),
            (&["id", GID_COLUMN], &[Some("a:b"), Some("g")], "a:b:g"),
            (&["id", CHAIN_COLUMN], &[Some("a:b"), Some("c")], "a:b:c"),
            (&["x", "y"], &[Some("a\\"), Some("%b")], "a\\:%b"),
            (&["x", "id"], &[None, Some("a")], ":a"),
        ] {
            assert_eq!(key_of(names, parts), key);
        }
    }
}
