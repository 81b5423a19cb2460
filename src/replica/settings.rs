//! A palace's replicas as this machine knows them. Their files are in the ledger's directory, for its owner alone.

use std::fs::File;
use std::io;
use std::path::PathBuf;

use anyhow::Context;
use serde::{Deserialize, Serialize};

use super::address::{Address, Variables};
use super::branch::Branch;
use super::key::{self, FORMAT, Key, Label};
use super::manifest::BranchId;
use super::remote::Remote;
use super::sent::Sent;
use crate::ledger::{Home, REPLICA_FILES, export};
use crate::os::disk::{self, Durability};
use crate::os::removal::{Requested, remove};
use crate::store::{now, read_json};

/// A replica that has been behind for this many seconds raises an alarm.
const OVERDUE: u64 = 24 * 3600;

/// All that it takes to write to a replica, secrets included.
#[derive(Serialize, Deserialize)]
struct Settings {
    format: u32,
    address: Address,
    variables: Variables,
    label: Label,
    key: String,
}

pub struct Replica {
    home: Home,
    /// Of its files, without their endings.
    name: String,
    settings: Settings,
}

/// Part of the JSON of `status` and `replica`: fields may be added, never changed.
#[derive(Serialize)]
pub struct Lag {
    pub url: String,
    pub branch: Option<String>,
    /// It has all that the ledger had at this time.
    pub sent_until: Option<jiff::Timestamp>,
    pub up_to_date: bool,
    pub lag_seconds: u64,
    pub overdue: bool,
    pub bytes: u64,
    pub error: Option<String>,
}

impl Replica {
    /// It is kept only by [`Self::save`].
    pub fn new(home: &Home, address: &Address, variables: Variables, remote: &Remote) -> Self {
        let (label, key) = (remote.label().clone(), remote.key().expose());
        let settings = Settings { format: FORMAT, address: address.clone(), variables, label, key };
        Self { home: home.clone(), name: Self::name_of(address), settings }
    }

    pub fn name_of(address: &Address) -> String {
        format!("{REPLICA_FILES}{}", &blake3::hash(address.to_string().as_bytes()).to_hex()[..16])
    }

    /// The names of all, for [`Self::load`].
    pub fn names(home: &Home) -> io::Result<Vec<String>> {
        let names = disk::names(home.dir())?.into_iter().filter(|name| name.starts_with(REPLICA_FILES));
        Ok(names.filter_map(|name| name.strip_suffix(".json").map(str::to_owned)).collect())
    }

    /// One whose settings cannot be read is an error in its place.
    pub fn all(home: &Home) -> io::Result<Vec<anyhow::Result<Self>>> {
        Ok(Self::names(home)?.iter().filter_map(|name| Self::load(home, name).transpose()).collect())
    }

    pub fn load(home: &Home, name: &str) -> anyhow::Result<Option<Self>> {
        let file = format!("{name}.json");
        let read = || {
            let Some(bytes) = disk::if_found(disk::read(&home.dir().join(&file), 1 << 20))? else { return Ok(None) };
            let value: serde_json::Value = serde_json::from_slice(&bytes).unwrap_or_default();
            key::require_known(&value["format"], "it")?;
            // The parser's own words could quote a secret.
            serde_json::from_value(value).ok().context("it is damaged; run `palacefs replica add` again").map(Some)
        };
        let settings = read().with_context(|| format!("cannot read {}", home.shown().join(&file).display()))?;
        Ok(settings.map(|settings| Self { home: home.clone(), name: name.into(), settings }))
    }

    fn path(&self, ending: &str) -> PathBuf {
        self.home.dir().join(format!("{}.{ending}", self.name))
    }

    pub fn save(&self) -> io::Result<()> {
        self.home.files().replace(&self.path("json"), &serde_json::to_vec(&self.settings)?, Durability::Synced)
    }

    /// Removes its secrets. What was sent stays known, so that adding it again goes on with the same branch.
    pub fn remove(home: &Home, name: &str) -> io::Result<()> {
        remove(&home.dir().join(format!("{name}.json")), &Requested).and_then(|()| disk::sync(home.dir()))
    }

    pub fn is_removed(&self) -> bool {
        self.path("json").try_exists().is_ok_and(|exists| !exists)
    }

    pub fn home(&self) -> &Home {
        &self.home
    }

    pub fn address(&self) -> &Address {
        &self.settings.address
    }

    pub fn variables(&self) -> &Variables {
        &self.settings.variables
    }

    pub fn label(&self) -> &Label {
        &self.settings.label
    }

    pub fn connect(&self) -> anyhow::Result<Remote> {
        Remote::reopen(self.address(), self.variables(), self.label(), Key::parse(&self.settings.key)?)
    }

    /// Waits for whoever is sending to it.
    pub fn lock(&self) -> io::Result<Lock> {
        self.home.lock(&self.name).map(|file| Lock { _file: file })
    }

    pub(super) fn sent(&self) -> io::Result<Sent> {
        let (id, sent) = (self.label().id(), read_json::<Sent>(&self.path("sent"))?);
        Ok(sent.filter(|sent| sent.replica == id).unwrap_or_else(|| Sent { replica: id.into(), ..Sent::default() }))
    }

    pub(super) fn note(&self, _: &Lock, sent: &Sent) -> io::Result<()> {
        self.home.files().replace(&self.path("sent"), &serde_json::to_vec(sent)?, Durability::Synced)
    }

    pub(super) fn leave_marks(&self, marks: &[export::Mark]) -> io::Result<()> {
        export::leave_marks(&self.home, &self.name, marks)
    }

    /// Whether this ledger has written the last manifest of `branch`, and no clone of it.
    pub fn has_written(&self, branch: &Branch) -> io::Result<bool> {
        let sent = self.sent()?;
        let last = sent.pending.map_or(sent.manifest.number, |(pending, _)| pending.number);
        Ok(branch.manifest.number <= last && !branch.is_outdated)
    }

    /// The URL and the branch of each that has been removed, and has kept its objects.
    pub fn removed(home: &Home) -> io::Result<Vec<(String, BranchId)>> {
        let (names, mut found) = (disk::names(home.dir())?, Vec::new());
        let is_removed =
            |name: &&String| name.strip_suffix(".sent").is_some_and(|name| !names.contains(&format!("{name}.json")));
        for name in names.iter().filter(is_removed) {
            found.extend(read_json::<Sent>(&home.dir().join(name))?.and_then(|sent| Some((sent.url, sent.branch?))));
        }
        Ok(found)
    }

    /// For when its branch has been erased.
    pub fn forget_branch(&self, _: &Lock) -> io::Result<()> {
        remove(&self.path("sent"), &Requested)
    }

    pub fn branch(&self) -> io::Result<Option<BranchId>> {
        Ok(self.sent()?.branch)
    }

    /// It asks the store nothing.
    pub fn lag(&self) -> io::Result<Lag> {
        let (sent, stamps) = (self.sent()?, export::stamps(&self.home)?);
        let up_to_date = sent.covers(&stamps);
        let since = sent.behind_since.or((!up_to_date).then(|| self.home.last_written()));
        let lag_seconds = since.map_or(0, |since| now().saturating_sub(since));
        let time = jiff::Timestamp::from_second(if up_to_date { now() } else { sent.manifest.time }.cast_signed());
        Ok(Lag {
            url: self.address().to_string(),
            branch: sent.branch.as_ref().map(BranchId::to_string),
            sent_until: time.ok().filter(|_| sent.manifest.number > 0 && sent.lost.is_empty()),
            up_to_date,
            lag_seconds,
            overdue: lag_seconds >= OVERDUE,
            bytes: sent.sizes.values().sum(),
            error: sent.error,
        })
    }
}

/// Held by the one process that may send to a replica.
pub struct Lock {
    _file: File,
}
