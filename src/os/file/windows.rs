#![allow(unsafe_code)]

use std::ffi::{OsStr, OsString};
use std::fs::{File, Metadata, OpenOptions};
use std::io::{self, Read};
use std::os::windows::ffi::{OsStrExt, OsStringExt};
use std::os::windows::fs::{FileExt, OpenOptionsExt};
use std::os::windows::io::AsRawHandle;
use std::path::{Component, Path, PathBuf, Prefix};
use std::time::SystemTime;

use windows_sys::Win32::Foundation::ERROR_LOCK_VIOLATION;
use windows_sys::Win32::Storage::FileSystem::{
    BY_HANDLE_FILE_INFORMATION, FILE_BASIC_INFO, FILE_FLAG_BACKUP_SEMANTICS, FILE_FLAG_OPEN_REPARSE_POINT,
    FILE_INFO_BY_HANDLE_CLASS, FILE_READ_ATTRIBUTES, FILE_STANDARD_INFO, FileBasicInfo, FileStandardInfo,
    GetFileInformationByHandle, GetFileInformationByHandleEx, GetFinalPathNameByHandleW,
};

use super::FileId;
use crate::os::win32::{self, check};
use crate::os::{SQLITE_LOCKS, users};

/// Windows counts tenths of a microsecond since 1601.
const TICKS: i64 = 10_000_000;
const SECONDS_TO_1970: i64 = 11_644_473_600;
/// A path longer than this must be spelled `\\?\`. It leaves room for the endings that SQLite adds.
const LONGEST_PLAIN: usize = 240;

#[derive(Clone, Debug, derive_more::Deref)]
pub struct Meta {
    #[deref]
    plain: Metadata,
    id: FileId,
    links: u64,
    occupied: u64,
    written: i64,
    changed: i64,
}

/// # Safety
/// `T` is the structure of `class`.
unsafe fn information<T: Default>(file: &File, class: FILE_INFO_BY_HANDLE_CLASS) -> io::Result<T> {
    let mut found = T::default();
    // SAFETY: the handle is open, and the buffer has the size given.
    check(unsafe {
        GetFileInformationByHandleEx(file.as_raw_handle(), class, (&raw mut found).cast(), size_of::<T>() as u32)
    })
    .map(|()| found)
}

impl Meta {
    pub(super) fn of(file: &File) -> io::Result<Self> {
        let mut named = BY_HANDLE_FILE_INFORMATION::default();
        // SAFETY: the handle is open, and each call gets its own structure.
        let (times, sizes) = unsafe {
            check(GetFileInformationByHandle(file.as_raw_handle(), &mut named))?;
            let times: FILE_BASIC_INFO = information(file, FileBasicInfo)?;
            (times, information::<FILE_STANDARD_INFO>(file, FileStandardInfo)?)
        };
        let index = u64::from(named.nFileIndexHigh) << 32 | u64::from(named.nFileIndexLow);
        Ok(Self {
            plain: file.metadata()?,
            id: FileId(named.dwVolumeSerialNumber.into(), index),
            links: named.nNumberOfLinks.into(),
            occupied: sizes.AllocationSize.cast_unsigned(),
            written: times.LastWriteTime,
            changed: times.ChangeTime,
        })
    }

    /// By a handle, since a directory's entries lag behind files that are open. This one is in nobody's way.
    pub(super) fn at(path: &Path, follows: bool) -> io::Result<Self> {
        let flags = FILE_FLAG_BACKUP_SEMANTICS | if follows { 0 } else { FILE_FLAG_OPEN_REPARSE_POINT };
        Self::of(&File::options().access_mode(FILE_READ_ATTRIBUTES).custom_flags(flags).open(path)?)
    }

    pub fn id(&self) -> FileId {
        self.id
    }

    pub fn device(&self) -> u64 {
        self.id.0
    }

    pub fn inode(&self) -> u64 {
        self.id.1
    }

    pub fn links(&self) -> u64 {
        self.links
    }

    /// What a file from here gets on another system.
    pub fn permission_bits(&self) -> u32 {
        if self.is_dir() { 0o700 } else { 0o600 }
    }

    pub fn occupied(&self) -> u64 {
        self.occupied
    }

    pub fn modified_at(&self) -> (i64, i64) {
        (self.written / TICKS - SECONDS_TO_1970, self.written % TICKS * 100)
    }

    /// FAT has only the second of these.
    pub fn changed(&self) -> (i64, i64) {
        (self.changed, self.written)
    }

    /// A new file can inherit that time from the last one of its name. NTFS has a generation in each inode instead.
    pub(super) fn born(&self) -> Option<SystemTime> {
        None
    }
}

/// Reads and writes at an offset. Unlike those of Unix they move the file's cursor.
pub trait FileAt {
    fn read_at(&self, bytes: &mut [u8], at: u64) -> io::Result<usize>;
    fn read_exact_at(&self, bytes: &mut [u8], at: u64) -> io::Result<()>;
    fn write_all_at(&self, bytes: &[u8], at: u64) -> io::Result<()>;
}

impl FileAt for File {
    /// Windows refuses to read bytes that are locked. Those that SQLite locks hold nothing, and are given as zeros.
    fn read_at(&self, bytes: &mut [u8], at: u64) -> io::Result<usize> {
        let error = match self.seek_read(bytes, at) {
            Err(error) if error.raw_os_error() == Some(ERROR_LOCK_VIOLATION.cast_signed()) => error,
            outcome => return outcome,
        };
        let (end, len) = (at + bytes.len() as u64, self.metadata()?.len());
        if at < SQLITE_LOCKS.start && end > SQLITE_LOCKS.start {
            self.seek_read(&mut bytes[..(SQLITE_LOCKS.start - at) as usize], at)
        } else if SQLITE_LOCKS.contains(&at) {
            let count = end.min(len).min(SQLITE_LOCKS.end).saturating_sub(at) as usize;
            bytes[..count].fill(0);
            Ok(count)
        } else {
            Err(error)
        }
    }

    fn read_exact_at(&self, bytes: &mut [u8], at: u64) -> io::Result<()> {
        Reader { file: self, at }.read_exact(bytes)
    }

    fn write_all_at(&self, mut bytes: &[u8], mut at: u64) -> io::Result<()> {
        while !bytes.is_empty() {
            let written = Some(self.seek_write(bytes, at)?).filter(|count| *count > 0);
            let written = written.ok_or(io::ErrorKind::WriteZero)?;
            (bytes, at) = (&bytes[written..], at + written as u64);
        }
        Ok(())
    }
}

struct Reader<'a> {
    file: &'a File,
    at: u64,
}

impl Read for Reader<'_> {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        self.file.read_at(bytes, self.at).inspect(|count| self.at += *count as u64)
    }
}

pub fn whole(file: &File) -> io::Result<impl Read> {
    Ok(Reader { file, at: 0 })
}

/// Options that follow no symlink, and can open a directory.
pub fn options() -> OpenOptions {
    let mut options = OpenOptions::new();
    options.read(true).custom_flags(FILE_FLAG_OPEN_REPARSE_POINT | FILE_FLAG_BACKUP_SEMANTICS);
    options
}

/// The path that an open file has now. It is empty if Windows does not say.
pub fn path_of(file: &File) -> PathBuf {
    let mut path = vec![0; win32::LONGEST_PATH];
    // SAFETY: the handle is open, and the buffer has the length given.
    unsafe { GetFinalPathNameByHandleW(file.as_raw_handle(), path.as_mut_ptr(), path.len() as u32, 0) };
    win32::text(&path).into()
}

pub fn portable(path: &Path) -> PathBuf {
    let units = path.as_os_str().encode_wide().map(|unit| if unit == u16::from(b'\\') { b'/'.into() } else { unit });
    OsString::from_wide(&Vec::from_iter(units)).into()
}

/// The path with another prefix, if `change` gives one.
fn with_prefix(path: &Path, change: impl FnOnce(Prefix<'_>) -> Option<String>) -> PathBuf {
    let mut parts = path.components();
    let Some(Component::Prefix(prefix)) = parts.next() else { return path.to_owned() };
    let join = |prefix: String| parts.fold(PathBuf::from(prefix), |path, part| path.join(part));
    change(prefix.kind()).map_or_else(|| path.to_owned(), join)
}

pub fn for_library(path: &Path) -> PathBuf {
    let long = std::path::absolute(path).ok().filter(|path| path.as_os_str().len() > LONGEST_PLAIN);
    let verbatim = |prefix: Prefix<'_>| match prefix {
        Prefix::Disk(letter) => Some(format!(r"\\?\{}:", char::from(letter))),
        Prefix::UNC(server, share) => Some(format!(r"\\?\UNC\{}\{}", server.display(), share.display())),
        _ => None,
    };
    long.map_or_else(|| path.to_owned(), |long| with_prefix(&long, verbatim))
}

/// As people write it, also if it is long, so that it starts with its parent's. The standard library copes with that.
pub fn canonical(path: &Path) -> io::Result<PathBuf> {
    Ok(with_prefix(&path.canonicalize()?, |prefix| match prefix {
        Prefix::VerbatimDisk(letter) => Some(format!("{}:", char::from(letter))),
        Prefix::VerbatimUNC(server, share) => Some(format!(r"\\{}\{}", server.display(), share.display())),
        _ => None,
    }))
}

/// Chroma's files have no holes here.
pub fn next_data(_: &File, from: u64) -> Option<u64> {
    Some(from)
}

pub fn symlink(target: &Path, path: &Path) -> io::Result<()> {
    let is_dir = path.parent().is_some_and(|dir| dir.join(target).is_dir());
    if is_dir {
        std::os::windows::fs::symlink_dir(target, path)
    } else {
        std::os::windows::fs::symlink_file(target, path)
    }
}

pub fn create_private_dir(path: &Path) -> io::Result<()> {
    if path.is_dir() {
        return Ok(());
    }
    std::fs::create_dir_all(path).and_then(|()| users::keep_private(&for_library(path)))
}

/// An ACL is too much to work out, so only a write tells.
pub fn is_writable(_: &Path) -> bool {
    true
}

/// Bytes that are no text give a name that no file can have.
pub fn name_from_bytes(bytes: &[u8]) -> &OsStr {
    str::from_utf8(bytes).unwrap_or("?").as_ref()
}
