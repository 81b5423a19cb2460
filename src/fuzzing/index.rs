//! The pickle, and the five files of an index together.

use std::fs;
use std::path::Path;

use anyhow::ensure;

use super::Target;
use crate::chroma::header::{Geometry, Header};
use crate::chroma::index::{Files, Health};
use crate::chroma::names::{DATABASE, Part};
use crate::chroma::pickle::{self, Form, IdMap};
use crate::chroma::salvage::Salvage;
use crate::chroma::vector::{Space, Vector};
use crate::chroma::{DrawerId, SeqId};
use crate::index::draft::Draft;
use crate::index::{build, graft};

const GEOMETRY: Geometry = Geometry { dimension: 2, m: 2 };
const FORMS: [Form; 2] = [Form::Dict, Form::Instance(SeqId(7))];
/// Between the files in an input.
const BORDER: &[u8] = b"<->";

pub const PICKLE: Target = Target {
    name: "pickle",
    seeds: |_| {
        let ids = IdMap {
            dimensionality: Some(2),
            last_label: 9,
            labels: ids(5).into_iter().zip(1..).collect(),
            ..IdMap::default()
        };
        Ok(FORMS.map(|form| ids.encode(form)).into())
    },
    run: |_, input| {
        pickle::salvage(input);
        let Ok(ids) = IdMap::parse(input) else { return Ok(false) };
        for written in FORMS.map(|form| ids.encode(form)) {
            ensure!(IdMap::parse(&written[..])?.labels == ids.labels, "it is read back as another");
        }
        Ok(true)
    },
};

pub const FILES: Target = Target { name: "index", seeds, run };

fn ids(count: usize) -> Vec<DrawerId> {
    (0..count).map(|n| format!("d{n}").into()).collect()
}

fn draft(palace: &Path) -> std::io::Result<Draft> {
    fs::write(palace.join(DATABASE), "")?;
    Draft::at(palace.join("draft"), &palace.join("live"))
}

fn seeds(palace: &Path) -> anyhow::Result<Vec<Vec<u8>>> {
    let seed = |(count, form)| {
        let (mut draft, fetch) = (draft(palace)?, |n: usize| Ok(Space::Cosine.store(&[1.0, n as f32])));
        let data = draft.create(Part::Data)?;
        let built = build(Header::empty(GEOMETRY, 10), Space::Cosine, &ids(count), &fetch, data, &|_, _| {})?;
        draft.describe(&built, &built.ids.encode(form))?;
        let files = draft.files()?;
        Ok(Part::ALL.map(|part| files.read(part, u64::MAX)).into_iter().collect::<Result<Vec<_>, _>>()?.join(BORDER))
    };
    [1, 12].into_iter().zip(FORMS).map(seed).collect()
}

fn run(palace: &Path, mut input: &[u8]) -> anyhow::Result<bool> {
    let live = palace.join("live");
    fs::create_dir(&live)?;
    for part in Part::ALL {
        let end = input.windows(BORDER.len()).position(|bytes| bytes == BORDER).unwrap_or(input.len());
        fs::write(live.join(part.name()), &input[..end])?;
        input = input.get(end + BORDER.len()..).unwrap_or_default();
    }
    if let Ok(salvage) = Salvage::read(Files::open(&live)?, GEOMETRY) {
        salvage.labels().try_for_each(|(id, _)| salvage.stored(id).map(drop))?;
    }
    let Health::Sound(index) = Files::open(&live)?.validate(None)? else { return Ok(false) };
    // Whatever passes for sound must bear a graft, but for the last labels that there are.
    let vector = Vector::from(vec![0.5; index.metadata.header.geometry.dimension]);
    let edits = [("d0".into(), Some(vector.clone())), ("d1".into(), None), ("new".into(), Some(vector))];
    if index.metadata.ids.last_label < u64::from(u32::MAX) - 3 {
        let revision = graft(&index, Space::Cosine, &edits, &|_, _| {})?;
        ensure!(revision.metadata.slot("new").is_some() && revision.metadata.slot("d1").is_none());
    }
    Ok(true)
}
