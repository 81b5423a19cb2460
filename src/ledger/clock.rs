//! The readings of the clock, by which a ledger tells how old its records really are.
//!
//! A clock can be wrong by years, ahead or behind, after a flat battery or a slip of the hand. So a record has expired
//! only if its date is before every reading and every date of the last grace period, and that period is added up from small steps.

use serde::{Deserialize, Serialize};

use super::Home;

const FILE: &str = "clock.json";
pub const DAY: u64 = 24 * 3600;
/// A longer step may be a jump, and counts as one day.
pub const LONGEST_STEP: u64 = 8 * DAY;
/// A shorter grace period goes by the clock alone.
pub const LONG_GRACE: u64 = 4 * DAY;
const MOST_READINGS: usize = 4096;

/// In seconds since 1970.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct Reading {
    time: u64,
    /// The earliest date that a record has been given since. Chroma dates its rows, perhaps while no guard runs.
    earliest: u64,
}

/// Oldest first: at most one a day, and one for each time that the clock went back.
pub struct Clock(Vec<Reading>);

impl Clock {
    /// Takes in another reading. Whoever writes records must do so, with the `earliest` of their dates.
    pub fn consult(home: &Home, now: u64, earliest: u64) -> Self {
        let mut readings: Vec<Reading> = home.recall(FILE).unwrap_or_default();
        match readings.last_mut().filter(|last| (last.time..last.time.saturating_add(DAY)).contains(&now)) {
            Some(last) if last.earliest <= earliest => return Self(readings),
            Some(last) => last.earliest = earliest,
            None => readings.push(Reading { time: now, earliest: earliest.min(now) }),
        }
        readings.drain(..readings.len().saturating_sub(MOST_READINGS));
        home.remember(FILE, &readings).unwrap_or_else(|error| tracing::debug!("cannot note the time: {error}"));
        Self(readings)
    }

    /// What is dated before this was recorded at least `age` seconds ago.
    pub fn before(&self, age: u64) -> u64 {
        let (mut lowest, mut passed) = (u64::MAX, 0);
        for &[earlier, later] in self.0.array_windows().rev() {
            let step = later.time.saturating_sub(earlier.time);
            lowest = lowest.min(earlier.earliest).min(later.earliest);
            passed += if step > LONGEST_STEP { DAY } else { step };
            if passed >= age {
                return lowest;
            }
        }
        0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ten_days_before(days: &[u64]) -> u64 {
        Clock(days.iter().map(|day| Reading { time: day * DAY, earliest: day * DAY }).collect()).before(10 * DAY) / DAY
    }

    #[test]
    fn no_jump_makes_a_record_older() {
        assert_eq!(ten_days_before(&[500, 505, 510, 515]), 505);
        assert_eq!(ten_days_before(&[500, 505]), 0);
        assert_eq!(ten_days_before(&[500, 505, 510, 900, 1300]), 500);
        assert_eq!(ten_days_before(&[500, 505, 510, 900, 901, 511]), 500);
        assert_eq!(ten_days_before(&[500, 505, 510, 1, 3, 513, 518]), 1);
        assert_eq!(ten_days_before(&[500, 505, 510, 1, 3, 513, 518, 523]), 513);
    }
}
