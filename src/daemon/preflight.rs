//! What must hold before any guard starts. Each refusal names the cause and the cure.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, bail, ensure};

use super::control::{self, Running};
use crate::chroma::names::{self, DATABASE};
use crate::guard::{Guard, PalaceGuard};
use crate::ledger::migration;
use crate::os::locks::{self, Lock};
use crate::os::processes::Busy;
use crate::os::users;
use crate::os::{disk, holders};
use crate::store::State;

/// How long to wait for another palacefs that is starting or ending on the same directory.
const RIVAL_TIME: Duration = Duration::from_secs(30);

/// The directory, locked for as long as the daemon lives. Or else the guard that has come meanwhile.
pub fn claim(root: &Path) -> anyhow::Result<Result<File, Running>> {
    let since = Instant::now();
    loop {
        let dir = locks::for_dir(root).with_context(|| format!("cannot open {}", root.display()));
        if let Some(running) = control::find(root) {
            return Ok(Err(running));
        }
        let dir = dir?;
        match Lock::Exclusive.try_take(&dir) {
            Ok(true) if control::find(root).is_some() => {}
            Ok(true) => return require_no_inner_guard(root).map(|()| Ok(dir)),
            Ok(false) if since.elapsed() < RIVAL_TIME => std::thread::sleep(Duration::from_millis(20)),
            Ok(false) => {
                let holders = holders::describe(&holders::holders(root, &[])?);
                let cure = "let it finish. After a lazy unmount it ends with the last process that has a file open";
                bail!(Busy(format!("another palacefs still works on {}; {cure}:{holders}", root.display())));
            }
            Err(error) => {
                return Err(error).with_context(|| format!("cannot lock {}", root.display()));
            }
        }
    }
}

fn require_no_inner_guard(root: &Path) -> anyhow::Result<()> {
    let Some(inner) = names::find_any_palaces(root).iter().find_map(|palace| control::find(palace)) else {
        return Ok(());
    };
    let (shown, stop) = (inner.root.display(), inner.front_end.stop());
    bail!("{shown} is already guarded, inside {}; run `palacefs {stop}` on it first", root.display())
}

/// palacefs's own files are in formats that it knows, and in directories that it can write to.
pub fn require_usable_state(guard: &Guard, palaces: &[Arc<PalaceGuard>]) -> anyhow::Result<()> {
    let usable = State::of(&guard.root.dir())?.require_usable();
    usable.with_context(|| format!("cannot guard {}", guard.root.path().display()))?;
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

/// The directory to guard for `target`: its parent if it is a palace, or is to become one, and else itself.
pub fn root_for(target: &Path, is_configured: bool) -> anyhow::Result<PathBuf> {
    let real = disk::real_path(target)?;
    let plain: PathBuf = target.components().collect();
    if !is_configured && !names::is_any_palace(&real) {
        ensure!(
            fs::metadata(&real).with_context(|| format!("cannot guard {}", real.display()))?.is_dir(),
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
        "{} lies directly in {}, which is too much to guard; move the palace into a directory of its own, such as ~/.mempalace/palace, and set palace_path in MemPalace's config.json",
        real.display(),
        root.display()
    );
    Ok(root.to_owned())
}

/// Whoever follows a symlink out of the root is out of the guard's sight.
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
            "{} is a symlink to {real}, which a guard on {} would not cover; run `palacefs mount {real}` instead",
            link.display(),
            root.display(),
            real = real.display()
        );
    }
    Ok(())
}

/// The home directory and its like, in which all kinds of programs keep files open.
fn is_shared(dir: &Path) -> bool {
    const SYSTEM: &str = "/home /tmp /var /var/tmp /var/lib /usr /usr/local /opt /etc /srv /mnt /media /run /dev/shm \
                          /Users /Volumes /private/tmp /private/var";
    const IN_HOME: &str = "Desktop Documents Downloads .config .cache .local .local/share .local/state Library \
                           AppData AppData/Local AppData/Roaming";
    let account = users::own_home();
    let mut homes =
        [std::env::home_dir(), account].into_iter().flatten().filter_map(|home| disk::real_path(&home).ok());
    dir.parent().is_none()
        || SYSTEM.split(' ').any(|system| dir == Path::new(system))
        || homes.any(|home| home.starts_with(dir) || IN_HOME.split(' ').any(|name| dir == home.join(name)))
}
