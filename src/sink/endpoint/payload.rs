//! What goes around rows in a request's body.

/// Appends what precedes a row under `payload_version: 1`. A `}` follows the row.
pub fn open_payload(op: &str, out: &mut Vec<u8>) {
    for part in [r#"{"metadata":{"op":""#, op, r#""},"data":"#] {
        out.extend_from_slice(part.as_bytes());
    }
}

pub fn json_array<'a>(items: impl Iterator<Item = &'a [u8]>) -> Vec<u8> {
    let mut body = vec![b'['];
    for item in items {
        if body.len() > 1 {
            body.push(b',');
        }
        body.extend_from_slice(item);
    }
    body.push(b']');
    body
}
