use std::ffi::CStr;
use std::fs::{DirBuilder, File, Metadata, Permissions};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::Path;

use nix::NixPath;
use nix::errno::Errno;

use crate::os::users::User;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Owner {
    uid: u32,
    gid: u32,
}

impl Owner {
    pub fn of(meta: &Metadata) -> Self {
        Self { uid: meta.uid(), gid: meta.gid() }
    }

    pub fn own() -> Self {
        Self { uid: nix::unistd::geteuid().as_raw(), gid: nix::unistd::getegid().as_raw() }
    }

    pub fn user(self) -> User {
        User(self.uid)
    }

    pub fn take(self, file: &File, _: &Path, mode: u32) -> io::Result<()> {
        let meta = file.metadata()?;
        if Self::of(&meta) != self {
            // Only root can give a file away; anyone else keeps it.
            let _ = std::os::unix::fs::fchown(file, Some(self.uid), Some(self.gid));
        }
        if mode_of(&meta) != mode {
            file.set_permissions(Permissions::from_mode(mode))?;
        }
        Ok(())
    }
}

pub fn mode_of(meta: &Metadata) -> u32 {
    meta.mode() & 0o7777
}

pub fn create_dir(path: &Path) -> io::Result<()> {
    DirBuilder::new().mode(0o700).create(path)
}

/// The bytes that an ordinary user can still write to the filesystem of `path`.
pub fn free_space(path: &Path) -> io::Result<u64> {
    let space = nix::sys::statvfs::statvfs(path)?;
    Ok((u128::from(space.blocks_available()) * u128::from(space.fragment_size())).try_into().unwrap_or(u64::MAX))
}

/// Makes a file or a directory durable. On macOS the standard library's call flushes the drive's cache too.
pub fn sync(path: &Path) -> io::Result<()> {
    File::open(path)?.sync_all()
}

#[expect(clippy::disallowed_methods, reason = "this is the call that all others use")]
pub fn rename(from: impl AsRef<Path>, to: impl AsRef<Path>) -> io::Result<()> {
    std::fs::rename(from, to)
}

/// Swaps two names in one step. False if the filesystem cannot.
pub fn swap(a: &Path, b: &Path) -> io::Result<bool> {
    match a.with_nix_path(|a| b.with_nix_path(|b| swap_names(a, b)))?? {
        Err(error) if [Errno::EINVAL, Errno::ENOSYS, Errno::ENOTSUP, Errno::EXDEV].contains(&error) => Ok(false),
        outcome => Ok(outcome.map(|()| true)?),
    }
}

#[expect(unsafe_code, reason = "nix has this call only with glibc")]
fn swap_names(a: &CStr, b: &CStr) -> nix::Result<()> {
    let (a, b) = (a.as_ptr(), b.as_ptr());
    // SAFETY: both are terminated strings that outlive the call.
    let outcome = unsafe {
        cfg_select! {
            target_os = "macos" => libc::renamex_np(a, b, libc::RENAME_SWAP),
            _ => libc::syscall(libc::SYS_renameat2, libc::AT_FDCWD, a, libc::AT_FDCWD, b, libc::RENAME_EXCHANGE),
        }
    };
    Errno::result(outcome).map(drop)
}
