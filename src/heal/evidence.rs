//! Where a drawer's vector can be had, best evidence first. A vector that is known to be outdated is never offered.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use rayon::prelude::*;
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use super::PalaceContext;
use super::expected::ExpectedDrawer;
use super::vector_set::VectorSet;
use crate::chroma::catalogue::Collection;
use crate::chroma::index::{Files, Index};
use crate::chroma::names::{self, Part};
use crate::chroma::queue::Change;
use crate::chroma::salvage::Salvage;
use crate::chroma::vector::{self, Space, Stored, Vector};
use crate::chroma::{CollectionId, Dialect, DrawerId, SeqId, TextHash, texts_agree};
use crate::ledger::catalogues::Catalogues;
use crate::ledger::{Content, History, Home, Place, Version};
use crate::os::disk;
use crate::os::file::Stat;
use crate::store::StateDir;

/// Vectors from an embedder, each with the hash of the text that it was given.
pub type Supplied = FxHashMap<CollectionId, FxHashMap<DrawerId, (TextHash, Vector)>>;

#[derive(Clone, Debug)]
pub enum Source {
    Queue(Vector),
    Ledger(Place),
    /// The live segment, sound or not.
    Index,
    /// One of [`Evidence::copies`].
    Copy(usize),
    Embedder(Vector),
}

/// A [`Source`] as reports name it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, derive_more::Display)]
#[serde(rename_all = "lowercase")]
pub enum Origin {
    #[display("the queue")]
    Queue,
    #[display("the ledger")]
    Ledger,
    #[display("the damaged index")]
    Index,
    #[display("quarantined and other earlier copies")]
    Salvage,
    #[display("the embedder")]
    Embedder,
}

impl Source {
    pub fn origin(&self) -> Origin {
        match self {
            Self::Queue(_) => Origin::Queue,
            Self::Ledger(_) => Origin::Ledger,
            Self::Index => Origin::Index,
            Self::Copy(_) => Origin::Salvage,
            Self::Embedder(_) => Origin::Embedder,
        }
    }
}

#[derive(Clone, Debug)]
pub struct Finding {
    pub source: Source,
    /// Nothing tells whether it is the vector of the drawer as it is now.
    pub doubtful: bool,
}

pub enum Live {
    Nothing,
    Sound(Box<Index>),
    Remains(Box<Salvage>),
}

impl Live {
    pub fn has(&self, id: &str) -> bool {
        match self {
            Self::Nothing => false,
            Self::Sound(index) => index.has(id),
            Self::Remains(salvage) => salvage.has(id),
        }
    }

    pub fn stored(&self, id: &str) -> io::Result<Option<Stored>> {
        match self {
            Self::Nothing => Ok(None),
            Self::Sound(index) => index.metadata.slot(id).map(|slot| index.stored(slot)).transpose(),
            Self::Remains(salvage) => salvage.stored(id),
        }
    }
}

pub struct Evidence {
    pub space: Space,
    pub ledger: History,
    /// The ledger has missed no row that the queue has lost.
    pub unbroken: bool,
    pub live: Live,
    /// The directories that this segment once was, as far as they were needed.
    pub copies: Vec<Salvage>,
}

impl Evidence {
    /// A finding for each wanted drawer that has one.
    #[tracing::instrument(level = "debug", skip_all)]
    pub fn gather(
        &mut self,
        context: &PalaceContext<'_>,
        collection: &Collection,
        expected: &[ExpectedDrawer],
        supplied: &Supplied,
    ) -> anyhow::Result<Vec<Option<Finding>>> {
        let home = &context.home;
        let had_0_6 = LazyLock::new(|| collection.dialect == Dialect::Python || has_seen_0_6(home, collection));
        let at_hand = expected.par_iter().map(|drawer| self.at_hand(drawer, || *had_0_6));
        let mut findings = at_hand.collect::<io::Result<Vec<_>>>()?;
        let claims = VectorOwners::of(self, collection, expected, &findings)?;
        for (drawer, finding) in expected.iter().zip(&mut findings).filter(|_| !claims.is_empty) {
            if matches!(finding, Some(Finding { source: Source::Index, .. }))
                && claims.is_anothers(self, drawer, &self.vector(&drawer.id, &Source::Index)?)
            {
                *finding = None;
            }
        }
        if findings.iter().any(Option::is_none) {
            let mut doubt_allowed = true;
            for dir in earlier_copies(context, collection)? {
                // One unreadable copy must not hide the others, but it may have a newer vector than they do.
                let read = || Salvage::read(Files::open(&dir)?, collection.geometry());
                match read().or_else(|_| read()) {
                    Ok(copy) => self.take_from(copy, expected, &claims, doubt_allowed, &mut findings)?,
                    Err(error) => {
                        doubt_allowed = false;
                        tracing::warn!("cannot salvage from {:?}: {error}", dir.file_name().unwrap_or_default())
                    }
                }
                if findings.iter().all(Option::is_some) {
                    break;
                }
            }
        }
        for (drawer, finding) in expected.iter().zip(&mut findings) {
            *finding = finding.take().or_else(|| self.by_text(drawer));
            let offer = supplied.get(&collection.id).and_then(|vectors| vectors.get(&drawer.id));
            if let Some((text, vector)) = offer.filter(|_| finding.as_ref().is_none_or(|finding| finding.doubtful))
                && drawer.text == Some(*text)
                && Some(vector.len()) == collection.dimension
            {
                *finding = Some(Finding { source: Source::Embedder(vector.clone()), doubtful: false });
            }
        }
        Ok(findings)
    }

    /// Whether the copies show that the drawer existed before this add. If it `follows_update`, they may know the drawer
    /// from this very add, which one that has seen the add tells by its vector. The index has seen the rows up to `indexed`.
    pub fn predates(&self, add: &Change, follows_update: bool, indexed: SeqId) -> bool {
        let last = self.ledger.current(&add.id);
        let has_its_vector = |vector: &Vector| match last.filter(|last| last.seq >= add.seq).map(|last| last.content) {
            Some(Content::Vector(place)) => self.ledger.vector(place).is_ok_and(|known| vector::same(&known, vector)),
            _ if indexed < add.seq => false,
            _ => self.live.stored(&add.id).ok().flatten().is_some_and(|stored| self.space.holds(&stored, vector)),
        };
        (self.live.has(&add.id) || last.is_some_and(|last| last.content != Content::Deleted))
            && !(follows_update && add.operation.vector().is_some_and(has_its_vector))
    }

    /// From the queue, the ledger or the live segment.
    fn at_hand(&self, drawer: &ExpectedDrawer, had_0_6: impl Fn() -> bool) -> io::Result<Option<Finding>> {
        let sure = |source| Ok(Some(Finding { source, doubtful: false }));
        if let Some(vector) = &drawer.queued {
            return sure(Source::Queue(vector.clone()));
        }
        let versions = self.ledger.versions(&drawer.id);
        let exact =
            versions.iter().rev().find(|version| version.seq == drawer.seq && place_for(drawer, version).is_some());
        // With no gap in the ledger, and no vector in the queue, whatever came after its last version left the vector alone.
        let inherited = || self.ledger.current(&drawer.id).filter(|last| self.unbroken && last.seq < drawer.seq);
        let recorded =
            exact.or_else(inherited).and_then(|version| Some((place_for(drawer, version)?, version.doubtful)));
        // The numbering has gone back since. If that was a rollback, the number may now be another change's.
        let mut later = versions.iter().rev().take_while(|version| version.seq != drawer.seq);
        let is_withdrawn = exact.is_some() && later.any(|version| version.seq < drawer.seq);
        if let Some((place, false)) = recorded.filter(|_| !is_withdrawn) {
            return sure(Source::Ledger(place));
        }
        let indexed = self.live.stored(&drawer.id)?.and_then(|stored| self.space.restore(&stored));
        if let Some((place, false)) = recorded {
            let is_new = indexed.map(|vector| self.knows(versions.iter(), &vector)).transpose()? == Some(false);
            // It can also be rot.
            return Ok(Some(Finding {
                source: if is_new { Source::Index } else { Source::Ledger(place) },
                doubtful: is_new,
            }));
        }
        if let Some((place, _)) = recorded {
            // Any other vector that the index has got since is better evidence than a doubtful one.
            let guess = self.ledger.vector(place)?;
            if indexed.as_ref().is_none_or(|vector| vector::same(vector, &guess)) {
                return Ok(Some(Finding { source: Source::Ledger(place), doubtful: true }));
            }
        }
        let Some(vector) = indexed else { return Ok(None) };
        // Chroma 0.6 saves before it commits, so a vector where there was none may be that of a change that was rolled back.
        let finding = Finding { source: Source::Index, doubtful: is_hole(self, drawer) && had_0_6() };
        Ok((!self.is_outdated(drawer, &vector)?).then_some(finding))
    }

    /// The vector that the ledger has for the drawer's present text, from before a change that it did not see.
    fn by_text(&self, drawer: &ExpectedDrawer) -> Option<Finding> {
        let mut versions = self
            .ledger
            .versions(&drawer.id)
            .iter()
            .rev()
            .filter(|version| version.text.is_some() && drawer.text.is_some());
        versions.find_map(|version| {
            Some(Finding { source: Source::Ledger(place_for(drawer, version)?), doubtful: version.doubtful })
        })
    }

    /// Whether the ledger knows this vector as that of another text.
    fn is_outdated(&self, drawer: &ExpectedDrawer, vector: &[f32]) -> io::Result<bool> {
        self.knows(
            self.ledger.versions(&drawer.id).iter().filter(|version| !texts_agree(version.text, drawer.text)),
            vector,
        )
    }

    /// Whether one of these versions has this vector.
    fn knows<'a>(&self, versions: impl Iterator<Item = &'a Version>, vector: &[f32]) -> io::Result<bool> {
        for version in versions {
            if let Content::Vector(place) = version.content
                && vector::same(&self.ledger.vector(place)?, vector)
            {
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn take_from(
        &mut self,
        copy: Salvage,
        expected: &[ExpectedDrawer],
        claims: &VectorOwners,
        doubt_allowed: bool,
        findings: &mut [Option<Finding>],
    ) -> io::Result<()> {
        let (open, closed) = lifetime(&copy, expected);
        for (drawer, finding) in expected.iter().zip(findings).filter(|(_, finding)| finding.is_none()) {
            if let Some(vector) = copy.stored(&drawer.id)?.and_then(|stored| self.space.restore(&stored))
                && !self.is_outdated(drawer, &vector)?
                && !claims.is_anothers(self, drawer, &vector)
                // Only a copy that is known to have seen the drawer's last change beats a match by its text.
                && (drawer.seq <= open || self.by_text(drawer).is_none())
            {
                let doubtful = closed.is_some_and(|closed| drawer.seq > closed);
                *finding = (doubt_allowed || drawer.seq <= open)
                    .then_some(Finding { source: Source::Copy(self.copies.len()), doubtful });
            }
        }
        self.copies.push(copy);
        Ok(())
    }

    pub fn vector(&self, id: &str, source: &Source) -> io::Result<Vector> {
        let stored = match source {
            Source::Queue(vector) | Source::Embedder(vector) => return Ok(vector.clone()),
            Source::Ledger(place) => return self.ledger.vector(*place),
            Source::Index => self.live.stored(id)?,
            Source::Copy(n) => self.copies[*n].stored(id)?,
        };
        let gone = || io::Error::other(format!("the vector of {id:?} was altered after it had been found"));
        stored.and_then(|stored| self.space.restore(&stored)).ok_or_else(gone)
    }
}

/// Vectors that the ledger knows as some drawer's. Two unguarded writers give one label to two drawers, and the index
/// then has the vector of the one under the id of the other.
struct VectorOwners {
    /// Each with its drawer's text, and whether the index lacks that drawer.
    vectors: VectorSet<(Option<TextHash>, bool)>,
    is_empty: bool,
}

impl VectorOwners {
    /// With fewer dimensions than this, vectors can be equal by chance.
    const TELLING: usize = 8;

    fn of(
        evidence: &Evidence,
        collection: &Collection,
        expected: &[ExpectedDrawer],
        findings: &[Option<Finding>],
    ) -> io::Result<Self> {
        let dimension = collection.geometry().dimension;
        let is_open =
            |finding: &Option<Finding>| finding.as_ref().is_none_or(|found| matches!(found.source, Source::Index));
        let open: Vec<_> = expected.iter().zip(findings).filter(|(_, finding)| is_open(finding)).collect();
        let with_indexed = open.iter().any(|(drawer, _)| is_hole(evidence, drawer));
        let claim = |(drawer, finding): (&ExpectedDrawer, &Option<Finding>)| {
            let Source::Ledger(place) = finding.as_ref()?.source else { return None };
            let displaced = !evidence.live.has(&drawer.id);
            (displaced || with_indexed).then_some((place, (drawer.text, displaced)))
        };
        let needed = !open.is_empty() && dimension >= Self::TELLING;
        let claims: Vec<_> = expected.iter().zip(findings).take_while(|_| needed).filter_map(claim).collect();
        let read = claims.iter().map(|(place, claim)| evidence.ledger.vector(*place).map(|vector| (vector, *claim)));
        Ok(Self { vectors: VectorSet::collect(dimension, read)?, is_empty: claims.is_empty() })
    }

    /// Two texts can have one vector, so it takes a second sign: the other drawer's place in the index is gone, or an
    /// earlier heal came to the same verdict.
    fn is_anothers(&self, evidence: &Evidence, drawer: &ExpectedDrawer, vector: &[f32]) -> bool {
        let mut owners = self.vectors.find(vector);
        owners.any(|(text, displaced)| !texts_agree(*text, drawer.text) && (*displaced || is_hole(evidence, drawer)))
    }
}

/// Whether the ledger knows the collection from before a later Chroma migrated it, or cannot tell.
fn has_seen_0_6(home: &Home, collection: &Collection) -> bool {
    let Ok(Catalogues(all)) = Catalogues::read(home) else { return true };
    all.iter().any(|(_, image)| image.collection(collection.id).is_some() && image.dialect() == Dialect::Python)
}

fn is_hole(evidence: &Evidence, drawer: &ExpectedDrawer) -> bool {
    evidence.ledger.current(&drawer.id).is_some_and(|last| last.content == Content::Hole && last.seq == drawer.seq)
}

/// A version's vector, unless it was made from another text than the drawer's.
fn place_for(drawer: &ExpectedDrawer, version: &Version) -> Option<Place> {
    match version.content {
        Content::Vector(place) if texts_agree(version.text, drawer.text) => Some(place),
        _ => None,
    }
}

/// A number at which a copy was still being written, that of its newest drawers; and one by which it no longer was, that
/// of the first drawer to come after those.
fn lifetime(copy: &Salvage, expected: &[ExpectedDrawer]) -> (SeqId, Option<SeqId>) {
    let seqs: FxHashMap<_, _> = expected.iter().map(|drawer| (&drawer.id, drawer.seq)).collect();
    let mut held: Vec<_> = copy.labels().filter_map(|(id, label)| Some((label, *seqs.get(id)?))).collect();
    held.sort_unstable();
    // Any one of the newest may have been changed much later.
    let newest = held.iter().rev().take(16).map(|(_, seq)| *seq).min().unwrap_or_default();
    (newest, expected.iter().find(|drawer| drawer.seq > newest && !copy.has(&drawer.id)).map(|drawer| drawer.seq))
}

/// The segment's quarantined, parked and retired directories, and those that heals replaced, newest first.
fn earlier_copies(context: &PalaceContext<'_>, collection: &Collection) -> io::Result<Vec<PathBuf>> {
    let modified = |dir: &Path| {
        disk::if_found(dir.join(Part::Data.name()).stat()).map(|meta| meta.map_or(0, |meta| meta.modified_at().0))
    };
    let mut copies = Vec::new();
    for parent in [context.dir.to_owned(), context.state.path(StateDir::Replaced)] {
        for name in disk::names(&parent)?.into_iter().filter(|name| *name != collection.segment.to_string()) {
            if names::comes_from(&name, collection.segment) {
                let dir = parent.join(&name);
                // A stamp in the name outlives the copying that resets a file's time.
                copies.push((
                    names::quarantine_time(&name).map_or_else(|| modified(&dir), |time| Ok(time.as_second()))?,
                    dir,
                ));
            }
        }
    }
    copies.sort_unstable_by(|a, b| b.cmp(a));
    Ok(copies.into_iter().map(|(_, dir)| dir).collect())
}
