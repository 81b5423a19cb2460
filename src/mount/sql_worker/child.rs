//! The SQL worker's side: what it can be asked to do, and the doing.

use std::ffi::OsString;
use std::fs::{self, File};
use std::io::{self, BufReader, BufWriter, Read, Seek, SeekFrom};
use std::ops::Range;
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::Duration;

use nix::fcntl::{PosixFadviseAdvice, posix_fadvise};
use serde::{Deserialize, Serialize};

use super::{Frame, HEARTBEAT, receive, send};
use crate::os::{disk, locks};
use crate::sqlite::{Database, Direct, Error, Mode, Row, Statement};

const ROWS_PER_FRAME: usize = 1024;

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
    /// Answers with a row if some process is in a write transaction on this database.
    FindWriter(OsString),
    /// Has the kernel hand over what was written to these scratch files, and then forget it.
    Drain(Vec<OsString>),
    /// Brings a part of a file into the kernel's cache.
    Preload(OsString, Range<u64>),
}

impl Request {
    fn run(&self) -> Result<Vec<Vec<Row>>, Error> {
        let outcome = match self {
            Self::Sql { path, inode, timeout, mode, batch } => {
                return match fs::metadata(path) {
                    Ok(meta) if meta.ino() == *inode || meta.ino() >= super::INVENTED_INODES => {
                        Direct::new(path.into(), *timeout).run(*mode, batch)
                    }
                    _ => Err(Error::Failed("it was moved or replaced while in use".into())),
                };
            }
            Self::FindWriter(path) => match locks::is_being_written(path.as_ref()) {
                Ok(found) => return Ok(vec![Vec::from_iter(found.then(Row::new))]),
                Err(error) => Err(error),
            },
            Self::Drain(paths) => paths.iter().try_for_each(|path| drain(path.as_ref())),
            Self::Preload(path, part) => preload(path.as_ref(), part),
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

/// Runs the errands that come over the socket on standard input, until the daemon closes it.
pub fn serve() -> io::Result<()> {
    crate::os::processes::take_own_name();
    let stream = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let (mut input, mut output) = (BufReader::new(&stream), BufWriter::new(&stream));
    while let Ok(request) = receive::<Request>(&mut input) {
        let end = match with_heartbeat(&stream, || request.run()) {
            Ok(answers) => {
                for (statement, rows) in answers.into_iter().enumerate() {
                    let mut rows = rows.into_iter().peekable();
                    while rows.peek().is_some() {
                        send(&mut output, &Frame::Rows(statement, rows.by_ref().take(ROWS_PER_FRAME).collect()))?;
                    }
                }
                Ok(())
            }
            Err(error) => Err(error),
        };
        send(&mut output, &Frame::End(end))?;
    }
    Ok(())
}

fn with_heartbeat<T>(mut stream: &UnixStream, work: impl FnOnce() -> T) -> T {
    std::thread::scope(|scope| {
        let (_working, finished) = channel::<()>();
        scope.spawn(move || {
            let mut seen = bytes_read();
            while finished.recv_timeout(HEARTBEAT) == Err(RecvTimeoutError::Timeout) {
                let now = bytes_read();
                // Reading the counter is itself a read of a few bytes; a page is progress.
                if now.is_none_or(|now| now >= seen.unwrap_or(0) + 4096) && send(&mut stream, &Frame::Working).is_err()
                {
                    return;
                }
                seen = now;
            }
        });
        work()
    })
}

fn bytes_read() -> Option<u64> {
    fs::read_to_string("/proc/self/io").ok()?.lines().find_map(|line| line.strip_prefix("rchar: ")?.parse().ok())
}
