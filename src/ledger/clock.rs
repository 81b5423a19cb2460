//! What a ledger takes the time to be. A clock can be wrong by years, after a flat battery or a slip of the hand, and
//! then neither a jump ahead nor a change that is dated long ago may make history expire.
//!
//! So a reading is believed only once the clock has gone on from it for a day.

use serde::{Deserialize, Serialize};

use super::Home;

const FILE: &str = "clock.json";
pub const PROBATION: u64 = 24 * 3600;

/// Two readings, in seconds since 1970.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Clock {
    /// This time has come. No new change is dated before it.
    pub believed: u64,
    pending: u64,
}

impl Clock {
    /// Takes in another reading.
    pub fn consult(home: &Home, now: u64) -> Self {
        let before = home.recall::<Self>(FILE).unwrap_or_default();
        let after = before.at(now);
        if after != before {
            home.remember(FILE, &after).unwrap_or_else(|error| tracing::debug!("cannot note the time: {error}"));
        }
        after
    }

    fn at(self, now: u64) -> Self {
        if now < self.next_review() {
            return Self { pending: self.pending.min(now), ..self };
        }
        // A clock that was behind, and is no longer, has been put right.
        let believed = if now < self.believed { self.pending } else { self.pending.max(self.believed) };
        Self { believed, pending: now }
    }

    /// When a later time may come to be believed.
    pub fn next_review(self) -> u64 {
        self.pending.saturating_add(PROBATION)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const DAY: u64 = PROBATION;

    fn believed(days: &[u64]) -> u64 {
        days.iter().fold(Clock::default(), |clock, day| clock.at(day * DAY)).believed / DAY
    }

    #[test]
    fn a_jump_is_believed_only_when_it_lasts() {
        assert_eq!(believed(&[500, 501, 502]), 501);
        assert_eq!(believed(&[500, 501, 900, 900, 501, 502]), 501);
        assert_eq!(believed(&[500, 501, 1, 1, 501, 1]), 500);
        assert_eq!(believed(&[500, 501, 900, 901]), 900);
        assert_eq!(believed(&[900, 901, 500, 501]), 500);
    }
}
