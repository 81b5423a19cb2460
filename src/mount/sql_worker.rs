//! A child process that is an ordinary client of the mount, and does there what the guard needs done: above all its SQL.
//!
//! Going through the mount gives the guard the same locks and the same page cache as every other client, in both journal
//! modes. It must be another process: a daemon that is killed while it has a file open on its own mount waits in the
//! kernel for an answer from itself.

pub mod child;

use std::cell::Cell;
use std::ffi::OsString;
use std::io::{self, BufReader};
use std::ops::Range;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::{Child, Stdio};
use std::sync::Arc;
use std::time::{Duration, Instant};

use child::{Frame, HEARTBEAT, Request};
use nix::poll::{PollFd, PollFlags, poll};
use parking_lot::Mutex;

use super::attachment::Attachment;
use crate::chroma::SegmentId;
use crate::chroma::names::DATABASE;
use crate::daemon::wire::{receive, send};
use crate::guard::Worker;
use crate::mount::SQL_COMMAND;
use crate::os::processes::{Pid, own_command};
use crate::sqlite::{Database, Error, Exclusive, Mode, Row, Statement};

/// A second name for a segment's data file, for the SQL worker alone. The kernel drops a file's cache with its last name, and
/// each session takes the real one for its scratch file.
pub const CACHED_DATA: &str = ".palacefs-cached";
/// For syncing a whole database, in which the SQL worker shows no sign of life.
const OVERWRITE_TIME: Duration = Duration::from_secs(600);
const LOOK_EVERY_MS: u8 = 250;
const DETACHED: &str = "the mount has been detached";
static PROCESSES: Mutex<Vec<Pid>> = Mutex::new(Vec::new());
/// The palaces whose databases are being opened with `O_TRUNC`.
static TRUNCATIONS: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());

pub fn is_worker(process: Pid) -> bool {
    PROCESSES.lock().contains(&process)
}

/// The kernel keeps a file locked while it is being opened with `O_TRUNC`. An SQL worker that checkpoints then waits for
/// `gate`, which waits for the worker's turn to end. So during `gate` a worker that falls silent is soon given up.
pub fn during_truncation<T>(dir: &Path, gate: impl FnOnce() -> T) -> T {
    TRUNCATIONS.lock().push(dir.to_owned());
    let outcome = gate();
    let mut all = TRUNCATIONS.lock();
    all.iter().position(|one| one == dir).map(|at| all.swap_remove(at));
    outcome
}

/// A running SQL worker. Dropping it ends the process.
struct Process {
    child: Option<Child>,
    stream: BufReader<UnixStream>,
}

impl Process {
    fn start() -> io::Result<Self> {
        let (ours, theirs) = UnixStream::pair()?;
        let mut command = own_command();
        crate::os::service::apart(&mut command).arg(SQL_COMMAND).current_dir("/");
        let child = command.stdin(OwnedFd::from(theirs)).stdout(Stdio::null()).stderr(Stdio::null()).spawn()?;
        PROCESSES.lock().push(Pid(child.id()));
        Ok(Self { child: Some(child), stream: BufReader::with_capacity(1 << 18, ours) })
    }

    /// Gives up on SQL once the mount is detached. The worker may have opened the covered database, and would wait for
    /// the daemon's own lock on it.
    fn await_frame(&self, request: &Request, patience: Duration, owner: &SqlWorker) -> io::Result<()> {
        let (since, mut socket) = (Instant::now(), [PollFd::new(self.stream.get_ref().as_fd(), PollFlags::POLLIN)]);
        while self.stream.buffer().is_empty() && poll(&mut socket, LOOK_EVERY_MS) != Ok(1) {
            let is_sql = matches!(request, Request::Sql { .. });
            if is_sql && owner.attachment.is_detached() {
                return Err(io::Error::other(DETACHED));
            }
            let may_be_stuck = is_sql && TRUNCATIONS.lock().contains(&owner.dir);
            if since.elapsed() >= if may_be_stuck { 3 * HEARTBEAT } else { patience } {
                return Err(io::ErrorKind::TimedOut.into());
            }
        }
        Ok(())
    }

    fn ask(
        &mut self,
        request: &Request,
        timeout: Duration,
        owner: &SqlWorker,
    ) -> io::Result<Result<Vec<Vec<Row>>, Error>> {
        let patience = timeout + 3 * HEARTBEAT;
        self.stream.get_ref().set_read_timeout(Some(patience))?;
        send(self.stream.get_mut(), request)?;
        let mut answers = vec![Vec::new(); if let Request::Sql { batch, .. } = request { batch.len() } else { 1 }];
        loop {
            self.await_frame(request, patience, owner)?;
            match receive::<Frame>(&mut self.stream)? {
                Frame::Working => {}
                Frame::Rows(statement, rows) => answers[statement].extend(rows),
                Frame::End(outcome) => return Ok(outcome.map(|()| answers)),
            }
        }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let Some(mut child) = self.child.take() else { return };
        let _ = child.kill();
        // It may be waiting in the kernel for a request that this very thread is holding up.
        let pid = Pid(child.id());
        let forget = move || PROCESSES.lock().retain(|other| *other != pid);
        if std::thread::Builder::new().spawn(move || (child.wait(), forget())).is_err() {
            forget();
        }
    }
}

/// One palace's worker. Its process is started when first needed.
pub struct SqlWorker {
    process: Cell<Option<Process>>,
    /// A link to the palace's directory. It leads under the mount, and its text is the way through the mount.
    dir: PathBuf,
    attachment: Arc<Attachment>,
}

impl SqlWorker {
    pub fn new(dir: &Path, attachment: Arc<Attachment>) -> Self {
        Self { process: Cell::new(None), dir: dir.to_owned(), attachment }
    }

    /// Sets the times of a file to the present.
    pub fn touch(&self, path: &Path) -> Result<(), Error> {
        self.require_attached()?;
        self.ask(Duration::ZERO, |_| Ok(Request::Touch(path.into()))).map(drop)
    }

    /// After a lazy unmount the palace's path leads to the covered database, on which no client's lock shows.
    fn require_attached(&self) -> Result<(), Error> {
        if self.attachment.is_detached() { Err(Error::Failed(DETACHED.into())) } else { Ok(()) }
    }

    fn ask(&self, timeout: Duration, request: impl Fn(&Path) -> io::Result<Request>) -> Result<Vec<Vec<Row>>, Error> {
        let attempt = || {
            let request = request(&self.dir.read_link()?)?;
            let mut process = self.process.take().map_or_else(Process::start, Ok)?;
            let answer = process.ask(&request, timeout, self)?;
            self.process.set(Some(process));
            io::Result::Ok(answer)
        };
        // An SQL worker that was killed while idle shows only now, and the request never reached it.
        let answer =
            attempt().or_else(|error| if error.kind() == io::ErrorKind::BrokenPipe { attempt() } else { Err(error) });
        answer.unwrap_or_else(|error| match error.kind() {
            io::ErrorKind::WouldBlock | io::ErrorKind::TimedOut => Err(Error::Locked),
            _ => Err(Error::Failed(error.to_string())),
        })
    }
}

impl Worker for SqlWorker {
    fn writer(&self, timeout: Duration) -> Result<Option<Pid>, Error> {
        if self.attachment.has_ended() {
            return Ok(None);
        }
        self.require_attached()?;
        let found = self.ask(timeout, |palace| Ok(Request::FindWriter(palace.join(DATABASE).into())))?;
        let pid = |row: &Row| row.first()?.integer()?.try_into().ok().map(Pid);
        Ok(found.iter().flatten().next().map(|row| pid(row).unwrap_or(Pid::UNKNOWN)))
    }

    fn drain(&self, timeout: Duration, aliases: &[OsString]) -> Result<(), Error> {
        let paths = |palace: &Path| aliases.iter().map(|name| palace.join(name).into()).collect();
        self.ask(timeout, |palace| Ok(Request::Drain(paths(palace)))).map(drop)
    }

    fn preload(&self, timeout: Duration, segment: SegmentId, part: Range<u64>) -> Result<(), Error> {
        let data = |palace: &Path| palace.join(segment.to_string()).join(CACHED_DATA).into();
        self.ask(timeout, |palace| Ok(Request::Preload(data(palace), part.clone()))).map(drop)
    }

    fn overwrite(&self, timeout: Duration, kept: &str, new: &str) -> Result<(), Error> {
        self.require_attached()?;
        let paths = |palace: &Path| [DATABASE, kept, new].map(|name| palace.join(name).into());
        let began = Instant::now();
        match self.ask(timeout + OVERWRITE_TIME, |palace| Ok(Request::Overwrite(paths(palace), timeout))) {
            // It may have been cut off in the middle.
            Err(Error::Locked) if began.elapsed() > OVERWRITE_TIME => Err(Error::TimeUp),
            outcome => outcome.map(drop),
        }
    }

    fn rest(&self) {
        self.process.take();
    }

    fn run(&self, timeout: Duration, mode: Mode, batch: &[Statement]) -> Result<Vec<Vec<Row>>, Error> {
        if self.attachment.has_ended() {
            let path = self.dir.join(DATABASE);
            self.attachment.fences.raise(&path).map_err(|_| Error::Locked)?;
            return Exclusive { path }.run(mode, batch);
        }
        self.require_attached()?;
        // A palace can be renamed, and another take its name, at any time.
        let place = || io::Result::Ok((self.dir.read_link()?, self.dir.join(DATABASE).metadata()?.ino()));
        let (palace, inode) = place().map_err(|error| Error::Failed(error.to_string()))?;
        let path = OsString::from(palace.join(DATABASE));
        let rows = self
            .ask(timeout, |_| Ok(Request::Sql { path: path.clone(), inode, timeout, mode, batch: batch.to_vec() }))?;
        match place() {
            Ok(now) if now == (palace, inode) => Ok(rows),
            _ => Err(Error::Failed("it was moved or replaced while in use".into())),
        }
    }
}
