//! A snapshot's manifest: its first two lines, which get their hash.

use std::path::{Component, Path};

use anyhow::ensure;

use super::Target;
use crate::mempalace::files::Place;
use crate::snapshot::manifest::{Block, Content, Entry, Manifest, Name, Summary};

pub const MANIFEST: Target = Target { name: "snapshot-manifest", seeds, run };

fn seeds(_: &Path) -> anyhow::Result<Vec<Vec<u8>>> {
    let entry = |path: &str, place: Option<Place>, content| {
        let path = Name::of(path.as_ref());
        Entry { path, beside: place.is_some(), place, mode: 0o600, modified: Default::default(), content }
    };
    let file = || Content::File { len: 5, blocks: vec![Block { number: 0, hash: "0".repeat(64) }] };
    let entries = vec![
        entry("", None, Content::Directory),
        entry("a", None, Content::Directory),
        entry("a/b", None, file()),
        entry("c", None, Content::Symlink(Name::Bytes(b"../\xff".into()))),
        entry("d", Some(Place::Beside), file()),
    ];
    let summary = Summary { drawers: [("c".into(), 1)].into(), ..Summary::default() };
    let text = Manifest { summary, entries, samples: [("c".into(), vec!["d".into()])].into() }.encode()?;
    Ok(vec![text.split_inclusive('\n').take(2).collect::<String>().into()])
}

fn run(dir: &Path, input: &[u8]) -> anyhow::Result<bool> {
    let path = dir.join("manifest");
    std::fs::write(&path, [input, blake3::hash(input).to_hex().as_bytes()].concat())?;
    let (summary, Ok(manifest)) = (Summary::read(&path), Manifest::read(&path)) else { return Ok(false) };
    ensure!(summary?.time == manifest.summary.time);
    let mut steps = manifest.entries.iter().flat_map(|entry| entry.path.as_path().components());
    ensure!(steps.all(|step| matches!(step, Component::Normal(_))), "it names a file outside the palace");
    std::fs::write(&path, manifest.encode()?)?;
    ensure!(Manifest::read(&path)?.encode()? == manifest.encode()?, "it is read back as another");
    Ok(true)
}
