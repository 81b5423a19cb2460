//! The walk through one level of a graph, to the slots that are nearest to a given one.

use std::io;

use fixedbitset::FixedBitSet;

use super::graft::Graft;
use super::near::Near;
use crate::chroma::header::Slot;

/// Searches a graph, one search after the other.
pub struct Walker<'a> {
    graph: &'a Graft<'a>,
    /// The slots that the last search has met, as a set and in order.
    is_met: FixedBitSet,
    met: Vec<Slot>,
}

impl<'a> Walker<'a> {
    pub fn new(graph: &'a Graft<'a>) -> Self {
        Self { graph, is_met: FixedBitSet::with_capacity(graph.header.count as usize), met: Vec::new() }
    }

    /// The `breadth` slots nearest to `target` that a walk from `start` finds, nearest first.
    pub fn search(&mut self, target: Slot, start: Slot, level: usize, breadth: usize) -> io::Result<Vec<Near>> {
        let graph = self.graph;
        self.met.drain(..).for_each(|slot| self.is_met.remove(slot as usize));
        self.meet(&[start]);
        // Each with whether its neighbours have been met, as those of all before `next` have.
        let (mut best, mut next) = (vec![(graph.near(target, start)?, false)], 0);
        while let Some((near, is_passed)) = best.get_mut(next) {
            next += 1;
            if std::mem::replace(is_passed, true) {
                continue;
            }
            let fresh = self.meet(graph.list(near.slot(), level)?);
            for &slot in fresh {
                graph.sketch(slot)?.prefetch();
            }
            for &slot in fresh {
                let near = graph.near(target, slot)?;
                if best.get(breadth - 1).is_none_or(|(worst, _)| near < *worst) {
                    let at = best.partition_point(|(other, _)| *other < near);
                    best.truncate(breadth - 1);
                    best.insert(at, (near, false));
                    next = next.min(at);
                    graph.prefetch_list(slot);
                }
            }
        }
        Ok(best.into_iter().map(|(near, _)| near).collect())
    }

    /// The nearest slot on each level above the ground, from the top down. Slots that lie close share most of it.
    pub fn descent(&mut self, target: Slot) -> io::Result<Vec<Slot>> {
        let Some((mut nearest, top)) = self.graph.header.entry else { return Ok(Vec::new()) };
        let step = |level| {
            nearest = self.search(target, nearest, level, 1)?.first().map_or(nearest, |first| first.slot());
            Ok(nearest)
        };
        (1..=top as usize).rev().map(step).collect()
    }

    /// Those of these slots that this search has not met before.
    fn meet(&mut self, slots: &[Slot]) -> &[Slot] {
        let before = self.met.len();
        self.met.extend(slots);
        // With no branch, which the processor would guess wrong half of the time.
        let mut end = before;
        for &slot in slots {
            self.graph.prefetch_node(slot);
            self.met[end] = slot;
            end += usize::from(!self.is_met.put(slot as usize));
        }
        self.met.truncate(end);
        &self.met[before..]
    }
}
