//! Vectors from a segment directory that may be damaged. It takes only a pickle entry and a slot with the same label;
//! the header, the links and the graph can all be wrong.

use std::collections::hash_map::Entry;
use std::io;

use rustc_hash::FxHashMap;

use super::header::{Geometry, Label, MAX_SLOTS, Slot};
use super::index::{Files, read_record};
use super::names::Part;
use super::vector::{Stored, floats};
use super::{DrawerId, Flaw, pickle};
use crate::os::file::Stat;

/// A run of slots with no label at all, this long, is the hole in a sparse file.
const MAX_GAP: u64 = 64 << 20;

pub struct Salvage {
    files: Files,
    geometry: Geometry,
    found: FxHashMap<DrawerId, (Label, Slot)>,
    norms: Vec<f32>,
}

impl Salvage {
    /// `expected` is the collection's geometry, for when the header is lost.
    pub fn read(files: Files, expected: Geometry) -> anyhow::Result<Self> {
        let header = match files.header()? {
            Err(unknown @ Flaw::Unknown(_)) => return Err(unknown.into()),
            header => header.ok(),
        };
        let geometry = header.map_or(expected, |header| header.geometry);
        let mut salvage = Self { files, geometry, found: FxHashMap::default(), norms: Vec::new() };
        if geometry.dimension != expected.dimension {
            return Ok(salvage);
        }
        let files = &salvage.files;
        let slots = (files.len(Part::Data) / geometry.offset(1)).min(MAX_SLOTS);
        // A sparse file can claim any length, so only what it really occupies counts beyond the usual size.
        let occupied = files.get(Part::Pickle).map(|file| file.stat()).transpose()?.map_or(0, |meta| meta.occupied());
        let limit = ((16 << 20) + 1024 * slots).max(occupied).min(1 << 30);
        let ids = pickle::salvage(&files.read(Part::Pickle, limit)?);

        // Past the header's count lies the stub's uninitialised memory, which can spell any label. So a slot that the
        // header counts beats one that merely looks real, which beats the rest. A tie leaves the label with no slot.
        let mut best: FxHashMap<Label, ([bool; 2], Option<Slot>)> = FxHashMap::default();
        let (mut gap, mut last) = (0, 0);
        files.each_record(geometry, slots as u32, |slot, record| {
            let label = geometry.tag(record).label;
            gap = if label == 0 { gap + geometry.offset(1) } else { 0 };
            if ids.contains_key(&label) {
                let looks_real =
                    geometry.neighbours(record).and_then(Iterator::max).is_some_and(|n| u64::from(n) < slots);
                let counted = header.is_some_and(|header| slot < header.count);
                let rank = [counted, counted || looks_real];
                match best.entry(label) {
                    Entry::Occupied(rival) if rival.get().0 > rank => {}
                    Entry::Occupied(mut rival) if rival.get().0 == rank => rival.get_mut().1 = None,
                    entry => drop(entry.insert_entry((rank, Some(slot)))),
                }
                last = slot;
            }
            Ok(gap < MAX_GAP)
        })?;
        salvage.norms = floats(&files.read(Part::Length, (u64::from(last) + 1) * 4)?).collect();
        salvage.found = ids.into_iter().filter_map(|(label, id)| Some((id, (label, best.get(&label)?.1?)))).collect();
        Ok(salvage)
    }

    /// Each drawer that has a slot here, with its label. Labels rise in the order in which drawers were added.
    pub fn labels(&self) -> impl Iterator<Item = (&DrawerId, Label)> {
        self.found.iter().map(|(id, (label, _))| (id, *label))
    }

    pub fn files(&self) -> &Files {
        &self.files
    }

    pub fn has(&self, id: &str) -> bool {
        self.found.contains_key(id)
    }

    pub fn stored(&self, id: &str) -> io::Result<Option<Stored>> {
        let (Some(&(_, slot)), Some(data)) = (self.found.get(id), self.files.get(Part::Data)) else { return Ok(None) };
        let values = self.geometry.values(&read_record(data, self.geometry, slot)?);
        Ok(Some(Stored { values, norm: self.norms.get(slot as usize).copied().unwrap_or(f32::NAN) }))
    }
}
