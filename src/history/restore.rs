//! Makes a palace and MemPalace's other files again from the ledger, as they were at one moment.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, ensure};
use serde::Serialize;

use super::Past;
use super::timeline::has_new_vector;
use crate::chroma::DrawerId;
use crate::chroma::image::Image;
use crate::chroma::index::Fingerprint;
use crate::chroma::names::{self, DATABASE, KNOWLEDGE_GRAPH};
use crate::heal::rebuild::{self, Written};
use crate::index::Progress;
use crate::index::draft::{Draft, WriterLock};
use crate::index::generation::{self, Edits, Generation};
use crate::ledger::catalogues::{self, Known};
use crate::ledger::files::{FileVersion, Files, require_recorded};
use crate::ledger::moment::Moment;
use crate::ledger::{History, Home, Ledger, Origin, Scope, Version};
use crate::mempalace;
use crate::mempalace::files::{self, LOGSTREAM, Place, Places};
use crate::os::disk::{self, Access};
use crate::os::retry;
use crate::snapshot::alarm::has_shrunk;
use crate::snapshot::manifest::Summary;
use crate::snapshot::restore::{self, exported_name};
use crate::snapshot::{SnapshotStore, StoreLock};
use crate::sqlite::Direct;
use crate::store::now;

/// What a restore does to the drawers that the ledger last knew the palace to have.
#[derive(Default, Serialize)]
pub struct Effect {
    /// Added since, and not in the restored palace.
    pub removed: usize,
    /// Changed since.
    pub reverted: usize,
    /// Deleted since.
    pub returned: usize,
}

/// Whose ledger it is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Provenance {
    Own,
    /// It is from a replica, and knows nothing of what this machine has, or where.
    Replica,
}

pub struct Plan {
    pub moment: Moment,
    /// Set if the palace has no drawers any more, and the last moment at which it had some is taken for the latest.
    pub emptied_at: Option<u64>,
    /// The catalogue is not the latest.
    pub is_older: bool,
    /// The logstream that is there was started afresh after a removal, and is behind the one among the files.
    replaces_logstream: bool,
    provenance: Provenance,
    home: Home,
    stored: Files,
    files: Vec<FileVersion>,
    places: Places,
}

impl Plan {
    /// `time` is `None` for the latest state. `in_place` is false for a copy, which has no peers.
    pub fn new(
        past: &Past,
        time: Option<u64>,
        places: Places,
        in_place: bool,
        provenance: Provenance,
    ) -> anyhow::Result<Self> {
        let all = &past.catalogues.0;
        let mut at = all.iter().rposition(|(since, _)| time.is_none_or(|time| *since <= time)).unwrap_or(0);
        let (latest, mut emptied_at) = (all.len() - 1, None);
        if time.is_none() {
            // MemPalace makes an empty palace as soon as the old one is gone.
            let mut filled = (0..=latest).rev().map(|n| has_drawers(past, &all[n].1).map(|has| has.then_some(n)));
            at = filled.find_map(Result::transpose).transpose()?.unwrap_or(latest);
            emptied_at = all.get(at + 1).map(|(since, _)| *since);
        }
        let is_own = provenance == Provenance::Own;
        let read = if is_own { Moment::read } else { Moment::read_partly };
        let (mut moment, stored) = (read(&past.home, &all[at].1, time)?, Files::read(&past.home)?);
        moment.damage.extend(catalogues::damage(&past.home)?.into_iter().chain(stored.damage.clone()));
        let (home, places) = (past.home.clone(), places.with_recorded(stored.places()?.as_ref().filter(|_| is_own)));
        let is_past = |name: &Path, version: &Version| {
            time.is_none_or(|time| version.time <= time) || (in_place && name == Path::new(LOGSTREAM))
        };
        let (mut files, covered) = (stored.at(is_past)?, places.reached(|dir| home.location().reach(dir)));
        let replaces_logstream = time.is_none() && take_from_before_removal(&mut files, &stored, &all[at].1, &covered)?;
        if !is_own && in_place {
            files.iter_mut().for_each(|file| file.address.place = places.place_for(&file.address));
        }
        let replaces_logstream = if is_own { replaces_logstream } else { has_fresh_logstream(&files, &places) };
        Ok(Self {
            moment,
            emptied_at,
            is_older: all[at].1 != all[latest].1,
            replaces_logstream,
            provenance,
            home,
            stored,
            files,
            places,
        })
    }

    pub fn drawers(&self) -> Vec<(&str, usize)> {
        self.moment.collections().map(|(listed, history)| (&*listed.name, self.moment.drawers(history).len())).collect()
    }

    /// How many drawers have a state that was found by comparison after the moment, and may be from before it.
    pub fn uncertain(&self) -> usize {
        let in_one = |history: &History| {
            let next = |versions: &[Version]| versions.get(self.moment.until(versions).len()).copied();
            let later: Vec<_> = history.all().filter_map(|(_, versions)| next(versions)).collect();
            // A guard was at work by the time of the first row that it saw.
            let guarded = later.iter().filter(|one| one.origin == Origin::Queue).map(|one| one.time).min();
            later
                .iter()
                .filter(|one| one.origin == Origin::Comparison && one.time <= guarded.unwrap_or(u64::MAX))
                .count()
        };
        self.moment.histories.iter().map(in_one).sum()
    }

    /// The collections that went with far more drawers than their successors have: each with its count, and when it went.
    pub fn left_behind<'a>(&self, past: &'a Past) -> anyhow::Result<Vec<(&'a str, usize, u64)>> {
        let (mut found, present) = (Vec::new(), self.drawers());
        for Known { listed, dropped, .. } in past.catalogues.known() {
            let is_other = self.moment.image.collection(listed.id).is_none() && !names::is_temporary(&listed.name);
            let Some((dropped, dimension)) = dropped.zip(listed.dimension).filter(|_| is_other) else { continue };
            let ledger = Ledger::new(&past.home, listed.id, dimension);
            // This is for a warning, which must not stand in the way of the restore.
            let had = ledger.read_remains(Scope::Heads)?.live().count();
            let has = present.iter().find(|(name, _)| *name == listed.name).map_or(0, |(_, count)| *count);
            found.extend(has_shrunk(had as u64, has as u64).then_some((&*listed.name, had, dropped)));
        }
        Ok(found)
    }

    pub fn effect(&self, past: &Past) -> anyhow::Result<Effect> {
        let (mut effect, latest) = (Effect::default(), &past.catalogues.0[past.catalogues.0.len() - 1].1);
        for (listed, history) in self.moment.collections() {
            let (mut reader, is_live) = (history.reader(), latest.collection(listed.id).is_some());
            for (_, all) in history.in_order() {
                let (then, exists) =
                    (self.moment.until(all), |versions: &[Version]| versions.last().is_some_and(Version::exists));
                match (exists(then), is_live && exists(all)) {
                    (false, true) => effect.removed += 1,
                    (true, false) => effect.returned += 1,
                    (true, true) if then.len() < all.len() => {
                        let ends = [then[then.len() - 1], all[all.len() - 1]];
                        let differs =
                            reader.fields(then)? != reader.fields(all)? || has_new_vector(&mut reader, &ends)?;
                        effect.reverted += usize::from(differs);
                    }
                    _ => {}
                }
            }
        }
        let is_new = |id| self.moment.image.collection(id).is_none_or(|then| then.dimension.is_none());
        for listed in latest.collections.iter().filter(|listed| is_new(listed.id)) {
            let ledger = listed.dimension.map(|dimension| Ledger::new(&past.home, listed.id, dimension));
            effect.removed +=
                ledger.map(|ledger| ledger.read_some(Scope::Heads)).transpose()?.map_or(0, |all| all.live().count());
        }
        Ok(effect)
    }

    /// The files that are not as they should be, each with where it belongs. A logstream that exists is left alone.
    pub fn files_to_write(&self) -> io::Result<Vec<(&FileVersion, PathBuf)>> {
        let mut all = Vec::new();
        for (file, path) in self.files.iter().filter_map(|file| Some((file, self.places.path(&file.address)?))) {
            let is_kept = self.keeps(&file.address.name) && path.try_exists()?;
            let is_present = self.provenance == Provenance::Own && self.stored.is_present(file, &path)?;
            all.extend((!is_kept && !is_present).then_some((file, path)));
        }
        all.sort_by(|(_, a), (_, b)| a.cmp(b));
        Ok(all)
    }

    /// Whether a file of this name stays as it is, if it is there.
    fn keeps(&self, name: &Path) -> bool {
        name == Path::new(LOGSTREAM) && !self.replaces_logstream
    }

    /// Puts these files in their places, and leaves the palace as it is. The ledger first gets what they replace.
    /// Returns a time by which that can be restored, if there was anything.
    pub fn replace_files(&self, files: &[(&FileVersion, PathBuf)]) -> anyhow::Result<Option<u64>> {
        let mut replaced = Vec::new();
        for (file, path) in files {
            replaced.extend(path.try_exists()?.then_some(&file.address));
        }
        let mut recorded = None;
        if !replaced.is_empty() {
            require_recorded(&self.home, &self.places, &replaced).context("nothing was changed")?;
            // Of two versions in one second, only the later can be asked for.
            let time = *recorded.insert(now());
            retry(&[50; 20], || now() > time);
        }
        self.write_files(files).map(|()| recorded)
    }

    fn write_files(&self, files: &[(&FileVersion, PathBuf)]) -> anyhow::Result<()> {
        restore::require_closed(&Vec::from_iter(files.iter().map(|(_, path)| path.clone())))?;
        let palace = self.places.dir(Place::Palace).context("there is no palace")?;
        let has_moved = self.provenance == Provenance::Replica || self.stored.has_moved(palace)?;
        for (file, path) in files {
            let is_config = file.address.place == Place::Config && file.address.name == Path::new(mempalace::CONFIG);
            let Some(dir) = path.parent().filter(|_| is_config && has_moved) else {
                self.write_file(file, path)?;
                continue;
            };
            let mut config = Vec::new();
            self.stored.write(file, &mut config)?;
            let stays = |named: &Path| self.provenance == Provenance::Own && names::is_any_palace(named);
            let config = mempalace::config_leading_to(config, dir, palace, stays);
            files::put(path, file.mode, |mut out| out.write_all(&config))
                .with_context(|| format!("cannot write {}", path.display()))?;
        }
        Ok(())
    }

    /// The files from a replica that have no place on this machine, where MemPalace has another palace.
    pub fn unplaced(&self) -> impl Iterator<Item = &FileVersion> {
        let is_unplaced = |file: &&FileVersion| self.places.dir(file.address.place).is_none();
        self.files.iter().filter(is_unplaced).filter(|_| self.provenance == Provenance::Replica)
    }

    /// Writes files from outside the palace into the one at `dir`.
    fn write_inside<'a>(&self, dir: &Path, files: impl Iterator<Item = &'a FileVersion>) -> anyhow::Result<()> {
        let has_own_graph = dir.join(KNOWLEDGE_GRAPH).exists();
        files
            .filter(|file| disk::stays_inside(&file.address.name))
            .try_for_each(|file| self.write_file(file, &dir.join(exported_name(&file.address, has_own_graph))))
    }

    /// Puts the palace and all files in their places. Returns the snapshot of what there was, if there was anything.
    /// `ready` is run when the new palace is written, and the old one still in place.
    pub fn replace(
        &self,
        store: &SnapshotStore,
        lock: &StoreLock,
        progress: Progress<'_>,
        ready: impl FnOnce() -> anyhow::Result<()>,
    ) -> anyhow::Result<(Gaps, Option<Summary>)> {
        let palace = store.uncover(self.places.dir(Place::Palace).context("there is no palace")?);
        let (mut outside, mut gaps) = (self.files_to_write()?, Gaps::default());
        outside.retain(|(file, _)| file.address.place != Place::Palace);
        let fill = |draft: &Path| {
            gaps = self.write_palace(draft, progress)?;
            self.write_inside(draft, self.unplaced())?;
            files::carry_over(&palace, draft, |name| self.keeps(name) || !draft.join(name).exists())?;
            ready()
        };
        let paths: Vec<_> = outside.iter().map(|(_, path)| path.clone()).collect();
        let replaced = restore::replace(store, lock, &self.places, &paths, &|_, _| {}, fill)?;
        self.write_files(&outside).context("the palace is restored, but not all of MemPalace's other files are")?;
        Ok((gaps, replaced))
    }

    fn write_file(&self, file: &FileVersion, path: &Path) -> anyhow::Result<()> {
        files::put(path, file.mode, |out| self.stored.write(file, out))
            .with_context(|| format!("cannot write {}", path.display()))
    }

    /// Writes a palace that stands by itself at `target`, with the files from outside it.
    pub fn export(&self, target: &Path, progress: Progress<'_>) -> anyhow::Result<Gaps> {
        restore::write_new(target, |dir| {
            let gaps = self.write_palace(dir, progress)?;
            self.write_inside(dir, self.files.iter().filter(|file| file.address.place != Place::Palace)).map(|()| gaps)
        })
    }

    /// Makes the palace at `dir`, which does not exist yet.
    fn write_palace(&self, dir: &Path, progress: Progress<'_>) -> anyhow::Result<Gaps> {
        let owner = Access::of(&dir.parent().context("a palace cannot be the root directory")?.metadata()?);
        let (database, image) = (dir.join(DATABASE), &self.moment.image);
        owner.with_mode(0o700).ensure_dir(dir)?;
        owner.with_mode(0o600).create(&database)?;
        let collections = rebuild::write_catalogue(image, &database)?;
        let written = rebuild::write_drawers(&self.moment, collections, &database, &|_, _| {})?;
        let has_vectors = |one: &&Written| one.drawers.iter().any(|(_, vector)| vector.is_some());
        // SQLite builds its full-text index on one core, while the graphs take what is left.
        std::thread::scope(|scope| {
            let finished = scope.spawn(|| rebuild::finish(image, &database, written.iter().filter(has_vectors)));
            let mut all = written.iter().zip(&self.moment.histories).filter(|(one, _)| has_vectors(one));
            let built = all.try_for_each(|(one, history)| write_index(dir, one, history, progress));
            finished.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)).and(built)
        })?;
        let inside = self
            .files
            .iter()
            .filter(|file| file.address.place == Place::Palace && disk::stays_inside(&file.address.name));
        for file in inside.filter(|file| file.address.name.file_name().is_some_and(files::bears_on_data)) {
            self.write_file(file, &dir.join(&file.address.name))?;
        }
        disk::sync(dir)?;
        let lacking = |one: &Written| {
            Vec::from_iter(one.drawers.iter().filter(|(_, vector)| vector.is_none()).map(|(id, _)| id.clone()))
        };
        let unreadable = written.iter().flat_map(|one| one.unreadable.clone()).collect();
        Ok(Gaps { without_vector: written.iter().flat_map(lacking).collect(), unreadable })
    }
}

/// What the ledger did not have.
#[derive(Default, Serialize)]
pub struct Gaps {
    pub without_vector: Vec<DrawerId>,
    pub unreadable: Vec<DrawerId>,
}

/// Where the palace `image` has been removed, and one of MemPalace's directories with it, puts that directory's files as
/// they were then in the place of any that were made afresh. Returns whether the logstream is among those.
fn take_from_before_removal(
    files: &mut Vec<FileVersion>,
    stored: &Files,
    image: &Image,
    places: &Places,
) -> io::Result<bool> {
    let Some(last) = stored.last_number_with(image)? else { return Ok(false) };
    let (before, mut replaces_logstream) = (stored.at(|_, version| version.seq <= last)?, false);
    let dir = |file: &FileVersion| places.dir(file.address.place);
    let has_survived = |file: &&FileVersion| places.path(&file.address).is_some_and(|path| file.has_survived(&path));
    let intact: Vec<_> = before.iter().filter(has_survived).map(dir).collect();
    for old in before.into_iter().filter(|file| !intact.contains(&dir(file))) {
        match files.iter_mut().find(|file| file.address == old.address) {
            Some(later) if old.address.name != Path::new(LOGSTREAM) => *later = old,
            Some(later) if old.last_row > later.last_row => (*later, replaces_logstream) = (old, true),
            Some(_) => {}
            None => files.push(old),
        }
    }
    Ok(replaces_logstream)
}

/// Whether the logstream that is there has fewer events than the one among `files`.
fn has_fresh_logstream(files: &[FileVersion], places: &Places) -> bool {
    let last_row = |path| files::last_event(&mut Direct::new(path, Duration::from_secs(1))).ok();
    let is_ahead =
        |file: &FileVersion| places.path(&file.address).and_then(last_row).is_some_and(|row| row < file.last_row);
    files.iter().filter(|file| file.address.name == Path::new(LOGSTREAM)).any(is_ahead)
}

fn has_drawers(past: &Past, image: &Image) -> anyhow::Result<bool> {
    for listed in image.collections.iter().filter(|listed| !names::is_temporary(&listed.name)) {
        let Some(dimension) = listed.dimension else { continue };
        if Ledger::new(&past.home, listed.id, dimension).read_some(Scope::Heads)?.live().next().is_some() {
            return Ok(true);
        }
    }
    Ok(false)
}

fn write_index(palace: &Path, written: &Written, history: &History, progress: Progress<'_>) -> anyhow::Result<()> {
    let Written { collection, head, drawers, .. } = written;
    ensure!(collection.unknown.is_none(), "{} is of a kind that palacefs does not know", collection.name);
    let (puts, places): (Vec<_>, Vec<_>) =
        drawers.iter().filter_map(|(id, place)| Some((id.clone(), (*place)?))).unzip();
    let edits = Edits { puts, fetch: &|n| history.vector(places[n]), removals: Vec::new(), covered: *head };
    let live = palace.join(collection.segment.to_string());
    let draft = || Draft::at(disk::with_suffix(&live, ".new"), &live);
    if let Generation::Built(draft, _) = generation::next(collection, None, &edits, draft, progress)? {
        draft.publish(Fingerprint::default(), &WriterLock::default())?;
    }
    Ok(())
}
