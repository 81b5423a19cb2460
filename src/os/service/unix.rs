use std::fs::File;
use std::io::{self, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::{SigSet, Signal};

use super::AGENT;

/// Calls `stop` each time that the process is asked to end. It must come before any other thread is started.
pub fn prepare(stop: impl Fn() + Send + Sync + 'static) -> io::Result<()> {
    crate::os::memory::expect_bursts();
    std::env::set_current_dir("/")?;
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
    // macOS has no hard limit, and refuses a soft one above this.
    let _ = setrlimit(Resource::RLIMIT_NOFILE, if cfg!(target_os = "macos") { most.min(10_240) } else { most }, most);
    // All threads inherit the mask. A file-size limit then shows as an error.
    let signals = SigSet::from_iter([Signal::SIGINT, Signal::SIGTERM, Signal::SIGHUP]);
    (signals | Signal::SIGXFSZ).thread_block()?;
    std::thread::spawn(move || std::iter::from_fn(|| signals.wait().ok()).for_each(|_| stop()));
    Ok(())
}

/// Whether a service manager has started this process. systemd then waits for [`tell_ready`].
pub fn is_managed() -> bool {
    std::env::var_os("NOTIFY_SOCKET").is_some()
        || std::env::var_os("XPC_SERVICE_NAME").is_some_and(|name| name == AGENT)
}

pub fn tell_ready() {
    #[cfg(target_os = "linux")]
    let _ = sd_notify::notify(&[sd_notify::NotifyState::Ready]);
}

/// Keeps Ctrl-C from a child, which the daemon still needs in order to finish its work.
pub fn apart(command: &mut Command) -> &mut Command {
    command.process_group(0)
}

/// Starts this binary by its real path, so that `ps` and `pgrep` show its name.
pub fn by_own_path() -> io::Result<Command> {
    let mut command = Command::new(std::env::current_exe()?);
    command.arg0("palacefs");
    Ok(command)
}

/// Starts a process that is to outlive whoever has started this one.
pub fn spawn_daemon(command: &mut Command) -> io::Result<Child> {
    command.spawn()
}

/// Leaves the terminal's session, and closes what this process's ancestors left open to it.
/// An inherited pipe would otherwise keep whoever reads it waiting until the daemon ends.
pub fn detach() -> io::Result<()> {
    nix::unistd::setsid()?;
    let inherited =
        crate::os::disk::names(if cfg!(target_os = "linux") { "/proc/self/fd" } else { "/dev/fd" }.as_ref())?;
    for descriptor in
        inherited.iter().filter_map(|name| name.parse::<std::os::fd::RawFd>().ok()).filter(|number| *number > 2)
    {
        let _ = nix::unistd::close(descriptor);
    }
    Ok(())
}

/// Writes a line to standard output, and lets go of that and of standard error.
pub fn release() -> io::Result<()> {
    let nowhere = File::options().write(true).open("/dev/null")?;
    nix::unistd::dup2_stderr(&nowhere)?;
    let told = io::stdout().write_all(b"\n");
    nix::unistd::dup2_stdout(&nowhere)?;
    told
}
