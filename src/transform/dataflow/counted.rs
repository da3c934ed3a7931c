//! Records that begin with a count, and exist only while that is not zero.

use bytes::Buf;

use crate::model::Result;
use crate::state::Store;

/// Returns the count from before.
pub fn add(store: &mut Store, key: &[u8], content: &[u8], weight: i64) -> Result<i64> {
    let before = store.get(key)?.map_or(0, |record| (&record[..]).get_i64());
    let count = before + weight;
    let record = (count != 0).then(|| [&count.to_be_bytes(), content].concat());
    store.put(key, record.as_deref()).map(|()| before)
}
