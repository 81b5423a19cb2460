//! Makes a database from the ledger: for a restore, or in place of one that is corrupt.

use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use serde::{Deserialize, Serialize};

use super::context::PalaceContext;
use super::recording::{self, DatabaseFiles};
use super::{database, salvage};
use crate::chroma::catalogue::{self, Collection};
use crate::chroma::image::{Image, Listed};
use crate::chroma::integrity::Damage;
use crate::chroma::names::{self, DATABASE};
use crate::chroma::queue::RowKind;
use crate::chroma::tables::Writer;
use crate::chroma::{DrawerId, SeqId, integrity};
use crate::index::Progress;
use crate::ledger::catalogues::{self, Catalogues};
use crate::ledger::moment::{Drawer, Moment};
use crate::ledger::{Home, Place};
use crate::os::crash;
use crate::os::disk::{self, Access};
use crate::os::removal::{Scratch, remove};
use crate::sqlite::{Database, Error, Mode, UnlockedDb, open_private, raw};

/// Ends the name of the copy that [`readable_copy`] makes.
const READABLE: &str = ".readable";

/// A collection in a database that was made from the ledger.
pub struct Written {
    pub collection: Collection,
    /// The number of its only queue row, which changes nothing and keeps the numbering going.
    pub head: SeqId,
    /// Each with where its vector is, if the ledger has that.
    pub drawers: Vec<(DrawerId, Option<Place>)>,
    /// Those that existed, and of which damage to the ledger has left no version.
    pub unreadable: Vec<DrawerId>,
}

/// Fills the empty file at `path` with the catalogue, and returns the collections in the order of the image's.
pub fn write_catalogue(image: &Image, path: &Path) -> anyhow::Result<Vec<Collection>> {
    let db = open_private(path)?;
    db.execute_batch("PRAGMA foreign_keys = OFF; BEGIN")?;
    image.begin(&db)?;
    db.execute_batch("COMMIT")?;
    drop(db);
    let found = catalogue::read(&mut UnlockedDb { path: path.to_owned() }, Mode::Inspect)?.known()?;
    let find = |id| found.iter().find(|one| one.id == id).cloned().context("the catalogue contradicts itself");
    image.collections.iter().map(|listed| find(listed.id)).collect()
}

/// Adds the drawers to a database that has its catalogue. The full-text table is left to [`finish`].
pub fn write_drawers(
    moment: &Moment,
    collections: Vec<Collection>,
    path: &Path,
    progress: Progress<'_>,
) -> anyhow::Result<Vec<Written>> {
    let (db, mut head, mut all) = (open_private(path)?, moment.highest_number(), Vec::new());
    db.execute_batch("PRAGMA foreign_keys = OFF; PRAGMA cache_size = -32000; BEGIN")?;
    for (collection, history) in collections.into_iter().zip(&moment.histories) {
        let (writer, wanted) = (Writer { db: &db, collection: &collection }, moment.drawers(history));
        let (mut reader, mut drawers, mut unreadable) = (history.reader(), Vec::new(), Vec::new());
        for (n, (id, versions)) in wanted.iter().enumerate() {
            match Drawer::read_nearest(&mut reader, versions)? {
                Some(drawer) => {
                    writer.insert(id, drawer.seq, &drawer.fields)?;
                    drawers.push(((*id).clone(), drawer.vector));
                }
                None => unreadable.push((*id).clone()),
            }
            progress(n + 1, wanted.len());
        }
        if collection.dimension.is_some() {
            head.0 += 1;
            writer.enqueue(head, RowKind::Update, "", None, "{}")?;
            writer.set_watermark(collection.metadata_segment, head)?;
        }
        all.push(Written { collection, head, drawers, unreadable });
    }
    db.execute_batch("COMMIT")?;
    Ok(all)
}

/// Makes the indexes that SQLite keeps, and syncs the file. Each of `indexed` gets the watermark of a whole index.
pub fn finish<'a>(image: &Image, path: &Path, indexed: impl Iterator<Item = &'a Written>) -> anyhow::Result<()> {
    let db = open_private(path)?;
    db.execute_batch("PRAGMA cache_size = -32000; BEGIN")?;
    for Written { collection, head, .. } in indexed {
        Writer { db: &db, collection }.set_watermark(collection.segment, *head)?;
    }
    image.finish(&db)?;
    db.execute_batch("COMMIT")?;
    if image.is_wal() {
        db.pragma_update(None, "journal_mode", "WAL")?;
    }
    db.close().map_err(|(_, error)| error)?;
    Ok(disk::sync(path)?)
}

/// Why the database cannot be used, if it cannot. With `thorough` all of its pages are read.
pub fn fault(context: &mut PalaceContext<'_>, thorough: bool) -> anyhow::Result<Option<String>> {
    let mut look = || match catalogue::read(context.db, Mode::Read)? {
        catalogue::Schema::Known(_) if thorough => integrity::broken_page(context.db),
        _ => Ok(None),
    };
    match integrity::confirmed(&mut look) {
        Ok(Some(reason)) | Err(Error::Corrupt(reason)) => Ok(Some(format!("the database is corrupt ({reason})"))),
        Ok(None) => Ok(is_emptied(context)?.then(|| "the database has been emptied".into())),
        Err(error) => Err(error.into()),
    }
}

/// Why the database should be made again from the ledger, if the ledger can do that, given what an inspection has found.
pub fn need(
    home: &Home,
    db: &mut dyn Database,
    palace: &Path,
    found: &Result<Option<Damage>, Error>,
    is_past_mending: bool,
) -> anyhow::Result<Option<String>> {
    let mut is_empty =
        || db.select(Mode::Inspect, "SELECT 1 FROM sqlite_schema LIMIT 1", &[]).map(|rows| rows.is_empty());
    let fault = match found {
        Ok(Some(Damage::Corrupt(fault))) => fault.clone(),
        Ok(Some(Damage::Derived(fault))) if is_past_mending => fault.clone(),
        Err(Error::Corrupt(reason)) => format!("the database is corrupt ({reason})"),
        Ok(_) => match is_empty() {
            Ok(true) => "the database has been emptied".into(),
            Err(Error::Corrupt(reason)) => format!("the database is corrupt ({reason})"),
            _ => return Ok(None),
        },
        Err(_) => return Ok(None),
    };
    Ok(is_possible(home, &home.location().reach(palace))?.then_some(fault))
}

/// A new file in its place is a fresh start, and no accident.
fn is_emptied(context: &mut PalaceContext<'_>) -> anyhow::Result<bool> {
    let files = DatabaseFiles::of(context.dir)?;
    Ok(DatabaseFiles::compared(&context.home).is_some_and(|known| known.is_same_file(&files))
        && context.db.select(Mode::Read, "SELECT 1 FROM sqlite_schema LIMIT 1", &[])?.is_empty())
}

/// Whether the ledger has this very palace, as opposed to none, or to one that was removed before this one came.
pub fn is_possible(home: &Home, palace: &Path) -> anyhow::Result<bool> {
    let catalogues = Catalogues::read(home)?;
    let Some((_, image)) = catalogues.0.last() else { return Ok(false) };
    let listed = catalogue::read(&mut UnlockedDb { path: palace.join(DATABASE) }, Mode::Inspect);
    let listed = listed.ok().and_then(|schema| schema.known().ok()).unwrap_or_default();
    let (files, dirs) = (DatabaseFiles::of(palace)?, disk::names(palace)?);
    let has_directory = |segment| dirs.iter().any(|name| names::comes_from(name, segment));
    let is_related = match &listed[..] {
        [] => {
            DatabaseFiles::compared(home).is_some_and(|known| known.is_same_file(&files))
                || image.collections.iter().any(|one| has_directory(one.segments[0]))
        }
        listed => listed.iter().any(|one| image.collection(one.id).is_some()),
    };
    Ok(is_related && Moment::has_base(home, image)?)
}

#[derive(Serialize, Deserialize)]
pub struct Rebuilt {
    kept: String,
    drawers: usize,
    salvaged: usize,
    /// When the ledger was last written, if the damaged file does not show whether it had later changes.
    unchecked_since: Option<u64>,
    /// What may be missing, and why.
    pub gaps: Vec<String>,
}

impl std::fmt::Display for Rebuilt {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { kept, drawers, salvaged, unchecked_since, gaps } = self;
        write!(
            f,
            "made it again from the ledger, with {drawers} drawers and {salvaged} newer changes from the damaged file, which is kept as {kept}"
        )?;
        if let Some(time) = unchecked_since.and_then(|time| jiff::Timestamp::from_second(time.cast_signed()).ok()) {
            write!(
                f,
                "; if anything was written after {time} while no guard ran, it could not be read, and that file may be its only copy"
            )?;
        }
        gaps.iter().try_for_each(|gap| write!(f, "; {gap}"))
    }
}

/// Replaces the database with one that is made from the ledger. The index is left to the heal that follows.
pub fn replace_database(context: &mut PalaceContext<'_>) -> anyhow::Result<Rebuilt> {
    recording::prepare(context)?;
    let (dir, access) = (context.dir, Access::of(&context.dir.join(DATABASE).metadata()?));
    for name in disk::names(dir)?.iter().filter(|name| name.starts_with(database::DRAFT)) {
        remove(&dir.join(name), &Scratch)?;
    }
    let (kept, draft) = (database::name_for_damaged(), format!("{}-{:08x}", database::DRAFT, fastrand::u32(..)));
    let prepare = || {
        raw::copy(&dir.join(DATABASE), &dir.join(&kept), access).and_then(|()| raw::sync_copy(&dir.join(&kept)))?;
        access.create(&dir.join(&draft))?;
        write_draft(context, &kept, &dir.join(&draft))
    };
    let discard = || drop(raw::remove_copy(&dir.join(&kept)));
    let outcome = prepare().inspect_err(|_| discard()).and_then(|rebuilt| {
        crash::point("database-drafted");
        let replaced = context.db.overwrite(&kept, &draft);
        // It gives that answer before it has changed anything.
        if matches!(replaced, Err(Error::Locked)) {
            discard();
        }
        Ok(replaced.map(|()| rebuilt)?)
    });
    let _ = (remove(&dir.join(&draft), &Scratch), raw::remove_copy(&disk::with_suffix(&dir.join(&draft), READABLE)));
    outcome.context("cannot make the database again from the ledger")
}

/// The damaged file, or if SQLite finds no catalogue in it a copy with a new header, which may be all that is wrong.
fn readable_copy(kept: &Path, draft: &Path) -> anyhow::Result<PathBuf> {
    if catalogue::read(&mut UnlockedDb { path: kept.to_owned() }, Mode::Inspect).is_ok() {
        return Ok(kept.to_owned());
    }
    let copy = disk::with_suffix(draft, READABLE);
    raw::copy(kept, &copy, Access::of(&kept.metadata()?)).and_then(|()| raw::renew_header(&copy))?;
    Ok(copy)
}

fn write_draft(context: &PalaceContext<'_>, kept: &str, draft: &Path) -> anyhow::Result<Rebuilt> {
    let (home, path) = (&context.home, readable_copy(&context.dir.join(kept), draft)?);
    let mut damaged = UnlockedDb { path: path.clone() };
    let last = || Catalogues::read(home)?.0.pop().map(|(_, image)| image).context("the ledger has no copy of it");
    let (catalogues, mut gaps) = (Catalogues::read(home)?, catalogues::damage(home)?);
    let (known, ever) = (last()?, catalogues.known());
    // Its own catalogue may be the newer one. One that lacks a collection may be wrong, and keeping too much loses nothing.
    let own = Image::read(&mut damaged, Mode::Inspect, &path).ok().flatten();
    let is_newer = |own: &Image| own.collections.iter().any(|one| ever.iter().all(|known| known.listed.id != one.id));
    if let Some(own) = own.filter(|own| own.has_tables_of(&known) && (own.has_collections_of(&known) || is_newer(own)))
    {
        catalogues::record(home, &mut damaged, Mode::Inspect, &path)?;
        let is_lacking =
            |one: &&Listed| own.collections.iter().all(|other| other.id != one.id && other.name != one.name);
        let lacking = known.collections.iter().filter(is_lacking);
        gaps.extend(
            lacking.map(|one| format!("the damaged file no longer had {}; `palacefs undo` brings it back", one.name)),
        );
    }
    let (image, mut rebuilt) =
        (last()?, Rebuilt { kept: kept.into(), drawers: 0, salvaged: 0, gaps, unchecked_since: None });
    let (collections, recorded) = (write_catalogue(&image, draft)?, home.last_written());
    for collection in collections.iter().filter(|collection| collection.dimension.is_some()) {
        ensure!(collection.unknown.is_none(), "{} is of a kind that palacefs does not know", collection.name);
        rebuilt.gaps.extend(crate::ledger::Ledger::of(home, collection).damage_now()?);
        let salvaged = salvage::salvage(home, &mut damaged, context.dir, collection)?;
        rebuilt.unchecked_since = rebuilt.unchecked_since.or(salvaged.is_unread.then_some(recorded));
        rebuilt.salvaged += salvaged.changes;
        let gap = format!("{} had changes that the ledger lacks, and not all of them could be read", collection.name);
        rebuilt.gaps.extend(salvaged.is_incomplete.then_some(gap));
    }
    let written = write_drawers(&Moment::read(home, &image, None)?, collections, draft, &context.progress())?;
    finish(&image, draft, std::iter::empty())?;
    rebuilt.drawers = written.iter().map(|one| one.drawers.len()).sum();
    let unreadable: Vec<_> = written.iter().flat_map(|one| &one.unreadable).collect();
    rebuilt.gaps.extend((!unreadable.is_empty()).then(|| format!("no copy is left of {unreadable:?}")));
    Ok(rebuilt)
}
