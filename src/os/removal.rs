//! The one place in which palacefs removes a file. The linter forbids the standard library's calls everywhere else.
//!
//! Each removal takes a [`Proof`]. Where the proof needs work, its type can be made only by the module that does that work.

#[cfg_attr(unix, path = "removal/unix.rs")]
#[cfg_attr(windows, path = "removal/windows.rs")]
mod system;

use std::io;
use std::path::{Component, Path};

/// A reason why removing something loses nothing. That nothing refers to it is no such reason.
pub trait Proof {}

/// palacefs made it as a draft or a cache, from data that is still where it came from.
pub struct Scratch;
impl Proof for Scratch {}

/// Its owner asked for this very thing to go.
pub struct Requested;
impl Proof for Requested {}

/// Removes the file or tree at `relative` below `base`, if there is one. No symlink below `base` is followed.
pub fn remove_below(base: &Path, relative: &Path, _: &impl Proof) -> io::Result<()> {
    let mut names = Vec::new();
    for component in relative.components() {
        let Component::Normal(name) = component else { return Err(io::ErrorKind::InvalidInput.into()) };
        names.push(name);
    }
    let name = names.pop().ok_or(io::ErrorKind::InvalidInput)?;
    system::remove(base, &names, name)
}

/// [`remove_below`], for a path whose directory the caller has just made or checked.
pub fn remove(path: &Path, proof: &impl Proof) -> io::Result<()> {
    let (parent, name) = path.parent().zip(path.file_name()).ok_or(io::ErrorKind::InvalidInput)?;
    remove_below(parent, name.as_ref(), proof)
}
