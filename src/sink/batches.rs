//! Cuts rows or events into requests.

/// Keeps their order. An item above `max_bytes` goes alone.
pub fn batches<T>(
    items: impl IntoIterator<Item = T>,
    max_items: usize,
    max_bytes: usize,
    size: impl Fn(&T) -> usize,
) -> Vec<Vec<T>> {
    let (mut batches, mut bytes) = (Vec::<Vec<T>>::new(), 0);
    for item in items {
        bytes += size(&item);
        match batches.last_mut() {
            Some(last) if last.len() < max_items && bytes <= max_bytes => last.push(item),
            _ => {
                bytes = size(&item);
                batches.push(vec![item]);
            }
        }
    }
    batches
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_batch_ends_at_either_limit() {
        let batches = super::batches([1, 1, 1, 1, 9, 20, 5, 6], 3, 10, |size| *size);
        assert_eq!(batches, [&[1, 1, 1][..], &[1, 9], &[20], &[5], &[6]]);
    }
}
