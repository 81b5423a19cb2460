//! `header.bin`, and the layout of a slot in `data_level0.bin` that follows from it.

use super::vector::{floats, put_floats};
use super::{Flaw, require};

pub const LEN: usize = 100;
pub const MAX_SLOTS: u64 = 1 << 25;
pub const MAX_DIMENSION: usize = 1 << 16;
/// hnswlib's own cap on M.
pub const MAX_M: usize = 10_000;
const MAX_LEVEL: u32 = 64;
const VERSION: u32 = 1;
const DELETED: u8 = 1;

/// The place of a vector in the index files. The graph's links name slots.
pub type Slot = u32;
/// The number by which the pickle ties a drawer to a slot.
pub type Label = u64;

/// The two numbers that fix where everything in a slot's record lies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Geometry {
    pub dimension: usize,
    pub m: usize,
}

impl Geometry {
    /// How many neighbours a slot can have at a level.
    pub fn capacity(self, level: usize) -> usize {
        if level == 0 { 2 * self.m } else { self.m }
    }

    pub fn vector_offset(self) -> usize {
        4 + 4 * self.capacity(0)
    }

    pub fn label_offset(self) -> usize {
        self.vector_offset() + 4 * self.dimension
    }

    pub fn record_len(self) -> usize {
        self.label_offset() + 8
    }

    pub fn offset(self, slot: Slot) -> u64 {
        u64::from(slot) * self.record_len() as u64
    }

    pub fn tag(self, record: &[u8]) -> Tag {
        let label = record[self.label_offset()..].first_chunk().map_or(0, |word| u64::from_le_bytes(*word));
        Tag { label, deleted: record[2] & DELETED != 0 }
    }

    /// `None` if the record counts more neighbours than it has room for.
    pub fn neighbours(self, record: &[u8]) -> Option<impl ExactSizeIterator<Item = Slot>> {
        let count = usize::from(u16::from_le_bytes([record[0], record[1]]));
        let words = record[4..self.vector_offset()].as_chunks().0.get(..count)?;
        Some(words.iter().map(|word| u32::from_le_bytes(*word)))
    }

    pub fn vector_bytes(self, record: &[u8]) -> &[u8] {
        &record[self.vector_offset()..self.label_offset()]
    }

    pub fn values(self, record: &[u8]) -> Vec<f32> {
        floats(self.vector_bytes(record)).collect()
    }

    pub fn record(self, tag: Tag, neighbours: &[Slot], values: &[f32]) -> Vec<u8> {
        let mut record = vec![0; self.record_len()];
        record[..2].copy_from_slice(&(neighbours.len() as u16).to_le_bytes());
        record[2] = if tag.deleted { DELETED } else { 0 };
        for (word, slot) in record[4..self.vector_offset()].as_chunks_mut().0.iter_mut().zip(neighbours) {
            *word = slot.to_le_bytes();
        }
        put_floats(values, &mut record[self.vector_offset()..self.label_offset()]);
        record[self.label_offset()..].copy_from_slice(&tag.label.to_le_bytes());
        record
    }
}

/// Whose a slot is, and whether it still counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tag {
    pub label: Label,
    pub deleted: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Header {
    pub geometry: Geometry,
    /// The slots that Chroma allocates memory for when it loads the index.
    pub capacity: u64,
    pub count: u32,
    /// Where a search starts, and that slot's level. `None` in an empty index.
    pub entry: Option<(Slot, u32)>,
    pub level_factor: f64,
    pub ef_construction: u64,
}

impl Header {
    pub fn empty(geometry: Geometry, ef_construction: u64) -> Self {
        let level_factor = 1.0 / (geometry.m.max(2) as f64).ln();
        Self { geometry, capacity: 100, count: 0, entry: None, level_factor, ef_construction }
    }

    pub fn set_count(&mut self, count: u32) {
        self.count = count;
        self.capacity = self.capacity.max((u64::from(count) + 1).next_power_of_two());
    }

    pub fn parse(bytes: &[u8]) -> Result<Self, Flaw> {
        let word = |at: usize| bytes.get(at..).and_then(<[u8]>::first_chunk).map_or(0, |w| u32::from_le_bytes(*w));
        let long = |at: usize| u64::from(word(at)) | u64::from(word(at + 4)) << 32;
        // Random bytes all but never spell a small number; a later format will.
        if (VERSION + 1..1 << 16).contains(&word(0)) {
            return Err(Flaw::Unknown(format!("header.bin has format version {}; palacefs knows {VERSION}", word(0))));
        }
        require!(bytes.len() == LEN, "header.bin is not {LEN} bytes long");
        require!(word(0) == VERSION, "header.bin does not start with a format version");

        let [level0_offset, capacity, count, record_len, label_offset, vector_offset] =
            [4, 12, 20, 28, 36, 44].map(long);
        let (top_level, entry) = (word(52), word(56));
        let [max_m, max_m0, m, level_factor, ef_construction] = [60, 68, 76, 84, 92].map(long);
        let dimension = label_offset.saturating_sub(vector_offset) / 4;
        require!((1..=MAX_M as u64).contains(&m), "header.bin gives M as {m}");
        require!((1..=MAX_DIMENSION as u64).contains(&dimension), "header.bin gives {dimension} dimensions");
        let geometry = Geometry { dimension: dimension as usize, m: m as usize };
        let implied =
            [0, geometry.m, 2 * geometry.m, geometry.vector_offset(), geometry.label_offset(), geometry.record_len()];
        require!(
            [level0_offset, max_m, max_m0, vector_offset, label_offset, record_len] == implied.map(|size| size as u64),
            "the sizes and offsets in header.bin contradict each other"
        );
        require!(
            count <= capacity && count <= u64::from(u32::MAX) && capacity <= 4 * count + (1 << 22),
            "header.bin counts {count} elements in room for {capacity}"
        );
        require!(
            count == 0 || (u64::from(entry) < count && top_level <= MAX_LEVEL),
            "header.bin starts searches at slot {entry} of {count}, on level {top_level}"
        );
        let level_factor = f64::from_bits(level_factor);
        require!(m == 1 || (0.01..=10.0).contains(&level_factor), "header.bin has a level factor of {level_factor:e}");
        require!((1..1 << 31).contains(&ef_construction), "header.bin gives ef_construction as {ef_construction}");
        let entry = (count > 0).then_some((entry, top_level));
        Ok(Self { geometry, capacity, count: count as u32, entry, level_factor, ef_construction })
    }

    pub fn encode(&self) -> Vec<u8> {
        let geometry = self.geometry;
        let (entry, top_level) = self.entry.unwrap_or((u32::MAX, u32::MAX));
        let mut bytes = VERSION.to_le_bytes().to_vec();
        bytes.extend([0, self.capacity, self.count.into()].map(u64::to_le_bytes).as_flattened());
        let sizes = |sizes: [usize; 3]| sizes.map(|size| (size as u64).to_le_bytes());
        bytes.extend(sizes([geometry.record_len(), geometry.label_offset(), geometry.vector_offset()]).as_flattened());
        bytes.extend([top_level, entry].map(u32::to_le_bytes).as_flattened());
        bytes.extend(sizes([geometry.m, 2 * geometry.m, geometry.m]).as_flattened());
        bytes.extend([self.level_factor.to_bits(), self.ef_construction].map(u64::to_le_bytes).as_flattened());
        bytes
    }

    /// The most that `link_lists.bin` can hold: every slot on the top level.
    pub fn max_links_len(&self) -> u64 {
        let top_level = self.entry.map_or(0, |(_, level)| u64::from(level));
        u64::from(self.count) * (4 + top_level * 4 * (1 + self.geometry.m as u64))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn header() -> impl Strategy<Value = Header> {
        (1..2000usize, 2..100usize, 1..1_000_000u32, any::<u32>(), 0..8u32).prop_map(
            |(dimension, m, count, entry, level)| {
                let mut header = Header::empty(Geometry { dimension, m }, 100);
                header.set_count(count);
                Header { entry: Some((entry % count, level)), ..header }
            },
        )
    }

    #[test]
    fn a_record_of_384_dimensions_takes_1676_bytes() {
        assert_eq!(Geometry { dimension: 384, m: 16 }.record_len(), 1676);
    }

    #[test]
    fn a_later_version_is_unknown_and_garbage_is_damage() {
        assert!(matches!(Header::parse(&[2, 0, 0, 0, 9]), Err(Flaw::Unknown(_))));
        for garbage in [[0; LEN], [0xff; LEN]] {
            assert!(matches!(Header::parse(&garbage), Err(Flaw::Damaged(_))));
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_header_reads_back_as_written(header in header()) {
            prop_assert_eq!(Header::parse(&header.encode()), Ok(header));
        }

        #[test]
        fn an_altered_header_is_refused_or_read_exactly(header in header(), at in 0..LEN, byte: u8) {
            let mut bytes = header.encode();
            bytes[at] = byte;
            if let Ok(parsed) = Header::parse(&bytes) {
                prop_assert!(u64::from(parsed.count) <= parsed.capacity);
                prop_assert!(parsed.count == 0 || parsed.encode() == bytes);
            }
        }
    }
}
