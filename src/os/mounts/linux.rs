use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use super::Mount;

/// Every mount, oldest first. Empty without `/proc`, where palacefs cannot be mounted either.
pub fn all() -> Vec<Mount> {
    let table = std::fs::read("/proc/self/mountinfo").unwrap_or_default();
    table.split(|&byte| byte == b'\n').filter_map(parse).collect()
}

/// The mount that serves `path`, which must be absolute and free of symlinks.
pub fn serving(path: &Path) -> Option<Mount> {
    all().into_iter().filter(|mount| path.starts_with(&mount.point)).max_by_key(|mount| mount.point.as_os_str().len())
}

/// Whether every use of the mount at `point` fails, as after the death of its daemon.
pub fn is_disconnected(point: &Path) -> bool {
    matches!(nix::sys::statvfs::statvfs(point), Err(nix::Error::ENOTCONN | nix::Error::ECONNABORTED))
}

/// Tells whether a mount is still in the table, for one system call while the table stays the same.
pub struct Presence {
    table: std::fs::File,
    /// A link to the covered directory.
    covered: PathBuf,
    source: String,
    /// `None` after a change that has not been read yet.
    known: Option<bool>,
}

impl Presence {
    pub fn of(covered: PathBuf, source: &str) -> std::io::Result<Self> {
        let table = std::fs::File::open("/proc/self/mountinfo")?;
        Ok(Self { table, covered, source: source.to_owned(), known: None })
    }

    pub fn is_mounted(&mut self) -> crate::os::Answer {
        use std::io::{Read, Seek};
        use std::os::fd::AsFd;

        use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
        if poll(&mut [PollFd::new(self.table.as_fd(), PollFlags::POLLPRI)], PollTimeout::ZERO) != Ok(0)
            || self.known.is_none()
        {
            let mut table = Vec::new();
            let read = self.table.rewind().and_then(|()| self.table.read_to_end(&mut table));
            let mut mounts = table.split(|&byte| byte == b'\n').filter_map(parse);
            let point = read.and_then(|_| self.covered.read_link()).ok();
            self.known = point.map(|point| mounts.any(|mount| mount.point == point && mount.source == self.source));
        }
        self.known.into()
    }
}

fn parse(line: &[u8]) -> Option<Mount> {
    let mut fields = line.split(|&byte| byte == b' ');
    let point = OsString::from_vec(unescape(fields.nth(4)?)).into();
    let mut rest = fields.skip_while(|field| *field != b"-").skip(1);
    let mut text = || rest.next().map(|field| String::from_utf8_lossy(&unescape(field)).into_owned());
    Some(Mount { point, kind: text()?, source: text()? })
}

/// The kernel writes a space, tab, newline or backslash as a backslash and three octal digits.
fn unescape(mut field: &[u8]) -> Vec<u8> {
    let mut bytes = Vec::new();
    loop {
        field = match field {
            [b'\\', a @ b'0'..=b'3', b @ b'0'..=b'7', c @ b'0'..=b'7', rest @ ..] => {
                bytes.push((a - b'0') << 6 | (b - b'0') << 3 | (c - b'0'));
                rest
            }
            [byte, rest @ ..] => {
                bytes.push(*byte);
                rest
            }
            [] => return bytes,
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mount_point_with_a_space_and_a_backslash_is_read_whole() {
        let mount = parse(br"41 28 0:36 / /a\040b\134c rw,nosuid shared:7 - fuse.palacefs palacefs@1f rw").unwrap();
        assert_eq!(mount.point, Path::new(r"/a b\c"));
        assert_eq!(mount.source, "palacefs@1f");
        assert!(mount.is_palacefs());
    }
}
