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
use crate::chroma::Flaw;
use crate::chroma::catalogue::Collection;
use crate::chroma::index::Index;
use crate::chroma::pickle::{self, IdMap};
use crate::chroma::queue::{self, Change};
use crate::heal::Licence;
use crate::state::audit::Verdict;
use crate::state::draft::Overtaken;
use crate::state::seal::Seal;
use crate::system::crash;

/// Chroma's next step is a write to the same database, so giving up sooner would gain its caller nothing.
const PATIENCE: Duration = Duration::from_secs(120);

/// The pickle that ends a persist. The rest is in its session's stage.
pub struct Persist {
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
            *session.stage.lock() = Stage::default();
            palace.log(Some(session.process), format!("persist {}", session.segment), verdict, reason);
            answer
        })
    }
}

impl Keeper<'_> {
    /// Returns why the persist was absorbed, if it was.
    #[tracing::instrument(level = "debug", skip_all)]
    fn commit(&mut self, session: &Session, offer: Option<Persist>) -> anyhow::Result<Option<String>> {
        let stage = self.collect(session);
        crash::point("persist-staged");
        self.finish_renames()?;
        let find = |keeper: &Self| {
            keeper.books.collections.iter().find(|c| c.segment == session.segment && c.dimension.is_some()).cloned()
        };
        if find(self).is_none() || self.palace.board.lock().replaced {
            anyhow::ensure!(self.read_catalogue()?, "the database's schema is no longer one that palacefs knows");
        }
        let Some(collection) = find(self) else { return Ok(Some("its collection has been dropped".into())) };
        let (seal, rows, base) = self.standpoint(&collection, session)?;
        self.redo_undone(&collection, true);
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
            Some(Persist { pickle, ids }) => ids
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
        let seal = self.advance(&collection, seal, published, head, 0);
        if absorbed.is_none() {
            session.rebase(Base { files: Some(seal.index), generation: seal.generation });
        }
        crash::point("persist-sealed");
        Ok(absorbed)
    }

    /// Everything that the session has written since its last persist.
    #[tracing::instrument(level = "debug", skip_all)]
    fn collect(&self, session: &Session) -> Stage {
        let aliases = session.scratch.lock().clone();
        let drained = if aliases.is_empty() { Ok(()) } else { self.remote.drain(&aliases) };
        let mut stage = std::mem::take(&mut *session.stage.lock());
        if let Err(error) = drained {
            stage.spoil(format!("its writes could not be collected: {error}"));
        }
        stage
    }

    /// A true seal, the rows that the live index lacks, and that index. The rows are in the ledger by now.
    #[tracing::instrument(level = "debug", skip_all)]
    fn standpoint(
        &mut self,
        collection: &Collection,
        session: &Session,
    ) -> anyhow::Result<(Seal, Vec<Change>, Option<Index>)> {
        for _ in 0..2 {
            let sealed = self.ensure(collection, Some(session.process), Licence::Heal, Rows::Unindexed)?;
            let (seal, rows) = sealed.context("the index is no longer in a format that palacefs knows")?;
            if let Some(base) = self.live_index(collection, &seal)? {
                return Ok((seal, rows, base));
            }
        }
        Err(Overtaken.into())
    }
}
