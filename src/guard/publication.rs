//! Making and publishing the next generation of an index, for a persist or a fold.

use std::fs::File;
use std::io;
use std::sync::Arc;

use super::coordinator::Coordinator;
use crate::chroma::catalogue::Collection;
use crate::chroma::index::{Fingerprint, Health, Index};
use crate::chroma::names::Part;
use crate::chroma::vector::Vector;
use crate::chroma::{DrawerId, SegmentId, SeqId};
use crate::heal::apply;
use crate::heal::seal::Seal;
use crate::index::draft::{Draft, Lag, patch};
use crate::index::{self, Edit, Revision};
use crate::os::disk::{self, Stamp};
use crate::store::StateDir;

/// A spare that lacks this many slots gets them in the background, so that the next persist writes only its own.
const LONG_LAG: usize = 500;

/// An index that has just been published.
pub struct Published {
    fingerprint: Fingerprint,
    index: Option<Index>,
}

impl Published {
    pub fn has_index(&self) -> bool {
        self.index.is_some()
    }
}

impl Coordinator<'_> {
    /// The index with this fingerprint, which is `Some(None)` while there is none yet. `None` if the files turn out to
    /// be damaged or unreadable.
    pub fn live_index(
        &mut self,
        segment: SegmentId,
        dimension: Option<usize>,
        live: Fingerprint,
    ) -> io::Result<Option<Option<Index>>> {
        if let Some((_, index)) = self.cache.indexes.remove(&segment).filter(|(files, _)| *files == live) {
            return Ok(Some(Some(index)));
        }
        Ok(match self.palace.files(segment)?.validate(dimension) {
            Ok(Health::Sound(index)) => Some(Some(*index)),
            Ok(Health::Unflushed) => Some(None),
            Ok(Health::Flawed(_)) | Err(_) => {
                // Rot changes no fingerprint.
                self.palace.activity.lock().tampered.insert(segment);
                None
            }
        })
    }

    /// Seals a published index, which holds every change up to `covered`.
    pub fn advance(
        &mut self,
        collection: &Collection,
        seal: Seal,
        published: Published,
        covered: SeqId,
        backlog: u64,
    ) -> Seal {
        let generation = seal.generation + u64::from(published.fingerprint != seal.index);
        let seal = Seal { index: self.remember(collection.segment, published), generation, covered, backlog, ..seal };
        self.post(collection, &seal);
        seal
    }

    /// Keeps a published index in memory for the next persist.
    pub fn remember(&mut self, segment: SegmentId, Published { fingerprint, index }: Published) -> Fingerprint {
        self.cache.indexes.extend(index.map(|index| (segment, (fingerprint, index))));
        fingerprint
    }

    /// Makes the next generation from the live one and the queue's rows, without the process's files.
    pub fn catch_up(
        &mut self,
        collection: &Collection,
        live: Fingerprint,
        base: Option<Index>,
        edits: Vec<Edit>,
        head: SeqId,
    ) -> anyhow::Result<Published> {
        let space = collection.parameters.space;
        if edits.is_empty() {
            return Ok(Published { fingerprint: live, index: base });
        }
        if let Some(base) =
            base.as_ref().filter(|base| !index::worth_rebuilding(base.metadata.ids.labels.len(), edits.len()))
        {
            let revision = index::graft(base, space, &edits, &apply::progress(&self.context))?;
            let pickle = apply::pickle(collection, &revision.metadata.ids, head);
            return self.publish(collection.segment, live, Some(base), revision, &pickle);
        }
        let edits: rustc_hash::FxHashMap<DrawerId, Option<Vector>> = edits.into_iter().collect();
        let kept = base.iter().flat_map(|base| base.metadata.ids.labels.keys()).filter(|id| !edits.contains_key(*id));
        let ids: Vec<_> =
            kept.chain(edits.iter().filter(|(_, vector)| vector.is_some()).map(|(id, _)| id)).cloned().collect();
        let fetch = |n: usize| match (
            edits.get(&ids[n]),
            base.as_ref().and_then(|base| Some((base, base.metadata.slot(&ids[n])?))),
        ) {
            (Some(Some(vector)), _) => Ok(space.store(vector)),
            (_, Some((base, slot))) => base.stored(slot),
            _ => Err(io::ErrorKind::NotFound.into()),
        };
        let mut draft = self.draft(collection.segment)?;
        draft.clear()?;
        let mut index = None;
        if !ids.is_empty() {
            let metadata = apply::build(&self.context, collection, &mut draft, &ids, &fetch)?;
            draft.describe(&metadata, &apply::pickle(collection, &metadata.ids, head))?;
            index = draft.files()?.get(Part::Data).map(|data| Index { metadata, data: data.clone() });
        }
        Ok(Published { fingerprint: draft.publish(live, self.context.writer)?, index })
    }

    pub fn level_spares(&mut self) -> io::Result<()> {
        for collection in self.cache.collections.clone() {
            let Some(lag) = self.cache.lags.remove(&collection.segment) else { continue };
            let live = self.palace.files(collection.segment)?.fingerprint()?;
            if let Some((_, index)) = self.cache.indexes.get(&collection.segment).filter(|(files, _)| *files == live) {
                let lag = if lag.slots.len() < LONG_LAG {
                    lag
                } else {
                    self.draft(collection.segment)?.level(index, &lag)?
                };
                self.cache.lags.insert(collection.segment, lag);
            }
        }
        Ok(())
    }

    fn draft(&self, segment: SegmentId) -> io::Result<Draft> {
        self.palace.activity.lock().prune();
        Draft::at(
            self.context.state.enter(StateDir::Spare)?.join(segment.to_string()),
            &self.context.segment_dir(segment),
        )
    }

    /// Replaces the `live` files with `base` as `revision` changes it.
    pub fn publish(
        &mut self,
        segment: SegmentId,
        live: Fingerprint,
        base: Option<&Index>,
        revision: Revision,
        pickle: &[u8],
    ) -> anyhow::Result<Published> {
        let (fingerprint, data) = match self.swap_in(segment, live, base, &revision, pickle) {
            Err(error) if disk::is_full(&error) && base.is_some() => {
                let mut draft = self.draft(segment)?;
                draft.describe(&revision.metadata, pickle)?;
                draft.publish_in_place(&revision.metadata, &revision.records, live, self.context.writer)?
            }
            outcome => outcome?,
        };
        Ok(Published { fingerprint, index: Some(Index { metadata: revision.metadata, data: Arc::new(data) }) })
    }

    fn swap_in(
        &mut self,
        segment: SegmentId,
        expected: Fingerprint,
        base: Option<&Index>,
        revision: &Revision,
        pickle: &[u8],
    ) -> anyhow::Result<(Fingerprint, File)> {
        let lag = self.cache.lags.remove(&segment);
        let mut draft = self.draft(segment)?;
        let data = match base {
            Some(base) => draft.follow(base, lag.as_ref())?,
            None => draft.create(Part::Data)?,
        };
        patch(&data, revision.metadata.header.geometry, &revision.records)?;
        // The disk takes the records while the rest is being written.
        let (synced, described) = rayon::join(|| data.sync_data(), || draft.describe(&revision.metadata, pickle));
        synced.and(described)?;
        let stamp = |file: &File| file.metadata().map(|meta| Stamp::of(&meta));
        let (live, spare) = (stamp(&data)?, base.map(|base| stamp(&base.data)).transpose()?);
        let fingerprint = draft.publish(expected, self.context.writer)?;
        let slots: Vec<_> = revision.records.keys().copied().collect();
        self.palace.activity.lock().level_due |= slots.len() >= LONG_LAG;
        self.cache.lags.extend(spare.map(|spare| (segment, Lag { live, spare, slots })));
        Ok((fingerprint, data))
    }
}
