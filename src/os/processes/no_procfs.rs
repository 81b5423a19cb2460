//! What macOS and Windows are asked of a process: its name. The other questions are a mount's.

#![allow(unsafe_code)]

use super::Pid;

#[cfg(target_os = "macos")]
pub fn name(pid: Pid) -> Option<String> {
    let mut name = [0u8; 64];
    // SAFETY: the buffer has the length given.
    let len = unsafe { libc::proc_name(pid.0.cast_signed(), name.as_mut_ptr().cast(), name.len() as u32) };
    Some(String::from_utf8_lossy(name.get(..usize::try_from(len).ok().filter(|len| *len > 0)?)?).into_owned())
}

#[cfg(windows)]
pub fn name(pid: Pid) -> Option<String> {
    use std::os::windows::io::AsRawHandle;

    use windows_sys::Win32::System::Threading::QueryFullProcessImageNameW;

    use crate::os::win32;

    let (process, mut path) = (win32::process(pid.0).ok()?, vec![0; win32::LONGEST_PATH]);
    let mut len = path.len() as u32;
    // SAFETY: the handle is open, and the buffer has the length given.
    win32::check(unsafe { QueryFullProcessImageNameW(process.as_raw_handle(), 0, path.as_mut_ptr(), &mut len) })
        .ok()?;
    Some(std::path::Path::new(&win32::text(&path)).file_stem()?.to_string_lossy().into_owned())
}

pub fn process(_: Pid) -> Option<Pid> {
    None
}

pub fn is_dying(_: Pid) -> Option<bool> {
    None
}

pub fn is_stopped(_: Pid) -> Option<bool> {
    None
}
