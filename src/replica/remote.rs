//! A replica in its store: the label at its top, and its objects in the clear.

use age::secrecy::SecretString;
use anyhow::{Context, bail, ensure};

use super::address::{Address, Variables};
use super::key::{Key, Label};
use super::manifest::{BRANCHES, BranchId, Manifest, OBJECT_LEN, Part};
use super::objects::Objects;

/// Nothing can be read without the label, so there are two.
pub const LABELS: [&str; 2] = ["replica.json", "replica-copy.json"];
const LABEL_LEN: u64 = 1 << 16;
/// What a system or a program for syncing puts in any directory, besides hidden files.
const NOBODYS: [&str; 5] = ["lost+found", "desktop.ini", "Thumbs.db", "System Volume Information", "$RECYCLE.BIN"];

/// An object that is not as it was written.
#[derive(Clone, Debug, serde::Serialize, derive_more::Display)]
#[display("{object} {problem}")]
pub struct Damage {
    pub object: String,
    pub problem: String,
}

impl Damage {
    pub fn new(object: &str, problem: impl ToString) -> Self {
        Self { object: object.into(), problem: problem.to_string() }
    }
}

/// What a look at an object has found, as opposed to a failure to look.
pub type Reading<T> = Result<T, Damage>;

pub struct Remote {
    objects: Objects,
    label: Label,
    key: Key,
}

fn read_label(objects: &Objects, name: &str) -> anyhow::Result<Reading<Label>> {
    let Some(bytes) = objects.get(name, LABEL_LEN)? else { return Ok(Err(Damage::new(name, "is missing"))) };
    Ok(Label::parse(&bytes)?.ok_or_else(|| Damage::new(name, "is cut short or altered")))
}

fn find_label(objects: &Objects) -> anyhow::Result<Option<Label>> {
    LABELS.iter().find_map(|name| read_label(objects, name).map(Result::ok).transpose()).transpose()
}

/// Whether a place that has no whole label has the rest of a replica. It must have nothing else.
fn has_remains(objects: &Objects) -> anyhow::Result<bool> {
    let mut names = objects.top()?;
    names.retain(|name| !name.starts_with('.') && !NOBODYS.contains(&name.as_str()));
    if objects.list(BRANCHES)?.keys().any(|name| BranchId::of(name).is_some()) {
        return Ok(true);
    }
    match names.iter().find(|name| *name != BRANCHES || !objects.list(BRANCHES).is_ok_and(|all| all.is_empty())) {
        Some(name) => bail!("it is no replica, and holds something else: {name:?}"),
        None => Ok(false),
    }
}

const NO_MANIFEST: &str = "is no manifest that palacefs has written";
const NO_LABEL: &str = "its replica.json and replica-copy.json are both missing or damaged, and have its key; `palacefs replica add` on a machine that has written to it puts them back";

/// What is at an address.
pub struct Locked {
    objects: Objects,
    /// `None` if it is empty.
    label: Option<Label>,
}

impl Locked {
    /// `known` is the label that it is known to have had.
    pub fn find(address: &Address, variables: &Variables, known: Option<&Label>) -> anyhow::Result<Self> {
        let objects = Objects::open(address, variables)?;
        let label = match find_label(&objects)? {
            None if has_remains(&objects)? => Some(known.context(NO_LABEL)?.clone()),
            label => label,
        };
        Ok(Self { objects, label })
    }

    pub fn label(&self) -> Option<&Label> {
        self.label.as_ref()
    }

    pub fn unlock(self, passphrase: impl FnOnce() -> anyhow::Result<SecretString>) -> anyhow::Result<Remote> {
        let label = self.label.context("there is no replica; it is empty")?;
        Ok(Remote { key: label.unlock(&passphrase()?)?, objects: self.objects, label })
    }

    /// Makes a replica where it is empty.
    pub fn start(self, passphrase: &SecretString) -> anyhow::Result<Remote> {
        let (label, key) = Label::generate(passphrase)?;
        let is_first = self.objects.create(LABELS[0], serde_json::to_vec(&label)?)?;
        ensure!(is_first, "another machine has just made a replica there; run this again");
        Ok(Remote { objects: self.objects, label, key })
    }
}

impl Remote {
    /// Fails unless the address still has the replica with this label.
    pub fn reopen(address: &Address, variables: &Variables, label: &Label, key: Key) -> anyhow::Result<Self> {
        let objects = Objects::open(address, variables)?;
        let gone =
            "the replica is not there; plug in its disk, or start it anew with `palacefs replica remove` and `add`";
        let found = find_label(&objects)?.context(gone)?;
        ensure!(found == *label, "another replica has taken its place; `palacefs replica add` joins that one");
        Ok(Self { objects, label: found, key })
    }

    pub(super) fn objects(&self) -> &Objects {
        &self.objects
    }

    pub fn label(&self) -> &Label {
        &self.label
    }

    pub(super) fn key(&self) -> &Key {
        &self.key
    }

    pub fn label_damage(&self) -> anyhow::Result<Vec<Damage>> {
        let damage = |name: &&str| {
            let is_other = |label: Label| (label != self.label).then(|| Damage::new(name, "is another replica's"));
            Ok(read_label(&self.objects, name)?.map_or_else(Some, is_other))
        };
        LABELS.iter().filter_map(|name| damage(name).transpose()).collect()
    }

    /// Puts back the labels that are damaged. Returns whether the store refuses a conditional write, as it should.
    pub fn write_labels(&self) -> anyhow::Result<bool> {
        let bytes = serde_json::to_vec(&self.label)?;
        self.label_damage()?.iter().try_for_each(|damage| self.objects.put(&damage.object, bytes.clone()))?;
        Ok(!self.objects.create(LABELS[1], bytes)?)
    }

    /// An object has a manifest on one line, or an empty line, and then a part's bytes.
    pub(super) fn seal(&self, name: &str, manifest: Option<&Manifest>, part: &[u8]) -> anyhow::Result<Vec<u8>> {
        let line = manifest.map(serde_json::to_vec).transpose()?.unwrap_or_default();
        ensure!(((line.len() + part.len()) as u64) < OBJECT_LEN - 1000, "the ledger is too large for a replica");
        self.key.seal(name, &[&line, b"\n", part])
    }

    fn read(&self, name: &str) -> anyhow::Result<Reading<(Vec<u8>, Vec<u8>)>> {
        let get = || self.objects.get(name, OBJECT_LEN);
        let sealed = match get().or_else(|_| get()) {
            Ok(Some(sealed)) => sealed,
            // It is the object's fault only if the rest is there.
            failure => {
                ensure!(find_label(&self.objects)?.is_some(), "the replica has gone; is its disk plugged in?");
                let problem =
                    failure.map_or_else(|error| format!("cannot be read: {error:#}"), |_| "is missing".into());
                return Ok(Err(Damage::new(name, problem)));
            }
        };
        let split = |mut contents: Vec<u8>| {
            let end = contents.iter().position(|byte| *byte == b'\n').map_or(0, |at| at + 1);
            (contents.drain(..end).collect(), contents)
        };
        Ok(self.key.open(name, &sealed, OBJECT_LEN).map(split).map_err(|problem| Damage::new(name, problem)))
    }

    pub(super) fn manifest(&self, name: &str) -> anyhow::Result<Reading<Manifest>> {
        match self.read(name)? {
            Ok((line, _)) => Ok(Manifest::parse(&line)?.ok_or_else(|| Damage::new(name, NO_MANIFEST))),
            Err(damage) => Ok(Err(damage)),
        }
    }

    pub(super) fn part(&self, branch: &BranchId, part: &Part) -> anyhow::Result<Reading<Vec<u8>>> {
        let name = branch.object(part);
        let is_it = |bytes: &Vec<u8>| bytes.len() as u64 == part.len && self.key.hasher()(bytes) == part.hash;
        let other = || Damage::new(&name, "is not the one that its manifest lists");
        Ok(self.read(&name)?.and_then(|(_, bytes)| Some(bytes).filter(is_it).ok_or_else(other)))
    }
}
