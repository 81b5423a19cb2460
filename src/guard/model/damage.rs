//! One accident to the index, the watermarks, the queue or the ledger. The others then still have every vector.

use std::fs;
use std::path::Path;

use fastrand::Rng;

use super::chroma::{Chroma, GEOMETRY, IndexFiles, METADATA, SEGMENT};
use crate::chroma::names::Part;
use crate::os::disk;
use crate::os::removal::{Scratch, remove};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Target {
    Index,
    Database,
    Ledger,
}

/// Returns what it did.
pub fn inflict(chroma: &Chroma, target: Target, old_indexes: &[IndexFiles], random: &mut Rng) -> String {
    let segment = chroma.segment();
    let part = random.choice(Part::ALL).unwrap();
    match (target, random.u8(..9)) {
        (Target::Ledger, _) if chroma.ledger().exists() => spoil(&chroma.ledger(), random),
        (Target::Ledger, _) => "nothing".into(),
        (Target::Index, 4) => {
            remove(&segment, &Scratch).unwrap();
            "the segment's removal".into()
        }
        (Target::Index, 5) if segment.exists() => {
            let name = format!("{SEGMENT}.drift-20260101-000000.{}", random.u32(..));
            disk::rename(&segment, chroma.dir().join(name)).unwrap();
            "a quarantine".into()
        }
        (Target::Index, 6 | 7) if let Some(old) = random.choice(old_indexes) => {
            // All of it, as a stale process writes it; or the first files, as a killed one does.
            let written = if random.bool() { old.len() } else { random.usize(1..old.len()) };
            fs::create_dir_all(&segment).unwrap();
            for (part, bytes) in Part::ALL.iter().zip(old).take(written) {
                bytes.iter().for_each(|bytes| fs::write(segment.join(part.name()), bytes).unwrap());
            }
            format!("{written} files of an old index")
        }
        (Target::Index, 8) if let Some(mut data) = chroma.index_files()[1].take().filter(|data| !data.is_empty()) => {
            let record = random.usize(..data.len() / GEOMETRY.record_len()) * GEOMETRY.record_len();
            // The last value of the vector, which lies before the label's eight bytes.
            data[record + GEOMETRY.record_len() - 12..][..4].copy_from_slice(&7f32.to_le_bytes());
            fs::write(segment.join(Part::Data.name()), data).unwrap();
            "rot in a vector".into()
        }
        (Target::Index, _) => spoil(&segment.join(part.name()), random),
        (_, 0..3) => {
            chroma.db.execute("DELETE FROM embeddings_queue", []).unwrap();
            "the queue's emptying".into()
        }
        (_, 3..6) => {
            let (segment, value) = (random.choice([SEGMENT, METADATA]).unwrap(), random.i64(1 << 60..));
            chroma.set_watermark(segment, value);
            format!("the watermark {value} on {segment}")
        }
        _ => {
            let value = random.i64(1..1000);
            chroma.set_watermark(SEGMENT, value);
            format!("the vector watermark {value}")
        }
    }
}

fn spoil(path: &Path, random: &mut Rng) -> String {
    let Ok(mut bytes) = fs::read(path) else { return "nothing".into() };
    let at = random.usize(..=bytes.len());
    let how = match random.u8(..4) {
        0 => {
            remove(path, &Scratch).unwrap();
            return format!("the removal of {}", path.display());
        }
        1 => {
            bytes.truncate(at);
            "a cut"
        }
        2 => {
            bytes[at..].iter_mut().take(64).for_each(|byte| *byte = 0);
            "zeros"
        }
        _ => {
            bytes[at..].iter_mut().take(64).for_each(|byte| *byte = random.u8(..));
            "garbage"
        }
    };
    fs::write(path, bytes).unwrap();
    format!("{how} at byte {at} of {}", path.display())
}
