//! Redoes changes that a slow Chroma has undone.
//!
//! Chroma reads the queue in one transaction and applies it to the `embeddings` table in another. A process that is held
//! up in between, even one that only searches, applies old rows over newer ones: it deletes a drawer that has been added
//! again, or brings back an old text. The newer rows would be applied once more if they were still in the queue, but
//! another process's persist may have purged them. So while several processes use a palace, each persist first notes its
//! rows, and those that turn out to be undone go back to the end of the queue.

use rustc_hash::FxHashMap;

use super::row_history::RowHistory;
use super::turn::Turn;
use crate::chroma::Dialect;
use crate::chroma::catalogue::Collection;
use crate::chroma::{CollectionId, DrawerId, resend};
use crate::sqlite::{Error, Mode};
use crate::store::audit::Verdict;

const IDS_PER_ENTRY: usize = 20;

#[derive(Default)]
pub struct Redo(FxHashMap<CollectionId, RowHistory>);

impl Redo {
    /// `purge_ahead` is for a persist. Nothing here may fail one, so errors only cost the chance to redo.
    pub fn run(&mut self, turn: &mut Turn<'_>, collection: &Collection, purge_ahead: bool) {
        if !turn.palace.root.options.heal || collection.dialect != Dialect::Rust {
            return;
        }
        let mut needed = turn.palace.activity().clients.users().len() > 1;
        let mut history = self.0.remove(&collection.id).unwrap_or_default();
        if (needed && purge_ahead) || !history.rewritten().is_empty() {
            let unsettled = review(turn, collection, &mut history);
            needed |=
                unsettled.inspect_err(|error| tracing::debug!("the queue was not reviewed: {error}")).unwrap_or(true);
        }
        self.0.extend(needed.then_some((collection.id, history)));
    }

    pub fn keep_only(&mut self, collections: &[Collection]) {
        self.0.retain(|id, _| collections.iter().any(|live| live.id == *id));
    }
}

/// Returns whether some drawer could not be judged yet.
fn review(turn: &mut Turn<'_>, collection: &Collection, history: &mut RowHistory) -> Result<bool, Error> {
    let (from, asked) = (history.last.as_ref().map(|last| last.seq).unwrap_or_default(), history.rewritten());
    let view = resend::view(turn.context.db, collection, from, &asked)?;
    let asked: Vec<DrawerId> = asked.into_iter().cloned().collect();
    let needed = history.follow(view.heads);
    if !needed.is_empty() {
        let seqs: Vec<_> = needed.iter().map(|(_, seq)| *seq).collect();
        for (seq, body) in resend::bodies(turn.context.db, &seqs)? {
            if let Ok(at) = seqs.binary_search(&seq) {
                history.give_body(&needed[at].0, seq, body);
            }
        }
    }
    let (waiting, settled): (Vec<_>, Vec<_>) = asked.iter().partition(|id| history.is_waiting(id, view.waiting_from));
    let redo = |id: &DrawerId| {
        let bodies = history.undone(id, view.entries.get(id).copied())?;
        Some((id.clone(), resend::resend(id, &bodies, history.last.as_ref()?)))
    };
    let (ids, statements): (Vec<_>, Vec<_>) = settled.into_iter().filter_map(redo).unzip();
    if ids.is_empty() {
        return Ok(!waiting.is_empty());
    }
    let appended = turn.context.db.run(Mode::Write, &statements)?;
    let redone: Vec<_> = ids.iter().zip(appended).filter(|(_, rows)| !rows.is_empty()).map(|(id, _)| id).collect();
    redone.iter().for_each(|id| history.count_attempt(id));
    for ids in redone.chunks(IDS_PER_ENTRY) {
        let reason = format!("a slow process undid the last changes to {ids:?}; they are back in the queue");
        turn.palace.log(None, format!("heal {}", collection.name), Verdict::Healed, reason);
    }
    Ok(true)
}
