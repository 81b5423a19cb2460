//! `link_lists.bin`: the graph above level 0. Each slot has a size, then one fixed-size list for each of its levels.

use std::io::Read;

use rustc_hash::FxHashMap;

use super::header::{Header, Slot};
use super::{Flaw, require};

/// The neighbours of the few slots that rise above level 0, from level 1 up.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Links(pub FxHashMap<Slot, Vec<Vec<Slot>>>);

impl Links {
    pub fn level(&self, slot: Slot) -> usize {
        self.0.get(&slot).map_or(0, Vec::len)
    }

    /// Accepts only a file that Chroma can search and extend without leaving its memory or its file.
    pub fn parse(header: &Header, mut file: impl Read) -> Result<Self, Flaw> {
        let (m, top_level) = (header.geometry.m, header.entry.map_or(0, |(_, level)| level as usize));
        let mut list = vec![0; 4 * (1 + m)];
        let mut links = Self::default();
        for slot in 0..header.count {
            let mut size = [0; 4];
            require!(file.read_exact(&mut size).is_ok(), "link_lists.bin ends at slot {slot} of {}", header.count);
            let size = u32::from_le_bytes(size) as usize;
            require!(
                size.is_multiple_of(list.len()) && size / list.len() <= top_level,
                "link_lists.bin gives slot {slot} a record of {size} bytes, which no level has"
            );
            for _ in 0..size / list.len() {
                require!(file.read_exact(&mut list).is_ok(), "link_lists.bin ends inside slot {slot}");
                let count = usize::from(u16::from_le_bytes([list[0], list[1]]));
                require!(count <= m, "link_lists.bin gives slot {slot} {count} neighbours, with room for {m}");
                let neighbours = list[4..].as_chunks().0[..count].iter().map(|word| u32::from_le_bytes(*word));
                links.0.entry(slot).or_default().push(neighbours.collect());
            }
        }
        require!(file.read(&mut [0]).is_ok_and(|read| read == 0), "link_lists.bin goes on after its last slot");
        links.check(header)?;
        Ok(links)
    }

    fn check(&self, header: &Header) -> Result<(), Flaw> {
        if let Some((entry, level)) = header.entry {
            require!(
                self.level(entry) == level as usize,
                "the entry point, slot {entry}, does not reach level {level}"
            );
        }
        for (slot, lists) in &self.0 {
            for (below, list) in lists.iter().enumerate() {
                for &neighbour in list {
                    require!(
                        self.level(neighbour) > below,
                        "on level {} slot {slot} has neighbour {neighbour}, which is not on that level",
                        below + 1
                    );
                }
            }
        }
        Ok(())
    }

    pub fn encode(&self, header: &Header) -> Vec<u8> {
        let list_len = 4 * (1 + header.geometry.m);
        let mut bytes = Vec::with_capacity(header.count as usize * 9);
        for slot in 0..header.count {
            let lists = self.0.get(&slot).map_or(&[][..], Vec::as_slice);
            bytes.extend(((lists.len() * list_len) as u32).to_le_bytes());
            for list in lists {
                let end = bytes.len() + list_len;
                bytes.extend((list.len() as u32).to_le_bytes());
                bytes.extend(list.iter().flat_map(|neighbour| neighbour.to_le_bytes()));
                bytes.resize(end, 0);
            }
        }
        bytes
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::chroma::header::Geometry;

    fn graph() -> impl Strategy<Value = (Header, Links)> {
        prop::collection::vec(0..3usize, 1..40).prop_map(|levels| {
            let on = |level| (0..levels.len() as u32).filter(|&slot| levels[slot as usize] >= level).take(4).collect();
            let raised = (0..).zip(&levels).filter(|(_, level)| **level > 0);
            let links = Links(raised.map(|(slot, &level)| (slot, (1..=level).map(on).collect())).collect());
            let mut header = Header::empty(Geometry { dimension: 2, m: 4 }, 100);
            header.set_count(levels.len() as u32);
            header.entry = (0..).zip(&levels).map(|(slot, &level)| (slot, level as u32)).max_by_key(|entry| entry.1);
            (header, links)
        })
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn links_read_back_as_written((header, links) in graph()) {
            prop_assert_eq!(Links::parse(&header, &links.encode(&header)[..]), Ok(links));
        }

        #[test]
        fn a_file_of_any_other_length_is_damage((header, links) in graph(), len in 0..2000usize) {
            let mut bytes = links.encode(&header);
            prop_assume!(len != bytes.len());
            bytes.resize(len, 0);
            prop_assert!(Links::parse(&header, &bytes[..]).is_err());
        }

        #[test]
        fn accepted_links_never_leave_the_index((header, links) in graph(), at: prop::sample::Index, byte: u8) {
            let mut bytes = links.encode(&header);
            *at.get_mut(&mut bytes) = byte;
            if let Ok(links) = Links::parse(&header, &bytes[..]) {
                prop_assert!(links.0.values().flatten().flatten().all(|&slot| slot < header.count));
                prop_assert_eq!(links.encode(&header).len(), bytes.len());
            }
        }
    }
}
