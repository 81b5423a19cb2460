//! Handles whose writes to an index are not staged, and so reach the real files.

use std::fs::File;
use std::sync::{Arc, Weak};

use crate::chroma::SegmentId;
use crate::chroma::names::Part;

#[derive(Default)]
pub struct ForeignWriters {
    open: Vec<(SegmentId, Weak<File>)>,
    /// The graph files that they have written to since the segment's pickle was last written.
    written: Vec<(SegmentId, Part, Weak<File>)>,
}

impl ForeignWriters {
    pub fn open(&mut self, segment: SegmentId, file: &Arc<File>) {
        self.open.retain(|(_, other)| other.strong_count() > 0);
        self.open.push((segment, Arc::downgrade(file)));
    }

    pub fn write(&mut self, segment: SegmentId, part: Part, file: &Arc<File>) {
        let file = Arc::downgrade(file);
        self.written.retain(|(.., other)| other.strong_count() > 0 && !other.ptr_eq(&file));
        self.written.extend((part != Part::Pickle).then_some((segment, part, file)));
    }

    /// The pickle comes next. Returns the graph files that were written to before it, and are still open.
    pub fn finish(&mut self, segment: SegmentId) -> Vec<(Part, Arc<File>)> {
        let written = self.written.extract_if(.., |(written, ..)| *written == segment);
        written.filter_map(|(_, part, file)| Some((part, file.upgrade()?))).collect()
    }

    pub fn is_open(&self, segment: SegmentId) -> bool {
        self.open.iter().any(|(open, file)| *open == segment && file.strong_count() > 0)
    }

    /// Whether a handle that stays open, as Chroma's do, has written to a graph file and no pickle has followed.
    pub fn is_persisting(&self, segment: SegmentId) -> bool {
        self.written.iter().any(|(written, _, file)| *written == segment && file.strong_count() > 0)
    }
}
