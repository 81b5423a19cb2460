//! Finds a vector among many by its value, without holding them: each is kept as a few projections of its direction.

use crate::chroma::vector::dot;

const PROJECTIONS: usize = 4;
/// Far above rounding, while two unrelated directions agree this well in all four once in 10^16 pairs.
const TOLERANCE: f32 = 1e-4;

struct Entry<T> {
    direction: [f32; PROJECTIONS],
    length: f32,
    value: T,
}

/// Vectors of one dimension, each with a value.
pub struct VectorSet<T> {
    axes: [Vec<f32>; PROJECTIONS],
    /// By their first projection.
    entries: Vec<Entry<T>>,
}

impl<T> VectorSet<T> {
    pub fn collect<V: AsRef<[f32]>, E>(
        dimension: usize,
        vectors: impl Iterator<Item = Result<(V, T), E>>,
    ) -> Result<Self, E> {
        let mut random = fastrand::Rng::with_seed(1);
        let axes = std::array::from_fn(|_| (0..dimension).map(|_| random.f32() * 4.0 - 2.0).collect());
        let mut set = Self { axes, entries: Vec::new() };
        for item in vectors {
            let (vector, value) = item?;
            let (direction, length) = set.project(vector.as_ref());
            set.entries.extend(length.is_finite().then_some(Entry { direction, length, value }));
        }
        set.entries.sort_unstable_by(|a, b| a.direction[0].total_cmp(&b.direction[0]));
        Ok(set)
    }

    fn project(&self, vector: &[f32]) -> ([f32; PROJECTIONS], f32) {
        let length = dot(vector, vector).sqrt();
        (self.axes.each_ref().map(|axis| dot(axis, vector) / length.max(f32::MIN_POSITIVE)), length)
    }

    /// The values of the vectors that equal this one. One of length 1, as a cosine index stores all, equals any length.
    pub fn find(&self, vector: &[f32]) -> impl Iterator<Item = &T> {
        let (direction, length) = self.project(vector);
        let fits = !self.entries.is_empty() && vector.len() == self.axes[0].len() && length.is_finite();
        let entries = if fits { &self.entries[..] } else { &[] };
        let near = entries[entries.partition_point(|entry| entry.direction[0] < direction[0] - TOLERANCE)..].iter();
        let equals = move |entry: &&Entry<T>| {
            let same_length = (length - 1.0).abs() < TOLERANCE || (entry.length - length).abs() <= TOLERANCE * length;
            same_length && entry.direction.iter().zip(direction).all(|(a, b)| (a - b).abs() <= TOLERANCE)
        };
        near.take_while(move |entry| entry.direction[0] <= direction[0] + TOLERANCE)
            .filter(equals)
            .map(|entry| &entry.value)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::chroma::vector::Space;

    #[test]
    fn a_vector_is_found_as_given_and_as_stored_and_no_other_is() {
        let vector = |seed: u64| {
            let mut random = fastrand::Rng::with_seed(seed);
            Vec::from_iter((0..384).map(|_| random.f32() - 0.5))
        };
        let set = VectorSet::collect(384, (0..2000).map(|n| Ok::<_, ()>((vector(n), n)))).unwrap();
        let find = |vector: &[f32]| Vec::from_iter(set.find(vector).copied());
        for n in 0..2000 {
            assert_eq!((find(&vector(n)), find(&Space::Cosine.store(&vector(n)).values)), (vec![n], vec![n]));
            assert!(find(&vector(n + 2000)).is_empty());
            assert!(find(&Vec::from_iter(vector(n).iter().map(|x| x * 2.0))).is_empty());
        }
    }
}
