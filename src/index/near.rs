//! A slot with its distance from another.

use crate::chroma::header::Slot;

/// Ordered by the distance, in one comparison of integers.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Near(i64);

impl Near {
    /// A distance that is not a number is the largest.
    pub fn new(distance: f32, slot: Slot) -> Self {
        let bits = distance.min(f32::INFINITY).to_bits().cast_signed();
        let rank = if bits < 0 { -(bits & i32::MAX) } else { bits };
        Self(i64::from(rank) << 32 | i64::from(slot))
    }

    pub fn slot(self) -> Slot {
        self.0 as Slot
    }

    pub fn is_nearer_than(self, other: Self) -> bool {
        self.0 >> 32 < other.0 >> 32
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_order_is_that_of_the_distances() {
        let distances = [f32::NEG_INFINITY, -2.0, -1e-9, 0.0, 1e-9, 0.5, f32::MAX, -f32::NAN];
        let all = Vec::from_iter(distances.into_iter().zip((0..8).rev()).map(|(far, slot)| Near::new(far, slot << 28)));
        assert!(all.is_sorted_by(|a, b| a < b && a.is_nearer_than(*b)) && all[0].slot() == 7 << 28);
        assert!(!Near::new(1.0, 0).is_nearer_than(Near::new(1.0, 1)));
    }
}
