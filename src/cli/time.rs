//! Times as people type them.

use anyhow::Context;
use jiff::civil::{Date, DateTime, Time};
use jiff::tz::TimeZone;
use jiff::{Span, Timestamp};

/// The stretch of time that was named, in seconds since 1970: a day for a date, a minute for `14:00`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct When {
    pub start: u64,
    /// Its last second.
    pub end: u64,
}

pub fn parse(text: &str) -> anyhow::Result<When> {
    read(text.trim(), Timestamp::now(), &TimeZone::system())
        .context("it is no time; write it like 10m, '2h ago', yesterday, '2026-12-24 14:00' or 2026-12-24T14:00:00Z")
}

fn read(text: &str, now: Timestamp, zone: &TimeZone) -> Option<When> {
    let seconds = |time: Timestamp| time.as_second().max(0).cast_unsigned();
    let lasting = |start: Timestamp, len: u64| Some(When { start: seconds(start), end: seconds(start) + len - 1 });
    let (here, lower) = (now.to_zoned_datetime(zone.clone()), text.to_lowercase());
    let local = |time: DateTime| Some(time.to_zoned_datetime(zone.clone()).ok()?.timestamp());
    if let Ok(exact) = if lower == "now" { Ok(now) } else { text.parse() } {
        return lasting(exact, 1);
    }
    if let Ok(span) = lower.trim_end_matches("ago").trim().parse::<Span>() {
        return lasting(here.checked_sub(span.abs()).ok()?.timestamp(), 1);
    }
    let is_date = text.get(..10).is_some_and(|start| start.parse::<Date>().is_ok());
    let (date, clock) = match lower.split_once(' ').unwrap_or((&lower, "")) {
        _ if is_date => (text[..10].parse().ok()?, lower[10..].trim_start_matches('t')),
        ("today", clock) => (here.date(), clock),
        ("yesterday", clock) => (here.date().yesterday().ok()?, clock),
        _ if lower.is_empty() => return None,
        _ => (here.date(), &*lower),
    };
    let clock = clock.trim().trim_start_matches("at").trim();
    if clock.is_empty() {
        let (start, next) = (local(date.into())?, local(date.tomorrow().ok()?.into())?);
        return lasting(start, (seconds(next) - seconds(start)).max(1));
    }
    let (time, len) = [("%H:%M", 60), ("%H:%M:%S%.f", 1)]
        .into_iter()
        .find_map(|(form, len)| Some((Time::strptime(form, clock).ok()?, len)))?;
    lasting(local(date.to_datetime(time))?, len)
}

pub fn timestamp(seconds: u64) -> Timestamp {
    Timestamp::from_second(seconds.cast_signed()).unwrap_or(Timestamp::MAX)
}

/// In local time, and in a form that [`parse`] reads.
pub fn show(seconds: u64) -> String {
    super::output::local_time(timestamp(seconds))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_are_read_as_people_type_them() {
        let zone = TimeZone::fixed(jiff::tz::offset(2));
        let read = |text| read(text, "2026-12-25T10:00:00Z".parse().unwrap(), &zone);
        for (text, start, len) in [
            ("now", "25T10:00:00", 1),
            ("10m", "25T09:50:00", 1),
            ("2h ago", "25T08:00:00", 1),
            ("3 Days ago", "22T10:00:00", 1),
            ("1h 30m", "25T08:30:00", 1),
            ("yesterday", "23T22:00:00", 86400),
            ("yesterday at 9:05", "24T07:05:00", 60),
            ("11:30", "25T09:30:00", 60),
            ("2026-12-24", "23T22:00:00", 86400),
            ("2026-12-24 14:00", "24T12:00:00", 60),
            ("2026-12-24T14:00:07", "24T12:00:07", 1),
            ("2026-12-24T14:00:07.9+00:00", "24T14:00:07", 1),
        ] {
            let start = format!("2026-12-{start}Z").parse::<Timestamp>().unwrap().as_second().cast_unsigned();
            assert_eq!(read(text), Some(When { start, end: start + len - 1 }), "{text}");
        }
        for text in ["", "soon", "10", "2026-13-01", "yesterday 25:00", "ago", "2026-12-24 é"] {
            assert_eq!(read(text), None, "{text}");
        }
    }
}
