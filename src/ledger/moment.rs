//! A palace's catalogue and drawers as they were at one moment.

use std::io;

use super::catalogues::Catalogues;
use super::{History, Home, Ledger, Origin, Place, Reader, Scope, Version};
use crate::chroma::fields::{Fields, TEXT};
use crate::chroma::image::{Image, Listed};
use crate::chroma::{DrawerId, SeqId};

pub struct Moment {
    /// Seconds since 1970, or `None` for the latest.
    pub time: Option<u64>,
    pub image: Image,
    /// One for each of the image's collections.
    pub histories: Vec<History>,
    /// What could not be read of them.
    pub damage: Vec<String>,
}

pub struct Drawer {
    pub seq: SeqId,
    pub fields: Fields,
    /// `None` if the ledger never had it.
    pub vector: Option<Place>,
}

impl Drawer {
    /// The last of `versions`, if the drawer exists then and its fields are known.
    pub fn read(reader: &mut Reader<'_>, versions: &[Version]) -> io::Result<Option<Self>> {
        let Some((last, fields)) = versions.last().zip(reader.fields(versions)?) else { return Ok(None) };
        Ok(Some(Self { seq: last.seq, vector: reader.place_for(versions, fields.string(TEXT))?, fields }))
    }

    /// The same, or where damage has cost that version, the last one before it that is known.
    pub fn read_nearest(reader: &mut Reader<'_>, versions: &[Version]) -> io::Result<Option<Self>> {
        let ends = (1..=versions.len()).rev().take_while(|end| versions[end - 1].exists());
        ends.map(|end| Self::read(reader, &versions[..end])).find_map(Result::transpose).transpose()
    }
}

/// When the history starts, if there is one.
pub fn start(home: &Home, catalogues: &Catalogues) -> anyhow::Result<Option<u64>> {
    let horizon = home.about()?.map_or(0, |about| about.horizon);
    Ok(catalogues.0.first().map(|(time, _)| horizon.max(*time)))
}

impl Moment {
    /// With the catalogue `image`.
    pub fn read(home: &Home, image: &Image, time: Option<u64>) -> anyhow::Result<Self> {
        Self::read_with(home, image, time, |unrecorded| anyhow::bail!(unrecorded))
    }

    /// The same, but a collection of which the ledger has nothing yet is empty, and counts as damage.
    pub fn read_partly(home: &Home, image: &Image, time: Option<u64>) -> anyhow::Result<Self> {
        Self::read_with(home, image, time, Ok)
    }

    fn read_with(
        home: &Home,
        image: &Image,
        time: Option<u64>,
        unrecorded: fn(String) -> anyhow::Result<String>,
    ) -> anyhow::Result<Self> {
        let (mut histories, mut damage) = (Vec::new(), Vec::new());
        for Listed { id, name, dimension, .. } in &image.collections {
            let ledger = dimension.map(|dimension| Ledger::new(home, *id, dimension));
            let history = ledger.as_ref().map(Ledger::read).transpose()?.unwrap_or_default();
            let is_recorded = history.has_base || !history.damaged.is_empty();
            if ledger.is_some() && !is_recorded {
                damage.push(unrecorded(format!("the ledger has never had the drawers of {name}"))?);
            }
            damage.extend(ledger.iter().flat_map(|ledger| ledger.damage(&history)));
            histories.push(history);
        }
        Ok(Self { time, image: image.clone(), histories, damage })
    }

    /// Whether the ledger has had the drawers of every collection in `image`.
    pub fn has_base(home: &Home, image: &Image) -> anyhow::Result<bool> {
        for Listed { id, dimension, .. } in &image.collections {
            let history =
                dimension.map(|dimension| Ledger::new(home, *id, dimension).read_some(Scope::Only(&|_| false)));
            if history.transpose()?.is_some_and(|history| !history.has_base && history.damaged.is_empty()) {
                return Ok(false);
            }
        }
        Ok(true)
    }

    pub fn collections(&self) -> impl Iterator<Item = (&Listed, &History)> {
        self.image.collections.iter().zip(&self.histories)
    }

    /// Those of a drawer's versions that there were by then.
    pub fn until<'a>(&self, versions: &'a [Version]) -> &'a [Version] {
        let is_past =
            |version: &Version| version.origin == Origin::Base || self.time.is_none_or(|time| version.time <= time);
        &versions[..versions.iter().rposition(is_past).map_or(0, |at| at + 1)]
    }

    /// The drawers that existed, each with its versions until then, in the order in which they were added.
    pub fn drawers<'a>(&self, history: &'a History) -> Vec<(&'a DrawerId, &'a [Version])> {
        let then = history.in_order().into_iter().map(|(id, versions)| (id, self.until(versions)));
        let exists = |last: &Version| last.exists() && last.origin != Origin::Format1;
        let mut drawers: Vec<_> = then.filter(|(_, versions)| versions.last().is_some_and(exists)).collect();
        drawers.sort_by_key(|(_, versions)| {
            versions.iter().rev().take_while(|one| one.exists()).last().map(|first| first.seq)
        });
        drawers
    }

    /// No version of any time has a higher number.
    pub fn highest_number(&self) -> SeqId {
        let versions = self.histories.iter().flat_map(|history| history.all().flat_map(|(_, versions)| versions));
        let anchors = self.histories.iter().filter_map(|history| Some(history.anchor?.seq));
        versions.map(|version| version.seq).chain(anchors).max().unwrap_or_default()
    }
}
