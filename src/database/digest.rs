//! Sums up rows inside a server, so that two servers can be compared without sending the rows.

/// What [`digest_of`] gives for no rows.
pub const EMPTY_DIGEST: &str = "0:";

/// An aggregate, as text, that is the same for the same values of the same types, in any order of
/// rows. Their binary form takes less work than their text.
pub fn digest_of(values: &[String]) -> String {
    let hash = format!("sha256(record_send(row({})))", values.join(", "));
    format!("concat(count(*), ':', sum(('x' || left(encode({hash}, 'hex'), 16))::bit(64)::int8))")
}
