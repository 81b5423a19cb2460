//! Blocks of files, each stored once under the BLAKE3 hash of its bytes, compressed with zstd.
//!
//! SQLite and hnswlib change a few bytes all over their files and move none. Finding equal chunks, as backup programs do,
//! saves little there: adding 1% of the drawers touches nearly every chunk of the index. So a block may be stored as its
//! XOR with an earlier block from the same place, which is nearly all zeros.

use std::io;
use std::path::PathBuf;

use rustc_hash::FxHashSet;

use crate::os::disk::{self, Access, Durability};
use crate::os::removal::{Proof, remove};

pub const SIZE: usize = 1 << 20;
const PAGE: usize = 4096;
const PAGES: usize = SIZE / PAGE;
const LEVEL: i32 = 3;
const WHOLE: u8 = 1;
const DIFFERENCE: u8 = 2;
const HASH_LEN: usize = 64;
/// A base is whole when it is chosen, but one that was lost can come back as a difference.
const MAX_DEPTH: usize = 4;

/// In lower-case hexadecimal.
pub type Hash = String;

pub struct Blocks {
    pub dir: PathBuf,
    pub access: Access,
}

fn hash(bytes: &[u8]) -> Hash {
    blake3::hash(bytes).to_hex().to_string()
}

/// A byte for each page, 1 where it resembles the base's. XOR with an unrelated page would only make it harder to compress.
fn resemblance(bytes: &[u8], base: &[u8]) -> Vec<u8> {
    let resembles = |(new, old): (&[u8], &[u8])| new.iter().zip(old).filter(|(a, b)| a == b).count() > PAGE / 2;
    let mut mask: Vec<u8> = bytes.chunks(PAGE).zip(base.chunks(PAGE)).map(|pages| u8::from(resembles(pages))).collect();
    mask.resize(PAGES, 0);
    mask
}

fn xor(bytes: &mut [u8], base: &[u8], mask: &[u8]) {
    for ((new, old), _) in bytes.chunks_mut(PAGE).zip(base.chunks(PAGE)).zip(mask).filter(|(_, chosen)| **chosen != 0) {
        new.iter_mut().zip(old).for_each(|(byte, other)| *byte ^= other);
    }
}

fn damaged(name: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, format!("block {name} does not match its hash"))
}

impl Blocks {
    /// The start of a block's file, up to `limit` bytes.
    fn stored(&self, name: &str, limit: usize) -> io::Result<Vec<u8>> {
        if name.len() != HASH_LEN || !name.bytes().all(|byte| byte.is_ascii_hexdigit()) {
            return Err(damaged(name));
        }
        let stored = disk::read(&self.dir.join(name), limit as u64);
        stored.map_err(|error| io::Error::new(error.kind(), format!("block {name}: {error}")))
    }

    /// The block that this one is stored against. One that is missing, or has no block's name, has none.
    fn base_of(&self, name: &str) -> io::Result<Option<Hash>> {
        let start = match self.stored(name, 1 + HASH_LEN) {
            Err(error) if matches!(error.kind(), io::ErrorKind::NotFound | io::ErrorKind::InvalidData) => {
                return Ok(None);
            }
            start => start?,
        };
        Ok(start.strip_prefix(&[DIFFERENCE]).and_then(|base| String::from_utf8(base.to_vec()).ok()))
    }

    pub fn read(&self, name: &str) -> io::Result<Vec<u8>> {
        self.decode(name, MAX_DEPTH)
    }

    fn decode(&self, name: &str, depth: usize) -> io::Result<Vec<u8>> {
        let expand = |packed| zstd::bulk::decompress(packed, PAGES + SIZE).map_err(|_| damaged(name));
        let stored = self.stored(name, 2 * SIZE)?;
        let bytes = match stored.split_first() {
            Some((&WHOLE, packed)) => expand(packed)?,
            Some((&DIFFERENCE, rest)) if rest.len() > HASH_LEN && depth > 0 => {
                let mut mask = expand(&rest[HASH_LEN..])?;
                let mut bytes = mask.split_off(PAGES.min(mask.len()));
                xor(&mut bytes, &self.decode(&String::from_utf8_lossy(&rest[..HASH_LEN]), depth - 1)?, &mask);
                bytes
            }
            _ => return Err(damaged(name)),
        };
        if hash(&bytes) == name { Ok(bytes) } else { Err(damaged(name)) }
    }

    /// Stores a block unless it is there and intact. `earlier` was at the same place in the last snapshot.
    /// Returns its hash, and the bytes that it took. The caller syncs the directory.
    pub fn write(&self, bytes: &[u8], earlier: Option<&Hash>) -> io::Result<(Hash, u64)> {
        let name = hash(bytes);
        let is_new = match self.read(&name) {
            Ok(_) => return Ok((name, 0)),
            Err(_) => disk::if_found(self.dir.join(&name).symlink_metadata())?.is_none(),
        };
        // One that is stored again is stored whole, since others may be stored against it.
        let base = earlier
            .filter(|_| is_new)
            .and_then(|earlier| Some(self.base_of(earlier).ok()?.unwrap_or_else(|| earlier.clone())));
        let base = base.filter(|base| *base != name && matches!(self.base_of(base), Ok(None)));
        let mut stored = None;
        if let Some((base, old)) = base.and_then(|base| self.read(&base).ok().map(|old| (base, old))) {
            let mut masked = [&resemblance(bytes, &old), bytes].concat();
            let (mask, pages) = masked.split_at_mut(PAGES);
            xor(pages, &old, mask);
            let difference = zstd::bulk::compress(&masked, LEVEL)?;
            // Differences are all against one base, and grow with time. Past this a new base is the better buy.
            let worthwhile = difference.len() as u64 <= self.dir.join(&base).metadata()?.len() * 3 / 4;
            stored = worthwhile.then(|| [&[DIFFERENCE], base.as_bytes(), &difference].concat());
        }
        let stored = stored
            .map_or_else(|| zstd::bulk::compress(bytes, LEVEL).map(|packed| [&[WHOLE], &packed[..]].concat()), Ok)?;
        // A name of its own, since two threads can be storing equal blocks.
        let draft = self.dir.join(format!("{name}.{:x}", fastrand::u64(..)));
        self.access.replace_with(&draft, Durability::Cached, |mut file| {
            io::Write::write_all(&mut file, &stored).and_then(|()| file.sync_all())
        })?;
        disk::rename(draft, self.dir.join(&name))?;
        Ok((name, stored.len() as u64))
    }

    /// Removes every block that is neither needed nor the base of one that is. If a needed one cannot be read, none goes.
    pub fn keep_only(&self, mut needed: FxHashSet<Hash>) -> io::Result<()> {
        let mut unseen: Vec<_> = needed.iter().cloned().collect();
        while let Some(name) = unseen.pop() {
            unseen.extend(self.base_of(&name)?.filter(|base| needed.insert(base.clone())));
        }
        struct Unneeded;
        impl Proof for Unneeded {}
        // A draft's name starts with that of its block.
        let is_ours =
            |name: &&String| name.get(..HASH_LEN).is_some_and(|hash| hash.bytes().all(|byte| byte.is_ascii_hexdigit()));
        let names = disk::names(&self.dir)?;
        let mut unneeded = names.iter().filter(is_ours).filter(|name| !needed.contains(*name));
        unneeded.try_for_each(|name| remove(&self.dir.join(name), &Unneeded))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { cases: 32, ..crate::seeded() })]

        #[test]
        fn the_last_version_of_a_block_survives_the_sweep_of_all_others(
            seed: u64,
            edits in prop::collection::vec((0..5000usize, 0..3000usize, 4000..6000usize), 1..8),
        ) {
            let dir = tempfile::tempdir().unwrap();
            let blocks = Blocks { dir: dir.path().to_owned(), access: Access::of(&dir.path().metadata().unwrap()) };
            let (mut random, mut bytes, mut last) = (fastrand::Rng::with_seed(seed), Vec::new(), None);
            for (at, changed, len) in edits {
                bytes.resize_with(len, || random.u8(..));
                bytes.iter_mut().skip(at).take(changed).for_each(|byte| *byte = random.u8(..));
                last = Some(blocks.write(&bytes, last.as_ref()).unwrap().0);
            }
            blocks.keep_only(last.iter().cloned().collect()).unwrap();
            prop_assert_eq!(blocks.read(&last.unwrap()).unwrap(), bytes);
            prop_assert!(disk::names(dir.path()).unwrap().len() <= 2);
        }
    }
}
