//! The order in which to insert vectors.
//!
//! Building a large graph is bound by memory: each insertion reads a few thousand vectors from all over. Vectors that lie
//! close together read much the same ones, so inserting them in a row finds those in the processor's cache.

use std::io;

use rayon::prelude::*;

use crate::chroma::vector::{Stored, dot};

const SKETCH: usize = 32;
const LEAF: usize = 16;
/// One vector in this many goes first, in random order, to give the graph its long links.
pub const SKELETON: usize = 16;

type Sketch = (usize, [f32; SKETCH]);

/// A permutation of `0..count`, which is not empty.
pub fn by_locality(count: usize, fetch: &(dyn Fn(usize) -> io::Result<Stored> + Sync)) -> io::Result<Vec<usize>> {
    let mut random = fastrand::Rng::with_seed(count as u64);
    let mut direction = || Ok(difference(&fetch(random.usize(..count))?.values, &fetch(random.usize(..count))?.values));
    let directions = (0..SKETCH).map(|_| direction()).collect::<io::Result<Vec<_>>>()?;
    let sketch = |n| fetch(n).map(|stored| (n, std::array::from_fn(|axis| dot(&stored.values, &directions[axis]))));
    let mut sketches = (0..count).into_par_iter().map(sketch).collect::<io::Result<Vec<Sketch>>>()?;
    random.shuffle(&mut sketches);
    halve(&mut sketches[count.div_ceil(SKELETON)..], &mut random);
    Ok(sketches.into_iter().map(|(n, _)| n).collect())
}

fn difference(a: &[f32], b: &[f32]) -> Vec<f32> {
    a.iter().zip(b).map(|(a, b)| a - b).collect()
}

/// Splits at the median along the line between two distant members, again and again.
fn halve(sketches: &mut [Sketch], random: &mut fastrand::Rng) {
    if sketches.len() <= LEAF {
        return;
    }
    let mut member = || &sketches[random.usize(..sketches.len())].1;
    let lines = (0..8).map(|_| difference(member(), member()));
    let Some(line) = lines.max_by(|a, b| dot(a, a).total_cmp(&dot(b, b))) else { return };
    let middle = sketches.len() / 2;
    sketches.select_nth_unstable_by(middle, |a, b| dot(&a.1, &line).total_cmp(&dot(&b.1, &line)));
    let (near, far) = sketches.split_at_mut(middle);
    halve(near, random);
    halve(far, random);
}
