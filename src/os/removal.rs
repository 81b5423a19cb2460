//! The one place in which palacefs removes a file. The linter forbids the standard library's calls everywhere else.
//!
//! Each removal takes a [`Proof`]. Where the proof needs work, its type can be made only by the module that does that work.

use std::io;
use std::path::{Component, Path};

use cap_fs_ext::DirExt;
use cap_std::fs::Dir;

use super::if_found;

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
    let base = Dir::open_ambient_dir(base, cap_std::ambient_authority());
    let parent = base.and_then(|base| names.iter().try_fold(base, |dir, name| dir.open_dir_nofollow(name)));
    let Some(parent) = if_found(parent)? else { return Ok(()) };
    match if_found(parent.symlink_metadata(name))? {
        Some(meta) if meta.is_dir() => parent.remove_dir_all(name),
        Some(_) => parent.remove_file(name),
        None => Ok(()),
    }
}

/// [`remove_below`], for a path whose directory the caller has just made or checked.
pub fn remove(path: &Path, proof: &impl Proof) -> io::Result<()> {
    let (parent, name) = path.parent().zip(path.file_name()).ok_or(io::ErrorKind::InvalidInput)?;
    remove_below(parent, name.as_ref(), proof)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_link_is_followed() {
        let (base, elsewhere) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        let notes = elsewhere.path().join("notes");
        std::fs::write(&notes, "").unwrap();
        std::os::unix::fs::symlink(elsewhere.path(), base.path().join("link")).unwrap();
        let _ = remove_below(base.path(), "link/notes".as_ref(), &Scratch);
        remove_below(base.path(), "../notes".as_ref(), &Scratch).unwrap_err();
        remove_below(base.path(), "link".as_ref(), &Scratch).unwrap();
        assert!(notes.exists() && !base.path().join("link").is_symlink());
    }
}
