//! A child process that is an ordinary client of the mount, and does there what the guard needs done: above all its SQL.
//!
//! Going through the mount gives the guard the same locks and the same page cache as every other client, in both journal
//! modes. It must be another process: a daemon that is killed while it has a file open on its own mount waits in the
//! kernel for an answer from itself.

mod errand;

use std::cell::Cell;
use std::ffi::OsString;
use std::io::{self, BufReader, Read, Write};
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use errand::Errand;
pub use errand::serve;
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::chroma::SegmentId;
use crate::chroma::names::DATABASE;
use crate::sqlite::{Database, Error, Mode, Row, Statement};
use crate::system::processes::Pid;

/// The hidden command that runs [`serve`].
pub const COMMAND: &str = "helper";
/// A second name for a segment's data file, for the helper alone. The kernel drops a file's cache with its last name, and
/// each session takes the real one for its scratch file.
pub const CACHED_DATA: &str = ".palacefs-cached";
/// The mount shows each file's real inode number unless that is taken, and then one from here on.
pub const INVENTED_INODES: u64 = 1 << 62;
const HEARTBEAT: Duration = Duration::from_secs(1);

static HELPERS: Mutex<Vec<Pid>> = Mutex::new(Vec::new());

/// Whether a request comes from the guard itself, which must never wait at its own gates.
pub fn is_helper(pid: Pid) -> bool {
    HELPERS.lock().contains(&pid)
}

#[derive(Serialize, Deserialize)]
enum Frame {
    /// Sent while the helper is computing or reading, and not while it is blocked.
    Working,
    Rows(usize, Vec<Row>),
    End(Result<(), Error>),
}

/// A running helper. Dropping it ends the process.
pub struct Helper {
    child: Option<Child>,
    stream: BufReader<UnixStream>,
}

impl Helper {
    fn start() -> io::Result<Self> {
        let (ours, theirs) = UnixStream::pair()?;
        let mut command = Command::new("/proc/self/exe");
        // A group of its own, so that Ctrl-C reaches the daemon alone, which still needs it to finish pending work.
        command.arg0("palacefs").arg(COMMAND).current_dir("/").process_group(0);
        let child = command.stdin(OwnedFd::from(theirs)).stdout(Stdio::null()).stderr(Stdio::null()).spawn()?;
        HELPERS.lock().push(Pid(child.id()));
        Ok(Self { child: Some(child), stream: BufReader::new(ours) })
    }

    fn ask(&mut self, errand: &Errand, patience: Duration) -> io::Result<Result<Vec<Vec<Row>>, Error>> {
        self.stream.get_ref().set_read_timeout(Some(patience + 3 * HEARTBEAT))?;
        send(self.stream.get_mut(), errand)?;
        let mut answers = vec![Vec::new(); if let Errand::Sql { batch, .. } = errand { batch.len() } else { 1 }];
        loop {
            match receive(&mut self.stream)? {
                Frame::Working => {}
                Frame::Rows(statement, rows) => answers[statement].extend(rows),
                Frame::End(outcome) => return Ok(outcome.map(|()| answers)),
            }
        }
    }
}

impl Drop for Helper {
    fn drop(&mut self) {
        let Some(mut child) = self.child.take() else { return };
        let _ = child.kill();
        // It may be waiting in the kernel for a request that this very thread is holding up.
        let _ = std::thread::Builder::new().spawn(move || {
            let _ = child.wait();
            HELPERS.lock().retain(|pid| pid.0 != child.id());
        });
    }
}

/// A palace reached through a helper, which is started when first needed.
#[derive(Clone, Copy)]
pub struct Remote<'a> {
    pub helper: &'a Cell<Option<Helper>>,
    /// A link to the palace's directory. It leads under the mount, and its text is the way through the mount.
    pub dir: &'a Path,
    pub patience: Duration,
}

impl Remote<'_> {
    /// Returns once everything that was written to these scratch files has reached the daemon.
    pub fn drain(self, aliases: &[OsString]) -> Result<(), Error> {
        self.ask(|palace| Ok(Errand::Drain(aliases.iter().map(|name| palace.join(name).into()).collect()))).map(drop)
    }

    /// Has the kernel read a part of a segment's data file, for a client that is about to.
    pub fn preload(self, segment: SegmentId, part: Range<u64>) -> Result<(), Error> {
        let data = |palace: &Path| palace.join(segment.to_string()).join(CACHED_DATA).into();
        self.ask(|palace| Ok(Errand::Preload(data(palace), part.clone()))).map(drop)
    }

    /// Whether a client of the mount is in a write transaction.
    pub fn is_being_written(self) -> Result<bool, Error> {
        Ok(self.ask(|palace| Ok(Errand::FindWriter(palace.join(DATABASE).into())))?.iter().any(|rows| !rows.is_empty()))
    }

    fn ask(self, errand: impl Fn(&Path) -> io::Result<Errand>) -> Result<Vec<Vec<Row>>, Error> {
        let attempt = || {
            let errand = errand(&self.dir.read_link()?)?;
            let mut helper = self.helper.take().map_or_else(Helper::start, Ok)?;
            let answer = helper.ask(&errand, self.patience)?;
            self.helper.set(Some(helper));
            io::Result::Ok(answer)
        };
        // A helper that was killed while idle shows only now, and the errand never reached it.
        let answer =
            attempt().or_else(|error| if error.kind() == io::ErrorKind::BrokenPipe { attempt() } else { Err(error) });
        answer.unwrap_or_else(|error| match error.kind() {
            io::ErrorKind::WouldBlock | io::ErrorKind::TimedOut => Err(Error::Locked),
            _ => Err(Error::Failed(error.to_string())),
        })
    }
}

impl Database for Remote<'_> {
    fn run(&mut self, mode: Mode, batch: &[Statement]) -> Result<Vec<Vec<Row>>, Error> {
        // A palace can be renamed, and another take its name, at any time.
        let place = || io::Result::Ok((self.dir.read_link()?, self.dir.join(DATABASE).metadata()?.ino()));
        let (palace, inode) = place().map_err(|error| Error::Failed(error.to_string()))?;
        let (path, patience) = (OsString::from(palace.join(DATABASE)), self.patience);
        let rows =
            self.ask(|_| Ok(Errand::Sql { path: path.clone(), inode, patience, mode, batch: batch.to_vec() }))?;
        match place() {
            Ok(now) if now == (palace, inode) => Ok(rows),
            _ => Err(Error::Failed("it was moved or replaced while in use".into())),
        }
    }
}

fn send(stream: &mut impl Write, message: &impl Serialize) -> io::Result<()> {
    let bytes = postcard::to_stdvec(message).map_err(io::Error::other)?;
    stream.write_all(&[&(bytes.len() as u64).to_le_bytes(), &bytes[..]].concat())?;
    stream.flush()
}

fn receive<T: DeserializeOwned>(stream: &mut impl Read) -> io::Result<T> {
    let mut len = [0; 8];
    stream.read_exact(&mut len)?;
    let mut bytes = vec![0; u64::from_le_bytes(len) as usize];
    stream.read_exact(&mut bytes)?;
    postcard::from_bytes(&bytes).map_err(io::Error::other)
}
