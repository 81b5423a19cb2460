//! Pages of a write-ahead log that the disk has refused.
//!
//! The kernel marks them clean and keeps them in its cache. SQLite's next recovery finds a whole transaction there, and
//! appends to it. On disk those later commits would follow a hole, and be lost with the cache. So the pages are kept
//! here, and no sync of the log succeeds until they are written.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

const PAGE: usize = 4096;
/// Beyond 256 MiB, syncs fail until the log is emptied or removed.
const MOST_PAGES: usize = 1 << 16;

#[derive(Default)]
pub struct Unwritten {
    /// By offset.
    pages: BTreeMap<u64, Vec<u8>>,
    has_overflowed: bool,
}

impl Unwritten {
    /// The kernel writes back from the start of a page.
    pub fn keep(&mut self, offset: u64, bytes: &[u8]) {
        self.has_overflowed |= self.pages.len() >= MOST_PAGES;
        if !self.has_overflowed {
            self.pages.extend((offset..).step_by(PAGE).zip(bytes.chunks(PAGE).map(Vec::from)));
        }
    }

    /// Takes in a later write to the same place.
    pub fn overwrite(&mut self, offset: u64, bytes: &[u8]) {
        for (&at, page) in self.pages.range_mut(offset.saturating_sub(PAGE as u64)..offset + bytes.len() as u64) {
            copy_overlap((offset, bytes), (at, page));
        }
    }

    /// Lays them over what was read from the disk. Returns how much of the buffer they reach.
    pub fn read(&self, offset: u64, buffer: &mut [u8]) -> usize {
        let pages = self.pages.range(offset.saturating_sub(PAGE as u64)..offset + buffer.len() as u64);
        pages.map(|(&at, page)| copy_overlap((at, page), (offset, buffer))).max().unwrap_or(0)
    }

    pub fn truncate(&mut self, len: u64) {
        self.has_overflowed &= len > 0;
        self.pages.split_off(&len);
        self.pages.last_entry().into_iter().for_each(|mut last| {
            let kept = len - last.key();
            last.get_mut().truncate(kept as usize);
        });
    }

    pub fn write_to(&mut self, file: &File) -> io::Result<()> {
        while let Some(first) = self.pages.first_entry() {
            file.write_all_at(first.get(), *first.key())?;
            first.remove();
        }
        if self.has_overflowed { Err(super::errno(libc::EIO)) } else { Ok(()) }
    }
}

/// Both are stretches of one file, each with its offset. Returns where in the target the copy ends.
fn copy_overlap((from, source): (u64, &[u8]), (to, target): (u64, &mut [u8])) -> usize {
    let (start, end) = (from.max(to), (from + source.len() as u64).min(to + target.len() as u64));
    if start >= end {
        return 0;
    }
    let within = |offset: u64| (start - offset) as usize..(end - offset) as usize;
    target[within(to)].copy_from_slice(&source[within(from)]);
    within(to).end
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn the_file_ends_up_as_if_no_write_had_failed(steps in prop::collection::vec((0..3u8, 0..4usize, 1..3 * PAGE), 1..12)) {
            let (file, mut unwritten, mut cache) = (tempfile::tempfile().unwrap(), Unwritten::default(), Vec::new());
            for (byte, (kind, page, len)) in (1..).zip(steps) {
                let start = page * PAGE;
                if kind == 0 {
                    cache.resize(len, 0);
                    file.set_len(len as u64).unwrap();
                    unwritten.truncate(len as u64);
                    continue;
                }
                cache.resize(cache.len().max(start + len), 0);
                cache[start..start + len].fill(byte);
                let pages = &cache[start..cache.len().min(start + len.next_multiple_of(PAGE))];
                if kind == 1 {
                    unwritten.keep(start as u64, pages);
                } else {
                    unwritten.overwrite(start as u64, pages);
                    file.write_all_at(pages, start as u64).unwrap();
                }
            }
            let read = |unwritten: &Unwritten| {
                let mut bytes = vec![0; 8 * PAGE];
                let len = file.read_at(&mut bytes, 0).unwrap().max(unwritten.read(0, &mut bytes));
                bytes[..len].to_vec()
            };
            prop_assert!(read(&unwritten) == cache);
            unwritten.write_to(&file).unwrap();
            prop_assert!(read(&unwritten) == cache && unwritten.pages.is_empty());
        }
    }
}
