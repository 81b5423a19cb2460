//! macOS and Windows, where no mount is palacefs's.

use std::path::Path;

use super::Mount;

pub fn all() -> Vec<Mount> {
    Vec::new()
}

pub fn is_disconnected(_: &Path) -> bool {
    false
}

#[cfg(target_os = "macos")]
pub fn serving(path: &Path) -> Option<Mount> {
    let (point, found) = path.ancestors().find_map(|dir| Some((dir, nix::sys::statfs::statfs(dir).ok()?)))?;
    Some(Mount { point: point.to_owned(), kind: found.filesystem_type_name().to_owned(), source: String::new() })
}

/// A share, if `path` is on one. A real path names the share, and not a drive letter that is mapped to it.
#[cfg(windows)]
pub fn serving(path: &Path) -> Option<Mount> {
    use std::path::{Component, Prefix};
    let Some(Component::Prefix(prefix)) = path.components().next() else { return None };
    let share = Mount { point: prefix.as_os_str().into(), kind: "share".into(), source: String::new() };
    matches!(prefix.kind(), Prefix::UNC(..)).then_some(share)
}
