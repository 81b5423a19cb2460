//! The SQL worker's side: what it can be asked to do, and the doing.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, BufReader, Read, Seek, SeekFrom};
use std::ops::Range;
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::Duration;

use nix::fcntl::{AT_FDCWD, PosixFadviseAdvice, posix_fadvise};
use nix::sys::stat::{UtimensatFlags, utimensat};
use nix::sys::time::TimeSpec;
use procfs_core::FromRead;
use serde::{Deserialize, Serialize};

use crate::daemon::wire::{receive, send};
use crate::os::{disk, locks};
use crate::sqlite::{Database, Direct, Error, Mode, Row, Statement, Value, raw};

/// The mount shows each file's real inode number unless that is taken, and then one from here on.
pub const INVENTED_INODES: u64 = 1 << 62;
pub const HEARTBEAT: Duration = Duration::from_secs(1);
/// Few enough that the daemon reads one frame while the next is being written.
const ROWS_PER_FRAME: usize = 32;

#[derive(Serialize, Deserialize)]
pub enum Frame<Rows = Vec<Row>> {
    /// Sent while the SQL worker is computing or reading, and not while it is blocked.
    Working,
    /// Some of those of the statement with this number.
    Rows(usize, Rows),
    End(Result<(), Error>),
}

#[derive(Serialize, Deserialize)]
pub enum Request {
    Sql {
        path: OsString,
        /// The file that the path must lead to.
        inode: u64,
        timeout: Duration,
        mode: Mode,
        batch: Vec<Statement>,
    },
    /// The arguments of [`raw::overwrite`].
    Overwrite([OsString; 3], Duration),
    /// Answers with the process that is in a write transaction on this database, if one is.
    FindWriter(OsString),
    /// Has the kernel hand over what was written to these scratch files, and then forget it.
    Drain(Vec<OsString>),
    /// Brings a part of a file into the kernel's cache.
    Preload(OsString, Range<u64>),
    /// Sets a file's times to the present.
    Touch(OsString),
}

impl Request {
    fn run(&self) -> Result<Vec<Vec<Row>>, Error> {
        let outcome = match self {
            Self::Sql { path, inode, timeout, mode, batch } => {
                return match fs::metadata(path) {
                    Ok(meta) if meta.ino() == *inode || meta.ino() >= INVENTED_INODES => {
                        Direct::new(path.into(), *timeout).run(*mode, batch)
                    }
                    _ => Err(Error::Failed("it was moved or replaced while in use".into())),
                };
            }
            Self::Overwrite([database, kept, new], timeout) => {
                return raw::overwrite(database.as_ref(), kept.as_ref(), new.as_ref(), *timeout).map(|()| Vec::new());
            }
            Self::FindWriter(path) => match locks::writer(path.as_ref()) {
                Ok(found) => return Ok(vec![Vec::from_iter(found.map(|pid| vec![Value::Integer(pid.into())]))]),
                Err(error) => Err(error),
            },
            Self::Drain(paths) => paths.iter().try_for_each(|path| drain(path.as_ref())),
            Self::Preload(path, part) => preload(path.as_ref(), part),
            Self::Touch(path) => {
                let now = &TimeSpec::UTIME_NOW;
                utimensat(AT_FDCWD, path.as_os_str(), now, now, UtimensatFlags::NoFollowSymlink).map_err(Into::into)
            }
        };
        outcome.map(|()| Vec::new()).map_err(|error| Error::Failed(error.to_string()))
    }
}

#[expect(clippy::disallowed_methods, reason = "the name is on no disk; removing it makes the kernel forget the file")]
fn drain(path: &Path) -> io::Result<()> {
    // Read-only, or the kernel might send the pages through this handle instead of the writer's.
    File::open(path)?.sync_data()?;
    nix::unistd::truncate(path, 0)?;
    fs::remove_file(path)
}

fn preload(path: &Path, part: &Range<u64>) -> io::Result<()> {
    let (mut file, mut sink) = (disk::options().open(path)?, File::options().write(true).open("/dev/null")?);
    // Doubles the read-ahead.
    posix_fadvise(&file, 0, 0, PosixFadviseAdvice::POSIX_FADV_SEQUENTIAL)?;
    file.seek(SeekFrom::Start(part.start))?;
    io::copy(&mut file.take(part.end - part.start), &mut sink).map(drop)
}

/// Runs the requests that come over the socket on standard input, until the daemon closes it.
pub fn serve() -> io::Result<()> {
    crate::os::processes::take_own_name();
    let stream = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let mut input = BufReader::new(&stream);
    while let Ok(request) = receive::<Request>(&mut input) {
        let answers = with_heartbeat(&stream, || request.run());
        for (statement, rows) in answers.iter().flatten().enumerate() {
            rows.chunks(ROWS_PER_FRAME).try_for_each(|rows| send(&stream, &Frame::Rows(statement, rows)))?;
        }
        send(&stream, &<Frame>::End(answers.map(drop)))?;
    }
    Ok(())
}

fn with_heartbeat<T>(stream: &UnixStream, work: impl FnOnce() -> T) -> T {
    std::thread::scope(|scope| {
        let (_working, finished) = channel::<()>();
        scope.spawn(move || {
            let mut seen = bytes_read();
            while finished.recv_timeout(HEARTBEAT) == Err(RecvTimeoutError::Timeout) {
                let now = bytes_read();
                // Reading the counter is itself a read of a few bytes; a page is progress.
                if now.is_none_or(|now| now >= seen.unwrap_or(0) + 4096) && send(stream, &<Frame>::Working).is_err() {
                    return;
                }
                seen = now;
            }
        });
        work()
    })
}

fn bytes_read() -> Option<u64> {
    procfs_core::process::Io::from_file("/proc/self/io").ok().map(|io| io.rchar)
}
