//! A whole graph, on all cores: hnsw_rs builds its core, and whatever does not fit there is grafted on.
//!
//! hnsw_rs trims a full list to the nearest neighbours, where hnswlib keeps diverse ones. In a large graph that cuts dense
//! clusters off from each other, and searches end in the wrong one. `docs/performance.md` has the measurement.

use std::fs::File;
use std::io::{BufWriter, Write};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use hnsw_rs::prelude::{Distance, Hnsw};
use rayon::prelude::*;

use super::graft::Graft;
use super::{Fetch, Progress};
use crate::chroma::DrawerId;
use crate::chroma::header::{Header, MAX_SLOTS, Slot, Tag};
use crate::chroma::index::{Index, IndexMetadata};
use crate::chroma::links::Links;
use crate::chroma::pickle::IdMap;
use crate::chroma::vector::{Space, dot};
use crate::index::draft::patch;

/// hnsw_rs's limits. It ends the process on a larger M.
const MAX_LAYERS: usize = 16;
const MAX_CONNECTIONS: usize = 255;
/// Inserted by one thread: while the graph is tiny, two threads can each miss the other's point.
const SEEDS: usize = 256;
/// The most vectors that hnsw_rs is given.
const CORE: usize = 1000;
const RECORDS_AT_ONCE: usize = 4096;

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
    header: Header,
    space: Space,
    ids: &[DrawerId],
    fetch: Fetch<'_>,
    data: File,
    progress: Progress<'_>,
) -> anyhow::Result<IndexMetadata> {
    anyhow::ensure!(
        ids.len() as u64 <= MAX_SLOTS,
        "{} drawers are more than the {MAX_SLOTS} that palacefs indexes",
        ids.len()
    );
    let size = ids.len().min(CORE);
    let (core, stranded) = core(header, space, &ids[..size], fetch, data, &|done, _| progress(done, ids.len()))?;
    let mut graft = Graft::new(&core, space, fetch);
    graft.link(&stranded, &|_, _| {})?;
    let rest = graft.put(&Vec::from_iter(ids.iter().zip(0..).skip(size)))?;
    graft.link(&rest, &|done, _| progress(size + done, ids.len()))?;
    for slots in graft.changed().chunks(RECORDS_AT_ONCE) {
        patch(&core.data, header.geometry, &graft.records(slots)?)?;
    }
    graft.finish()
}

/// hnsw_rs's graph in Chroma's layout, and the slots that are [`stranded`] in it.
fn core(
    mut header: Header,
    space: Space,
    ids: &[DrawerId],
    fetch: Fetch<'_>,
    data: File,
    progress: Progress<'_>,
) -> anyhow::Result<(Index, Vec<Slot>)> {
    let geometry = header.geometry;
    let mut shift = 0f32;
    if space == Space::Ip {
        for n in 0..ids.len() {
            let values = fetch(n)?.values;
            shift = shift.max(dot(&values, &values));
        }
    }
    let ef = header.ef_construction.clamp(16, 10_000) as usize;
    let graph = Hnsw::new(geometry.m.min(MAX_CONNECTIONS), ids.len(), MAX_LAYERS, ef, NonNegative { space, shift });
    let done = AtomicUsize::new(0);
    let insert = |n| {
        let stored = fetch(n)?;
        graph.insert_slice((&stored.values, n));
        progress(done.fetch_add(1, Ordering::Relaxed) + 1, ids.len());
        std::io::Result::Ok(stored.norm)
    };
    let seeds = ids.len().min(SEEDS);
    let mut norms = (0..seeds).map(insert).collect::<Result<Vec<_>, _>>()?;
    norms.extend((seeds..ids.len()).into_par_iter().map(insert).collect::<Result<Vec<_>, _>>()?);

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
    drop(out);

    header.set_count(ids.len() as u32);
    let labels = ids.iter().cloned().zip(1..).collect();
    let ids = IdMap {
        dimensionality: Some(geometry.dimension as u64),
        last_label: ids.len() as u64,
        labels,
        ..IdMap::default()
    };
    let index = Index { metadata: IndexMetadata::new(header, ids, tags, norms, links)?, data: Arc::new(data) };
    Ok((index, stranded(&ground, header.entry.map_or(0, |(slot, _)| slot))))
}

/// The slots that no search can arrive at, or leave.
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
