//! MemPalace's other files as the ledger has them, and which version of each a restore wants.

use std::io::{self, Write};
use std::path::Path;

use super::{CHUNK, COLLECTIONS, FILE, FileVersion, PLACES, key, ledger, version_in};
use crate::chroma::image::Image;
use crate::chroma::{CollectionId, SeqId};
use crate::ledger::{History, Home, Version};
use crate::mempalace::files::{Place, Places};
use crate::os::disk::if_found;

pub struct Files {
    history: History,
    /// What could not be read of them.
    pub damage: Vec<String>,
}

impl Files {
    pub fn read(home: &Home) -> anyhow::Result<Self> {
        let history = ledger(home).read()?;
        Ok(Self { damage: ledger(home).damage(&history), history })
    }

    pub fn places(&self) -> io::Result<Option<Places>> {
        super::last_version(&self.history, PLACES)
    }

    /// Whether the palace has had another path than this.
    pub fn has_moved(&self, palace: &Path) -> io::Result<bool> {
        let (mut reader, mut has_moved) = (self.history.reader(), false);
        for version in self.history.versions(PLACES) {
            let places: Option<Places> = version_in(&mut reader, version)?;
            has_moved |= places.is_some_and(|places| places.dir(Place::Palace) != Some(palace));
        }
        Ok(has_moved)
    }

    /// The number of the last versions that were recorded while the palace had one of these collections.
    pub fn last_number_with(&self, image: &Image) -> io::Result<Option<SeqId>> {
        let mut reader = self.history.reader();
        for version in self.history.versions(COLLECTIONS).iter().rev() {
            let listed: Vec<CollectionId> = version_in(&mut reader, version)?.unwrap_or_default();
            if listed.iter().any(|id| image.collection(*id).is_some()) {
                return Ok(Some(version.seq));
            }
        }
        Ok(None)
    }

    /// Each file's last version that `is_past` and can be read whole, unless that is its removal. `is_past` is given the
    /// file's name below its place.
    pub fn at(&self, is_past: impl Fn(&Path, &Version) -> bool) -> io::Result<Vec<FileVersion>> {
        let (mut reader, mut found) = (self.history.reader(), Vec::new());
        for (id, versions) in self.history.all() {
            let Some((_, name)) = id.strip_prefix(FILE).and_then(|address| address.split_once('/')) else { continue };
            let past = versions.iter().rev().filter(|version| is_past(name.as_ref(), version));
            for version in past.take_while(|version| version.exists()) {
                let file = version_in::<FileVersion>(&mut reader, version)?;
                if let Some(file) = file.filter(|file| file.chunks.iter().all(|hash| self.chunk(hash).is_some())) {
                    found.push(file);
                    break;
                }
            }
        }
        found.sort_by_key(|file| key(&file.address));
        Ok(found)
    }

    fn chunk(&self, hash: &str) -> Option<&Version> {
        self.history.versions(&format!("{CHUNK}{hash}")).iter().rfind(|version| version.content.place().is_some())
    }

    pub fn write(&self, file: &FileVersion, mut out: impl Write) -> io::Result<()> {
        let mut reader = self.history.reader();
        for hash in &file.chunks {
            let bytes = self.chunk(hash).map(|chunk| reader.body(chunk)).transpose()?.flatten();
            out.write_all(bytes.ok_or(io::ErrorKind::InvalidData)?)?;
        }
        Ok(())
    }

    /// Whether the last version that was recorded of its file is like this one, and the file is still at `path`.
    pub fn is_present(&self, file: &FileVersion, path: &Path) -> io::Result<bool> {
        let last: Option<FileVersion> = super::last_version(&self.history, &key(&file.address))?;
        let is_same = last.is_some_and(|last| (last.mode, &last.chunks) == (file.mode, &file.chunks));
        Ok(is_same && if_found(path.metadata())?.is_some())
    }
}
