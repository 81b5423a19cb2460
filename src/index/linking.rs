//! Finding a slot its neighbours, by the algorithm of Malkov and Yashunin as hnswlib has it, on all cores.
//!
//! Slots are linked in batches. All of a batch search the graph as it was before, and compare themselves with the batch's
//! earlier members, so each has the candidates that it would have had in its turn. Then each list that gains members is
//! worked out by one thread. Nothing needs a lock.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::io;

use ordered_float::NotNan;
use rayon::prelude::*;
use rustc_hash::FxHashSet;

use super::Progress;
use super::graft::Graft;
use crate::chroma::header::Slot;

/// Enough to keep many cores busy, while comparing within a batch costs little beside a search.
const BATCH: usize = 100;

/// A slot with its distance, ordered by that.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Near(NotNan<f32>, Slot);

/// A slot and one of its levels.
type List = (Slot, usize);

impl Graft<'_> {
    /// Gives these slots neighbours on each of their levels, and makes them their neighbours'.
    pub fn link(&mut self, slots: &[Slot], progress: Progress<'_>) -> io::Result<()> {
        for (done, batch) in (0..).step_by(BATCH).zip(slots.chunks(BATCH)) {
            let choose = |n| self.choose(batch[n], &batch[..n]);
            let choices = (0..batch.len()).into_par_iter().map(choose).collect::<io::Result<Vec<_>>>()?;
            let mut newcomers: Vec<(List, Slot)> = Vec::new();
            for (&slot, levels) in batch.iter().zip(choices) {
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
            progress(done + batch.len(), slots.len());
        }
        Ok(())
    }

    /// A slot's neighbours on each of its levels, from the graph and from `mates`, which may not be in it yet.
    fn choose(&self, slot: Slot, mates: &[Slot]) -> io::Result<Vec<Vec<Slot>>> {
        let (values, m) = (self.values(slot)?, self.header.geometry.m);
        let breadth = (self.header.ef_construction.min(10_000) as usize).max(m);
        let mut levels = vec![Vec::new(); self.level(slot) + 1];
        if let Some((mut nearest, top)) = self.header.entry {
            for level in (0..=top as usize).rev() {
                let mut found = self.search(values, nearest, level, if level < levels.len() { breadth } else { 1 })?;
                found.retain(|near| near.1 != slot);
                nearest = found.first().map_or(nearest, |first| first.1);
                if let Some(candidates) = levels.get_mut(level) {
                    *candidates = found;
                }
            }
        }
        let among = |(level, mut found): (usize, Vec<Near>)| {
            for &mate in mates.iter().filter(|&&mate| mate != slot && self.level(mate) >= level) {
                found.push(self.near(values, mate)?);
            }
            found.sort_unstable();
            found.dedup_by_key(|near| near.1);
            found.truncate(breadth);
            self.diverse(&found, m)
        };
        levels.into_iter().enumerate().map(among).collect()
    }

    /// A list with these newcomers, all of which are for the same one.
    fn admit(&self, newcomers: &[(List, Slot)]) -> io::Result<Vec<Slot>> {
        let (slot, level) = newcomers[0].0;
        let (mut list, capacity) = (self.list(slot, level)?.to_vec(), self.header.geometry.capacity(level));
        for &(_, newcomer) in newcomers {
            if newcomer != slot && !list.contains(&newcomer) {
                list.push(newcomer);
            }
            if list.len() > capacity {
                let values = self.values(slot)?;
                let mut sorted = list.iter().map(|&other| self.near(values, other)).collect::<io::Result<Vec<_>>>()?;
                sorted.sort_unstable();
                list = self.diverse(&sorted, capacity)?;
            }
        }
        Ok(list)
    }

    /// The `breadth` slots nearest to `values` that a walk from `start` finds, nearest first.
    fn search(&self, values: &[f32], start: Slot, level: usize, breadth: usize) -> io::Result<Vec<Near>> {
        let first = self.near(values, start)?;
        let mut seen = FxHashSet::with_capacity_and_hasher(breadth * 32, Default::default());
        seen.insert(start);
        let (mut frontier, mut best) = (BinaryHeap::from([Reverse(first)]), BinaryHeap::from([first]));
        let mut fresh = Vec::new();
        while let Some(Reverse(next)) = frontier.pop() {
            if best.len() >= breadth && Some(&next) > best.peek() {
                break;
            }
            fresh.clear();
            fresh.extend(self.list(next.1, level)?.iter().filter(|&&slot| seen.insert(slot)));
            // The search is bound by memory. A look at each vector lets the processor fetch them side by side.
            for &slot in &fresh {
                std::hint::black_box(self.values(slot)?.iter().step_by(16).take(4).sum::<f32>());
            }
            for &slot in &fresh {
                let near = self.near(values, slot)?;
                if best.len() < breadth || Some(&near) < best.peek() {
                    frontier.push(Reverse(near));
                    best.push(near);
                    if best.len() > breadth {
                        best.pop();
                    }
                }
            }
        }
        Ok(best.into_sorted_vec())
    }

    /// Up to `count` of `sorted`, leaving out each that lies nearer to one already chosen than to the slot in question.
    fn diverse(&self, sorted: &[Near], count: usize) -> io::Result<Vec<Slot>> {
        let mut chosen: Vec<(Slot, &[f32])> = Vec::new();
        for &Near(distance, slot) in sorted {
            let values = self.values(slot)?;
            if sorted.len() <= count || !chosen.iter().any(|(_, other)| self.space.distance(values, other) < *distance)
            {
                chosen.push((slot, values));
            }
            if chosen.len() == count {
                break;
            }
        }
        Ok(chosen.into_iter().map(|(slot, _)| slot).collect())
    }

    fn near(&self, values: &[f32], slot: Slot) -> io::Result<Near> {
        let distance = NotNan::new(self.space.distance(values, self.values(slot)?));
        Ok(Near(distance.or(NotNan::new(f32::INFINITY)).unwrap_or_default(), slot))
    }
}
