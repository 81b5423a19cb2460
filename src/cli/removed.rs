//! Palaces that were removed from MemPalace's directories.
//!
//! MemPalace starts afresh without a word, and after `~/.mempalace` was removed it does so in another directory. A command
//! that is given no path then finds the new palace, which has none of the old one's history.

use std::path::{Path, PathBuf};
use std::time::Duration;

use super::output::{clean, note};
use super::palace_client::Daemons;
use crate::chroma::CollectionId;
use crate::chroma::names::{self, DATABASE};
use crate::guard::upkeep::Daemon;
use crate::ledger::Home;
use crate::ledger::catalogues::Catalogues;
use crate::mempalace;
use crate::os::disk;
use crate::os::processes::shell_word;
use crate::snapshot::alarm;
use crate::sqlite::{Direct, Mode};

/// Those other than `present` whose drawers are in their own history alone.
pub fn before(present: &Path) -> Vec<PathBuf> {
    find(present).inspect_err(|error| tracing::debug!("cannot look for removed palaces: {error:#}")).unwrap_or_default()
}

/// Says where else lost memories may be, if the user has left it to palacefs to find the palace.
pub fn mention(given: Option<&Path>, present: &Path) {
    for palace in if given.is_none() { before(present) } else { Vec::new() } {
        let palace = palace.to_string_lossy();
        note(clean(format_args!(
            "MemPalace's earlier palace at {palace} was removed; `palacefs restore {}` brings it back",
            shell_word(&palace)
        )));
    }
}

fn find(present: &Path) -> anyhow::Result<Vec<PathBuf>> {
    let mut removed = Vec::new();
    for dir in mempalace::config_dirs()? {
        let palace = disk::real_path(&dir.join("palace"))?;
        if palace == present || !matches!(palace.join(DATABASE).try_exists(), Ok(false)) {
            continue;
        }
        let home = Daemons.home(&palace)?;
        let last = last_collections(&home)?;
        if !last.is_empty() && !lives_on(&home, &last, present)? {
            removed.push(palace);
        }
    }
    Ok(removed)
}

/// Of the last catalogue in which any had drawers.
fn last_collections(home: &Home) -> anyhow::Result<Vec<CollectionId>> {
    let Catalogues(all) = Catalogues::read(home)?;
    let mut filled = all.iter().map(|(_, image)| {
        Vec::from_iter(image.collections.iter().filter(|one| one.dimension.is_some()).map(|one| one.id))
    });
    Ok(filled.rfind(|ids| !ids.is_empty()).unwrap_or_default())
}

/// A palace that was moved, copied or restored to another place has the same collections there.
fn lives_on(removed: &Home, collections: &[CollectionId], present: &Path) -> anyhow::Result<bool> {
    // A history that has expired beyond the removal cannot show that any more.
    if Daemons.home(present)?.about()?.is_some_and(|about| about.horizon > removed.last_written()) {
        return Ok(true);
    }
    let mut elsewhere = Vec::new();
    let others = removed.location().palaces().into_iter().filter(|other| !names::looks_like_backup(other));
    for other in others.chain([present.to_owned()]).filter(|other| names::is_palace(other)) {
        // An earlier copy lacks what came since, and one that cannot be read shows nothing.
        let home =
            Daemons.home(&other).ok().filter(|home| other == present || home.last_written() >= removed.last_written());
        let catalogues = home.and_then(|home| Catalogues::read(&home).ok());
        elsewhere.extend(catalogues.iter().flat_map(Catalogues::known).map(|known| known.listed.id));
    }
    if !collections.iter().all(|id| elsewhere.contains(id)) && !Daemons.is_gated(present) {
        let count =
            alarm::count(&mut Direct::new(present.join(DATABASE), Duration::from_secs(1)), Mode::Inspect, false);
        elsewhere.extend(count.into_iter().flat_map(|count| count.ids.into_values()));
    }
    Ok(collections.iter().all(|id| elsewhere.contains(id)))
}
