use std::ffi::OsStr;
use std::io;
use std::path::Path;

use cap_fs_ext::DirExt;
use cap_std::fs::Dir;

use crate::os::if_found;

pub fn remove(base: &Path, parents: &[&OsStr], name: &OsStr) -> io::Result<()> {
    let base = Dir::open_ambient_dir(base, cap_std::ambient_authority());
    let parent = base.and_then(|base| parents.iter().try_fold(base, |dir, name| dir.open_dir_nofollow(name)));
    let Some(parent) = if_found(parent)? else { return Ok(()) };
    match if_found(parent.symlink_metadata(name))? {
        Some(meta) if meta.is_dir() => parent.remove_dir_all(name),
        Some(_) => parent.remove_file(name),
        None => Ok(()),
    }
}

#[cfg(test)]
mod tests {
    use crate::os::removal::{Scratch, remove_below};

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
