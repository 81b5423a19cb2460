//! The readings of the clock, by which a ledger tells how old its records really are.
//!
//! A clock can be wrong by years, ahead or behind, after a flat battery or a slip of the hand. So a record has expired
//! only if its date is before every reading of the last grace period, and that period is added up from small steps.

use super::Home;

const FILE: &str = "clock.json";
pub const DAY: u64 = 24 * 3600;
/// A longer step may be a jump, and counts as one day.
pub const LONGEST_STEP: u64 = 8 * DAY;
/// A shorter grace period goes by the clock alone.
pub const LONG_GRACE: u64 = 4 * DAY;
const MOST_READINGS: usize = 4096;

/// Oldest first, in seconds since 1970: at most one a day, and one for each time that the clock went back.
pub struct Clock(Vec<u64>);

impl Clock {
    /// Takes in another reading. Whoever dates a record must have done so.
    pub fn consult(home: &Home, now: u64) -> Self {
        let mut readings: Vec<u64> = home.recall(FILE).unwrap_or_default();
        if readings.last().is_none_or(|last| !(*last..last.saturating_add(DAY)).contains(&now)) {
            readings.push(now);
            readings.drain(..readings.len().saturating_sub(MOST_READINGS));
            home.remember(FILE, &readings).unwrap_or_else(|error| tracing::debug!("cannot note the time: {error}"));
        }
        Self(readings)
    }

    /// What is dated before this was recorded at least `age` seconds ago.
    pub fn before(&self, age: u64) -> u64 {
        let (mut lowest, mut passed) = (u64::MAX, 0);
        for &[earlier, later] in self.0.array_windows().rev() {
            let step = later.saturating_sub(earlier);
            (lowest, passed) = (lowest.min(earlier).min(later), passed + if step > LONGEST_STEP { DAY } else { step });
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
        Clock(days.iter().map(|day| day * DAY).collect()).before(10 * DAY) / DAY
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
