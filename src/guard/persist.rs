//! A persist as a transaction.
//!
//! When this returns `Ok`, the ledger and the published index both hold every row that was in the queue, durably. So
//! whatever watermark Chroma then sets is true, whether its own files were published or absorbed. When it returns an
//! error, Chroma sets none, and the rows stay in the queue.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;

use super::keeper::{Keeper, Rows};
use super::stage::{Base, Session, Stage};
use super::{Caller, Palace, errno};
use crate::chroma::catalogue::Collection;
use crate::chroma::index::{Fingerprint, Health, Index};
use crate::chroma::names::Part;
use crate::chroma::pickle::{self, IdMap};
use crate::chroma::queue::{self, Change};
use crate::chroma::vector::Vector;
use crate::chroma::{DrawerId, Flaw, SeqId};
use crate::graph::{self, Edit, Revision};
use crate::heal::{Licence, apply};
use crate::state::Room;
use crate::state::audit::Verdict;
use crate::state::draft::{Draft, Lag, Overtaken, patch};
use crate::state::seal::Seal;
use crate::system::crash;
use crate::system::disk::Stamp;

/// Chroma's next step is a write to the same database, so giving up sooner would gain its caller nothing.
const PATIENCE: Duration = Duration::from_secs(120);

/// Everything that a process wrote in one persist.
pub struct Persist {
    pub stage: Stage,
    pub pickle: Vec<u8>,
    pub ids: Result<IdMap, Flaw>,
}

impl Palace {
    pub(super) fn commit(self: &Arc<Self>, caller: Caller, session: Arc<Session>, persist: Persist) -> io::Result<()> {
        let palace = self.clone();
        caller.wait_for(move || {
            let mut offer = Some(persist);
            let mut attempt = || palace.keep(PATIENCE, &|_| {}, |keeper| keeper.commit(&session, offer.take()));
            let (verdict, reason, answer) =
                match attempt().or_else(|error| if error.is::<Overtaken>() { attempt() } else { Err(error) }) {
                    Ok(None) => return Ok(()),
                    Ok(Some(reason)) => (Verdict::Absorbed, reason, Ok(())),
                    Err(error) => {
                        (Verdict::Failed, format!("{error:#}; its records stay in the queue"), Err(errno(&error)))
                    }
                };
            session.fall_behind();
            palace.log(Some(session.process), format!("persist {}", session.segment), verdict, reason);
            answer
        })
    }
}

/// An index that has just been published.
struct Published {
    fingerprint: Fingerprint,
    index: Option<Index>,
}

impl Keeper<'_> {
    /// Returns why the persist was absorbed, if it was.
    fn commit(&mut self, session: &Session, offer: Option<Persist>) -> anyhow::Result<Option<String>> {
        crash::point("persist-staged");
        self.finish_renames()?;
        let find = |keeper: &Self| {
            keeper.books.collections.iter().find(|c| c.segment == session.segment && c.dimension.is_some()).cloned()
        };
        if find(self).is_none() || self.palace.board.lock().replaced {
            anyhow::ensure!(self.read_catalogue()?, "the database's schema is no longer one that palacefs knows");
        }
        let Some(collection) = find(self) else { return Ok(Some("its collection has been dropped".into())) };
        let (mut seal, rows, base) = self.standpoint(&collection, session)?;
        let changes =
            queue::replay(&rows, seal.covered, |id| base.as_ref().is_some_and(|base| base.outline.slot(id).is_some()));
        let head = rows.last().map_or(seal.covered, |last| last.seq.max(seal.covered));
        drop(rows);

        let held = session.base();
        let vetted = match offer {
            None => Err(Overtaken.into()),
            Some(_) if !held.files.is_some_and(|files| files.same_graph(&seal.index)) => Err(anyhow::anyhow!(
                "stale: it builds on generation {}, and the index is at {}",
                held.generation,
                seal.generation
            )),
            Some(Persist { stage, pickle, ids }) => ids
                .map_err(anyhow::Error::from)
                .and_then(|ids| stage.vet(base.as_ref(), ids, collection.parameters.space, &changes))
                .and_then(|revision| {
                    anyhow::ensure!(
                        Some(revision.outline.header.geometry.dimension) == collection.dimension,
                        "it has other dimensions"
                    );
                    Ok((revision, pickle))
                })
                .context("torn or wrong"),
        };
        let (published, absorbed) = match vetted {
            Ok((revision, written)) => {
                let pickle = pickle::with_dimensionality(&written, collection.geometry().dimension).unwrap_or(written);
                (self.publish(&collection, &seal, base.as_ref(), revision, &pickle)?, None)
            }
            Err(why) => {
                let reason = format!("{why:#}; {} drawers brought up to date", changes.len());
                (self.catch_up(&collection, &seal, base, changes.into_iter().collect(), head)?, Some(reason))
            }
        };
        seal.generation += u64::from(published.fingerprint != seal.index);
        (seal.index, seal.covered, seal.backlog) = (published.fingerprint, head, 0);
        self.books.indexes.extend(published.index.map(|index| (collection.segment, (seal.index, index))));
        self.post(&collection, &seal);
        if absorbed.is_none() {
            session.rebase(Base { files: Some(seal.index), generation: seal.generation });
        }
        crash::point("persist-sealed");
        Ok(absorbed)
    }

    /// A true seal, the rows that the live index lacks, and that index. The rows are in the ledger by now.
    fn standpoint(
        &mut self,
        collection: &Collection,
        session: &Session,
    ) -> anyhow::Result<(Seal, Vec<Change>, Option<Index>)> {
        for _ in 0..2 {
            let sealed = self.ensure(collection, Some(session.process), Licence::Heal, Rows::Unindexed)?;
            let (seal, rows) = sealed.context("the index is no longer in a format that palacefs knows")?;
            if let Some((_, index)) =
                self.books.indexes.remove(&collection.segment).filter(|(files, _)| *files == seal.index)
            {
                return Ok((seal, rows, Some(index)));
            }
            match self.palace.files(collection.segment)?.validate(collection.dimension)? {
                Health::Sound(index) => return Ok((seal, rows, Some(*index))),
                Health::Unflushed => return Ok((seal, rows, None)),
                // Rot changes no fingerprint.
                Health::Flawed(_) => drop(self.palace.board.lock().tampered.insert(collection.segment)),
            }
        }
        Err(Overtaken.into())
    }

    /// Makes the next generation from the live one and the queue's rows, without the process's files.
    fn catch_up(
        &mut self,
        collection: &Collection,
        seal: &Seal,
        base: Option<Index>,
        edits: Vec<Edit>,
        head: SeqId,
    ) -> anyhow::Result<Published> {
        let space = collection.parameters.space;
        if edits.is_empty() {
            return Ok(Published { fingerprint: seal.index, index: base });
        }
        if let Some(base) =
            base.as_ref().filter(|base| !graph::worth_rebuilding(base.outline.ids.labels.len(), edits.len()))
        {
            let revision = graph::graft(base, space, &edits, &apply::progress(&self.site))?;
            let pickle = apply::pickle(collection, &revision.outline.ids, head);
            return self.publish(collection, seal, Some(base), revision, &pickle);
        }
        let edits: rustc_hash::FxHashMap<DrawerId, Option<Vector>> = edits.into_iter().collect();
        let kept = base.iter().flat_map(|base| base.outline.ids.labels.keys()).filter(|id| !edits.contains_key(*id));
        let ids: Vec<_> =
            kept.chain(edits.iter().filter(|(_, vector)| vector.is_some()).map(|(id, _)| id)).cloned().collect();
        let fetch = |n: usize| match (
            edits.get(&ids[n]),
            base.as_ref().and_then(|base| Some((base, base.outline.slot(&ids[n])?))),
        ) {
            (Some(Some(vector)), _) => Ok(space.store(vector)),
            (_, Some((base, slot))) => base.stored(slot),
            _ => Err(io::ErrorKind::NotFound.into()),
        };
        let mut draft = self.draft(collection)?;
        draft.clear()?;
        let mut index = None;
        if !ids.is_empty() {
            let outline = apply::build(&self.site, collection, &mut draft, &ids, &fetch)?;
            draft.describe(&outline, &apply::pickle(collection, &outline.ids, head))?;
            index = draft.files()?.get(Part::Data).map(|data| Index { outline, data: data.clone() });
        }
        Ok(Published { fingerprint: draft.publish(seal.index, self.site.writer)?, index })
    }

    fn draft(&mut self, collection: &Collection) -> io::Result<Draft> {
        self.palace.board.lock().prune();
        Draft::at(
            self.site.state.enter(Room::Spare)?.join(collection.segment.to_string()),
            &self.site.segment_dir(collection.segment),
        )
    }

    fn publish(
        &mut self,
        collection: &Collection,
        seal: &Seal,
        base: Option<&Index>,
        revision: Revision,
        pickle: &[u8],
    ) -> anyhow::Result<Published> {
        let lag = self.books.lags.remove(&collection.segment);
        let mut draft = self.draft(collection)?;
        let data = match base {
            Some(base) => draft.follow(base, lag.as_ref())?,
            None => draft.create(Part::Data)?,
        };
        patch(&data, revision.outline.header.geometry, &revision.records)?;
        draft.describe(&revision.outline, pickle)?;
        let stamp = |file: &std::fs::File| file.metadata().map(|meta| Stamp::of(&meta));
        let (live, spare) = (stamp(&data)?, base.map(|base| stamp(&base.data)).transpose()?);
        let fingerprint = draft.publish(seal.index, self.site.writer)?;
        let slots = revision.records.into_keys().collect();
        self.books.lags.extend(spare.map(|spare| (collection.segment, Lag { live, spare, slots })));
        Ok(Published { fingerprint, index: Some(Index { outline: revision.outline, data: Arc::new(data) }) })
    }
}
