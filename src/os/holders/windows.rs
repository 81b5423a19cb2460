#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::os::windows::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::ptr::null;

use windows_sys::Win32::Foundation::{ERROR_SHARING_VIOLATION, ERROR_SUCCESS};
use windows_sys::Win32::System::RestartManager::{
    CCH_RM_SESSION_KEY, RM_PROCESS_INFO, RmEndSession, RmGetList, RmRegisterResources, RmStartSession,
};

use super::Holder;
use crate::os::processes::{Pid, Process};
use crate::os::win32::wide;
use crate::os::{Answer, file};

const MOST: usize = 256;

/// A file that is open anywhere cannot be opened without sharing. SQLite waits out the moment for which this one is.
pub fn is_open_elsewhere(path: &Path) -> Answer {
    match File::options().read(true).share_mode(0).open(path) {
        Ok(_) => Answer::No,
        Err(error) if error.raw_os_error() == Some(ERROR_SHARING_VIOLATION.cast_signed()) => Answer::Yes,
        Err(_) => Answer::CannotTell,
    }
}

/// Those that have one of `files` open, as far as the Restart Manager says. It is not asked about the rest of `dir`,
/// since Windows itself refuses to move or remove a file that Chroma has open.
pub fn holders(_dir: &Path, files: &[PathBuf]) -> io::Result<Vec<Holder>> {
    let of_file = |path: &PathBuf| {
        let (others, path) = (users_of(path).into_iter().filter(|pid| *pid != Pid::own()), path.clone());
        others.map(move |pid| Holder {
            process: Process::of(pid),
            path: path.clone(),
            is_file: true,
            is_named: true,
            only_reads: false,
        })
    };
    Ok(files.iter().flat_map(of_file).collect())
}

fn users_of(path: &Path) -> Vec<Pid> {
    let (path, mut session, mut key) = (wide(file::for_library(path)), 0, [0; CCH_RM_SESSION_KEY as usize + 1]);
    let (mut found, mut count, mut needed, mut reasons) = (vec![RM_PROCESS_INFO::default(); MOST], MOST as u32, 0, 0);
    // SAFETY: the path is terminated, and each buffer has the length that its call expects.
    let is_listed = unsafe {
        RmStartSession(&mut session, 0, key.as_mut_ptr()) == ERROR_SUCCESS && {
            let is_listed = RmRegisterResources(session, 1, &path.as_ptr(), 0, null(), 0, null()) == ERROR_SUCCESS
                && RmGetList(session, &mut needed, &mut count, found.as_mut_ptr(), &mut reasons) == ERROR_SUCCESS;
            RmEndSession(session);
            is_listed
        }
    };
    found.iter().take(if is_listed { count as usize } else { 0 }).map(|one| Pid(one.Process.dwProcessId)).collect()
}
