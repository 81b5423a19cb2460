//! Redoes changes that a slow Chroma has undone.
//!
//! Chroma reads the queue in one transaction and applies it to the `embeddings` table in another. A process that is held
//! up in between, even one that only searches, applies old rows over newer ones: it deletes a drawer that has been added
//! again, or brings back an old text. The newer rows would be applied once more if they were still in the queue, but
//! another process's persist may have purged them. So while several processes use a palace, each persist first notes its
//! rows, and those that turn out to be undone go back to the end of the queue.

use super::coordinator::Coordinator;
use super::row_history::RowHistory;
use crate::chroma::DrawerId;
use crate::chroma::catalogue::{Collection, Dialect};
use crate::chroma::resend;
use crate::sqlite::{Error, Mode};
use crate::store::audit::Verdict;

const IDS_PER_ENTRY: usize = 20;

impl Coordinator<'_> {
    /// `purge_ahead` is for a persist. Nothing here may fail one, so errors only cost the chance to redo.
    pub fn redo_undone(&mut self, collection: &Collection, purge_ahead: bool) {
        if !self.palace.mount.options.heal || collection.dialect != Dialect::Rust {
            return;
        }
        let mut needed = self.palace.activity.lock().users.len() > 1;
        let mut row_history = self.cache.row_history.remove(&collection.id).unwrap_or_default();
        if (needed && purge_ahead) || !row_history.rewritten().is_empty() {
            let unsettled = self.review(collection, &mut row_history);
            needed |=
                unsettled.inspect_err(|error| tracing::debug!("the queue was not reviewed: {error}")).unwrap_or(true);
        }
        self.cache.row_history.extend(needed.then_some((collection.id, row_history)));
    }

    /// Returns whether some drawer could not be judged yet.
    fn review(&mut self, collection: &Collection, row_history: &mut RowHistory) -> Result<bool, Error> {
        let (from, asked) =
            (row_history.last.as_ref().map(|last| last.seq).unwrap_or_default(), row_history.rewritten());
        let view = resend::view(self.context.db, collection, from, &asked)?;
        let asked: Vec<DrawerId> = asked.into_iter().cloned().collect();
        let needed = row_history.follow(view.heads);
        if !needed.is_empty() {
            let seqs: Vec<_> = needed.iter().map(|(_, seq)| *seq).collect();
            for (seq, body) in resend::bodies(self.context.db, &seqs)? {
                seqs.binary_search(&seq)
                    .into_iter()
                    .for_each(|at| row_history.give_body(&needed[at].0, seq, body.clone()));
            }
        }
        let (waiting, settled): (Vec<_>, Vec<_>) =
            asked.iter().partition(|id| row_history.is_waiting(id, view.waiting_from));
        let redo = |id: &DrawerId| {
            let bodies = row_history.undone(id, view.entries.get(id).copied())?;
            Some((id.clone(), resend::resend(id, &bodies, row_history.last.as_ref()?)))
        };
        let (ids, statements): (Vec<_>, Vec<_>) = settled.into_iter().filter_map(redo).unzip();
        if ids.is_empty() {
            return Ok(!waiting.is_empty());
        }
        let appended = self.context.db.run(Mode::Write, &statements)?;
        let redone: Vec<_> = ids.iter().zip(appended).filter(|(_, rows)| !rows.is_empty()).map(|(id, _)| id).collect();
        redone.iter().for_each(|id| row_history.count_attempt(id));
        for ids in redone.chunks(IDS_PER_ENTRY) {
            let reason = format!("a slow process undid the last changes to {ids:?}; they are back in the queue");
            self.palace.log(None, format!("heal {}", collection.name), Verdict::Healed, reason);
        }
        Ok(true)
    }
}
