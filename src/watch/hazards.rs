//! Places in which something other than this machine's programs can change a palace.

use std::path::Path;

use crate::os::mounts;

/// How the folders of programs that sync start their names, and what others keep at the top of theirs.
const SYNCED_NAMES: [&str; 7] =
    ["Dropbox", "OneDrive", "Google Drive", "iCloudDrive", "Mobile Documents", "CloudStorage", "Nextcloud"];
const SYNCED_MARKS: [&str; 3] = [".dropbox.cache", ".stfolder", ".nextcloudsync.log"];

/// The warning for a directory, if it needs one.
pub fn warning(dir: &Path) -> Option<String> {
    let is_synced = |folder: &&Path| {
        let name = folder.file_name().unwrap_or_default().to_string_lossy();
        SYNCED_NAMES.iter().any(|known| name.starts_with(known))
            || SYNCED_MARKS.iter().any(|mark| folder.join(mark).exists())
    };
    let remote = mounts::serving(dir).filter(mounts::Mount::is_remote);
    let remote = remote.map(|mount| format!("on a network filesystem ({})", mount.kind));
    let place =
        remote.or_else(|| Some(format!("in the synced folder {}", dir.ancestors().find(is_synced)?.display())))?;
    Some(format!(
        "{} is {place}, where another machine can change it unseen; keep the palace on a local disk, and a replica there",
        dir.display()
    ))
}
