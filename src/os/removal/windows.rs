//! By paths. cap-std would turn its handles into paths too, and takes that of a network share for a relative one.
#![allow(clippy::disallowed_methods)]

use std::ffi::OsStr;
use std::os::windows::fs::FileTypeExt;
use std::path::Path;
use std::{fs, io};

use crate::os::if_found;

pub fn remove(base: &Path, parents: &[&OsStr], name: &OsStr) -> io::Result<()> {
    let mut path = base.to_owned();
    for parent in parents {
        path.push(parent);
        // A link or a junction is no directory here.
        if if_found(path.symlink_metadata())?.is_some_and(|meta| !meta.is_dir()) {
            return Err(io::ErrorKind::NotADirectory.into());
        }
    }
    path.push(name);
    match if_found(path.symlink_metadata())?.map(|meta| meta.file_type()) {
        Some(kind) if kind.is_dir() => fs::remove_dir_all(path),
        Some(kind) if kind.is_symlink_dir() => fs::remove_dir(path),
        Some(_) => fs::remove_file(path),
        None => Ok(()),
    }
}
