//! How results look: coloured and aligned in a terminal, plain in a pipe, and never with a palace's own control characters.

use std::fmt::Display;
use std::io::Write;
use std::time::{Duration, Instant};

use console::{StyledObject, style};
use indicatif::{ProgressBar, ProgressStyle};
use parking_lot::Mutex;
use serde::Serialize;

use crate::heal::Event;
use crate::heal::report::Status;

/// The version of every `--json` output. It changes only if a field is removed or changes its meaning.
const JSON_FORMAT: u32 = 1;

/// Writes a line of the result. A reader that has gone, such as `head`, is no error.
pub fn say(line: impl Display) {
    let _ = writeln!(std::io::stdout(), "{line}");
}

/// Writes a line that is not part of the result.
pub fn note(line: impl Display) {
    let _ = writeln!(std::io::stderr(), "{line}");
}

pub fn complain(error: &anyhow::Error) {
    // Only a list of processes, each on an indented line, may span lines.
    let lines: Vec<_> = format!("{error:#}").split("\n  ").map(clean).collect();
    note(format_args!("{} {}", style("palacefs:").for_stderr().red().bold(), lines.join("\n  ")));
}

/// Text from a palace, with everything escaped that could steer a terminal or forge a line.
pub fn clean(text: impl Display) -> String {
    let steers = |c: char| c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    text.to_string().chars().map(|c| if steers(c) { c.escape_default().to_string() } else { c.to_string() }).collect()
}

pub fn json(value: &impl Serialize) -> anyhow::Result<()> {
    #[derive(Serialize)]
    struct Versioned<T> {
        format: u32,
        #[serde(flatten)]
        value: T,
    }
    let mut out = std::io::BufWriter::new(std::io::stdout().lock());
    match serde_json::to_writer(&mut out, &Versioned { format: JSON_FORMAT, value }) {
        Err(error) if !error.is_io() => Err(error.into()),
        _ => writeln!(out).and_then(|()| out.flush()).or(Ok(())),
    }
}

/// The word that JSON has for a value of an enum.
pub fn word(value: impl Serialize) -> String {
    serde_json::to_value(value).ok().and_then(|value| value.as_str().map(str::to_owned)).unwrap_or_default()
}

pub fn size(bytes: u64) -> String {
    format!("{:.2}", bytesize::ByteSize(bytes))
}

pub fn local_time(time: jiff::Timestamp) -> String {
    time.to_zoned_datetime(jiff::tz::TimeZone::system()).strftime("%Y-%m-%d %H:%M:%S").to_string()
}

/// Asks on standard error, and reads the answer from standard input.
pub fn ask(question: &str) -> std::io::Result<String> {
    let (mut answer, _) = (String::new(), write!(std::io::stderr(), "{question}"));
    std::io::stdin().read_line(&mut answer).map(|_| answer.trim().to_lowercase())
}

pub fn confirm(question: &str) -> std::io::Result<bool> {
    Ok(["y", "yes"].contains(&&*ask(&format!("{question} [y/N] "))?))
}

pub fn status(status: Status) -> StyledObject<String> {
    let word = style(word(status)).bold();
    match status {
        Status::Healthy => word.green(),
        Status::Unknown | Status::Incomplete => word.yellow(),
        Status::Damaged => word.red(),
    }
}

/// Prints rows of tab-separated cells in columns, indented. A table with no rows prints nothing.
pub fn table(heading: &str, rows: impl IntoIterator<Item = String>) {
    let mut rows = rows.into_iter().peekable();
    if rows.peek().is_some() {
        let heading = heading.split('\t').map(|cell| style(cell).dim().to_string()).collect::<Vec<_>>().join("\t");
        let mut out = tabwriter::TabWriter::new(std::io::stdout()).ansi(true);
        let _ = std::iter::once(heading)
            .chain(rows)
            .try_for_each(|row| writeln!(out, "  {row}"))
            .and_then(|()| out.flush());
    }
}

/// A bar in a terminal, and elsewhere a line every few seconds.
pub struct Meter {
    what: &'static str,
    shown: Mutex<(Option<ProgressBar>, Option<Instant>)>,
}

impl Meter {
    pub fn new(what: &'static str) -> Self {
        Self { what, shown: Mutex::default() }
    }

    /// Shows a heal's progress and notices.
    pub fn follow(&self, event: Event) {
        match event {
            Event::Progress { done, total } => self.show(done, total),
            Event::Notice { action, reason, .. } => note(clean(format_args!("{action}: {reason}"))),
            Event::Plan { .. } => {}
        }
    }

    /// In thousands.
    pub fn show_bytes(&self, done: u64, total: u64) {
        self.show((done / 1000) as usize, (total / 1000) as usize);
    }

    pub fn show(&self, done: usize, total: usize) {
        let (bar, last_line) = &mut *self.shown.lock();
        if done >= total {
            bar.take().inspect(|bar| bar.finish_and_clear());
            *last_line = None;
        } else if console::Term::stderr().is_term() {
            let look = || {
                ProgressStyle::with_template("{msg} {wide_bar} {pos}/{len} {eta}")
                    .unwrap_or_else(|_| ProgressStyle::default_bar())
            };
            bar.get_or_insert_with(|| ProgressBar::new(total as u64).with_style(look()).with_message(self.what))
                .set_position(done as u64);
        } else if last_line.get_or_insert_with(Instant::now).elapsed() > Duration::from_secs(2) {
            note(format_args!("{}: {done} of {total}", self.what));
            *last_line = Some(Instant::now());
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn control_characters_are_escaped_and_letters_are_not() {
        assert_eq!(super::clean("é\x1b[2J\n\t\u{202e}☃"), r"é\u{1b}[2J\n\t\u{202e}☃");
    }
}
