//! A vector in one byte for each dimension. Linking is bound by memory, and reads a quarter as much of these.
//!
//! A sketch only ever chooses neighbours. What is written to an index is the exact vector.

use crate::chroma::vector::{Space, dot};

/// Two sketches tell a distance that is this many times what rounding can have moved them.
const MARGIN: f32 = 8.0;
/// The part of its length that a sketch is taken to be off by at least, for the error in summing its squares.
const LEAST_ERROR: f32 = 1e-3;
const CACHE_LINE: usize = 64;

/// The last one is filled up with zeros.
#[repr(align(64))]
struct Line([i8; CACHE_LINE]);

pub struct Sketch {
    lines: Box<[Line]>,
    step: f32,
    /// Of its length.
    square: f32,
    /// Within this radius it cannot tell vectors apart.
    blur: f32,
}

impl Sketch {
    pub fn of(values: &[f32]) -> Self {
        let step = values.iter().fold(0f32, |most, value| most.max(value.abs())) / f32::from(i8::MAX);
        let round = |value: &f32| (value / step + 0.5f32.copysign(*value)) as i8;
        let line = |values: &[f32]| Line(std::array::from_fn(|n| values.get(n).map_or(0, round)));
        let lines: Box<[Line]> = values.chunks(CACHE_LINE).map(line).collect();
        let rounded = lines.iter().flat_map(|line| line.0).map(|steps| f32::from(steps) * step);
        let errors: Vec<_> = values.iter().zip(rounded).map(|(value, rounded)| value - rounded).collect();
        let square = product(&lines, &lines) as f32 * step * step;
        let blur = MARGIN * (dot(&errors, &errors).sqrt() + LEAST_ERROR * square.sqrt());
        Self { lines, step, square, blur: if square.is_normal() { blur } else { f32::INFINITY } }
    }

    /// `None` where only the exact vectors can tell: for near twins, for numbers out of range, and in ip space.
    #[inline]
    pub fn distance(&self, other: &Self, space: Space) -> Option<f32> {
        let squared =
            self.square + other.square - 2.0 * self.step * other.step * product(&self.lines, &other.lines) as f32;
        let is_sharp = squared.is_finite() && squared > (self.blur + other.blur).powi(2);
        match space {
            Space::L2 if is_sharp => Some(squared),
            Space::Cosine if is_sharp => Some(squared / 2.0),
            _ => None,
        }
    }

    #[inline]
    pub fn prefetch(&self) {
        (0..self.lines.len()).for_each(|n| prefetch_index::prefetch_index(&self.lines, n));
    }
}

/// The most dimensions that an index can have do not overflow it.
#[multiversion::multiversion(targets("x86_64+avx2+fma", "aarch64+neon"))]
fn product(a: &[Line], b: &[Line]) -> i32 {
    let mut sum = 0i32;
    for (a, b) in a.iter().zip(b) {
        for n in 0..CACHE_LINE {
            sum = sum.wrapping_add(i32::from(a.0[n]).wrapping_mul(b.0[n].into()));
        }
    }
    sum
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_distance_is_near_the_exact_one_or_is_not_given(
            pairs in prop::collection::vec((-1f32..1.0, -1f32..1.0), 1..100),
            (size, gap, offset) in (-30..30, -8..1, prop::sample::select(&[0f32, 1.0, 1000.0][..])),
            space in prop::sample::select(&[Space::Cosine, Space::L2][..]),
        ) {
            let vector = |apart: f32| Vec::from_iter(pairs.iter().map(|(x, y)| (offset + x + y * apart) * 10f32.powi(size)));
            let (a, b) = (space.store(&vector(0.0)).values, space.store(&vector(10f32.powi(gap))).values);
            let is_unit = |values: &[f32]| (dot(values, values) - 1.0).abs() < 1e-4;
            if let Some(distance) = Sketch::of(&a).distance(&Sketch::of(&b), space)
                && (space == Space::L2 || is_unit(&a) && is_unit(&b))
            {
                prop_assert!(((space.distance(&a, &b) / distance).sqrt() - 1.0).abs() < 1.0 / MARGIN);
            }
        }
    }

    #[test]
    fn unrelated_vectors_need_no_exact_ones() {
        let mut random = fastrand::Rng::with_seed(1);
        let [a, b] =
            [(); 2].map(|()| Space::Cosine.store(&Vec::from_iter((0..384).map(|_| random.f32() - 0.5))).values);
        let distance = Sketch::of(&a).distance(&Sketch::of(&b), Space::Cosine).unwrap();
        assert!((distance - Space::Cosine.distance(&a, &b)).abs() < 0.002);
    }
}
