//! Many small reads of one file, in few system calls if they come in order.

use std::fs::File;
use std::io;

use super::file::FileAt;

const MOST: usize = 1 << 18;

/// The stretch of a file that was read last. It belongs to one file, which must not change meanwhile.
#[derive(Default)]
pub struct Window {
    at: u64,
    bytes: Vec<u8>,
}

impl Window {
    /// Exactly `len` bytes. The window doubles while reads follow each other, and shrinks to the read after a jump.
    pub fn read(&mut self, file: &File, at: u64, len: usize) -> io::Result<&[u8]> {
        let (held, end) = (self.bytes.len(), self.at + self.bytes.len() as u64);
        if at < self.at || at + len as u64 > end {
            let follows = (self.at..=end + len as u64).contains(&at);
            let mut bytes = std::mem::take(&mut self.bytes);
            bytes.resize(if follows { (2 * held).min(MOST).max(len) } else { len }, 0);
            let mut filled = 0;
            while filled < len {
                let (rest, from) = (&mut bytes[filled..], at + filled as u64);
                // A disk that fails now and then would otherwise never let a long file be read to its end.
                match file.read_at(rest, from).or_else(|_| file.read_at(rest, from))? {
                    0 => return Err(io::ErrorKind::UnexpectedEof.into()),
                    read => filled += read,
                }
            }
            bytes.truncate(filled);
            *self = Self { at, bytes };
        }
        Ok(&self.bytes[(at - self.at) as usize..][..len])
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn any_series_of_reads_gives_the_files_bytes(reads in prop::collection::vec((-300..300isize, 1..200usize), 1..60)) {
            let bytes: Vec<u8> = (0..3000).map(|n| (n % 251) as u8).collect();
            let (mut file, mut window, mut at) = (tempfile::tempfile().unwrap(), Window::default(), 0usize);
            file.write_all(&bytes).unwrap();
            for (skip, len) in reads {
                at = at.saturating_add_signed(skip);
                prop_assert_eq!(window.read(&file, at as u64, len).ok(), bytes.get(at..at + len));
                at += len;
            }
        }
    }
}
