//! Which stretches of a file to send, so that its parts stay few however often it grows.
//!
//! All parts but the last few are large. The small ones are joined by sending their bytes again from the ledger, so
//! nothing is ever downloaded.

use super::manifest::{LedgerFile, PART_LEN, Part};

/// A part of this length is never sent again, so a small change costs little more than this.
const LARGE: u64 = PART_LEN / 4;
/// A file has at most this many parts that are smaller.
const MOST_SMALL: usize = 32;

#[derive(Debug)]
pub enum Step {
    Keep(Part),
    Send { start: u64, len: u64, needed_after: Option<u64> },
}

/// The parts of `file` once it has grown to `len`. It had all that was recorded until `sent_at`, if that is known.
pub fn plan(file: &LedgerFile, len: u64, sent_at: Option<u64>, is_lost: impl Fn(&Part) -> bool) -> Vec<Step> {
    let placed: Vec<_> = file.placed().collect();
    let (kept, joined) = placed.split_at(placed.len() - to_join(&file.parts, len - file.len()));
    let keep = |&(start, part): &(u64, &Part)| match is_lost(part) {
        true => Step::Send { start, len: part.len, needed_after: part.needed_after },
        false => Step::Keep(part.clone()),
    };
    let send = |start: u64| {
        let old = joined.iter().find(|(at, part)| start < at + part.len);
        let needed_after = old.map_or(sent_at, |(_, part)| part.needed_after);
        Step::Send { start, len: PART_LEN.min(len - start), needed_after }
    };
    let start = joined.first().map_or(file.len(), |(start, _)| *start);
    kept.iter().map(keep).chain((start..len).step_by(PART_LEN as usize).map(send)).collect()
}

/// How many of the last parts are sent again with `added` bytes.
fn to_join(parts: &[Part], added: u64) -> usize {
    let small: Vec<_> = parts.iter().rev().map(|part| part.len).take_while(|len| *len < LARGE).collect();
    if added + small.iter().sum::<u64>() >= LARGE {
        return small.len();
    }
    if added == 0 || small.len() < MOST_SMALL {
        return 0;
    }
    // A part is joined only to as much again, so no byte is sent more than a few times.
    let is_larger = |n: &usize| small[*n] > added + small[..*n].iter().sum::<u64>();
    (MOST_SMALL / 2..small.len()).find(is_larger).unwrap_or(small.len())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// Grows a file by each of these in turn, at the times 1, 2 and so on. Returns the bytes that were sent.
    fn grow(appends: &[u64]) -> u64 {
        let (mut file, mut lengths, mut sent) = (LedgerFile { name: String::new(), parts: Vec::new() }, vec![0], 0);
        for (time, added) in appends.iter().enumerate() {
            let (len, mut at) = (file.len() + added, 0);
            let part = |step| match step {
                Step::Keep(part) => {
                    at += part.len;
                    part
                }
                Step::Send { start, len, needed_after } => {
                    assert!(start == at && (1..=PART_LEN).contains(&len));
                    assert!(needed_after.is_none_or(|time| lengths[time as usize] <= start));
                    (at, sent) = (at + len, sent + len);
                    Part { len, hash: String::new(), number: 0, inline: false, needed_after }
                }
            };
            file.parts = plan(&file, len, Some(time as u64), |_| false).into_iter().map(part).collect();
            lengths.push(len);
            assert_eq!(file.len(), len);
            assert!(file.parts.len() as u64 <= len / LARGE + MOST_SMALL as u64);
        }
        sent
    }

    proptest! {
        #![proptest_config(crate::seeded())]
        #[test]
        fn parts_cover_the_file_and_stay_few(
            appends in prop::collection::vec(prop_oneof![200 => 0..40_000u64, 5 => 0..PART_LEN, 1 => 0..5 * PART_LEN], 0..300)
        ) {
            grow(&appends);
        }
    }

    #[test]
    fn a_small_change_does_not_send_the_end_of_the_first_copy_again() {
        assert_eq!(grow(&[2 * PART_LEN - 1, 20_000]), 2 * PART_LEN - 1 + 20_000);
    }

    #[test]
    fn years_of_single_drawers_are_sent_at_most_five_times() {
        let appends = [2000; 50_000];
        assert!(grow(&appends) <= 5 * appends.iter().sum::<u64>());
    }
}
