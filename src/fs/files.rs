//! Open files: reading, writing and syncing them.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use fuser::{FileHandle, INodeNo};
use parking_lot::Mutex;

use super::entries::DirEntry;
use super::{Passthrough, errno};
use crate::guard::{IndexFile, Palace, Ticket};
use crate::system::disk::path_of;

pub enum Handle {
    File {
        file: File,
        /// The palace in which a sync of this file is a client's commit.
        commits_to: Option<Arc<Palace>>,
        /// It belongs to a knowledge graph, which snapshots hold too.
        is_graph: bool,
        _ticket: Option<Ticket>,
    },
    Index(IndexFile),
    /// A scratch file that the helper is draining.
    Drain,
    Directory(File, Mutex<Vec<DirEntry>>),
}

impl Handle {
    pub fn file(&self) -> Option<&File> {
        match self {
            Self::File { file, .. } | Self::Directory(file, _) => Some(file),
            Self::Index(index) => index.file().map(Arc::as_ref),
            Self::Drain => None,
        }
    }
}

impl Passthrough {
    /// Fills as much of `buffer` as the file has.
    pub(super) fn read(
        &self,
        thread: u32,
        id: INodeNo,
        handle: FileHandle,
        offset: u64,
        buffer: &mut [u8],
    ) -> io::Result<usize> {
        let handle = self.handle(handle)?;
        if let Handle::Index(index) = &*handle {
            if index.file().is_none() && self.nodes.is_scratch(id) {
                index.read_staged(offset, buffer);
                return Ok(buffer.len());
            }
            index.will_read(thread, offset)?;
        }
        let published;
        let file = match handle.file() {
            Some(file) => file,
            None => {
                published = File::open(path_of(&*self.nodes.locate(id)?))?;
                &published
            }
        };
        let mut filled = 0;
        while filled < buffer.len() {
            match file.read_at(&mut buffer[filled..], offset + filled as u64)? {
                0 => break,
                read => filled += read,
            }
        }
        Ok(filled)
    }

    /// True if the write may have completed a persist. `thread` is `None` for pages from the kernel's cache.
    pub(super) fn write(
        &self,
        thread: Option<u32>,
        id: INodeNo,
        handle: &Handle,
        offset: u64,
        bytes: &[u8],
    ) -> io::Result<bool> {
        match (handle, handle.file()) {
            (Handle::Index(staged), None) => {
                self.nodes.retire(id);
                return staged.stage(thread, offset, bytes);
            }
            (Handle::Index(_), Some(file)) => {
                file.write_all_at(bytes, offset)?;
                self.nodes.restamp(id, &file.metadata()?);
            }
            (_, file) => file.ok_or_else(|| errno(libc::EBADF))?.write_all_at(bytes, offset)?,
        }
        Ok(false)
    }

    pub(super) fn sync(&self, handle: FileHandle, data_only: bool) -> io::Result<()> {
        let handle = self.handle(handle)?;
        if let Handle::File { commits_to: Some(palace), .. } = &*handle {
            palace.committed();
        }
        if matches!(&*handle, Handle::File { is_graph: true, .. }) {
            self.guard.mount.stir.note();
        }
        handle.file().map_or(Ok(()), if data_only { File::sync_data } else { File::sync_all })
    }
}
