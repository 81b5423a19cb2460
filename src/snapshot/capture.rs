//! Taking a snapshot of a palace that is in use.
//!
//! The databases are frozen at one moment, and the indexes are taken as they are at that moment: never behind the
//! watermark in the copy, never ahead of its queue. Under a mount a published index never changes, so holding its files
//! open is enough. Without one they are copied before the databases are let go.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Seek};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use rayon::prelude::*;

use super::blocks::{self, Blocks};
use super::manifest::{Block, Content, Entry, Kind, Manifest, Name, Summary};
use super::{SnapshotStore, StoreLock, alarm, soundness};
use crate::chroma::index::{Files, Fingerprint, Health};
use crate::chroma::names::{self, DATABASE, Part};
use crate::chroma::{Flaw, SegmentId};
use crate::index::Progress;
use crate::mempalace::files::{OtherFile, Place, Places};
use crate::os::crash;
use crate::os::disk::{self, Durability, if_found, with_suffix};
use crate::os::file::{FileAt, Meta, Stat};
use crate::os::locks::Lock;
use crate::sqlite::SIDECARS;
use crate::sqlite::copy::LiveCopy;
use crate::sqlite::{Mode, UnlockedDb};
use crate::store::{DIR, StateDir};

const ATTEMPTS: u32 = 20;

pub struct Request<'a> {
    pub palace: &'a Path,
    pub places: &'a Places,
    pub name: Option<&'a str>,
    pub kind: Kind,
    /// Told how many of how many megabytes have been stored.
    pub progress: Progress<'a>,
}

/// A file, directory or symlink to be stored.
struct Item {
    path: PathBuf,
    /// For one of MemPalace's files outside the palace: its place, and its signature.
    outside: Option<(Place, String)>,
    meta: Meta,
    /// Where it is found under the mount.
    real: PathBuf,
    /// Its bytes as of the frozen moment, if they are not at `real`.
    frozen: Option<Arc<File>>,
}

impl Item {
    fn frozen(path: PathBuf, meta: Meta, frozen: Option<Arc<File>>) -> Self {
        Self { path, outside: None, meta, real: PathBuf::new(), frozen }
    }

    fn place(&self) -> Place {
        self.outside.as_ref().map_or(Place::Palace, |(place, _)| *place)
    }

    fn is_database(&self) -> bool {
        names::is_database(&self.path)
            && self.meta.is_file()
            && (self.outside.is_some() || self.path.components().count() == 1)
    }

    fn segment(&self) -> Option<SegmentId> {
        SegmentId::parse(self.path.to_str()?).filter(|_| self.meta.is_dir())
    }
}

fn walk(dir: &Path, path: PathBuf, items: &mut Vec<Item>) -> io::Result<()> {
    let real = dir.join(&path);
    let Some(meta) = if_found(real.lstat())? else { return Ok(()) };
    let children = if meta.is_dir() { if_found(fs::read_dir(&real))? } else { None };
    let mut names =
        children.into_iter().flatten().map(|entry| Ok(entry?.file_name())).collect::<io::Result<Vec<_>>>()?;
    if path.as_os_str().is_empty() {
        // These databases are copied through SQLite. `disk::names_to_look_at` says why their journals are left alone.
        let is_copied = |database: &str| {
            names::is_database(database.as_ref()) && real.join(database).lstat().is_ok_and(|meta| meta.is_file())
        };
        names.retain(|name| !disk::journal_of(name).is_some_and(is_copied));
    }
    names.sort();
    items.push(Item { path: path.clone(), outside: None, meta, real, frozen: None });
    names.into_iter().filter(|name| name != DIR).try_for_each(|name| walk(dir, path.join(name), items))
}

/// What is in the palace at `dir`, and MemPalace's files in the other `places`.
fn survey(store: &SnapshotStore, dir: &Path, places: &Places) -> io::Result<Vec<Item>> {
    let mut items = Vec::new();
    walk(dir, PathBuf::new(), &mut items)?;
    for file in places.reached(|dir| store.uncover(dir)).files(false)? {
        let (signature, OtherFile { address, path, meta }) = (file.signature(), file);
        let outside = Some((address.place, signature));
        items.push(Item { path: address.name, outside, meta, real: path, frozen: None });
    }
    Ok(items)
}

/// Changes whenever a file of the palace at `dir` is written, or one in the other `places`.
pub fn signature(store: &SnapshotStore, dir: &Path, places: &Places) -> io::Result<String> {
    let mut sum = blake3::Hasher::new();
    let counts =
        |item: &&Item| item.meta.is_file() && item.meta.len() > 0 && !item.path.to_string_lossy().ends_with("-shm");
    for Item { path, meta, outside, .. } in survey(store, dir, places)?.iter().filter(counts) {
        sum.update(
            format!("{path:?} {} {} {:?} {outside:?}\n", meta.inode(), meta.len(), meta.modified_at()).as_bytes(),
        );
    }
    Ok(sum.finalize().to_hex()[..32].to_owned())
}

pub fn create(store: &SnapshotStore, lock: &StoreLock, request: &Request<'_>) -> anyhow::Result<Summary> {
    let outcome = capture(store, request);
    // Gives back the scratch space, and after a failure the blocks too.
    let swept = if outcome.is_ok() { Ok(store.clear_scratch()?) } else { store.sweep(lock) };
    swept.unwrap_or_else(|error| tracing::warn!("cannot tidy the snapshot store: {error:#}"));
    outcome.with_context(|| format!("cannot take a snapshot of {}", request.palace.display()))
}

fn capture(store: &SnapshotStore, request: &Request<'_>) -> anyhow::Result<Summary> {
    let (all, palace) = (store.list()?, store.key(request.palace));
    let is_free = |name: &String| all.iter().all(|other| other.name != *name && other.id != *name);
    if let Some(name) = request.name {
        ensure!(!name.trim().is_empty() && name.len() <= 200, "a snapshot's name must have 1 to 200 bytes");
        ensure!(
            is_free(&name.to_owned()),
            "there is already a snapshot {name:?}; choose another name, or delete that one"
        );
    }
    let dir = store.uncover(request.palace);
    let signature = signature(store, &dir, request.places)?;
    store.clear_scratch()?;
    let scratch = store.state.enter(StateDir::Scratch)?;
    let PalaceCopy { time, items, databases } = freeze(store, request, &dir, &scratch)?;
    crash::point("snapshot-frozen");

    let stamp = names::stamp(time);
    let prefix = match request.kind {
        Kind::Automatic => "auto-",
        Kind::PreRestore => "before-restore-",
        Kind::Manual | Kind::Damaged => "",
    };
    let name = request.name.map_or_else(|| names::first_free(format!("{prefix}{stamp}"), is_free), str::to_owned);
    let flaw = databases.iter().find_map(|(name, copy)| soundness::flaw(name, copy).transpose()).transpose()?;
    flaw.iter().for_each(|flaw| tracing::warn!("{:?} is damaged, and is stored as it is: {flaw}", request.palace));
    let chroma = databases.into_iter().find(|(name, _)| name == Path::new(DATABASE));
    let counted = chroma.map(|(_, path)| alarm::count(&mut UnlockedDb { path }, Mode::Inspect, true));
    let alarm::Count { drawers, ids, samples } = match counted {
        Some(Err(error)) if flaw.is_none() && !error.is::<Flaw>() => return Err(error),
        counted => counted.and_then(Result::ok).unwrap_or_default(),
    };
    let previous = all.iter().rev().filter(|other| other.palace == palace).find_map(|other| store.load(other).ok());
    let (entries, added_bytes) = store_items(&store.blocks(), &items, previous.as_ref(), request.progress)?;
    let bytes = entries.iter().map(|entry| if let Content::File { len, .. } = entry.content { len } else { 0 }).sum();
    let id = format!("{stamp}-{:08x}", fastrand::u32(..));
    let summary = Summary {
        id,
        name,
        palace,
        time,
        kind: request.kind,
        drawers,
        bytes,
        added_bytes,
        signature,
        ids,
        checked: true,
        flaw,
    };

    disk::sync(&store.state.path(StateDir::Blocks))?;
    crash::point("snapshot-stored");
    let manifest = Manifest { summary, entries, samples };
    store.state.files().replace(
        &store.manifest_path(&manifest.summary.id),
        manifest.encode()?.as_bytes(),
        Durability::Synced,
    )?;
    Ok(manifest.summary)
}

fn freeze(store: &SnapshotStore, request: &Request<'_>, dir: &Path, scratch: &Path) -> anyhow::Result<PalaceCopy> {
    let mut items = survey(store, dir, request.places)?;
    ensure!(items.first().is_some_and(|item| item.outside.is_none()), "it does not exist");
    let mut databases: Vec<_> = items.extract_if(.., |item| item.is_database()).collect();
    // Chroma's first, since it is the one that holds writers up.
    databases.sort_by_key(|item| item.path != Path::new(DATABASE));
    let mut copies = Vec::new();
    for (n, item) in databases.iter().enumerate() {
        // Through the mount, where the locks are.
        let home = request.places.dir(item.place()).unwrap_or(request.palace);
        copies.push(LiveCopy::begin(&home.join(&item.path), &scratch.join(n.to_string()))?);
        items.retain(|other| {
            other.place() != item.place() || SIDECARS.iter().all(|end| other.path != with_suffix(&item.path, end))
        });
    }
    let mut attempt = 0;
    let (time, indexes) = loop {
        attempt += 1;
        if let Some(moment) = moment(store, dir, &mut copies, scratch, attempt > ATTEMPTS / 2)? {
            break moment;
        }
        copies.iter_mut().for_each(LiveCopy::thaw);
        ensure!(attempt < ATTEMPTS, "it keeps changing; mount it, or stop its writers for a moment");
        std::thread::sleep(Duration::from_millis(fastrand::u64(5..50)));
    };

    let copied: Vec<_> =
        databases.iter().zip(&copies).map(|(item, copy)| (item.path.clone(), copy.to.clone())).collect();
    for (item, copy) in databases.into_iter().zip(copies) {
        for suffix in ["", SIDECARS[0], SIDECARS[1]] {
            if let Some(file) = if_found(File::open(with_suffix(&copy.to, suffix)))? {
                let copy = Item::frozen(with_suffix(&item.path, suffix), item.meta.clone(), Some(file.into()));
                items.push(Item { outside: item.outside.clone(), ..copy });
            }
        }
    }
    let in_index = |item: &Item| {
        let segment = item.path.parent().and_then(Path::to_str).and_then(SegmentId::parse);
        segment.is_some()
            && item.outside.is_none()
            && item.meta.is_file()
            && item.path.file_name().and_then(Part::named).is_some()
    };
    items.retain(|item| !in_index(item));
    for (segment, files) in indexes {
        let path = PathBuf::from(segment.to_string());
        if !items.iter().any(|item| item.segment() == Some(segment)) {
            items.push(Item::frozen(path.clone(), dir.stat()?, None));
        }
        for (part, file) in Part::ALL.into_iter().filter_map(|part| Some((part, files.get(part)?.clone()))) {
            items.push(Item::frozen(path.join(part.name()), file.stat()?, Some(file)));
        }
    }
    if request.kind == Kind::PreRestore {
        // What a restore removes may be the only copy of some vectors.
        walk(dir, DIR.into(), &mut items)?;
        items.retain(|item| !item.path.starts_with(StateDir::Spare.path()));
    }
    Ok(PalaceCopy { time, items, databases: copied })
}

/// One try at a moment that fits all databases and indexes. `settle` accepts an index that is damaged.
fn moment(
    store: &SnapshotStore,
    dir: &Path,
    copies: &mut [LiveCopy],
    scratch: &Path,
    settle: bool,
) -> anyhow::Result<Option<(jiff::Timestamp, Indexes)>> {
    // In WAL mode writers go on past the frozen moment, and their next persist would be ahead of it.
    let before = copies.first().is_some_and(LiveCopy::is_wal).then(|| fingerprints(dir)).transpose()?;
    copies.iter_mut().try_for_each(LiveCopy::freeze)?;
    let time = jiff::Timestamp::now();
    let (mut indexes, mut found) = (Indexes::new(), BTreeMap::new());
    for segment in fingerprints(dir)?.into_keys() {
        let mut files = Files::open(&dir.join(segment.to_string()))?;
        found.insert(segment, files.fingerprint()?);
        if store.is_mounted() {
            // Keeps the guard from reusing the file for a later generation.
            files.get(Part::Data).map(|data| Lock::Shared.take(data)).transpose()?;
        } else if files.sniff().is_ok() {
            files = copy_index(&files, &scratch.join(segment.to_string()))?;
        } else if !settle {
            return Ok(None);
        }
        indexes.insert(segment, files);
    }
    if fingerprints(dir)? != found || before.is_some_and(|before| before != found) {
        return Ok(None);
    }
    for copy in copies {
        if !copy.finish()? {
            return Ok(None);
        }
    }
    // Without a mount, a persist may have been caught between two of its writes.
    for files in indexes.values().filter(|_| !store.is_mounted() && !settle) {
        if matches!(files.validate(None)?, Health::Flawed(_)) {
            return Ok(None);
        }
    }
    Ok(Some((time, indexes)))
}

type Indexes = BTreeMap<SegmentId, Files>;

/// A palace as it was at one moment.
struct PalaceCopy {
    time: jiff::Timestamp,
    items: Vec<Item>,
    /// Each database's name, and where its copy is.
    databases: Vec<(PathBuf, PathBuf)>,
}

/// A stub is left out: it holds nothing, and Chroma writes it again on every load.
fn fingerprints(dir: &Path) -> io::Result<BTreeMap<SegmentId, Fingerprint>> {
    let mut found = BTreeMap::new();
    for segment in disk::names(dir)?.iter().filter_map(|name| SegmentId::parse(name)) {
        let path = dir.join(segment.to_string());
        let fingerprint = Files::open(&path)?.fingerprint()?;
        found.extend(
            (!fingerprint.is_blank() && if_found(path.symlink_metadata())?.is_some_and(|meta| meta.is_dir()))
                .then_some((segment, fingerprint)),
        );
    }
    Ok(found)
}

fn copy_index(files: &Files, to: &Path) -> io::Result<Files> {
    fs::create_dir_all(to)?;
    for (part, mut file) in Part::ALL.into_iter().filter_map(|part| Some((part, &**files.get(part)?))) {
        let meta = file.metadata()?;
        let mut copy = disk::Access::of(&meta).create(&to.join(part.name()))?;
        file.rewind()?;
        io::copy(&mut file, &mut copy)?;
        copy.set_modified(meta.modified()?)?;
    }
    Files::open(to)
}

fn store_items(
    blocks: &Blocks,
    items: &[Item],
    previous: Option<&Manifest>,
    progress: Progress<'_>,
) -> anyhow::Result<(Vec<Entry>, u64)> {
    let weight = |item: &Item| item.meta.occupied() as usize >> 20;
    let (total, mut done, mut added) = (items.iter().map(weight).sum(), 0, 0);
    let mut entries = Vec::new();
    for item in items {
        let path = Name::of(&item.path);
        let content = if item.meta.is_dir() {
            Content::Directory
        } else if item.meta.is_symlink() {
            Content::Symlink(Name::of(&fs::read_link(&item.real)?))
        } else if item.meta.is_file() {
            // One of those outside may be a link to the user's own copy.
            let open = || {
                if_found(if item.outside.is_some() { File::open(&item.real) } else { disk::options().open(&item.real) })
                    .map(|file| file.map(Arc::new))
            };
            let Some(file) = item.frozen.clone().map_or_else(open, |file| Ok(Some(file)))? else { continue };
            let earlier = previous.and_then(|all| {
                all.entries
                    .iter()
                    .find(|entry| entry.path == path && entry.place.unwrap_or(Place::Palace) == item.place())
            });
            let stored = store_file(blocks, &file, earlier.map_or(&[], Entry::blocks));
            let (content, bytes) = stored.with_context(|| format!("cannot store {}", item.path.display()))?;
            added += bytes;
            content
        } else {
            continue;
        };
        let modified = item.meta.modified()?.try_into().unwrap_or_default();
        let place = item.outside.as_ref().map(|(place, _)| *place);
        entries.push(Entry {
            path,
            beside: place.is_some(),
            place,
            mode: item.meta.permission_bits(),
            modified,
            content,
        });
        done += weight(item);
        progress(done, total);
    }
    progress(total, total);
    Ok((entries, added))
}

fn store_file(store: &Blocks, file: &File, earlier: &[Block]) -> io::Result<(Content, u64)> {
    let (len, size) = (file.metadata()?.len(), blocks::SIZE as u64);
    // Holes are skipped unread: a runaway link file can claim terabytes.
    let mut numbers = Vec::new();
    let mut next = 0;
    while next * size < len {
        let Some(at) = crate::os::file::next_data(file, next * size) else { break };
        next = at / size;
        numbers.extend((next * size < len).then_some(next));
        next += 1;
    }
    let store_block = |number: u64| {
        let mut bytes = vec![0; size.min(len - number * size) as usize];
        file.read_exact_at(&mut bytes, number * size)?;
        let earlier = earlier.binary_search_by_key(&number, |block| block.number).ok().map(|at| &earlier[at].hash);
        store.write(&bytes, earlier).map(|(hash, added)| (Block { number, hash }, added))
    };
    let (blocks, added): (Vec<_>, Vec<_>) =
        numbers.into_par_iter().map(store_block).collect::<io::Result<Vec<_>>>()?.into_iter().unzip();
    Ok((Content::File { len, blocks }, added.iter().sum()))
}
