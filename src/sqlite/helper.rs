//! SQLite in a child process, which is an ordinary client of the mount.
//!
//! Going through the mount gives the guard the same locks and the same page cache as every other client, in both journal
//! modes. It must be another process: a daemon that is killed while it has a file open on its own mount waits in the
//! kernel for an answer from itself.

use std::ffi::OsString;
use std::io::{self, BufReader, BufWriter, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::{Database, Direct, Error, Mode, Row, Statement};
use crate::system::processes::Pid;

/// The hidden command that runs [`serve`].
pub const COMMAND: &str = "sql-helper";
const HEARTBEAT: Duration = Duration::from_secs(1);
const ROWS_PER_FRAME: usize = 1024;

static HELPERS: Mutex<Vec<Pid>> = Mutex::new(Vec::new());

/// Whether a request comes from the guard itself, which must never wait at its own gates.
pub fn is_helper(pid: Pid) -> bool {
    HELPERS.lock().contains(&pid)
}

#[derive(Serialize, Deserialize)]
struct Request {
    path: OsString,
    /// The file that the path must lead to: a palace can be renamed, and another take its name, at any time.
    inode: Option<u64>,
    patience: Duration,
    mode: Mode,
    batch: Vec<Statement>,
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

    fn ask(&mut self, request: &Request) -> io::Result<Result<Vec<Vec<Row>>, Error>> {
        self.stream.get_ref().set_read_timeout(Some(request.patience + 3 * HEARTBEAT))?;
        send(self.stream.get_mut(), request)?;
        let mut answers = vec![Vec::new(); request.batch.len()];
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

/// A database reached through a helper, which is started when first needed.
pub struct Remote<'a> {
    pub helper: &'a mut Option<Helper>,
    pub locate: &'a dyn Fn() -> io::Result<(PathBuf, Option<u64>)>,
    pub patience: Duration,
}

impl Database for Remote<'_> {
    fn run(&mut self, mode: Mode, batch: &[Statement]) -> Result<Vec<Vec<Row>>, Error> {
        let mut attempt = || {
            let (path, inode) = (self.locate)()?;
            let mut helper = self.helper.take().map_or_else(Helper::start, Ok)?;
            let request = Request { path: path.into(), inode, patience: self.patience, mode, batch: batch.to_vec() };
            let answer = helper.ask(&request)?;
            *self.helper = Some(helper);
            io::Result::Ok(answer)
        };
        // A helper that was killed while idle shows only now, and the request never reached it.
        let answer =
            attempt().or_else(|error| if error.kind() == io::ErrorKind::BrokenPipe { attempt() } else { Err(error) });
        answer.unwrap_or_else(|error| match error.kind() {
            io::ErrorKind::WouldBlock | io::ErrorKind::TimedOut => Err(Error::Locked),
            _ => Err(Error::Failed(error.to_string())),
        })
    }
}

/// The helper's side: answers requests on the socket that is its standard input, until the daemon closes it.
pub fn serve() -> io::Result<()> {
    crate::system::processes::take_own_name();
    let stream = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let (mut input, mut output) = (BufReader::new(&stream), BufWriter::new(&stream));
    while let Ok(request) = receive::<Request>(&mut input) {
        let outcome = std::thread::scope(|scope| {
            let (done, finished) = std::sync::mpsc::channel::<()>();
            let mut stream = &stream;
            scope.spawn(move || {
                let mut seen = bytes_read();
                while finished.recv_timeout(HEARTBEAT) == Err(std::sync::mpsc::RecvTimeoutError::Timeout) {
                    let now = bytes_read();
                    // Reading the counter is itself a read of a few bytes; a page is progress.
                    if now.is_none_or(|now| now >= seen.unwrap_or(0) + 4096)
                        && send(&mut stream, &Frame::Working).is_err()
                    {
                        return;
                    }
                    seen = now;
                }
            });
            let outcome = answer(&request);
            drop(done);
            outcome
        });
        let end = match outcome {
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

fn answer(request: &Request) -> Result<Vec<Vec<Row>>, Error> {
    let path = Path::new(&request.path);
    let in_place = || match request.inode {
        Some(inode) if !path.metadata().is_ok_and(|meta| meta.ino() == inode) => {
            Err(Error::Failed("it was moved or replaced while in use".into()))
        }
        _ => Ok(()),
    };
    in_place()?;
    let rows = Direct { path: path.to_owned(), patience: request.patience }.run(request.mode, &request.batch)?;
    in_place().map(|()| rows)
}

fn bytes_read() -> Option<u64> {
    std::fs::read_to_string("/proc/self/io").ok()?.lines().find_map(|line| line.strip_prefix("rchar: ")?.parse().ok())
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
