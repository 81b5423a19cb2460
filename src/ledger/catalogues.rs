//! The versions of a palace's catalogue, with the schema around it.

use std::path::Path;

use super::{History, Home, Ledger, Record, Retention};
use crate::chroma::image::{Image, Listed};
use crate::chroma::{CollectionId, SeqId};
use crate::sqlite::{Database, Mode};
use crate::store::Overtaken;

/// Stands for a collection in the name and the checksums of the file.
pub const ID: CollectionId = CollectionId(uuid::uuid!("00000000-0000-0000-0000-00000000000c"));
const NAME: &str = "catalogue";

pub(super) fn ledger(home: &Home) -> Ledger {
    Ledger::new(home, ID, 0)
}

/// What could not be read of the file.
pub fn damage(home: &Home) -> anyhow::Result<Vec<String>> {
    ledger(home).damage_now()
}

/// Appends the catalogue of the database at `file` if it has changed, and if nobody has appended a later one meanwhile.
pub fn record(home: &Home, db: &mut dyn Database, mode: Mode, file: &Path) -> anyhow::Result<()> {
    let (ledger, history) = (ledger(home), ledger(home).read()?);
    let mut reader = history.reader();
    let last = history.current(NAME).map(|last| reader.body(last)).transpose()?.flatten();
    let last = last.filter(|_| history.damaged.is_empty());
    let known = last.and_then(|last| serde_json::from_slice::<Image>(last).ok());
    if known.map(|known| known.is_current(db, mode, file)).transpose()? == Some(true) {
        return Ok(());
    }
    let Some(image) = Image::read(db, mode, file)? else { return Ok(()) };
    let body = serde_json::to_vec(&image)?;
    if last == Some(&body) {
        return Ok(());
    }
    match ledger.extend(&history, [Ok(Record::version(NAME, SeqId(0), body))].into_iter()) {
        Err(error) if !error.is::<Overtaken>() => Err(error),
        _ => Ok(()),
    }
}

/// Erases the versions that have expired, but for the last that lists each of the collections which are `kept`.
/// Returns since when the oldest that is yet to expire has been superseded.
pub fn erase(home: &Home, retention: Retention, kept: &[CollectionId]) -> anyhow::Result<Option<u64>> {
    let (ledger, history) = (ledger(home), ledger(home).read()?);
    let all = Catalogues::of(&history)?;
    let needed =
        all.known().into_iter().filter(|known| kept.contains(&known.listed.id)).filter_map(|known| known.dropped);
    let retention =
        Retention { cutoff: needed.map(|time| time.saturating_sub(1)).fold(retention.cutoff, u64::min), ..retention };
    if history.damaged.is_empty() && retention.expired(history.versions(NAME)) > 0 {
        ledger.compact(&history, retention, |_| true)?;
    }
    Ok(history.superseded_since(retention).filter(|since| *since > retention.cutoff.saturating_add(1)))
}

/// Oldest first, each with the time from which it held.
pub struct Catalogues(pub Vec<(u64, Image)>);

/// A collection that the palace has or had.
#[derive(Clone, Copy)]
pub struct Known<'a> {
    /// As the last catalogue that has it lists it.
    pub listed: &'a Listed,
    pub image: &'a Image,
    pub dropped: Option<u64>,
}

impl Catalogues {
    pub fn read(home: &Home) -> anyhow::Result<Self> {
        let history = ledger(home).read()?;
        Self::of(&history)
    }

    fn of(history: &History) -> anyhow::Result<Self> {
        let (mut all, mut reader) = (Vec::new(), history.reader());
        for version in history.versions(NAME) {
            all.extend(
                reader.body(version)?.map(serde_json::from_slice).transpose()?.map(|image| (version.time, image)),
            );
        }
        Ok(Self(all))
    }

    /// In the order in which they appeared.
    pub fn known(&self) -> Vec<Known<'_>> {
        let mut all = Vec::<Known<'_>>::new();
        for (time, image) in &self.0 {
            all.iter_mut().for_each(|known| known.dropped = known.dropped.or(Some(*time)));
            for listed in &image.collections {
                let known = Known { listed, image, dropped: None };
                match all.iter_mut().find(|other| other.listed.id == listed.id) {
                    Some(other) => *other = known,
                    None => all.push(known),
                }
            }
        }
        all
    }
}
