//! A segment's rename and the clearing of its watermark, as one step across a crash.
//!
//! The intent is made durable, the directory is renamed, the row is cleared, the intent is removed. Whoever finds an
//! intent finishes it before anyone else may use the database.

use std::fs;
use std::io;
use std::path::Path;

use anyhow::Context;

use super::PalaceContext;
use crate::chroma::catalogue::{self, Schema};
use crate::chroma::{SegmentId, names, watermark};
use crate::heal::intent;
use crate::os::{crash, disk};
use crate::sqlite::Mode;
use crate::store::State;

/// Runs `rename`, which changes what the segment's name stands for. The caller holds the writer lock, and then sees
/// to [`finish_renames`], also after a failure.
pub fn rename_with_intent(
    state: &State,
    palace: &Path,
    segment: SegmentId,
    rename: impl FnOnce() -> io::Result<()>,
) -> io::Result<()> {
    crash::point("before-intent");
    intent::record(state, palace, segment)?;
    crash::point("intent-recorded");
    rename()?;
    crash::point("renamed");
    Ok(())
}

/// Clears the watermark of each segment that has been renamed.
pub fn finish_renames(context: &mut PalaceContext<'_>) -> anyhow::Result<()> {
    let intents = {
        let _turn = context.writer.lock();
        intent::pending(&context.state, context.dir)?
    };
    let renamed: Vec<_> = intents.iter().filter(|intent| intent.renamed).map(|intent| intent.segment).collect();
    if !renamed.is_empty() && matches!(catalogue::read(context.db, Mode::Read)?, Schema::Known(all) if !all.is_empty())
    {
        disk::sync(context.dir)?;
        crash::point("before-clear");
        context.db.run(Mode::Write, &renamed.iter().copied().map(watermark::clear).collect::<Vec<_>>())?;
        crash::point("cleared");
    }
    Ok(intents.into_iter().try_for_each(|intent| intent.finish(&context.state))?)
}

/// The deliberate quarantine, whatever the segment's health. Returns the directory's new name.
pub fn set_aside(context: &mut PalaceContext<'_>, segment: SegmentId) -> anyhow::Result<String> {
    let from = context.segment_dir(segment);
    fs::symlink_metadata(&from).with_context(|| format!("segment {segment} has no directory to set aside"))?;
    let turn = context.writer.lock();
    let name = format!("{segment}.drift-{}", names::stamp(jiff::Timestamp::now()));
    let name = names::first_free(name, |name| context.dir.join(name).symlink_metadata().is_err());
    let outcome =
        rename_with_intent(&context.state, context.dir, segment, || disk::rename(&from, context.dir.join(&name)));
    drop(turn);
    let finished = finish_renames(context);
    outcome.with_context(|| format!("cannot rename segment {segment}"))?;
    finished
        .with_context(|| format!("{name} is set aside, and its watermark will be cleared by the next mount or heal"))?;
    Ok(name)
}
