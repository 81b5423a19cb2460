//! A ledger's file. Its checksums are made right first, or few inputs would get past them.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::ensure;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::Target;
use crate::chroma::{CollectionId, DrawerId, SeqId, vector};
use crate::ledger::{History, Home, Ledger, Record, Retention, Scope};
use crate::store::TooNew;

/// Its halves are equal, so the seed of its checksums is 0.
const COLLECTION: CollectionId = CollectionId(uuid::uuid!("00000000-0000-0001-0000-000000000001"));

pub const LEDGER: Target = Target { name: "ledger", seeds, run };

fn ledger_in(dir: &Path) -> anyhow::Result<(Ledger, PathBuf)> {
    Ok((Ledger::new(&Home::at(dir)?, COLLECTION, 1), dir.join(format!("{COLLECTION}.log"))))
}

fn seeds(dir: &Path) -> anyhow::Result<Vec<Vec<u8>>> {
    let ((ledger, path), id) = (ledger_in(dir)?, &DrawerId::from("d"));
    let put = |seq, body: &str| Record::put(id, SeqId(seq), None, [0.5].into()).with_body(Some(body.into()));
    let batches = [
        vec![put(1, r#"{"chroma:document":"a","n":[1,2.5],"r":{"real":"inf"}}"#), Record::anchor(None)],
        vec![Record::touch(id, SeqId(2), None), Record::delete(id, SeqId(3)), Record::hole(id, SeqId(4), None)],
        vec![put(5, r#"{"b":true}"#).doubted(true), Record::anchor(None)],
    ];
    let seed = |batch: Vec<Record>| {
        ledger.extend(&ledger.read()?, batch.into_iter().map(|record| Ok(record.dated(1))))?;
        Ok(fs::read(&path)?)
    };
    batches.into_iter().map(seed).collect()
}

/// Of the frame at the start, by the layout in `docs/formats.md`.
fn mend_checksums(frame: &mut [u8]) -> Option<()> {
    let sum = |bytes: &[u8]| xxh3_64_with_seed(bytes, 0).to_le_bytes();
    let end = 16 + u32::from_le_bytes(*frame.strip_prefix(b"\xf7PFL")?.first_chunk()?) as usize;
    let payload_len = u32::from_le_bytes(*frame.get(17..)?.first_chunk()?) as usize;
    if let Some(payload) = frame.get(end..end + payload_len).filter(|_| end >= 33).map(sum) {
        frame[25..33].copy_from_slice(&payload);
    }
    let heads = sum(frame.get(16..end)?);
    frame[8..16].copy_from_slice(&heads);
    Some(())
}

/// The fields and the vector of each drawer that exists.
type Drawers = BTreeMap<DrawerId, (Option<Vec<u8>>, Option<Vec<u8>>)>;

fn drawers(history: &History) -> std::io::Result<Drawers> {
    let mut reader = history.reader();
    let drawer = |id: &DrawerId| {
        let versions = history.versions(id);
        let vector = versions.last().and_then(|last| last.content.place()).map(|place| reader.vector(place));
        let fields = reader.fields(versions)?.map(|fields| fields.encode());
        Ok((id.clone(), (fields, vector.transpose()?.as_deref().map(vector::to_bytes))))
    };
    history.live().map(drawer).collect()
}

fn run(dir: &Path, input: &[u8]) -> anyhow::Result<bool> {
    let ((ledger, path), mut bytes) = (ledger_in(dir)?, input.to_vec());
    // So that damage is tried too.
    let mended = if input.last() == Some(&b'!') { 0 } else { bytes.len() };
    (0..mended).rev().for_each(|at| _ = mend_checksums(&mut bytes[at..]));
    fs::write(path, bytes)?;
    let history = match ledger.read_some(Scope::Heads).and_then(|_| ledger.read()) {
        Err(error) if error.is::<TooNew>() => return Ok(false),
        history => history?,
    };
    let Ok(before) = drawers(&history) else { return Ok(false) };
    if !history.damaged.is_empty() || ledger.compact(&history, Retention::KEEP_ALL, |_| true).is_err() {
        return Ok(false);
    }
    let after = ledger.read()?;
    ensure!(after.damaged.is_empty() && drawers(&after)? == before, "a compaction has changed the drawers");
    Ok(true)
}
