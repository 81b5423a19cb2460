//! `palacefs quarantine`.

use std::path::{Path, PathBuf};

use anyhow::{Context, bail};

use super::Exit;
use super::output::{Meter, clean, say};
use super::palace_client::{self, PalaceClient};
use crate::chroma::catalogue::{self, Schema};
use crate::sqlite::Mode;

/// Set a segment aside on purpose, healthy or not.
///
/// Renames its directory to SEGMENT.drift-STAMP and clears its watermark, as one step. A mount then builds a new index
/// at once; unmounted, `palacefs heal` does.
#[derive(clap::Args)]
#[command(after_help = "Exit codes: 0 set aside, 1 the palace is in use, 2 could not.")]
pub struct Quarantine {
    /// The segment's directory; or its UUID, or its collection's name, in MemPalace's palace
    segment: PathBuf,
}

impl Quarantine {
    pub fn run(self) -> anyhow::Result<Exit> {
        let path = palace_client::resolve(Some(&self.segment))?;
        let beside_database = path.parent().filter(|dir| crate::chroma::names::is_palace(dir) && path.exists());
        let (palace, name): (PathBuf, &Path) = match beside_database {
            Some(palace) => (palace.to_owned(), path.strip_prefix(palace)?),
            None if self.segment.components().count() == 1 => {
                (palace_client::palaces_in_use(None)?.remove(0), self.segment.components().as_path())
            }
            None => bail!("{} is not a directory in a palace; `palacefs check` lists the segments", path.display()),
        };
        let mut palace_client = PalaceClient::changing(&palace)?;
        let collections = match catalogue::read(&mut palace_client.database(), Mode::Read)
            .with_context(|| format!("cannot read {}", palace.display()))?
        {
            Schema::Known(collections) => collections,
            Schema::Unknown(reason) => bail!("{} is left alone: {reason}", palace.display()),
        };
        let named = collections.iter().find(|c| {
            name == Path::new(&c.segment.to_string()) || (beside_database.is_none() && name == Path::new(&c.name))
        });
        let segment = named
            .with_context(|| {
                format!("{} is no live segment of {}; `palacefs check` lists them", name.display(), palace.display())
            })?
            .segment;

        let meter = Meter::new("building the index");
        let (kept, rebuilt) = palace_client.quarantine(segment, &|event| meter.follow(event))?;
        say(format_args!("set {segment} aside as {}, and cleared its watermark", clean(palace.join(kept).display())));
        say(if rebuilt {
            "a new index has taken its place"
        } else {
            "its drawers cannot be searched until `palacefs heal` has built a new index"
        });
        Ok(Exit::Done)
    }
}
