//! What must hold before a mount. Each refusal names the cause and the cure.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, anyhow, bail, ensure};
use nix::sys::resource::{Resource, getrlimit};

use super::{UnmountMode, detach};
use crate::chroma::SegmentId;
use crate::chroma::names::{self, Part};
use crate::daemon::control;
use crate::guard::PalaceGuard;
use crate::mount::host::Mount;
use crate::os::holders::{self, Holder};
use crate::os::locks::Lock;
use crate::os::processes::{self, Busy};
use crate::os::{disk, mounts, retry};

/// Removes the mounts that killed daemons have left at or above `path`, and returns where they were.
pub fn clear_dead(path: &Path) -> anyhow::Result<Vec<PathBuf>> {
    let mut cleared = Vec::new();
    while let Some(mount) = control::find(path).filter(control::Running::is_dead) {
        // Two commands that find the same dead mount must not both unmount, or the second would take the new one.
        let parent = File::open(mount.root.parent().unwrap_or(&mount.root)).ok();
        parent.as_ref().map(|dir| retry(&[10; 500], || Lock::Exclusive.try_take(dir).unwrap_or(false)));
        if control::find(path).as_ref() == Some(&mount) {
            detach(&mount.root, UnmountMode::Lazy)
                .with_context(|| format!("cannot clear the dead mount on {}", mount.root.display()))?;
            cleared.push(mount.root);
        }
    }
    Ok(cleared)
}

pub fn require_mountable(root: &Path) -> anyhow::Result<()> {
    let shown = root.display();
    ensure!(
        root.parent().is_some(),
        "the root directory cannot be mounted over; name the directory that holds the palace"
    );
    if let Some(mount) = mounts::serving(root).filter(mounts::Mount::is_remote) {
        bail!(
            "{shown} is on a network filesystem ({}), where other machines bypass the guard and SQLite's locks are unsafe; move the palace to a local disk",
            mount.kind
        );
    }
    if let Some(inner) = mounts::all().into_iter().find(|mount| mount.is_palacefs() && mount.point.starts_with(root)) {
        bail!("{} is already guarded, inside {shown}; run `palacefs unmount` on it first", inner.point.display());
    }
    match File::options().read(true).write(true).open("/dev/fuse") {
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {
            bail!("this user may not open /dev/fuse; as root, run `chmod 666 /dev/fuse`, which is its usual mode")
        }
        Err(error) => bail!(
            "/dev/fuse is not available ({error}); run `modprobe fuse` as root, or give the container `--device /dev/fuse`"
        ),
        Ok(_) => {}
    }
    ensure!(
        nix::unistd::geteuid().is_root() || processes::find_program("fusermount3").is_some(),
        "fusermount3 is not on the PATH; install the fuse3 package"
    );

    let own_output: Vec<_> = [1, 2].iter().filter_map(|fd| fs::read_link(format!("/proc/self/fd/{fd}")).ok()).collect();
    let databases: Vec<_> =
        names::find_palaces(root).iter().map(PathBuf::as_path).chain([root]).flat_map(names::databases).collect();
    let mut holders = Ok(Vec::new());
    // Editors start their servers together, and one may be reading its settings just now.
    retry(&[50, 200], || {
        let is_other = |holder: &Holder| !own_output.contains(&holder.path) && !holder.process.is_palacefs();
        holders = holders::holders(root, &databases).map(|all| Vec::from_iter(all.into_iter().filter(is_other)));
        !holders.iter().flatten().any(|holder| holder.is_file)
    });
    let mut holders = holders?;
    for Holder { process, path, .. } in holders.extract_if(.., |holder| !holder.is_file) {
        tracing::warn!(
            "{process} is inside {path:?}; by a relative path it finds the databases locked until it enters again"
        );
    }
    refuse(holders, root)?;
    holders::require_no_hidden_user(&databases)
}

/// Locks everyone else out of the covered databases that are in use, and returns those.
pub fn fence(mount: &Mount, palaces: &[Arc<PalaceGuard>]) -> anyhow::Result<Vec<PathBuf>> {
    let covered = mount.guard.root.dir();
    let in_use = palaces.iter().filter(|palace| palace.is_in_use()).map(|palace| palace.dir());
    let databases: Vec<_> = in_use.chain([covered.as_path()]).flat_map(names::databases).collect();
    for database in &databases {
        let shown = database.canonicalize().unwrap_or_else(|_| database.clone());
        match mount.attachment.fences.raise(database) {
            Err(error) if error.kind() == io::ErrorKind::ResourceBusy => {
                bail!(Busy(format!("another process is using {}; stop it and mount again", shown.display())));
            }
            // Neither can its clients.
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => {}
            outcome => outcome.with_context(|| format!("cannot lock {}", shown.display()))?,
        }
    }
    Ok(databases)
}

/// A process that cannot have the memory that it asks for is ended on the spot, and its mount would be dead.
pub fn require_memory(palaces: &[Arc<PalaceGuard>]) -> anyhow::Result<()> {
    /// Buffers and stacks, most of which are never touched, and what the allocator reserves beyond its data.
    const BASE: [(Resource, &str, u64); 2] =
        [(Resource::RLIMIT_DATA, "data", 1 << 30), (Resource::RLIMIT_AS, "as", 3 << 30)];
    let in_use = palaces.iter().filter(|palace| palace.is_in_use());
    let indexes = in_use.flat_map(|palace| fs::read_dir(palace.dir()).into_iter().flatten().flatten());
    let indexes = indexes.filter(|entry| entry.file_name().to_str().and_then(SegmentId::parse).is_some());
    let largest = indexes.map(|entry| disk::usage(&entry.path().join(Part::Data.name()))).max().unwrap_or(0);
    for (resource, name, base) in BASE {
        let (needed, (limit, _)) = (base + 2 * largest, getrlimit(resource)?);
        ensure!(
            limit >= needed,
            "this process's memory is limited to {limit} bytes, and the daemon may need {needed}; raise the limit, as with `prlimit --{name}=unlimited`"
        );
    }
    Ok(())
}

/// After the mount: nobody has a covered database open, and no unmounted `palacefs heal` is at work.
pub fn require_no_bypass(root: &Path, palaces: &[Arc<PalaceGuard>], databases: &[PathBuf]) -> anyhow::Result<()> {
    for palace in palaces {
        if File::open(palace.dir()).is_ok_and(|dir| matches!(Lock::Exclusive.try_take(&dir), Ok(false))) {
            bail!(Busy(format!("another palacefs command is working on {}; let it finish", palace.path().display())));
        }
    }
    let mut holders = holders::holders(root, databases)?;
    holders.retain(|holder| holder.is_named && !holder.process.is_palacefs());
    refuse(holders, root)
}

fn refuse(holders: Vec<Holder>, root: &Path) -> anyhow::Result<()> {
    let (root, list) = (root.display(), holders::describe(&holders));
    let cause = format!("these processes have files in {root} open, and would bypass the guard");
    ensure!(holders.is_empty(), Busy(format!("{cause}; stop them and mount again:{list}")));
    Ok(())
}

pub fn explain(error: io::Error, root: &Path, allow_other: bool) -> anyhow::Error {
    let cure = if allow_other && !nix::unistd::geteuid().is_root() {
        "--allow-other needs the line `user_allow_other` in /etc/fuse.conf"
    } else {
        "it takes fuse3, write access to the directory, a place that AppArmor allows, and in a container `--cap-add SYS_ADMIN`"
    };
    anyhow!("cannot mount {}: {}; {cure}", root.display(), error.to_string().trim())
}
