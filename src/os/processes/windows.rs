#![allow(unsafe_code)]

use std::borrow::Cow;
use std::io;
use std::os::windows::io::AsRawHandle;
use std::os::windows::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::ptr::null;

use windows_sys::Win32::Foundation::{HANDLE_FLAG_INHERIT, SetHandleInformation};
use windows_sys::Win32::System::Console::{GetConsoleCP, SetConsoleCtrlHandler};
use windows_sys::Win32::System::JobObjects::{
    AssignProcessToJobObject, CreateJobObjectW, JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE,
    JOB_OBJECT_LIMIT_SILENT_BREAKAWAY_OK, JOBOBJECT_EXTENDED_LIMIT_INFORMATION, JobObjectExtendedLimitInformation,
    SetInformationJobObject,
};
use windows_sys::Win32::System::Threading::CREATE_NO_WINDOW;

use crate::os::win32;

/// The flag by which a child of a process without a console gets no window.
pub(in crate::os) fn no_new_window() -> u32 {
    // SAFETY: the call takes nothing.
    if unsafe { GetConsoleCP() } == 0 { CREATE_NO_WINDOW } else { 0 }
}

/// A child gets the streams that it is given, and no others. Windows would hand it all of this process's, and a daemon
/// would then keep an editor's pipes open for good.
fn command(program: &Path) -> Command {
    for stream in [io::stdin().as_raw_handle(), io::stdout().as_raw_handle(), io::stderr().as_raw_handle()] {
        // SAFETY: the call only fails for a handle that is not open.
        unsafe { SetHandleInformation(stream, HANDLE_FLAG_INHERIT, 0) };
    }
    let mut command = Command::new(program);
    command.creation_flags(no_new_window());
    command
}

pub fn own_command() -> Command {
    command(&std::env::current_exe().unwrap_or_default())
}

pub fn take_own_name() {}

pub fn take_usual_mask() {}

pub fn machine_name() -> String {
    std::env::var("COMPUTERNAME").unwrap_or_default()
}

/// Also a `.cmd` file, which the standard library does not look for.
pub fn program(name: impl AsRef<Path>) -> Command {
    command(find_program(&name).as_deref().unwrap_or(name.as_ref()))
}

/// Windows has no such call. This process waits, leaves Ctrl-C to the command, and ends with its exit code. If it is
/// killed, so is the command.
pub fn exec(command: &mut Command) -> io::Error {
    unsafe extern "system" fn ignore(_: u32) -> i32 {
        1
    }
    let mut wait = || {
        let mut limits = JOBOBJECT_EXTENDED_LIMIT_INFORMATION::default();
        // What the command starts is its own business.
        limits.BasicLimitInformation.LimitFlags =
            JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE | JOB_OBJECT_LIMIT_SILENT_BREAKAWAY_OK;
        // SAFETY: the handles are open, the structure is that of its class, and the handler does nothing.
        unsafe {
            let job = win32::owned(CreateJobObjectW(null(), null()))?;
            let (class, size) = (JobObjectExtendedLimitInformation, size_of_val(&limits) as u32);
            SetInformationJobObject(job.as_raw_handle(), class, (&raw const limits).cast(), size);
            SetConsoleCtrlHandler(Some(ignore), 1);
            let mut child = command.spawn()?;
            AssignProcessToJobObject(job.as_raw_handle(), child.as_raw_handle());
            child.wait()
        }
    };
    wait().map_or_else(|error| error, |status| std::process::exit(status.code().unwrap_or(1)))
}

#[cfg(feature = "crash-points")]
pub fn die() {
    use windows_sys::Win32::System::Threading::{GetCurrentProcess, TerminateProcess};
    // SAFETY: the handle stands for this process.
    unsafe { TerminateProcess(GetCurrentProcess(), 137) };
}

pub fn number_of(file: &std::fs::File) -> i32 {
    file.as_raw_handle() as i32
}

pub fn shell(line: &str) -> Command {
    let mut shell = command("cmd.exe".as_ref());
    shell.args(["/D", "/S", "/C"]).raw_arg(format!("\"{line}\""));
    shell
}

/// For PowerShell, in whose single quotes nothing is expanded. A word that needs none works in cmd.exe too.
pub fn shell_word(word: &str) -> Cow<'_, str> {
    if !word.is_empty() && word.chars().all(|c| c.is_alphanumeric() || r"\/:._-+=".contains(c)) {
        return word.into();
    }
    let doubled = word.chars().flat_map(|c| std::iter::repeat_n(c, if "'‘’‚‛".contains(c) { 2 } else { 1 }));
    format!("'{}'", String::from_iter(doubled)).into()
}

pub fn find_program(name: impl AsRef<Path>) -> Option<PathBuf> {
    which::which(name.as_ref()).ok()
}
