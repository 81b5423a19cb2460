use std::borrow::Cow;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

/// Starts this very binary again; on Linux, also if its file has been replaced.
pub fn own_command() -> Command {
    let mut command = Command::new(cfg_select! {
        target_os = "linux" => "/proc/self/exe",
        _ => std::env::current_exe().unwrap_or_default(),
    });
    command.arg0("palacefs");
    command
}

/// For a process started by [`own_command`], which is otherwise called "exe".
pub fn take_own_name() {
    #[cfg(target_os = "linux")]
    let _ = nix::sys::prctl::set_name(super::OWN_NAME);
}

/// For a process started by a daemon, whose own mask is empty.
pub fn take_usual_mask() {
    nix::sys::stat::umask(nix::sys::stat::Mode::from_bits_truncate(0o022));
}

pub fn machine_name() -> String {
    nix::unistd::gethostname().unwrap_or_default().to_string_lossy().into_owned()
}

/// A program, as the user's shell would find it.
pub fn program(name: impl AsRef<Path>) -> Command {
    Command::new(name.as_ref())
}

/// Makes this process the command. It returns only if that fails.
pub fn exec(command: &mut Command) -> std::io::Error {
    command.exec()
}

/// Ends this process as a kill does.
#[cfg(feature = "crash-points")]
pub fn die() {
    let _ = nix::sys::signal::raise(nix::sys::signal::Signal::SIGKILL);
}

/// The number by which this process knows an open file, for [`super::Pid::open_file`].
pub fn number_of(file: &std::fs::File) -> i32 {
    std::os::fd::AsRawFd::as_raw_fd(file)
}

/// A line that the user has written for the shell. What it makes is private, though a mount's own mask is empty.
pub fn shell(line: &str) -> Command {
    let mut shell = Command::new("/bin/sh");
    shell.args(["-c", r#"umask 077 && exec /bin/sh -c "$0""#, line]);
    shell
}

/// A word as the shell must be given it.
pub fn shell_word(word: &str) -> Cow<'_, str> {
    shlex::Quoter::new().allow_nul(true).quote(word).unwrap_or_default()
}

/// The file that a shell would run for this name.
pub fn find_program(name: impl AsRef<Path>) -> Option<PathBuf> {
    if name.as_ref().components().count() > 1 {
        return Some(name.as_ref().to_owned());
    }
    std::env::split_paths(&std::env::var_os("PATH")?).map(|dir| dir.join(&name)).find(|path| path.is_file())
}
