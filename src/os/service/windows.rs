#![allow(unsafe_code)]

use std::fs::File;
use std::io::{self, Write};
use std::os::windows::io::IntoRawHandle;
use std::os::windows::process::CommandExt;
use std::process::{Child, Command};
use std::sync::OnceLock;

use windows_sys::Win32::Foundation::CloseHandle;
use windows_sys::Win32::System::Console::{
    CTRL_BREAK_EVENT, FreeConsole, GetStdHandle, STD_ERROR_HANDLE, STD_OUTPUT_HANDLE, SetConsoleCtrlHandler,
    SetStdHandle,
};
use windows_sys::Win32::System::Threading::{CREATE_BREAKAWAY_FROM_JOB, CREATE_NEW_PROCESS_GROUP};

use crate::os::processes::{no_new_window, own_command};
use crate::os::win32::check;

pub fn prepare(stop: impl Fn() + Send + Sync + 'static) -> io::Result<()> {
    static STOP: OnceLock<Box<dyn Fn() + Send + Sync>> = OnceLock::new();
    unsafe extern "system" fn handle(event: u32) -> i32 {
        STOP.get().inspect(|stop| stop());
        // After a window was closed, or at a logoff, the process ends as soon as this returns.
        if event > CTRL_BREAK_EVENT {
            std::thread::sleep(std::time::Duration::MAX);
        }
        1
    }
    crate::os::memory::expect_bursts();
    // A working directory cannot be removed.
    std::env::set_current_dir("/")?;
    STOP.get_or_init(|| Box::new(stop));
    // SAFETY: the handler lives as long as the process.
    check(unsafe { SetConsoleCtrlHandler(Some(handle), 1) })
}

pub fn is_managed() -> bool {
    false
}

pub fn tell_ready() {}

pub fn apart(command: &mut Command) -> &mut Command {
    command.creation_flags(CREATE_NEW_PROCESS_GROUP | no_new_window())
}

pub fn by_own_path() -> io::Result<Command> {
    Ok(own_command())
}

/// An editor may end all that it has started at once, by a job. The daemon leaves that, if the job allows it.
pub fn spawn_daemon(command: &mut Command) -> io::Result<Child> {
    let flags = CREATE_NEW_PROCESS_GROUP | no_new_window();
    command.creation_flags(flags | CREATE_BREAKAWAY_FROM_JOB).spawn().or_else(|_| apart(command).spawn())
}

/// It keeps the console for its messages until [`release`].
pub fn detach() -> io::Result<()> {
    Ok(())
}

pub fn release() -> io::Result<()> {
    let silence = |stream| {
        let nowhere = File::options().write(true).open("NUL")?.into_raw_handle();
        // SAFETY: the standard library asks for the handle at each write, under the locks that are held here.
        unsafe {
            let old = GetStdHandle(stream);
            check(SetStdHandle(stream, nowhere)).inspect(|()| _ = CloseHandle(old))
        }
    };
    let (mut out, _errors) = (io::stdout().lock(), io::stderr().lock());
    silence(STD_ERROR_HANDLE)?;
    // SAFETY: the call takes nothing. Standard output is a pipe, which it leaves alone.
    unsafe { FreeConsole() };
    out.write_all(b"\n").and(silence(STD_OUTPUT_HANDLE))
}
