//! What must hold before a mount. Each refusal names the cause and the cure.

use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow, bail, ensure};
use nix::sys::resource::{Resource, getrlimit};

use super::{UnmountMode, detach};
use crate::chroma::SegmentId;
use crate::chroma::names::{self, DATABASE, Part};
use crate::guard::PalaceGuard;
use crate::ledger::migration;
use crate::mount::control;
use crate::mount::host::Mount;
use crate::os::holders::{self, Holder};
use crate::os::processes::{self, Busy};
use crate::os::{disk, mounts, retry};
use crate::store::State;

/// How long to wait for another palacefs that is mounting or unmounting the same directory.
const RIVAL_TIME: Duration = Duration::from_secs(30);

/// Removes the mounts that killed daemons have left at or above `path`, and returns where they were.
pub fn clear_dead(path: &Path) -> anyhow::Result<Vec<PathBuf>> {
    let mut cleared = Vec::new();
    while let Some(mount) = mounts::guarding(path).filter(control::is_dead) {
        // Two commands that find the same dead mount must not both unmount, or the second would take the new one.
        let parent = File::open(mount.point.parent().unwrap_or(&mount.point)).ok();
        parent.as_ref().map(|dir| retry(&[10; 500], || dir.try_lock().is_ok()));
        if mounts::all().contains(&mount) {
            detach(&mount.point, UnmountMode::Lazy)
                .with_context(|| format!("cannot clear the dead mount on {}", mount.point.display()))?;
            cleared.push(mount.point);
        }
    }
    Ok(cleared)
}

/// The directory, locked for as long as the daemon lives. `None` if another daemon has mounted it meanwhile.
pub fn claim(root: &Path) -> anyhow::Result<Option<File>> {
    let since = Instant::now();
    loop {
        let dir = File::open(root).with_context(|| format!("cannot open {}", root.display()));
        if mounts::guarding(root).is_some() {
            return Ok(None);
        }
        let dir = dir?;
        match dir.try_lock() {
            Ok(()) if mounts::guarding(root).is_some() => return Ok(None),
            Ok(()) => return Ok(Some(dir)),
            Err(TryLockError::WouldBlock) if since.elapsed() < RIVAL_TIME => {
                std::thread::sleep(Duration::from_millis(20))
            }
            Err(TryLockError::WouldBlock) => {
                let holders = holders::describe(&holders::holders(root, &[])?);
                let cure = "let it finish. After a lazy unmount it ends with the last process that has a file open";
                bail!(Busy(format!("another palacefs still works on {}; {cure}:{holders}", root.display())));
            }
            Err(TryLockError::Error(error)) => {
                return Err(error).with_context(|| format!("cannot lock {}", root.display()));
            }
        }
    }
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
    let mut holders = Vec::new();
    // Editors start their servers together, and one may be reading its settings just now.
    for pause in [0, 50, 200] {
        std::thread::sleep(Duration::from_millis(pause));
        holders = holders::holders(root, &databases)?;
        holders.retain(|holder| !own_output.contains(&holder.path) && !holder.process.is_palacefs());
        if !holders.iter().any(|holder| holder.is_file) {
            break;
        }
    }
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
    let covered = disk::path_of(&mount.guard.root.dir);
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
        if File::open(palace.dir()).is_ok_and(|dir| matches!(dir.try_lock(), Err(TryLockError::WouldBlock))) {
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

/// palacefs's own files are in formats that it knows, and in directories that it can write to.
pub fn require_usable_state(mount: &Mount, palaces: &[Arc<PalaceGuard>]) -> anyhow::Result<()> {
    let usable = State::of(&disk::path_of(&mount.guard.root.dir))?.require_usable();
    usable.with_context(|| format!("cannot guard {}", mount.guard.root.path().display()))?;
    for palace in palaces.iter().filter(|palace| palace.is_in_use()) {
        let check = || {
            let state = State::of(palace.dir())?;
            state.require_usable()?;
            migration::require_known(&palace.home()?)
        };
        check().with_context(|| format!("cannot guard {}", palace.path().display()))?;
    }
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

/// The directory to mount for `target`: its parent if it is a palace, or is to become one, and else itself.
pub fn root_for(target: &Path, is_configured: bool) -> anyhow::Result<PathBuf> {
    let real = disk::real_path(target)?;
    let plain: PathBuf = target.components().collect();
    if !is_configured && !names::is_any_palace(&real) {
        ensure!(
            fs::metadata(&real).with_context(|| format!("cannot mount {}", real.display()))?.is_dir(),
            "{} is not a directory",
            real.display()
        );
        require_inside(&real.join("palace"), &real)?;
        return Ok(real);
    }
    let root = real.parent().context("a palace cannot be the root directory")?;
    let named_parent = disk::real_path(std::path::absolute(&plain)?.parent().unwrap_or(root))?;
    require_inside(&plain, &named_parent)?;
    ensure!(
        !is_shared(root),
        "{} lies directly in {}, which is too much to mount over; move the palace into a directory of its own, such as ~/.mempalace/palace, and set palace_path in MemPalace's config.json",
        real.display(),
        root.display()
    );
    Ok(root.to_owned())
}

/// Whoever follows a symlink out of the mount is out of the guard's sight.
fn require_inside(palace: &Path, root: &Path) -> anyhow::Result<()> {
    for link in [palace.to_owned(), palace.join(DATABASE)].into_iter().filter(|path| path.is_symlink()) {
        let real = disk::real_path(&link)?;
        if link.ends_with(DATABASE) {
            bail!(
                "{} is a symlink to {}, which the guard would not see; move the database into the palace",
                link.display(),
                real.display()
            );
        }
        ensure!(
            real.starts_with(root),
            "{} is a symlink to {real}, which a mount on {} would not cover; run `palacefs mount {real}` instead",
            link.display(),
            root.display(),
            real = real.display()
        );
    }
    Ok(())
}

/// The home directory and its like, in which all kinds of programs keep files open.
fn is_shared(dir: &Path) -> bool {
    const SYSTEM: &str = "/ /home /tmp /var /var/tmp /var/lib /usr /usr/local /opt /etc /srv /mnt /media /run /dev/shm";
    const IN_HOME: &str = "Desktop Documents Downloads .config .cache .local .local/share .local/state";
    let account = nix::unistd::User::from_uid(nix::unistd::getuid()).ok().flatten().map(|user| user.dir);
    let mut homes =
        [std::env::home_dir(), account].into_iter().flatten().filter_map(|home| disk::real_path(&home).ok());
    SYSTEM.split(' ').any(|system| dir == Path::new(system))
        || homes.any(|home| home.starts_with(dir) || IN_HOME.split(' ').any(|name| dir == home.join(name)))
}
