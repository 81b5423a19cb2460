//! Publishes the next generation of an index, for a persist or a fold, and remembers what makes the one after it cheap.

use std::fs::File;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use rustc_hash::FxHashMap;

use super::schedule::Task;
use super::turn::Turn;
use crate::chroma::catalogue::Collection;
use crate::chroma::index::{Fingerprint, Health, Index};
use crate::chroma::queue::Replayed;
use crate::chroma::{SegmentId, SeqId};
use crate::index::Revision;
use crate::index::draft::{Draft, Lag};
use crate::index::generation::{self, Edits, Generation};
use crate::os::disk::{self, Stamp};
use crate::os::file::Stat;
use crate::os::removal::Scratch;
use crate::store::StateDir;

/// A spare that lacks this many slots gets them in the background, so that the next persist writes only its own.
const LONG_LAG: usize = 500;

/// The generation that is in a segment's directory.
pub struct Live {
    pub segment: SegmentId,
    pub files: Fingerprint,
    /// `None` until the first persist.
    pub index: Option<Index>,
}

#[derive(Default)]
pub struct Publisher {
    /// What was published last, so that it need not be validated again.
    indexes: FxHashMap<SegmentId, (Fingerprint, Index)>,
    lags: FxHashMap<SegmentId, Lag>,
}

impl Publisher {
    /// The generation with these files. `None` if they turn out to be damaged or unreadable.
    pub fn live(
        &mut self,
        turn: &Turn<'_>,
        segment: SegmentId,
        dimension: Option<usize>,
        files: Fingerprint,
    ) -> io::Result<Option<Live>> {
        let index = match self.indexes.remove(&segment).filter(|(known, _)| *known == files) {
            Some((_, index)) => Some(index),
            None => match turn.palace.files(segment)?.validate(dimension) {
                Ok(Health::Sound(index)) => Some(*index),
                Ok(Health::Unflushed) => None,
                Ok(Health::Flawed(_)) | Err(_) => {
                    // Rot changes no fingerprint.
                    turn.palace.activity().segments.tamper(segment);
                    return Ok(None);
                }
            },
        };
        Ok(Some(Live { segment, files, index }))
    }

    pub fn has_index(&self, segment: SegmentId) -> bool {
        self.indexes.contains_key(&segment)
    }

    pub fn forget(&mut self, segment: SegmentId) {
        self.indexes.remove(&segment);
    }

    pub fn rest(&mut self) {
        self.indexes.clear();
    }

    /// Removes the spares of other collections than these. A spare's vectors are in the ledger.
    pub fn keep_only(&mut self, turn: &Turn<'_>, collections: &[Collection]) -> io::Result<()> {
        let is_live = |segment: SegmentId| collections.iter().any(|live| live.segment == segment);
        self.lags.retain(|segment, _| is_live(*segment));
        let names = disk::names(&turn.context.state.path(StateDir::Spare))?;
        let mut gone = names.iter().filter(|name| SegmentId::parse(name).is_some_and(|segment| !is_live(segment)));
        gone.try_for_each(|name| turn.context.state.remove(StateDir::Spare, name, &Scratch))
    }

    /// Makes the next generation from the live one and the queue's rows up to `head`, without any process's files.
    pub fn catch_up(
        &mut self,
        turn: &Turn<'_>,
        collection: &Collection,
        live: Live,
        changes: Replayed,
        head: SeqId,
    ) -> anyhow::Result<Fingerprint> {
        if changes.is_empty() {
            return Ok(self.remember(live.segment, live.files, live.index));
        }
        let removals = changes.iter().filter(|(_, vector)| vector.is_none()).map(|(id, _)| id.clone()).collect();
        let (puts, vectors): (Vec<_>, Vec<_>) = changes.into_iter().filter_map(|(id, new)| Some((id, new?))).unzip();
        let edits = Edits { puts, removals, fetch: &|n| Ok(vectors[n].clone()), covered: head };
        let (base, progress) = (live.index.as_ref(), turn.context.progress());
        match generation::next(collection, base, &edits, || draft(turn, live.segment), &progress)? {
            Generation::Grafted(revision, pickle) => self.publish(turn, live, revision, &pickle),
            Generation::Built(draft, index) => {
                Ok(self.remember(live.segment, draft.publish(live.files, turn.context.writer)?, index))
            }
        }
    }

    /// Replaces the live generation with what `revision` makes of it.
    pub fn publish(
        &mut self,
        turn: &Turn<'_>,
        live: Live,
        revision: Revision,
        pickle: &[u8],
    ) -> anyhow::Result<Fingerprint> {
        let (files, data) = match self.swap_in(turn, &live, &revision, pickle) {
            Err(error) if disk::is_full(&error) && live.index.is_some() => {
                draft(turn, live.segment)?.publish_in_place(&revision, pickle, live.files, turn.context.writer)?
            }
            outcome => outcome?,
        };
        Ok(self.remember(live.segment, files, Some(Index { metadata: revision.metadata, data: Arc::new(data) })))
    }

    fn swap_in(
        &mut self,
        turn: &Turn<'_>,
        live: &Live,
        revision: &Revision,
        pickle: &[u8],
    ) -> anyhow::Result<(Fingerprint, File)> {
        let (lag, base) = (self.lags.remove(&live.segment), live.index.as_ref());
        let mut draft = draft(turn, live.segment)?;
        let data = draft.revise(base, lag.as_ref(), revision, pickle)?;
        let stamp = |file: &File| file.stat().map(|meta| Stamp::of(&meta));
        let (new, old) = (stamp(&data)?, base.map(|base| stamp(&base.data)).transpose()?);
        let files = draft.publish(live.files, turn.context.writer)?;
        let slots: Vec<_> = revision.records.keys().copied().collect();
        if slots.len() >= LONG_LAG {
            turn.palace.schedule.within(Task::Level, Duration::ZERO);
        }
        self.lags.extend(old.map(|spare| (live.segment, Lag { live: new, spare, slots })));
        Ok((files, data))
    }

    fn remember(&mut self, segment: SegmentId, files: Fingerprint, index: Option<Index>) -> Fingerprint {
        self.indexes.extend(index.map(|index| (segment, (files, index))));
        files
    }

    pub fn level_spares(&mut self, turn: &Turn<'_>) -> io::Result<()> {
        let long: Vec<_> = self.lags.extract_if(|_, lag| lag.slots.len() >= LONG_LAG).collect();
        for (segment, lag) in long {
            let live = turn.palace.fingerprint(segment)?;
            if let Some((_, index)) = self.indexes.get(&segment).filter(|(files, _)| *files == live) {
                self.lags.insert(segment, draft(turn, segment)?.level(index, &lag)?);
            }
        }
        Ok(())
    }
}

fn draft(turn: &Turn<'_>, segment: SegmentId) -> io::Result<Draft> {
    turn.palace.activity().loads.prune();
    Draft::at(turn.context.state.enter(StateDir::Spare)?.join(segment.to_string()), &turn.context.segment_dir(segment))
}
