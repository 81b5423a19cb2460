//! What a name in a palace stands for.

use std::ffi::OsStr;
use std::fs::FileType;
use std::path::{Path, PathBuf};

use jiff::Timestamp;
use jiff::civil::DateTime;
use jiff::tz::TimeZone;

use super::SegmentId;

pub use crate::store::DATABASE;
pub const KNOWLEDGE_GRAPH: &str = "knowledge_graph.sqlite3";
const QUARANTINE_MARKS: [&str; 2] = [".drift-", ".corrupt-"];
const STAMP: &str = "%Y%m%d-%H%M%S";

/// MemPalace's collection of drawers, and that of the closets which point to them.
pub const DRAWERS: &str = "mempalace_drawers";
pub const CLOSETS: &str = "mempalace_closets";

/// Whether a collection is one that MemPalace's repair makes and drops as it works.
pub fn is_temporary(collection: &str) -> bool {
    collection.ends_with("__repair_tmp")
}

/// So many of what a collection holds, in words.
pub fn counted(count: usize, collection: &str) -> String {
    let plural = if count == 1 { "" } else { "s" };
    match collection {
        DRAWERS => format!("{count} drawer{plural}"),
        CLOSETS => format!("{count} closet{plural}"),
        other => format!("{count} drawer{plural} of {other}"),
    }
}

pub fn is_palace(dir: &Path) -> bool {
    dir.join(DATABASE).is_file()
}

/// The MemPalace backend other than Chroma that has its files in `dir`, if one has.
pub fn other_backend(dir: &Path) -> Option<&'static str> {
    let markers = [
        ("sqlite_exact", "sqlite_exact.sqlite3"),
        ("milvus", "milvus.db"),
        ("milvus", "milvus_backend.json"),
        ("pgvector", "pgvector_backend.json"),
        ("qdrant", "qdrant_backend.json"),
    ];
    markers.into_iter().find(|(_, file)| dir.join(file).exists()).map(|(backend, _)| backend)
}

/// Whether `dir` is a palace of any backend.
pub fn is_any_palace(dir: &Path) -> bool {
    is_palace(dir) || other_backend(dir).is_some()
}

/// Whether a file is named like a SQLite database.
pub fn is_database(name: &Path) -> bool {
    name.extension().is_some_and(|end| ["sqlite3", "sqlite", "db"].iter().any(|known| end == *known))
}

/// The SQLite databases directly in `dir`.
pub fn databases(dir: &Path) -> Vec<PathBuf> {
    entries(dir, FileType::is_file).filter(|path| is_database(path)).collect()
}

/// Those of one type, as far as `dir` can be read.
fn entries(dir: &Path, is_wanted: fn(&FileType) -> bool) -> impl Iterator<Item = PathBuf> {
    let all = dir.read_dir().into_iter().flatten().flatten();
    all.filter(move |entry| entry.file_type().is_ok_and(|kind| is_wanted(&kind))).map(|entry| entry.path())
}

/// Whether a program that syncs folders made this name for the loser of two machines' changes to one file.
pub fn is_sync_conflict(name: &str) -> bool {
    let name = name.to_lowercase();
    [".sync-conflict-", "conflicted copy", "(conflict", "_conflict-"].iter().any(|mark| name.contains(mark))
}

/// Whether a relative path has one of the words by which MemPalace and people mark a copy.
pub fn looks_like_backup(path: &Path) -> bool {
    let path = path.to_string_lossy().to_lowercase();
    ["backup", ".bak", "pre-rebuild", "pre-migrate"].iter().any(|word| path.contains(word))
}

/// The palaces at or below `dir`, near enough to be found quickly. Symlinks and dot-directories are not entered.
pub fn find_palaces(dir: &Path) -> Vec<PathBuf> {
    find(dir, is_palace)
}

/// The same for palaces of any backend.
pub fn find_any_palaces(dir: &Path) -> Vec<PathBuf> {
    find(dir, is_any_palace)
}

fn find(dir: &Path, is_palace: fn(&Path) -> bool) -> Vec<PathBuf> {
    const DEPTH: usize = 3;
    const BREADTH: usize = 10_000;
    let (mut palaces, mut level) = (Vec::new(), vec![dir.to_owned()]);
    for _ in 0..=DEPTH {
        let (found, others): (Vec<_>, Vec<_>) = level.into_iter().partition(|dir| is_palace(dir));
        palaces.extend(found);
        let is_hidden = |dir: &PathBuf| dir.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"."));
        let dirs = others.iter().flat_map(|dir| entries(dir, FileType::is_dir));
        level = dirs.filter(|dir| !is_hidden(dir)).take(BREADTH).collect();
    }
    palaces.sort();
    palaces
}

/// One of the five files of an index.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Part {
    Header,
    Data,
    Length,
    Links,
    Pickle,
}

impl Part {
    pub const ALL: [Self; 5] = [Self::Header, Self::Data, Self::Length, Self::Links, Self::Pickle];

    pub fn name(self) -> &'static str {
        match self {
            Self::Header => "header.bin",
            Self::Data => "data_level0.bin",
            Self::Length => "length.bin",
            Self::Links => "link_lists.bin",
            Self::Pickle => "index_metadata.pickle",
        }
    }

    pub fn named(name: &OsStr) -> Option<Self> {
        Self::ALL.into_iter().find(|part| name == part.name())
    }
}

/// A directory in a palace, by its name alone.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Directory {
    /// A bare UUID: a live segment, or the orphan of a dropped collection.
    Segment(SegmentId),
    /// Made by a quarantine.
    Quarantined,
    /// Anything else, which someone parked here.
    Parked,
}

impl Directory {
    pub fn named(name: &OsStr) -> Self {
        let name = name.to_string_lossy();
        match SegmentId::parse(&name) {
            Some(segment) => Self::Segment(segment),
            None if QUARANTINE_MARKS.iter().any(|mark| name.contains(mark)) => Self::Quarantined,
            None => Self::Parked,
        }
    }
}

/// The segment that a directory is, or was set aside or copied from.
pub fn origin(name: &str) -> Option<SegmentId> {
    SegmentId::parse(name.get(..36)?)
}

/// Whether a directory is this segment, or one that it was, or was set aside or copied from either.
pub fn comes_from(name: &str, segment: SegmentId) -> bool {
    origin(name).is_some_and(|origin| origin.is_kin(segment))
}

/// The name that a quarantined directory had.
pub fn before_quarantine(name: &str) -> Option<&str> {
    QUARANTINE_MARKS.iter().filter_map(|mark| name.find(mark)).min().map(|at| &name[..at])
}

/// Whether nothing but quarantines made this name from a segment's. A quarantined backup, or a quarantined directory that
/// someone renamed, has other words in it.
pub fn is_quarantined_segment(name: &str) -> bool {
    let is_mark = |part: &str| QUARANTINE_MARKS.iter().any(|mark| part.starts_with(&mark[1..]));
    origin(name).is_some() && name[36..].strip_prefix('.').is_some_and(|marks| marks.split('.').all(is_mark))
}

/// A time in a name, as MemPalace writes it.
pub fn stamp(time: Timestamp) -> String {
    time.to_zoned_datetime(TimeZone::system()).strftime(STAMP).to_string()
}

/// `name`, or else the first of `name-2`, `name-3` and so on that is free.
pub fn first_free(name: String, is_free: impl Fn(&String) -> bool) -> String {
    let numbered = (2..u32::MAX).map(|n| format!("{name}-{n}"));
    std::iter::once(name.clone()).chain(numbered).find(is_free).unwrap_or_else(|| name.clone())
}

/// When a quarantined directory stopped being the live one: its first stamp, which is in local time.
pub fn quarantine_time(name: &str) -> Option<Timestamp> {
    let stamp = QUARANTINE_MARKS.iter().find_map(|mark| name.get(36..)?.strip_prefix(mark))?.get(..15)?;
    Some(DateTime::strptime(STAMP, stamp).ok()?.to_zoned_datetime(TimeZone::system()).ok()?.timestamp())
}

#[cfg(test)]
mod tests {
    use super::*;

    const ID: &str = "9519bdf7-948a-4546-a022-dca3b0998dfe";

    #[test]
    fn directories_are_told_apart_by_name() {
        let kind = |suffix: &str| Directory::named(format!("{ID}{suffix}").as_ref());
        assert_eq!(kind(""), Directory::Segment(SegmentId::parse(ID).unwrap()));
        assert_eq!(kind(".corrupt-20260101-000000.drift-20260102-000000"), Directory::Quarantined);
        assert_eq!(kind(".stale-watermark-20260901"), Directory::Parked);
        assert_eq!(Directory::named(ID.replace('-', "").as_ref()), Directory::Parked);
    }

    #[test]
    fn a_twice_quarantined_directory_dates_from_its_first_stamp() {
        let time = |suffix: &str| quarantine_time(&format!("{ID}{suffix}"));
        assert!(
            time(".corrupt-20260101-000000.drift-20260301-000000").unwrap() < time(".drift-20260201-000000").unwrap()
        );
        assert_eq!(time(".drift-TEST"), None);
    }
}
