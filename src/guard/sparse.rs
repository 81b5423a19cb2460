//! A file in memory that holds only the pages that were written to. The rest reads as zeros.

use std::collections::BTreeMap;
use std::ops::Range;

const PAGE: usize = 4096;

#[derive(Default)]
pub struct Sparse {
    pages: BTreeMap<u64, Box<[u8; PAGE]>>,
    /// Where the furthest write ended.
    pub len: u64,
}

/// The pages under `len` bytes from `at`: each one's number, and the part of it and of those bytes that coincide.
fn pieces(at: u64, len: usize) -> impl Iterator<Item = (u64, Range<usize>, Range<usize>)> {
    let mut done = 0;
    std::iter::from_fn(move || {
        let (page, within) = ((at + done as u64) / PAGE as u64, (at + done as u64) as usize % PAGE);
        let size = (PAGE - within).min(len - done);
        done += size;
        (size > 0).then(|| (page, within..within + size, done - size..done))
    })
}

impl Sparse {
    pub fn write(&mut self, at: u64, bytes: &[u8]) {
        for (page, within, part) in pieces(at, bytes.len()) {
            self.pages.entry(page).or_insert_with(|| Box::new([0; PAGE]))[within].copy_from_slice(&bytes[part]);
        }
        self.len = self.len.max(at + bytes.len() as u64);
    }

    pub fn read(&self, at: u64, buffer: &mut [u8]) {
        for (page, within, part) in pieces(at, buffer.len()) {
            match self.pages.get(&page) {
                Some(page) => buffer[part].copy_from_slice(&page[within]),
                None => buffer[part].fill(0),
            }
        }
    }

    /// The file cut into records of `len` bytes: the number and bytes of each that is not all zeros, in order.
    pub fn records(&self, len: usize) -> impl Iterator<Item = (u64, Vec<u8>)> {
        let (mut record, mut next) = (vec![0; len], 0);
        let under = move |page: &u64| page * PAGE as u64 / len as u64..((page + 1) * PAGE as u64).div_ceil(len as u64);
        self.pages.keys().flat_map(under).filter_map(move |number| {
            if number < next {
                return None;
            }
            next = number + 1;
            self.read(number * len as u64, &mut record);
            (record.iter().fold(0, |any, byte| any | byte) != 0).then(|| (number, record.clone()))
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn it_reads_like_a_plain_file(
            writes in prop::collection::vec((0..40_000usize, 1..9000usize, any::<u8>()), 0..6),
            len in 1..10_000usize,
        ) {
            let (mut sparse, mut plain) = (Sparse::default(), vec![0; 70_000]);
            for (at, size, byte) in writes {
                sparse.write(at as u64, &vec![byte; size]);
                plain[at..at + size].fill(byte);
            }
            let records = (0..).zip(plain.chunks_exact(len).map(<[u8]>::to_vec));
            let written: Vec<_> = records.filter(|(_, record)| record.iter().any(|byte| *byte != 0)).collect();
            prop_assert_eq!(Vec::from_iter(sparse.records(len)), written);
        }
    }
}
