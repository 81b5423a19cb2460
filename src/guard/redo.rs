//! Redoes changes that a slow Chroma has undone.
//!
//! Chroma reads the queue in one transaction and applies it to the `embeddings` table in another. A process that is held
//! up in between, even one that only searches, applies old rows over newer ones: it deletes a drawer that has been added
//! again, or brings back an old text. The newer rows would be applied once more if they were still in the queue, but
//! another process's persist may have purged them. So while several processes use a palace, each persist first notes its
//! rows, and those that turn out to be undone go back to the end of the queue.

use super::keeper::Keeper;
use super::recent::Recent;
use crate::chroma::DrawerId;
use crate::chroma::catalogue::{Collection, Dialect};
use crate::chroma::resend;
use crate::sqlite::{Error, Mode};
use crate::state::audit::Verdict;

const IDS_PER_ENTRY: usize = 20;

impl Keeper<'_> {
    /// `purge_ahead` is for a persist. Nothing here may fail one, so errors only cost the chance to redo.
    pub fn redo_undone(&mut self, collection: &Collection, purge_ahead: bool) {
        if !self.palace.mount.options.heal || collection.dialect != Dialect::Rust {
            return;
        }
        let mut needed = self.palace.board.lock().users.len() > 1;
        let mut recent = self.books.recent.remove(&collection.id).unwrap_or_default();
        if (needed && purge_ahead) || !recent.rewritten().is_empty() {
            let unsettled = self.review(collection, &mut recent);
            needed |=
                unsettled.inspect_err(|error| tracing::debug!("the queue was not reviewed: {error}")).unwrap_or(true);
        }
        self.books.recent.extend(needed.then_some((collection.id, recent)));
    }

    /// Returns whether some drawer could not be judged yet.
    fn review(&mut self, collection: &Collection, recent: &mut Recent) -> Result<bool, Error> {
        let (from, asked) = (recent.last.as_ref().map(|last| last.seq).unwrap_or_default(), recent.rewritten());
        let view = resend::view(self.site.db, collection, from, &asked)?;
        let asked: Vec<DrawerId> = asked.into_iter().cloned().collect();
        let needed = recent.follow(view.heads);
        if !needed.is_empty() {
            let seqs: Vec<_> = needed.iter().map(|(_, seq)| *seq).collect();
            for (seq, body) in resend::bodies(self.site.db, &seqs)? {
                seqs.binary_search(&seq).into_iter().for_each(|at| recent.give_body(&needed[at].0, seq, body.clone()));
            }
        }
        let (waiting, settled): (Vec<_>, Vec<_>) =
            asked.iter().partition(|id| recent.is_waiting(id, view.waiting_from));
        let redo = |id: &DrawerId| {
            let bodies = recent.undone(id, view.entries.get(id).copied())?;
            Some((id.clone(), resend::resend(id, &bodies, recent.last.as_ref()?)))
        };
        let (ids, statements): (Vec<_>, Vec<_>) = settled.into_iter().filter_map(redo).unzip();
        if ids.is_empty() {
            return Ok(!waiting.is_empty());
        }
        let appended = self.site.db.run(Mode::Write, &statements)?;
        let redone: Vec<_> = ids.iter().zip(appended).filter(|(_, rows)| !rows.is_empty()).map(|(id, _)| id).collect();
        redone.iter().for_each(|id| recent.count_attempt(id));
        for ids in redone.chunks(IDS_PER_ENTRY) {
            let reason = format!("a slow process undid the last changes to {ids:?}; they are back in the queue");
            self.palace.log(None, format!("heal {}", collection.name), Verdict::Healed, reason);
        }
        Ok(true)
    }
}
