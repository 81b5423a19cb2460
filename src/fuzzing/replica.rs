//! A replica's manifest, and its objects in a store. An input is tried as an object, as a label, and as what an
//! object holds under the right key.

use std::fs;
use std::path::Path;
use std::sync::LazyLock;

use anyhow::{Context, anyhow, ensure};

use super::Target;
use crate::ledger::{Home, catalogues};
use crate::replica::address::Address;
use crate::replica::branch::{Branch, BranchId};
use crate::replica::fetch::Fetched;
use crate::replica::key::{Key, Label};
use crate::replica::manifest::{LedgerFile, Manifest, Part};
use crate::replica::remote::{LABELS, Remote};

const PART: &[u8] = b"a part";

/// A label and its key. Making them takes a second.
static SECRETS: LazyLock<anyhow::Result<(Label, Key)>> = LazyLock::new(|| Label::generate(&"a passphrase".into()));

pub const MANIFEST: Target = Target {
    name: "replica-manifest",
    seeds: |_| Ok(vec![serde_json::to_vec(&manifest("0".repeat(32)))?]),
    run: |dir, input| {
        let Ok(Some(manifest)) = Manifest::parse(input) else { return Ok(false) };
        for file in &manifest.files {
            ensure!(dir.join(&file.name).parent() == Some(dir), "it names a file outside the ledger");
            ensure!(file.placed().all(|(start, part)| start + part.len <= manifest.len()));
        }
        let branch = branch()?;
        ensure!(manifest.objects(&branch).iter().all(|name| branch.number_of(name).is_some()));
        ensure!(Manifest::parse(&serde_json::to_vec(&manifest)?)? == Some(manifest), "it is read back as another");
        Ok(true)
    },
};

pub const OBJECTS: Target = Target {
    name: "replica-objects",
    seeds: |_| Ok(vec![[&serde_json::to_vec(&manifest(secrets()?.1.hasher()(PART)))?[..], PART].join(&b'\n')]),
    run,
};

fn secrets() -> anyhow::Result<&'static (Label, Key)> {
    SECRETS.as_ref().map_err(|error| anyhow!("{error}"))
}

fn branch() -> anyhow::Result<BranchId> {
    BranchId::of("branches/0123456789abcdef/head").context("no branch")
}

fn manifest(hash: String) -> Manifest {
    let part = Part { len: PART.len() as u64, hash, number: 1, inline: true, needed_after: Some(1) };
    let file = LedgerFile { name: format!("{}.log", catalogues::ID), parts: vec![part] };
    Manifest { format: 1, number: 1, time: 2, files: vec![file], ..Manifest::default() }
}

fn run(dir: &Path, input: &[u8]) -> anyhow::Result<bool> {
    let ((label, key), id, store) = (secrets()?, branch()?, dir.join("store"));
    fs::create_dir_all(store.join(id.dir()))?;
    ensure!(!Label::parse(input).is_ok_and(|other| other.as_ref() == Some(label)));
    fs::write(store.join(LABELS[0]), serde_json::to_vec(label)?)?;
    fs::write(store.join(id.head()), input)?;
    fs::write(store.join(id.manifest(1)), key.seal(&id.manifest(1), &[input])?)?;
    let remote = Remote::reopen(&Address::Directory(store), &Default::default(), label, Key::parse(&key.expose())?)?;
    let Ok(branch) = Branch::read(&remote, id) else { return Ok(false) };
    ensure!(!branch.damage.is_empty(), "a head that was never sealed has been opened");
    branch.summary();
    let home = Home::at(dir)?;
    let Ok(fetched) = Fetched::read(&remote, branch, Some(&home), &|_, _| {}) else { return Ok(false) };
    fetched.whole_until();
    fetched.cut_at_gaps(&home)?;
    for name in crate::ledger::export::stamps(&home)?.keys() {
        let bytes = fs::read(dir.join(name))?;
        ensure!(bytes.chunks(PART.len()).all(|part| part == PART), "bytes that no hash vouches for were kept");
    }
    Ok(fetched.is_complete())
}
