//! Finding a slot its neighbours, by the algorithm of Malkov and Yashunin as hnswlib has it, on all cores.
//!
//! Slots are linked in batches. All of a batch search the graph as it was before, and compare themselves with the batch's
//! earlier members, so each has the candidates that it would have had in its turn. Then each list that gains members is
//! worked out by one thread. Nothing needs a lock.
//!
//! A round of batches at most doubles the graph, and only within a round is the order changed. The long links that a
//! search needs come from early slots that lie all over the space.

use std::io;

use rayon::prelude::*;

use super::Progress;
use super::graft::Graft;
use super::near::Near;
use super::search::Walker;
use crate::chroma::header::Slot;

/// Enough to keep many cores busy, while comparing within a batch costs little beside a search.
const BATCH: usize = 100;

/// A slot and one of its levels.
type List = (Slot, usize);

impl Graft<'_> {
    /// Gives these slots neighbours on each of their levels, and makes them their neighbours'.
    pub fn link(&mut self, slots: &[Slot], progress: Progress<'_>) -> io::Result<()> {
        let mut done = 0;
        while done < slots.len() {
            let linked = (self.header.count as usize + done).saturating_sub(slots.len());
            let round = &slots[done..slots.len().min(done + linked.max(BATCH))];
            for batch in self.by_neighbourhood(round)?.chunks(BATCH) {
                self.link_batch(batch)?;
                done += batch.len();
                progress(done, slots.len());
            }
        }
        Ok(())
    }

    /// In an order in which each search passes much the same slots as the one before, which are then in the cache.
    fn by_neighbourhood(&self, slots: &[Slot]) -> io::Result<Vec<Slot>> {
        let descents =
            slots.par_iter().map_init(|| Walker::new(self), |walker, &slot| Ok((walker.descent(slot)?, slot)));
        let mut descents = descents.collect::<io::Result<Vec<_>>>()?;
        descents.par_sort_unstable();
        Ok(descents.into_iter().map(|(_, slot)| slot).collect())
    }

    fn link_batch(&mut self, batch: &[Slot]) -> io::Result<()> {
        let choose = |walker: &mut Walker<'_>, n: usize| self.choose(walker, batch[n], &batch[..n]);
        let choices = (0..batch.len()).into_par_iter().map_init(|| Walker::new(self), choose);
        let mut newcomers: Vec<(List, Slot)> = Vec::new();
        for (&slot, levels) in batch.iter().zip(choices.collect::<io::Result<Vec<_>>>()?) {
            for (level, chosen) in levels.into_iter().enumerate() {
                newcomers.extend(chosen.iter().map(|&neighbour| ((neighbour, level), slot)));
                // A slot that is linked again may be the only way to its old neighbours.
                let old = std::mem::replace(self.list_mut(slot, level)?, chosen);
                newcomers.extend(old.into_iter().map(|old| ((slot, level), old)));
            }
            let level = self.level(slot) as u32;
            self.header.entry = self.header.entry.filter(|(_, top)| *top >= level).or(Some((slot, level)));
        }
        newcomers.sort_by_key(|(list, _)| *list);
        let lists = newcomers.par_chunk_by(|a, b| a.0 == b.0).map(|group| Ok((group[0].0, self.admit(group)?)));
        for ((slot, level), list) in lists.collect::<io::Result<Vec<_>>>()? {
            *self.list_mut(slot, level)? = list;
        }
        Ok(())
    }

    /// A slot's neighbours on each of its levels, from the graph and from `mates`, which may not be in it yet.
    fn choose(&self, walker: &mut Walker<'_>, slot: Slot, mates: &[Slot]) -> io::Result<Vec<Vec<Slot>>> {
        let m = self.header.geometry.m;
        let breadth = (self.header.ef_construction.min(10_000) as usize).max(m);
        let mut levels = vec![Vec::new(); self.level(slot) + 1];
        if let Some((mut nearest, top)) = self.header.entry {
            for level in (0..=top as usize).rev() {
                let mut found = walker.search(slot, nearest, level, if level < levels.len() { breadth } else { 1 })?;
                found.retain(|near| near.slot() != slot);
                nearest = found.first().map_or(nearest, |first| first.slot());
                if let Some(candidates) = levels.get_mut(level) {
                    *candidates = found;
                }
            }
        }
        let among = |(level, mut found): (usize, Vec<Near>)| {
            for &mate in mates.iter().filter(|&&mate| mate != slot && (level == 0 || self.level(mate) >= level)) {
                found.push(self.near(slot, mate)?);
            }
            found.sort_unstable();
            found.dedup_by_key(|near| near.slot());
            found.truncate(breadth);
            self.diverse(&found, m)
        };
        levels.into_iter().enumerate().map(among).collect()
    }

    /// A list with these newcomers, all of which are for the same one.
    fn admit(&self, newcomers: &[(List, Slot)]) -> io::Result<Vec<Slot>> {
        let (slot, level) = newcomers[0].0;
        let capacity = self.header.geometry.capacity(level);
        let mut list = self.list(slot, level)?.to_vec();
        for &(_, newcomer) in newcomers {
            if newcomer != slot && !list.contains(&newcomer) {
                list.push(newcomer);
            }
            if list.len() > capacity {
                let mut sorted = list.iter().map(|&other| self.near(slot, other)).collect::<io::Result<Vec<_>>>()?;
                sorted.sort_unstable();
                list = self.diverse(&sorted, capacity)?;
            }
        }
        Ok(list)
    }

    /// Up to `count` of `sorted`, leaving out each that lies nearer to one already chosen than to the slot in question.
    fn diverse(&self, sorted: &[Near], count: usize) -> io::Result<Vec<Slot>> {
        let mut chosen = Vec::new();
        'candidates: for &candidate in sorted {
            for &other in chosen.iter().take_while(|_| sorted.len() > count) {
                if self.near(candidate.slot(), other)?.is_nearer_than(candidate) {
                    continue 'candidates;
                }
            }
            chosen.push(candidate.slot());
            if chosen.len() == count {
                break;
            }
        }
        Ok(chosen)
    }
}
