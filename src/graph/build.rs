//! A whole graph, built by hnsw_rs on all cores.

use std::fs::File;
use std::io::{BufWriter, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use hnsw_rs::prelude::{Distance, Hnsw};
use rayon::prelude::*;

use super::graft::Graft;
use super::{Progress, order};
use crate::chroma::DrawerId;
use crate::chroma::header::{Header, MAX_SLOTS, Slot, Tag};
use crate::chroma::index::{Index, Outline};
use crate::chroma::links::Links;
use crate::chroma::pickle::IdMap;
use crate::chroma::vector::{Space, Stored, dot};
use crate::state::draft::patch;

/// hnsw_rs's limits. It ends the process on a larger M.
const MAX_LAYERS: usize = 16;
const MAX_CONNECTIONS: usize = 255;
/// Inserted by one thread: while the graph is tiny, two threads can each miss the other's point.
const SEEDS: usize = 256;
const LARGE: usize = 20_000;

/// hnsw_rs panics on a distance that is negative or NaN. Adding a constant keeps the order, which is all it needs.
struct NonNegative {
    space: Space,
    shift: f32,
}

impl Distance<f32> for NonNegative {
    fn eval(&self, a: &[f32], b: &[f32]) -> f32 {
        let distance = self.space.distance(a, b) + self.shift;
        if distance.is_finite() { distance.max(0.0) } else { f32::MAX }
    }
}

/// Builds an index of `ids`, which is not empty, and writes its records to `data`. `fetch(n)` is the vector of `ids[n]`.
#[tracing::instrument(level = "debug", skip_all)]
pub fn build(
    mut header: Header,
    space: Space,
    ids: &[DrawerId],
    fetch: &(dyn Fn(usize) -> std::io::Result<Stored> + Sync),
    data: File,
    progress: Progress<'_>,
) -> anyhow::Result<Outline> {
    anyhow::ensure!(
        ids.len() as u64 <= MAX_SLOTS,
        "{} drawers are more than the {MAX_SLOTS} that palacefs indexes",
        ids.len()
    );
    let geometry = header.geometry;
    let mut shift = 0f32;
    if space == Space::Ip {
        for n in 0..ids.len() {
            let values = fetch(n)?.values;
            shift = shift.max(dot(&values, &values));
        }
    }
    let ef = breadth(&header, ids.len());
    let graph = Hnsw::new(geometry.m.min(MAX_CONNECTIONS), ids.len(), MAX_LAYERS, ef, NonNegative { space, shift });
    let done = AtomicUsize::new(0);
    let insert = |n| {
        let stored = fetch(n)?;
        graph.insert_slice((&stored.values, n));
        progress(done.fetch_add(1, Ordering::Relaxed) + 1, ids.len());
        std::io::Result::Ok(stored.norm)
    };
    // A pool of its own: in the shared one, every other palace's validation would queue behind this.
    let pool = rayon::ThreadPoolBuilder::new().build()?;
    let order = pool.install(|| order::by_locality(ids.len(), fetch))?;
    // What the diagnosis freed lies in arenas that the threads below do not use.
    crate::system::release_memory();
    let mut norms = vec![0.0; ids.len()];
    let (seeds, rest) = order.split_at(ids.len().min(SEEDS));
    let (skeleton, rest) = rest.split_at((ids.len() / order::SKELETON).saturating_sub(SEEDS));
    let placed = [
        seeds.iter().copied().map(insert).collect::<Result<Vec<_>, _>>()?,
        pool.install(|| skeleton.par_iter().copied().map(insert).collect::<Result<_, _>>())?,
        pool.install(|| rest.par_iter().copied().map(insert).collect::<Result<_, _>>())?,
    ];
    order.iter().zip(placed.into_iter().flatten()).for_each(|(&n, norm)| norms[n] = norm);

    let mut points: Vec<_> = graph.get_point_indexation().into_iter().collect();
    points.sort_unstable_by_key(|point| point.get_origin_id());
    anyhow::ensure!(points.len() == ids.len(), "hnsw_rs kept {} of {} vectors", points.len(), ids.len());
    let tags: Vec<_> = (1..=ids.len() as u64).map(|label| Tag { label, deleted: false }).collect();
    let (mut links, mut ground) = (Links::default(), Vec::with_capacity(ids.len()));
    let mut out = BufWriter::with_capacity(1 << 20, &data);
    for (slot, point) in (0..).zip(&points) {
        // hnsw_rs keeps lists above a point's own level, and lets them name lower points. hnswlib has room for neither.
        let own_level = point.get_point_id().0;
        let mut lists = (0..=own_level).zip(point.get_neighborhood_id()).map(|(level, neighbours)| {
            let fitting = neighbours.iter().filter(|n| n.p_id.0 >= level && n.d_id != slot as usize);
            fitting.map(|n| n.d_id as Slot).take(geometry.capacity(level.into())).collect::<Vec<_>>()
        });
        let lowest = lists.next().unwrap_or_default();
        out.write_all(&geometry.record(tags[slot as usize], &lowest, point.get_v()))?;
        ground.push(lowest);
        if own_level > 0 {
            links.0.insert(slot, lists.collect());
        }
        header.entry = header.entry.filter(|(_, top)| *top >= own_level.into()).or(Some((slot, own_level.into())));
    }
    out.flush()?;
    drop((out, points));
    drop(graph);
    crate::system::release_memory();

    header.set_count(ids.len() as u32);
    let labels = ids.iter().cloned().zip(1..).collect();
    let ids = IdMap { dimensionality: Some(geometry.dimension as u64), last_label: ids.len() as u64, labels };
    let index = Index { outline: Outline::new(header, ids, tags, norms, links)?, data: Arc::new(data) };
    let mut graft = Graft::new(&index, space);
    for slot in stranded(&ground, header.entry.map_or(0, |(slot, _)| slot)) {
        graft.link(slot)?;
    }
    let revision = graft.finish()?;
    patch(&index.data, geometry, &revision.records)?;
    Ok(revision.outline)
}

/// How many candidates an insertion considers. hnsw_rs fills each list to the brim where hnswlib thins it out, so it visits
/// more vectors for each candidate, and a large graph gets Chroma's recall from fewer of them.
fn breadth(header: &Header, count: usize) -> usize {
    let own = header.ef_construction.clamp(16, 10_000) as usize;
    if count < LARGE { own } else { (own * 2 / 5).max(header.geometry.capacity(0)).min(own) }
}

/// The slots that no search can arrive at, or leave. hnsw_rs trims a full list to the nearest, which can cut off outliers.
fn stranded(ground: &[Vec<Slot>], entry: Slot) -> Vec<Slot> {
    let mut reached = vec![false; ground.len()];
    reached[entry as usize] = true;
    let mut frontier = vec![entry];
    while let Some(slot) = frontier.pop() {
        frontier.extend(
            ground[slot as usize].iter().filter(|&&next| !std::mem::replace(&mut reached[next as usize], true)),
        );
    }
    (0..ground.len()).filter(|&slot| !reached[slot] || ground[slot].is_empty()).map(|slot| slot as Slot).collect()
}
