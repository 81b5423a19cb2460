//! Carries out a plan: first the ledger, then the index, then its watermark.
//!
//! In that order every vector has a durable copy before anything is replaced, and a watermark is raised only over an
//! index that is already on disk. In a shared palace the new index is written under a new id, which the segment takes in
//! the same transaction as its watermark. The old directory stays where it is, for those who have it open.

use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use anyhow::Context;

use super::diagnosis::Diagnosis;
use super::evidence::Source;
use super::plan::Step;
use super::seal::Seal;
use super::{PalaceContext, Sharing, recording};
use crate::chroma::catalogue::{self, Collection};
use crate::chroma::index::{Files, Fingerprint, Health};
use crate::chroma::names::{self, Part};
use crate::chroma::pickle::IdMap;
use crate::chroma::{SegmentId, SeqId, queue, watermark};
use crate::index::draft::Draft;
use crate::index::generation::{self, Edits, Generation};
use crate::ledger::{Ledger, Retention};
use crate::os::crash;
use crate::os::disk::{self, Access, Durability};
use crate::os::removal::{Scratch, remove};
use crate::sqlite::{Mode, Statement};
use crate::store::{Overtaken, State, StateDir, now};

/// Does `steps`, and seals the collection with the steps that are `left` and with the `fault` that remains.
pub fn apply(
    context: &mut PalaceContext<'_>,
    diagnosis: &Diagnosis,
    steps: &[Step],
    left: &[Step],
    fault: Option<String>,
) -> anyhow::Result<Seal> {
    let collection = &diagnosis.collection;
    let ledger = Ledger::of(&context.home, collection);
    let mut stamp = diagnosis.evidence.ledger.stamp;
    let previous = Seal::load(&context.state, collection.id);
    let mut superseded_since = diagnosis.evidence.ledger.superseded_since(Retention::KEEP_ALL);
    let (mut index, mut covered) = (diagnosis.fingerprint, diagnosis.watermark().unwrap_or_default());
    let mut segment = collection.segment;
    for step in steps {
        let mut run = || {
            match step {
                Step::Record { .. } | Step::RewriteLedger => {
                    let history = &diagnosis.evidence.ledger;
                    stamp = Some(ledger.extend(history, recording::facts(context.db, diagnosis))?);
                    superseded_since = superseded_since.or((history.all().next().is_some()).then(now));
                }
                Step::ReplaceIndex(_) if context.sharing == Sharing::Shared => {
                    (segment, index) = write_successor(context, diagnosis)?;
                }
                Step::ReplaceIndex(_) => index = replace_index(context, diagnosis)?,
                Step::SetDimensionality => index = name_dimension(context, diagnosis)?,
                _ => {
                    if segment == collection.segment {
                        edit_database(context, collection, std::slice::from_ref(step))?;
                    } else {
                        switch_to(context, collection, segment, step)?;
                    }
                    covered = if let Step::SetWatermark(seq) = step { *seq } else { SeqId(0) };
                }
            }
            anyhow::Ok(())
        };
        run().with_context(|| format!("cannot {step}"))?;
    }
    let seal = Seal {
        segment,
        dimension: collection.dimension,
        index,
        generation: previous.map_or(1, |seal| seal.generation + u64::from(!seal.index.same_graph(&index))),
        covered,
        applied: diagnosis.numbering.applied,
        ledger: stamp,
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
    let batch: Vec<_> = steps.iter().filter_map(|step| statement(collection, collection.segment, step)).collect();
    context.db.run(Mode::Write, &batch)?;
    crash::point("database-mended");
    Ok(())
}

fn statement(collection: &Collection, segment: SegmentId, step: &Step) -> Option<Statement> {
    match *step {
        Step::SetMetadataWatermark(seq) => Some(watermark::set(collection.metadata_segment, seq)),
        Step::RenumberRows { above } => Some(watermark::renumber_above(collection, above)),
        Step::ContinueNumbering { after } => Some(watermark::continue_after(collection, after)),
        Step::MendTornRows { up_to } => Some(queue::mend_torn(collection, up_to)),
        Step::SetWatermark(seq) => Some(watermark::set(segment, seq)),
        Step::ClearWatermark => Some(watermark::clear(segment)),
        _ => None,
    }
}

/// Writes the mended index beside the live one. Nothing refers to it until [`switch_to`].
fn write_successor(context: &PalaceContext<'_>, diagnosis: &Diagnosis) -> anyhow::Result<(SegmentId, Fingerprint)> {
    let (old, new) = (diagnosis.collection.segment, diagnosis.collection.segment.successor());
    let spare = context.state.enter(StateDir::Spare)?.join(new.to_string());
    let draft = draft_index(context, diagnosis, || Draft::at(spare.clone(), &context.segment_dir(new)));
    // A persist that had begun goes on without the database's lock, and may have changed what was copied.
    let is_changed = Files::open_readable(&context.segment_dir(old))?.fingerprint()? != diagnosis.fingerprint;
    anyhow::ensure!(!is_changed || diagnosis.index().is_none(), Overtaken);
    Ok((new, draft?.publish(Fingerprint::default(), context.writer)?))
}

/// Makes `segment` the collection's index, with the watermark of `step`.
fn switch_to(
    context: &mut PalaceContext<'_>,
    collection: &Collection,
    segment: SegmentId,
    step: &Step,
) -> anyhow::Result<()> {
    let batch = watermark::rename_segment(collection.segment, segment).into_iter();
    let outcome = context.db.run(Mode::Write, &Vec::from_iter(batch.chain(statement(collection, segment, step))));
    let is_unused = |all: Vec<Collection>| all.iter().any(|one| one.segment == collection.segment);
    if outcome.is_err() && catalogue::read(context.db, Mode::Read).is_ok_and(|all| all.known().is_ok_and(is_unused)) {
        remove(&context.segment_dir(segment), &Scratch)?;
    }
    outcome?;
    crash::point("switched");
    let retired = context.segment_dir(collection.segment);
    cut_links(&retired).unwrap_or_else(|error| tracing::warn!("cannot tidy the retired index: {error}"));
    Ok(())
}

/// The draft is made where replaced directories are kept, so the swap that publishes it also keeps the old one.
fn replace_index(context: &PalaceContext<'_>, diagnosis: &Diagnosis) -> anyhow::Result<Fingerprint> {
    let segment = diagnosis.collection.segment;
    let kept = replaced_dir(&context.state, segment)?;
    let draft = draft_index(context, diagnosis, || Draft::at(kept.clone(), &context.segment_dir(segment)))?;
    let fingerprint = draft.publish(diagnosis.fingerprint, context.writer)?;
    if let Err(error) = tidy_replaced(&kept) {
        tracing::warn!("cannot tidy the replaced index: {error}");
    }
    Ok(fingerprint)
}

fn draft_index(
    context: &PalaceContext<'_>,
    diagnosis: &Diagnosis,
    new_draft: impl Fn() -> io::Result<Draft>,
) -> anyhow::Result<Draft> {
    let (collection, base) = (&diagnosis.collection, diagnosis.index());
    let missing: Vec<_> = diagnosis.unindexed().collect();
    let edits = Edits {
        puts: missing.iter().map(|(case, _)| case.drawer.id.clone()).collect(),
        fetch: &|n| diagnosis.evidence.vector(&missing[n].0.drawer.id, missing[n].1),
        removals: diagnosis.removals().cloned().collect(),
        covered: diagnosis.numbering.head,
    };
    let draft = match generation::next(collection, base, &edits, &new_draft, &context.progress())? {
        Generation::Built(draft, _) => draft,
        Generation::Grafted(revision, pickle) => {
            let mut draft = new_draft()?;
            draft.revise(base, None, &revision, &pickle).map(|_| draft)?
        }
    };
    // A heal can afford to read all of it back, and to compare the vectors that it has kept too.
    let (size, evidence) = (diagnosis.members().count(), &diagnosis.evidence);
    match draft.files()?.validate(collection.dimension)? {
        Health::Sound(new) => {
            let known = diagnosis.found().filter(|(case, source)| !case.indexed || !matches!(source, Source::Index));
            let all = known.map(|(case, source)| (&case.drawer.id, evidence.vector(&case.drawer.id, source)));
            generation::verify(evidence.space, &new.metadata, &mut |slot| new.stored(slot), size, all)?;
        }
        Health::Unflushed => anyhow::ensure!(size == 0, "the new index is empty"),
        Health::Flawed(flaw) => return Err(flaw).context("the new index failed its own validation"),
    }
    Ok(draft)
}

/// A new name among the directories that are kept of a segment.
pub fn replaced_dir(state: &State, segment: SegmentId) -> io::Result<PathBuf> {
    let (dir, time) = (state.enter(StateDir::Replaced)?, now());
    let mut n = 0;
    while disk::if_found(dir.join(format!("{segment}.{time}.{n}")).symlink_metadata())?.is_some() {
        n += 1;
    }
    Ok(dir.join(format!("{segment}.{time}.{n}")))
}

/// When a kept directory got its name. `None` for a name that palacefs does not give.
pub fn replaced_at(name: &str) -> Option<u64> {
    names::origin(name).and(name.split('.').nth(1)?.parse().ok())
}

/// A stub is not worth keeping.
fn tidy_replaced(dir: &Path) -> anyhow::Result<()> {
    if Files::open(dir)?.is_empty()? {
        Part::ALL.into_iter().try_for_each(|part| remove(&dir.join(part.name()), &Scratch))?;
        let _ = fs::remove_dir(dir);
        return Ok(());
    }
    cut_links(dir)
}

/// Drops the part of a runaway link file that no header allows.
fn cut_links(dir: &Path) -> anyhow::Result<()> {
    let files = Files::open(dir)?;
    let reasonable = files.most_links();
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
    let bytes = ids.encode_for(collection.dialect, diagnosis.watermark().unwrap_or_default());
    Access::of(&fs::metadata(&target)?).replace(&draft, &bytes, Durability::Synced)?;
    let _turn = context.writer.lock();
    if Files::open(&live)?.fingerprint()? != diagnosis.fingerprint {
        return Err(Overtaken.into());
    }
    disk::rename(draft, target)?;
    Ok(Files::open(&live)?.fingerprint()?)
}
