//! An index without the bulk of its vectors, which is about an eighth of it.

use xxhash_rust::xxh3::xxh3_64;

use super::{Files, Index, Visit, read_record};
use crate::chroma::header::{Header, Label};
use crate::chroma::names::Part;
use crate::os::file::FileAt;

/// How many bytes are read at each end of a vector. Two embeddings differ in all of their values.
const END: usize = 32;

pub struct Outline {
    pub index: Index,
    /// One for each slot.
    pub glimpses: Vec<Glimpse>,
}

pub struct Glimpse {
    /// A checksum of the vector's two ends.
    pub ends: u64,
    pub has_neighbours: bool,
}

impl Files {
    /// Has every check of [`Self::validate`], and does not show that the vectors can be read whole.
    pub fn outline(&self, dimension: Option<usize>) -> anyhow::Result<Option<Outline>> {
        let mut glimpses = Vec::new();
        let index = self.load(dimension, |header, check| {
            let geometry = header.geometry;
            self.each_hollow_record(header, &mut |slot, record| {
                glimpses.push(Glimpse {
                    ends: xxh3_64(geometry.vector_bytes(record)),
                    has_neighbours: geometry.neighbours(record).is_some_and(|neighbours| neighbours.len() > 0),
                });
                check(slot, record)
            })
        })?;
        Ok(index.map(|index| Outline { index, glimpses }))
    }

    /// With zeros between each vector's ends. One read takes the end of a record and the start of the next, which adjoin.
    fn each_hollow_record(&self, header: &Header, visit: Visit<'_>) -> anyhow::Result<()> {
        let (geometry, count) = (header.geometry, header.count);
        let Some(data) = self.get(Part::Data).filter(|_| count > 0) else { return Ok(()) };
        let end = END.min((geometry.label_offset() - geometry.vector_offset()) / 2);
        let hollow = geometry.vector_offset() + end..geometry.label_offset() - end;
        let tail_len = end + size_of::<Label>();
        let (mut record, mut seam) = (read_record(data, geometry, 0)?, vec![0; tail_len + hollow.start]);
        record[hollow.clone()].fill(0);
        for slot in 0..count {
            let len = if slot + 1 < count { seam.len() } else { tail_len };
            data.read_exact_at(&mut seam[..len], geometry.offset(slot) + hollow.end as u64)?;
            let (tail, next) = seam.split_at(tail_len);
            record[hollow.end..].copy_from_slice(tail);
            if !visit(slot, &record)? {
                break;
            }
            record[..hollow.start].copy_from_slice(next);
        }
        Ok(())
    }
}
