//! Damage to the database itself: finding it, and rebuilding what follows from the tables.

use std::io;
use std::path::Path;

use anyhow::{Context, bail};

use crate::chroma::catalogue::{self, Schema};
use crate::chroma::index::Files;
use crate::chroma::integrity::{self, Damage, FULL_TEXT, REBUILD_FULL_TEXT};
use crate::chroma::names::{self, DATABASE};
use crate::os::crash;
use crate::os::disk::{self, Access};
use crate::os::removal::{Scratch, remove};
use crate::sqlite::rebuild::{Locked, rebuild};
use crate::sqlite::{self, Database, Direct, Mode, UnlockedDb};

pub(super) const DRAFT: &str = ".palacefs-rebuilding";

/// What a few small queries show to be wrong. A heal mends none of it.
pub fn defects(db: &mut dyn Database, mode: Mode, palace: &Path) -> anyhow::Result<Vec<String>> {
    // The directories first: Chroma makes its catalogue before any index.
    let has_index = has_index(palace)?;
    if catalogue::exists(db, mode)? {
        return Ok(catalogue::defects(db, mode)?);
    }
    let empty = "the database is empty, though an index lies beside it; restore it from a snapshot or a backup";
    Ok(Vec::from_iter(has_index.then(|| empty.into())))
}

fn has_index(palace: &Path) -> io::Result<bool> {
    for name in disk::names(palace)?.iter().filter(|name| names::origin(name).is_some()) {
        if Files::open_readable(&palace.join(name))?.len(names::Part::Header) > 0 {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Reads the whole database. A schema that palacefs does not know is not judged.
pub fn inspect(db: &mut dyn Database) -> Result<Option<Damage>, sqlite::Error> {
    match catalogue::read(db, Mode::Inspect) {
        Ok(Schema::Unknown(_)) => Ok(None),
        Err(locked @ sqlite::Error::Locked) => Err(locked),
        _ => integrity::confirmed(|| integrity::inspect(db)),
    }
}

/// A new name, beside the database, under which to keep it.
pub(super) fn name_for_damaged() -> String {
    format!("{DATABASE}.damaged-{}-{:04x}", names::stamp(jiff::Timestamp::now()), fastrand::u16(..))
}

/// Makes SQLite's indexes and the full-text table again. Returns the name under which the damaged file is kept.
pub fn mend(database: &Direct) -> anyhow::Result<String> {
    let palace = database.path.parent().context("the database has no directory")?;
    let access = Access::of(&database.path.metadata()?);
    let mut live = Locked::open(database)?;
    let name = name_for_damaged();
    let (kept, draft) = (palace.join(&name), palace.join(DRAFT));
    let prepare = || {
        access.create(&kept)?;
        live.copy_to(&kept)?;
        disk::sync(palace)?;
        access.create(&draft)?;
        rebuild(&kept, &draft, FULL_TEXT, &REBUILD_FULL_TEXT).context("its tables cannot all be read")?;
        match integrity::inspect(&mut UnlockedDb { path: draft.clone() })? {
            Some(damage) => bail!("in a new copy too, {damage}"),
            None => Ok(()),
        }
    };
    let outcome = prepare().inspect_err(|_| drop(remove(&kept, &Scratch))).and_then(|()| {
        crash::point("database-drafted");
        Ok(live.overwrite_with(&draft)?)
    });
    let _ = remove(&draft, &Scratch);
    outcome.map(|()| name).context("cannot rebuild the database's indexes")
}
