//! What calls to Windows have in common.

#![allow(unsafe_code)]

use std::ffi::{OsStr, OsString};
use std::io;
use std::os::windows::ffi::{OsStrExt, OsStringExt};
use std::os::windows::io::{FromRawHandle, OwnedHandle};

use windows_sys::Win32::Foundation::HANDLE;
use windows_sys::Win32::System::Threading::{OpenProcess, PROCESS_QUERY_LIMITED_INFORMATION};

/// The most characters that a path can have.
pub const LONGEST_PATH: usize = 1 << 15;

/// For a call that returns 0 when it fails.
pub fn check(outcome: i32) -> io::Result<()> {
    if outcome == 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

pub fn wide(text: impl AsRef<OsStr>) -> Vec<u16> {
    text.as_ref().encode_wide().chain([0]).collect()
}

/// Up to its terminator.
pub fn text(wide: &[u16]) -> OsString {
    OsString::from_wide(wide.split(|unit| *unit == 0).next().unwrap_or_default())
}

/// # Safety
/// `handle` is null, or is open and nobody else's to close.
pub unsafe fn owned(handle: HANDLE) -> io::Result<OwnedHandle> {
    // SAFETY: as the caller promises.
    check((!handle.is_null()).into()).map(|()| unsafe { OwnedHandle::from_raw_handle(handle) })
}

/// For asking about it.
pub fn process(pid: u32) -> io::Result<OwnedHandle> {
    // SAFETY: the call takes integers, and returns a new handle or null.
    unsafe { owned(OpenProcess(PROCESS_QUERY_LIMITED_INFORMATION, 0, pid)) }
}
