//! Proof that a directory which is no live segment holds nothing that the palace lacks. It goes vector by vector.

use std::io;
use std::path::Path;

use rustc_hash::{FxHashMap, FxHashSet};

use super::diagnosis::{Diagnosis, Served};
use super::vector_set::VectorSet;
use super::{PalaceContext, RepairMode};
use crate::chroma::catalogue::Collection;
use crate::chroma::header::{Geometry, Label, MAX_SLOTS};
use crate::chroma::index::Files;
use crate::chroma::names::{self, Part};
use crate::chroma::salvage::Salvage;
use crate::chroma::{DrawerId, SegmentId};
use crate::ledger::Content;
use crate::os::removal::Proof;

/// Each vector in a directory has another copy, or is that of a drawer which has since got a new one or was deleted.
pub struct Duplicated(());
impl Proof for Duplicated {}

/// What one collection holds.
struct CollectionVectors {
    segment: SegmentId,
    geometry: Geometry,
    /// The drawers for which Chroma has the right vector, and those that are on record as deleted.
    settled: FxHashSet<DrawerId>,
    /// Those vectors, and all in the ledger.
    vectors: VectorSet<()>,
}

#[derive(Default)]
pub struct Inventory(Vec<CollectionVectors>);

impl Inventory {
    pub fn take(context: &mut PalaceContext<'_>, collections: &[Collection]) -> anyhow::Result<Self> {
        let mut inventory = Self::default();
        for collection in collections {
            inventory.add(&Diagnosis::make(context, collection, RepairMode::Inspect, &Default::default())?)?;
        }
        Ok(inventory)
    }

    pub fn add(&mut self, diagnosis: &Diagnosis) -> io::Result<()> {
        if !diagnosis.is_healable() {
            return Ok(());
        }
        let (evidence, geometry) = (&diagnosis.evidence, diagnosis.collection.geometry());
        let served =
            || diagnosis.found().filter(|(case, _)| matches!(case.served, Served::FromIndex | Served::FromQueue));
        let sure = served().filter(|(case, _)| case.finding.as_ref().is_some_and(|finding| !finding.doubtful));
        let mut settled: FxHashSet<_> = sure.map(|(case, _)| case.drawer.id.clone()).collect();
        settled.extend(diagnosis.deleted.iter().cloned());
        let mut places = Vec::new();
        for (id, versions) in evidence.ledger.all() {
            let is_deleted =
                versions.last().is_some_and(|last| last.content == Content::Deleted && !last.has_vanished());
            settled.extend((is_deleted && evidence.ledger.current(id).is_some()).then(|| id.clone()));
            places.extend(versions.iter().filter_map(|version| version.content.place()));
        }
        for case in diagnosis.cases.iter().filter(|case| case.finding.as_ref().is_none_or(|finding| finding.doubtful)) {
            settled.remove(&case.drawer.id);
        }
        places.sort_unstable();
        let mut reader = evidence.ledger.reader();
        let recorded = places.into_iter().map(|place| reader.vector(place));
        let others =
            served().filter(|(case, _)| !case.recorded).map(|(case, source)| evidence.vector(&case.drawer.id, source));
        let vectors =
            VectorSet::collect(geometry.dimension, recorded.chain(others).map(|vector| vector.map(|v| (v, ()))))?;
        self.0.push(CollectionVectors { segment: diagnosis.collection.segment, geometry, settled, vectors });
        Ok(())
    }

    /// The proof that the directory `name` in `parent` can go, or else why it must stay.
    pub fn judge(&self, parent: &Path, name: &str) -> Result<Duplicated, String> {
        match self.objection(&parent.join(name), name) {
            Ok(objection) => objection.map_or(Ok(Duplicated(())), Err),
            Err(error) => Err(format!("it cannot be read: {error:#}")),
        }
    }

    fn objection(&self, dir: &Path, name: &str) -> anyhow::Result<Option<String>> {
        for entry in std::fs::read_dir(dir)? {
            let entry = entry?;
            if Part::named(&entry.file_name()).is_none() || entry.file_type()?.is_dir() {
                return Ok(Some(format!("it holds {}, which is no part of an index", entry.file_name().display())));
            }
        }
        let files = Files::open(dir)?;
        if files.is_empty()? || files.len(Part::Data) == 0 {
            return Ok(None);
        }
        let (owner, header) = (self.0.iter().find(|held| names::comes_from(name, held.segment)), files.header()?.ok());
        let Some(geometry) = header.map(|header| header.geometry).or(owner.map(|owner| owner.geometry)) else {
            return Ok(Some("its header is damaged, so its vectors cannot be compared".into()));
        };
        let salvage = Salvage::read(files, geometry)?;
        let ids: FxHashMap<Label, &DrawerId> = salvage.labels().map(|(id, label)| (label, id)).collect();
        let mut alone = 0;
        salvage.files().each_record(geometry, MAX_SLOTS as u32, |slot, record| {
            let (tag, values) = (geometry.tag(record), geometry.values(record));
            let id = ids.get(&tag.label);
            // Past the header's count lies uninitialised memory, unless the pickle knows the slot.
            let counts =
                id.is_some() || (tag.label != 0 && !tag.deleted && header.is_none_or(|header| slot < header.count));
            let is_settled = id.zip(owner).is_some_and(|(id, owner)| owner.settled.contains(*id));
            let has_copy = || self.0.iter().any(|held| held.vectors.find(&values).next().is_some());
            alone += usize::from(counts && !is_settled && !has_copy());
            Ok(tag.label != 0 || header.is_none_or(|header| slot < header.count))
        })?;
        Ok((alone > 0).then(|| {
            format!(
                "{alone} of its vectors have no other copy; if their drawers were deleted on purpose, remove it by hand"
            )
        }))
    }
}
