//! Vectors, as writers give them and as an index stores them.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

/// A vector as its writer gave it.
pub type Vector = Arc<[f32]>;

/// Two ways of summing the same squares differ by far less than this.
const ROUNDING: f32 = 2e-5;

pub fn floats(bytes: &[u8]) -> impl ExactSizeIterator<Item = f32> {
    bytes.as_chunks().0.iter().map(|word| f32::from_le_bytes(*word))
}

pub fn put_floats(floats: &[f32], out: &mut [u8]) {
    for (word, float) in out.as_chunks_mut().0.iter_mut().zip(floats) {
        *word = float.to_le_bytes();
    }
}

pub fn to_bytes(floats: &[f32]) -> Vec<u8> {
    let mut bytes = vec![0; floats.len() * 4];
    put_floats(floats, &mut bytes);
    bytes
}

#[multiversion::multiversion(targets("x86_64+avx2+fma", "aarch64+neon"))]
pub fn dot(a: &[f32], b: &[f32]) -> f32 {
    sum_pairs(a, b, |x, y| x * y)
}

#[multiversion::multiversion(targets("x86_64+avx2+fma", "aarch64+neon"))]
fn squared_distance(a: &[f32], b: &[f32]) -> f32 {
    sum_pairs(a, b, |x, y| (x - y) * (x - y))
}

/// Separate running sums let the compiler use vector instructions, which one sum in a fixed order forbids.
#[inline(always)]
fn sum_pairs(a: &[f32], b: &[f32], term: impl Fn(f32, f32) -> f32) -> f32 {
    const LANES: usize = 32;
    let ((a_blocks, a_rest), (b_blocks, b_rest)) = (a.as_chunks::<LANES>(), b.as_chunks::<LANES>());
    let mut sums = [0.0; LANES];
    for (a, b) in a_blocks.iter().zip(b_blocks) {
        for lane in 0..LANES {
            sums[lane] += term(a[lane], b[lane]);
        }
    }
    let eight: [f32; 8] =
        std::array::from_fn(|lane| (sums[lane] + sums[lane + 8]) + (sums[lane + 16] + sums[lane + 24]));
    let four: [f32; 4] = std::array::from_fn(|lane| eight[lane] + eight[lane + 4]);
    (four[0] + four[2]) + (four[1] + four[3]) + a_rest.iter().zip(b_rest).map(|(&x, &y)| term(x, y)).sum::<f32>()
}

/// Whether two vectors are the same but for rounding.
#[multiversion::multiversion(targets("x86_64+avx2+fma", "aarch64+neon"))]
pub fn same(a: &[f32], b: &[f32]) -> bool {
    // No early exit: nearly all comparisons succeed, and this form is vectorised.
    a.len() == b.len() && a.iter().zip(b).fold(true, |all, (&x, &y)| all & close(x, y))
}

#[inline(always)]
fn close(x: f32, y: f32) -> bool {
    ((x - y).abs() <= ROUNDING * x.abs().min(y.abs()) + 1e-20) | (!x.is_finite() & !y.is_finite())
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Space {
    Cosine,
    L2,
    Ip,
}

/// A vector as an index holds it. In cosine space it has length 1, and `norm` is the length that it had.
#[derive(Clone, Debug)]
pub struct Stored {
    pub values: Vec<f32>,
    pub norm: f32,
}

impl Space {
    /// Between two stored vectors. In ip space it can be negative.
    pub fn distance(self, a: &[f32], b: &[f32]) -> f32 {
        if self == Self::L2 { squared_distance(a, b) } else { 1.0 - dot(a, b) }
    }

    pub fn store(self, vector: &[f32]) -> Stored {
        if self != Self::Cosine {
            return Stored { values: vector.to_vec(), norm: 1.0 };
        }
        let norm = dot(vector, vector).sqrt();
        let scale = 1.0 / (norm + 1e-30);
        Stored { values: vector.iter().map(|value| value * scale).collect(), norm }
    }

    /// Whether `stored` is what storing `vector` gives.
    pub fn holds(self, stored: &Stored, vector: &[f32]) -> bool {
        if self != Self::Cosine {
            return same(&stored.values, vector);
        }
        let expected = self.store(vector);
        same(&stored.values, &expected.values) && close(stored.norm, expected.norm)
    }

    /// Whether a stored vector needs a length, and this is none.
    pub fn has_no_length(self, norm: f32) -> bool {
        self == Self::Cosine && !(norm.is_normal() && norm > 0.0)
    }

    /// The vector that was stored, or `None` for bytes that no vector can have given.
    pub fn restore(self, stored: &Stored) -> Option<Vector> {
        let squares = dot(&stored.values, &stored.values);
        match self {
            Self::Cosine if squares == 0.0 && stored.norm == 0.0 => Some(stored.values.as_slice().into()),
            Self::Cosine if (squares - 1.0).abs() < 1e-4 => {
                // A lost norm costs nothing: cosine search looks at the direction alone.
                let norm = if self.has_no_length(stored.norm) { 1.0 } else { stored.norm };
                Some(stored.values.iter().map(|value| value * norm).collect())
            }
            Self::Cosine => None,
            Self::L2 | Self::Ip => squares.is_finite().then(|| stored.values.as_slice().into()),
        }
    }
}
