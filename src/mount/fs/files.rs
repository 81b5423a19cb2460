//! Open files: reading, writing and syncing them.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::time::Duration;

use fuser::{FileHandle, INodeNo};
use parking_lot::Mutex;

use super::{Passthrough, errno};
use crate::chroma::names::DATABASE;
use crate::guard::{IndexFile, OpenHandle, PalaceGuard};
use crate::os::disk::path_of;
use crate::os::file::Stat;
use crate::os::processes::Pid;

/// After a failed commit Chroma 1.x takes its transaction for open, and can acknowledge later writes with no commit for as
/// long as it can read. So the kernel must ask this often before it serves the database from its cache, and fails the
/// read if the daemon has died.
pub const DATABASE_LIFETIME: Duration = Duration::from_millis(1);

pub enum Handle {
    File {
        file: File,
        /// Set if a sync of this file is a client's commit.
        commits: Option<Commits>,
        /// It may be one of MemPalace's other files.
        is_other: bool,
        /// It is a write-ahead log that is opened as SQLite does.
        is_log: bool,
        _open_handle: Option<OpenHandle>,
    },
    Index(IndexFile),
    /// A scratch file that the SQL worker is draining.
    Drain,
    Directory(File, Mutex<Vec<DirEntry>>),
}

pub struct DirEntry {
    pub id: INodeNo,
    pub kind: fuser::FileType,
    pub name: std::ffi::OsString,
}

pub struct Commits {
    pub palace: Arc<PalaceGuard>,
    pub process: Pid,
    /// The file is the write-ahead log.
    pub is_log: bool,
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
        self.mount.attachment.require_readable(id)?;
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
            (Handle::Index(index), Some(file)) => {
                index.will_write();
                file.write_all_at(bytes, offset)?;
                self.nodes.restamp(id, &file.stat()?);
            }
            (_, file) => {
                if let Handle::File { commits: Some(Commits { palace, is_log: true, .. }), .. } = handle
                    && if palace.swallows_errors() { is_commit_frame(bytes) } else { palace.has_sessions() }
                {
                    // A write to the log stays there although its commit has failed, so Chroma's must fail too.
                    self.require_attached(id, palace, true)?;
                }
                let file = file.ok_or_else(|| errno(libc::EBADF))?;
                self.nodes.change(id, file, || file.write_all_at(bytes, offset))?;
                if let Handle::File { file, is_log: true, .. } = handle {
                    self.log_times.note_write(file);
                }
                match handle {
                    Handle::File { commits: Some(Commits { palace, .. }), .. } => palace.written(),
                    Handle::File { is_other: true, .. } => self.mount.guard.note_other_file(false),
                    _ => {}
                }
            }
        }
        Ok(false)
    }

    /// Fails a commit to this file once the mount is detached, and all later reads: see [`DATABASE_LIFETIME`].
    /// Outside WAL mode the journal that stays behind does that. Chroma 0.6 must be able to read on.
    fn require_attached(&self, id: INodeNo, palace: &PalaceGuard, is_log: bool) -> io::Result<()> {
        let attachment = &self.mount.attachment;
        let outcome = attachment.require(palace);
        if outcome.is_err() && is_log && !palace.swallows_errors() {
            let database = self.nodes.link_of(id).and_then(|(dir, _)| self.nodes.id_at(&(dir, DATABASE.into())));
            attachment.cut_off.insert(id);
            if database.is_some_and(|database| attachment.cut_off.insert(database)) {
                // The kernel counts that lifetime in ticks of up to 10 ms.
                std::thread::sleep(30 * DATABASE_LIFETIME);
            }
        }
        outcome
    }

    pub(super) fn release(&self, id: INodeNo, handle: FileHandle) {
        let handle = self.handles.remove(&handle);
        if let Some(Handle::File { .. }) = handle.as_ref().map(|(_, handle)| &**handle) {
            self.nodes.leave(id);
        }
    }

    /// Returns the palace, if that has made a commit final.
    pub(super) fn sync(
        &self,
        id: INodeNo,
        handle: FileHandle,
        data_only: bool,
    ) -> io::Result<Option<Arc<PalaceGuard>>> {
        let handle = self.handle(handle)?;
        let sync = || handle.file().map_or(Ok(()), if data_only { File::sync_data } else { File::sync_all });
        self.mount.guard.root.note_change();
        let Handle::File { commits: Some(Commits { palace, process, is_log }), .. } = &*handle else {
            return sync().map(|()| None);
        };
        // A log is also synced in the middle of a transaction. No commit of Chroma 0.6 gets this far when detached.
        if !(*is_log && palace.swallows_errors()) {
            self.require_attached(id, palace, *is_log)?;
        }
        palace.committed(*process);
        // The guard reads the commit while the disk takes it.
        handle.file().into_iter().for_each(start_writing);
        palace.see_commit(*process, *is_log);
        sync().map(|()| is_log.then(|| palace.clone()))
    }
}

/// Whether a write to a log is the header of a transaction's last frame, which alone gives the database's size.
fn is_commit_frame(bytes: &[u8]) -> bool {
    bytes.len() == 24 && bytes[4..8] != [0; 4]
}

/// Sends a file's dirty pages to the disk, and does not wait. The sync that follows reports any error.
#[expect(unsafe_code, reason = "nix lacks this call")]
fn start_writing(file: &File) {
    // SAFETY: it takes an open descriptor and integers.
    unsafe { libc::sync_file_range(file.as_raw_fd(), 0, 0, libc::SYNC_FILE_RANGE_WRITE) };
}
