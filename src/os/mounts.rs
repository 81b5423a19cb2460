//! The mount table. Reading it never touches a mount, so a dead or hung one cannot block the caller.

#[cfg_attr(target_os = "linux", path = "mounts/linux.rs")]
#[cfg_attr(not(target_os = "linux"), path = "mounts/others.rs")]
mod system;

use std::path::{Path, PathBuf};

pub use system::*;

pub const SUBTYPE: &str = "palacefs";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Mount {
    pub point: PathBuf,
    pub kind: String,
    pub source: String,
}

impl Mount {
    pub fn is_palacefs(&self) -> bool {
        self.kind.starts_with("fuse") && self.source.split_once('@').is_some_and(|(name, _)| name == SUBTYPE)
    }

    /// Whether other machines can write to it, out of the guard's sight.
    pub fn is_remote(&self) -> bool {
        const REMOTE: &str = "nfs nfs4 cifs smb3 smbfs afpfs webdav 9p afs ceph glusterfs lustre gfs2 ocfs2 davfs virtiofs vboxsf \
                              drvfs sshfs rclone s3fs gcsfuse juicefs gvfsd-fuse ceph-fuse share";
        let kind = self.kind.strip_prefix("fuse.").unwrap_or(&self.kind);
        REMOTE.split_whitespace().any(|remote| remote == kind)
    }
}

/// The palacefs mount at or above `path`.
pub fn guarding(path: &Path) -> Option<Mount> {
    all().into_iter().rfind(|mount| mount.is_palacefs() && path.starts_with(&mount.point))
}
