//! Rows on their way into a query, and out of it.

use super::feed_mapping::{KEY_DIGITS, key_digest};
use crate::model::{FeedId, Row};
use crate::transform::dataflow::Digest;

/// The key of a row of an input feed, and its columns without `_gs_gid`.
pub fn input_row(row: &Row) -> (Digest, Row) {
    let mut key = Digest::default();
    // They are hex digits, and as many as fit.
    let _ = hex::decode_to_slice(key_digest(row), &mut key);
    (
        key,
        row.without_last(size_of::<i32>() + FeedId::LENGTH + 1 + KEY_DIGITS),
    )
}

/// A result's row as a feed has it, with `_gs_gid`.
pub fn result_row(feed: &FeedId, key: &Digest, row: &Row) -> Row {
    let mut digits = [0; KEY_DIGITS];
    // The lengths match, which is all that could fail.
    let _ = hex::encode_to_slice(key, &mut digits);
    let length = ((feed.0.len() + 1 + KEY_DIGITS) as i32).to_be_bytes();
    Row::from_encoded(
        [row.encoded(), &length, feed.0.as_bytes(), b"-", &digits]
            .concat()
            .into(),
    )
}
