//! Carries out a plan: first the ledger, then the index, then its watermark.
//!
//! In that order every vector has a durable copy before anything is replaced, and a watermark is raised only over an
//! index that is already on disk.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use anyhow::Context;

use super::diagnosis::Diagnosis;
use super::evidence::{Finding, Source};
use super::plan::Step;
use super::{Event, PalaceContext};
use crate::chroma::catalogue::{Collection, Dialect};
use crate::chroma::header::Header;
use crate::chroma::index::{Files, Fingerprint, Health, IndexMetadata};
use crate::chroma::names::{self, Part};
use crate::chroma::pickle::{Form, IdMap};
use crate::chroma::vector::Stored;
use crate::chroma::{DrawerId, SegmentId, SeqId, queue, watermark};
use crate::heal::seal::Seal;
use crate::index::draft::{Draft, Overtaken, patch};
use crate::index::{self, Edit};
use crate::ledger::{Content, Ledger, Record, Retention};
use crate::os::crash;
use crate::os::disk::{self, Access, Durability};
use crate::os::removal::{Scratch, remove};
use crate::sqlite::Mode;
use crate::store::{State, StateDir, now};

/// Does `steps`, and seals the collection with the steps that are `left` and with the `fault` that remains.
pub fn apply(
    context: &mut PalaceContext<'_>,
    diagnosis: &Diagnosis,
    steps: &[Step],
    left: &[Step],
    fault: Option<String>,
) -> anyhow::Result<Seal> {
    let collection = &diagnosis.collection;
    let ledger = Ledger::new(&context.state, collection.id, collection.geometry().dimension);
    ledger.revive()?;
    let previous = Seal::load(&context.state, collection.id);
    let mut superseded_since = diagnosis.evidence.ledger.superseded_since(Retention::KEEP_ALL);
    let (mut index, mut covered) = (diagnosis.fingerprint, diagnosis.watermark().unwrap_or_default());
    for step in steps {
        let mut run = || {
            match step {
                Step::Record { .. } | Step::RewriteLedger => {
                    let history = &diagnosis.evidence.ledger;
                    match step {
                        Step::RewriteLedger => ledger.rebuild(history, facts(diagnosis))?,
                        _ => ledger.append(history.end, facts(diagnosis))?,
                    }
                    superseded_since = superseded_since.or((history.all().next().is_some()).then(now));
                }
                Step::Rebuild { .. } | Step::Graft { .. } => index = replace_index(context, diagnosis, step)?,
                Step::SetDimensionality => index = name_dimension(context, diagnosis)?,
                _ => {
                    edit_database(context, collection, std::slice::from_ref(step))?;
                    covered = if let Step::SetWatermark(seq) = step { *seq } else { SeqId(0) };
                }
            }
            anyhow::Ok(())
        };
        run().with_context(|| format!("cannot {step}"))?;
    }
    let seal = Seal {
        segment: collection.segment,
        dimension: collection.dimension,
        index,
        generation: previous.map_or(1, |seal| seal.generation + u64::from(!seal.index.same_graph(&index))),
        covered,
        applied: diagnosis.numbering.applied,
        ledger: ledger.stamp()?,
        anchor: diagnosis.anchor,
        backlog: diagnosis.rows.iter().filter(|seq| **seq > covered && !diagnosis.torn.contains(seq)).count() as u64,
        superseded_since,
        lost: diagnosis.lost().count() as u64,
        unhealed: left.iter().any(|step| !step.is_bookkeeping()),
        fault,
        unrecorded: left.iter().any(Step::is_bookkeeping),
    };
    // Whoever leaves steps undone decides whether the seal is worth keeping.
    if left.is_empty()
        && let Err(error) = seal.store(&context.state, collection.id)
    {
        tracing::debug!("the next admission will be a full one: {error}");
    }
    Ok(seal)
}

/// Makes these steps' changes to the database in one transaction.
pub fn edit_database(context: &mut PalaceContext<'_>, collection: &Collection, steps: &[Step]) -> anyhow::Result<()> {
    let statement = |step: &Step| match *step {
        Step::SetMetadataWatermark(seq) => Some(watermark::set(collection.metadata_segment, seq)),
        Step::RenumberRows { above } => Some(watermark::renumber_above(collection, above)),
        Step::ContinueNumbering { after } => Some(watermark::continue_after(collection, after)),
        Step::MendTornRows { up_to } => Some(queue::mend_torn(collection, up_to)),
        Step::SetWatermark(seq) => Some(watermark::set(collection.segment, seq)),
        Step::ClearWatermark => Some(watermark::clear(collection.segment)),
        _ => None,
    };
    context.db.run(Mode::Write, &steps.iter().filter_map(statement).collect::<Vec<_>>())?;
    crash::point("database-mended");
    Ok(())
}

/// The records that bring the ledger level with the database.
fn facts(diagnosis: &Diagnosis) -> impl Iterator<Item = io::Result<Record>> {
    let evidence = &diagnosis.evidence;
    let changed = diagnosis.cases.iter().filter(|case| !case.recorded).map(|case| {
        let (id, seq, text) = (&case.drawer.id, case.drawer.seq, case.drawer.text);
        let last = evidence.ledger.current(id).map(|last| last.content);
        Ok(match &case.finding {
            None => Record::hole(id, seq, text),
            Some(Finding { source: Source::Ledger(place), .. }) if last == Some(Content::Vector(*place)) => {
                Record::touch(id, seq, text)
            }
            Some(Finding { source, doubtful }) => {
                Record::put(id, seq, text, evidence.vector(id, source)?).doubted(*doubtful)
            }
        })
    });
    let vanished = diagnosis.has_mass_departure();
    let departed =
        diagnosis.departed.iter().map(move |id| Record::delete(id, diagnosis.numbering.head).vanished(vanished));
    changed.chain(departed.chain(diagnosis.anchor.map(Record::anchor)).map(Ok))
}

/// The pickle of an index that covers the changes up to `covered`, in the form that the palace's Chroma reads.
pub fn pickle(collection: &Collection, ids: &IdMap, covered: SeqId) -> Vec<u8> {
    ids.encode(if collection.dialect == Dialect::Python { Form::Instance(covered) } else { Form::Dict })
}

/// Fills a draft's data file with a new graph of `ids`, with the collection's own parameters.
pub fn build(
    context: &PalaceContext<'_>,
    collection: &Collection,
    draft: &mut Draft,
    ids: &[DrawerId],
    fetch: &(dyn Fn(usize) -> io::Result<Stored> + Sync),
) -> anyhow::Result<IndexMetadata> {
    let header = Header::empty(collection.geometry(), collection.parameters.ef_construction.max(1));
    index::build(header, collection.parameters.space, ids, fetch, draft.create(Part::Data)?, &progress(context))
}

pub fn progress<'a>(context: &PalaceContext<'a>) -> impl Fn(usize, usize) + Sync + use<'a> {
    let events = context.events;
    move |done, total| {
        if done % 500 == 0 || done == total {
            events(Event::Progress { done, total });
        }
    }
}

/// The draft is made where replaced directories are kept, so the swap that publishes it also keeps the old one.
fn replace_index(context: &PalaceContext<'_>, diagnosis: &Diagnosis, step: &Step) -> anyhow::Result<Fingerprint> {
    let (collection, evidence) = (&diagnosis.collection, &diagnosis.evidence);
    let kept = replaced_dir(&context.state, collection.segment)?;
    let mut draft = Draft::at(kept.clone(), &context.segment_dir(collection.segment))?;
    let metadata = match (step, diagnosis.index()) {
        (Step::Rebuild { vectors: 0 }, _) => None,
        (Step::Graft { .. }, Some(base)) => {
            let mut edits: Vec<Edit> = diagnosis.removals().map(|id| (id.clone(), None)).collect();
            for (case, source) in diagnosis.found().filter(|(case, _)| !case.indexed) {
                edits.push((case.drawer.id.clone(), Some(evidence.vector(&case.drawer.id, source)?)));
            }
            let revision = index::graft(base, evidence.space, &edits, &progress(context))?;
            patch(&draft.follow(base, None)?, base.metadata.header.geometry, &revision.records)?;
            Some(revision.metadata)
        }
        _ => {
            let (ids, cases): (Vec<_>, Vec<_>) = diagnosis.members().map(|case| (case.drawer.id.clone(), case)).unzip();
            let fetch = |n: usize| match &cases[n].finding {
                Some(finding) => Ok(evidence.space.store(&evidence.vector(&ids[n], &finding.source)?)),
                None => evidence.live.stored(&ids[n])?.ok_or_else(|| io::ErrorKind::NotFound.into()),
            };
            Some(build(context, collection, &mut draft, &ids, &fetch)?)
        }
    };
    if let Some(metadata) = metadata {
        draft.describe(&metadata, &pickle(collection, &metadata.ids, diagnosis.numbering.head))?;
        drop(metadata);
        verify(&draft.files()?, diagnosis).context("the new index failed its own validation")?;
    }
    let fingerprint = draft.publish(diagnosis.fingerprint, context.writer)?;
    if let Err(error) = tidy_replaced(&kept) {
        tracing::warn!("cannot tidy the replaced index: {error}");
    }
    Ok(fingerprint)
}

/// A new name among the directories that are kept of a segment.
pub fn replaced_dir(state: &State, segment: SegmentId) -> io::Result<PathBuf> {
    let (state_dir, time) = (state.enter(StateDir::Replaced)?, now());
    let mut n = 0;
    while disk::if_found(state_dir.join(format!("{segment}.{time}.{n}")).symlink_metadata())?.is_some() {
        n += 1;
    }
    Ok(state_dir.join(format!("{segment}.{time}.{n}")))
}

/// When a kept directory got its name. `None` for a name that palacefs does not give.
pub fn replaced_at(name: &str) -> Option<u64> {
    names::origin(name).and(name.split('.').nth(1)?.parse().ok())
}

/// Reads a draft back from disk, and compares it with the evidence vector by vector.
#[tracing::instrument(level = "debug", skip_all)]
fn verify(files: &Files, diagnosis: &Diagnosis) -> anyhow::Result<()> {
    let index = match files.validate(diagnosis.collection.dimension)? {
        Health::Sound(index) => index,
        Health::Flawed(flaw) => return Err(flaw.into()),
        Health::Unflushed => anyhow::bail!("it is empty"),
    };
    anyhow::ensure!(
        index.metadata.ids.labels.len() == diagnosis.members().count(),
        "it has the wrong number of drawers"
    );
    for (case, source) in diagnosis.found() {
        let id = &case.drawer.id;
        let stored = index.stored(index.metadata.slot(id).with_context(|| format!("it lacks {id:?}"))?)?;
        let untouched = case.indexed && matches!(source, Source::Index);
        anyhow::ensure!(
            untouched || diagnosis.evidence.space.holds(&stored, &diagnosis.evidence.vector(id, source)?),
            "it has the wrong vector for {id:?}"
        );
    }
    Ok(())
}

/// A stub is not worth keeping, nor is the part of a runaway link file that no header allows.
fn tidy_replaced(dir: &Path) -> anyhow::Result<()> {
    let files = Files::open(dir)?;
    if files.is_empty()? {
        Part::ALL.into_iter().try_for_each(|part| remove(&dir.join(part.name()), &Scratch))?;
        let _ = fs::remove_dir(dir);
        return Ok(());
    }
    let reasonable = files.header()?.map_or(files.len(Part::Data).min(64 << 20), |header| header.max_links_len());
    if files.len(Part::Links) > reasonable {
        // A shorter copy, since a backup may link to the file itself.
        let (path, access) = (dir.join(Part::Links.name()), Access::of(&fs::metadata(dir)?).with_mode(0o600));
        access.replace(&path, &files.read(Part::Links, reasonable.min(64 << 20))?, Durability::Cached)?;
    }
    Ok(())
}

/// Chroma leaves the pickle's `dimensionality` empty, which MemPalace 3.3.5 takes for corruption.
fn name_dimension(context: &PalaceContext<'_>, diagnosis: &Diagnosis) -> anyhow::Result<Fingerprint> {
    let (collection, Some(index)) = (&diagnosis.collection, diagnosis.index()) else {
        return Ok(diagnosis.fingerprint);
    };
    let ids = IdMap { dimensionality: collection.dimension.map(|d| d as u64), ..index.metadata.ids.clone() };
    let live = context.segment_dir(collection.segment);
    let (target, draft) = (live.join(Part::Pickle.name()), context.state.enter(StateDir::Spare)?.join("pickle"));
    let bytes = pickle(collection, &ids, diagnosis.watermark().unwrap_or_default());
    Access::of(&fs::metadata(&target)?).replace(&draft, &bytes, Durability::Synced)?;
    let _turn = context.writer.lock();
    if Files::open(&live)?.fingerprint()? != diagnosis.fingerprint {
        return Err(Overtaken.into());
    }
    fs::rename(draft, target)?;
    Ok(Files::open(&live)?.fingerprint()?)
}
