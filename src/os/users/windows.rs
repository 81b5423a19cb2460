#![allow(unsafe_code)]

use std::io;
use std::os::windows::io::AsRawHandle;
use std::path::{Path, PathBuf};
use std::ptr::null_mut;
use std::sync::LazyLock;

use windows_sys::Win32::Foundation::{ERROR_INVALID_FUNCTION, ERROR_NOT_SUPPORTED, LocalFree};
use windows_sys::Win32::Security::Authorization::{
    ConvertSidToStringSidW, ConvertStringSecurityDescriptorToSecurityDescriptorW, SDDL_REVISION_1,
};
use windows_sys::Win32::Security::{
    DACL_SECURITY_INFORMATION, GetTokenInformation, PROTECTED_DACL_SECURITY_INFORMATION, SetFileSecurityW, TOKEN_QUERY,
    TOKEN_USER, TokenUser,
};
use windows_sys::Win32::System::Threading::OpenProcessToken;

use crate::os::win32::{self, check, wide};

const SYSTEM: &str = "S-1-5-18";

/// By the text of its security identifier.
#[derive(Clone, Debug, PartialEq, Eq, derive_more::Display)]
pub struct User(String);

impl User {
    pub fn own() -> Self {
        static OWN: LazyLock<User> = LazyLock::new(|| User::of(std::process::id()).unwrap_or(User(String::new())));
        OWN.clone()
    }

    pub(in crate::os) fn of(pid: u32) -> io::Result<Self> {
        let (process, mut token, mut buffer, mut len) = (win32::process(pid)?, null_mut(), [0usize; 32], 0);
        let mut text = null_mut();
        // SAFETY: the buffer is aligned for a TOKEN_USER, and has the size given. Once it is filled, the identifier lies in
        // it. The text is terminated, and is freed after it has been copied.
        unsafe {
            check(OpenProcessToken(process.as_raw_handle(), TOKEN_QUERY, &mut token))?;
            let (token, size) = (win32::owned(token)?, size_of_val(&buffer) as u32);
            check(GetTokenInformation(token.as_raw_handle(), TokenUser, buffer.as_mut_ptr().cast(), size, &mut len))?;
            check(ConvertSidToStringSidW((*buffer.as_ptr().cast::<TOKEN_USER>()).User.Sid, &mut text))?;
            let user = String::from_utf16_lossy(std::slice::from_raw_parts(text, libc::wcslen(text)));
            LocalFree(text.cast());
            Ok(Self(user))
        }
    }

    pub fn is_root(&self) -> bool {
        self.0 == SYSTEM
    }
}

/// Gives a file, or a directory and what is made in it, to this user and the system alone. FAT has no such thing.
pub(in crate::os) fn keep_private(path: &Path) -> io::Result<()> {
    let rules = wide(format!("D:P(A;OICI;FA;;;{})(A;OICI;FA;;;{SYSTEM})", User::own()));
    let (path, mut descriptor) = (wide(path), null_mut());
    // SAFETY: both texts are terminated. The descriptor is freed after its use.
    let outcome = unsafe {
        let convert = ConvertStringSecurityDescriptorToSecurityDescriptorW;
        check(convert(rules.as_ptr(), SDDL_REVISION_1, &mut descriptor, null_mut()))?;
        let parts = DACL_SECURITY_INFORMATION | PROTECTED_DACL_SECURITY_INFORMATION;
        let outcome = check(SetFileSecurityW(path.as_ptr(), parts, descriptor));
        LocalFree(descriptor);
        outcome
    };
    let has_none = |code: i32| [ERROR_NOT_SUPPORTED, ERROR_INVALID_FUNCTION].contains(&code.cast_unsigned());
    outcome.or_else(|error| if error.raw_os_error().is_some_and(has_none) { Ok(()) } else { Err(error) })
}

pub fn own_home() -> Option<PathBuf> {
    dirs::home_dir()
}

/// Python takes it for a sibling of this user's.
pub fn home_of(user: &str) -> Option<PathBuf> {
    Some(std::env::home_dir()?.with_file_name(user)).filter(|home| home.is_dir())
}

/// The variable comes first, as `USERPROFILE` does for MemPalace.
pub fn data_dir() -> Option<PathBuf> {
    std::env::var_os("LOCALAPPDATA").map(PathBuf::from).filter(|dir| dir.is_absolute()).or_else(dirs::data_local_dir)
}
