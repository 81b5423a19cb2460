//! Whether the kernel's cache of a file is still that of the file on disk.
//!
//! A process can change a covered file from an old working directory or through an earlier bind mount, and the kernel does
//! not learn of it. The file's size and time show such a change, unless it comes during a write through the mount.

use std::os::unix::fs::MetadataExt;

use crate::os::file::Meta;

type SizeAndTime = (u64, i64, i64);

pub struct Freshness {
    /// As the mount last left the file. `None` once it has been changed from outside.
    known: Option<SizeAndTime>,
    /// The changes through the mount that are under way.
    changes: u32,
    was_refused: bool,
}

fn size_and_time(meta: &Meta) -> SizeAndTime {
    (meta.len(), meta.mtime(), meta.mtime_nsec())
}

impl Freshness {
    pub fn new(meta: &Meta) -> Self {
        Self { known: Some(size_and_time(meta)), changes: 0, was_refused: false }
    }

    pub fn is_stale(&self, now: &Meta) -> bool {
        self.known.is_none_or(|known| self.changes == 0 && known != size_and_time(now))
    }

    /// Returns whether it is the first.
    pub fn note_refusal(&mut self) -> bool {
        !std::mem::replace(&mut self.was_refused, true)
    }

    /// The mount's change must not hide an earlier one from outside.
    pub fn begin_change(&mut self, before: Option<&Meta>) {
        if before.is_some_and(|meta| self.is_stale(meta)) {
            self.known = None;
        }
        self.changes += 1;
    }

    pub fn end_change(&mut self, after: Option<&Meta>) {
        self.changes = self.changes.saturating_sub(1);
        if let (Some(known), Some(meta)) = (&mut self.known, after) {
            *known = size_and_time(meta);
        }
    }
}
