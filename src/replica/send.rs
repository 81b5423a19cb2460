//! Brings a ledger's branch up to date.
//!
//! The parts go first, and then the next manifest, by a write that fails if another machine has taken its number. Only when
//! a listing shows that manifest to be the last, and all of its parts to be there, does anything outdated go.
//!
//! A branch is continued only by a ledger that has all that it has, less what was erased on purpose. Any other starts a new
//! one: that of a cloned machine that was overtaken, or one that has been damaged.

use anyhow::{bail, ensure};

use super::fetch::Progress;
use super::key::FORMAT;
use super::manifest::{BranchId, LedgerFile, Manifest, PART_LEN, Part};
use super::objects::Listing;
use super::plan::{Step, plan};
use super::remote::{LABELS, Remote};
use super::sent::{Sent, SentFile};
use super::settings::{Lock, Replica};
use crate::ledger::export::{self, Source};
use crate::os::removal::Proof;
use crate::os::{crash, processes};
use crate::store::{Overtaken, now};

/// The last manifest does not need it, and all that it does need is in the store.
struct Outdated;
impl Proof for Outdated {}

/// Why the ledger cannot go on with its branch.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct Diverged(String);

/// Sends what the replica lacks. `notice` is told when a new branch has to be started.
pub fn send(replica: &Replica, lock: &Lock, progress: Progress<'_>, notice: &dyn Fn(String)) -> anyhow::Result<()> {
    let (mut sent, started) = (replica.sent()?, now());
    let lag = replica.lag()?;
    sent.url = lag.url;
    if sent.behind_since.is_none() && !lag.up_to_date {
        sent.behind_since = Some(started.saturating_sub(lag.lag_seconds));
        replica.note(lock, &sent)?;
    }
    let outcome = replica
        .connect()
        .and_then(|remote| Sender { replica, lock, remote: &remote, sent: &mut sent, progress }.run(notice));
    sent.error = outcome.as_ref().err().map(|error| format!("{error:#}"));
    sent.behind_since = sent.error.as_ref().map(|_| sent.behind_since.unwrap_or(started));
    let noted = replica.note(lock, &sent);
    outcome.and(noted.map_err(Into::into))
}

struct Sender<'a> {
    replica: &'a Replica,
    lock: &'a Lock,
    remote: &'a Remote,
    sent: &'a mut Sent,
    progress: Progress<'a>,
}

impl Sender<'_> {
    fn run(&mut self, notice: &dyn Fn(String)) -> anyhow::Result<()> {
        if LABELS.iter().any(|label| self.sent.lost.contains(*label)) {
            self.remote.write_labels()?;
        }
        if let Some((branch, (manifest, files))) = self.sent.branch.clone().zip(self.sent.pending.clone()) {
            if self.remote.manifest(&branch.manifest(manifest.number))?.is_ok_and(|found| found == manifest) {
                (self.sent.manifest, self.sent.files) = (manifest, files);
            }
            self.sent.pending = None;
        }
        for _ in 0..8 {
            let branch = self.sent.branch.clone().map_or_else(|| self.start_branch(), Ok)?;
            match self.attempt(&branch) {
                Err(error) if error.is::<Overtaken>() => {}
                Err(error) if error.is::<Diverged>() => {
                    let new = self.start_branch()?;
                    notice(format!("{error}; branch {branch} stays as it is, and this palace goes on in branch {new}"));
                }
                outcome => return outcome.and_then(|()| self.require_undamaged()),
            }
        }
        bail!("the store does not keep what is written to it")
    }

    fn require_undamaged(&self) -> anyhow::Result<()> {
        let Some((name, _)) = self.sent.files.iter().find(|(_, file)| file.is_damaged) else { return Ok(()) };
        bail!("the ledger's {name} is damaged, and so its copy is; run `palacefs heal`")
    }

    fn start_branch(&mut self) -> anyhow::Result<BranchId> {
        let (branch, replica) = (BranchId::generate()?, self.sent.replica.clone());
        let (behind_since, error) = (self.sent.behind_since.or(Some(now())), self.sent.error.take());
        *self.sent = Sent {
            replica,
            url: self.sent.url.clone(),
            branch: Some(branch.clone()),
            behind_since,
            error,
            ..Sent::default()
        };
        Ok(self.replica.note(self.lock, self.sent).map(|()| branch)?)
    }

    /// Fails with [`Overtaken`] if it has to be made again.
    fn attempt(&mut self, branch: &BranchId) -> anyhow::Result<()> {
        let (time, sources) = (now(), Source::open_all(self.replica.home())?);
        let is_written = self.write(branch, time, &sources)?;
        let listing = self.remote.objects().list(&branch.dir())?;
        let last = branch.manifests(listing.keys()).pop_last().unwrap_or(0);
        if !is_written || last > self.sent.manifest.number {
            self.take_over(branch, last)?;
            bail!(Overtaken);
        }
        let needed = self.sent.manifest.objects(branch);
        let is_there = |name: &&String| {
            listing.get(*name).is_some_and(|size| self.sent.sizes.get(*name).is_none_or(|known| known == size))
        };
        self.sent.lost = needed.iter().filter(|name| !is_there(name)).cloned().collect();
        ensure!(self.sent.lost.is_empty(), Overtaken);
        self.sent.sizes = needed.iter().map(|name| (name.clone(), listing[name])).collect();
        self.write_head(branch, &self.sent.manifest)?;
        crash::point("replica-head-sent");
        let is_past = |name: &str| branch.number_of(name).is_some_and(|number| number <= self.sent.manifest.number);
        let outdated: Vec<_> = listing.into_keys().filter(|name| is_past(name) && !needed.contains(name)).collect();
        self.remote.objects().delete(&outdated, &Outdated)?;
        crash::point("replica-cleared");
        Ok(self.remote.objects().clear_drafts(&branch.dir(), |name| is_past(name) || name == branch.head())?)
    }

    fn write_head(&self, branch: &BranchId, manifest: &Manifest) -> anyhow::Result<()> {
        self.remote.objects().put(&branch.head(), self.remote.seal(&branch.head(), Some(manifest), &[])?)
    }

    /// Goes on from a manifest that this side has no note of. The ledger must have all of it.
    fn take_over(&mut self, branch: &BranchId, number: u64) -> anyhow::Result<()> {
        ensure!(number > self.sent.manifest.number, "the store refuses a manifest that it does not list");
        let manifest =
            self.remote.manifest(&branch.manifest(number))?.map_err(|damage| Diverged(damage.to_string()))?;
        let sources = Source::open_all(self.replica.home())?;
        for file in &manifest.files {
            let has_it = source_of(file, &manifest, &sources).map(|source| self.has(source, file.placed()));
            ensure!(has_it.transpose()? == Some(true), Diverged("another machine has written to this branch".into()));
        }
        (self.sent.manifest, self.sent.files) = (manifest, Default::default());
        Ok(())
    }

    fn has<'a>(&self, source: &Source, parts: impl Iterator<Item = (u64, &'a Part)>) -> anyhow::Result<bool> {
        let hash = self.remote.key().hasher();
        for (start, part) in parts {
            if source.read(start, part.len)?.is_none_or(|bytes| hash(&bytes) != part.hash) {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// The steps that make `source` of the file that was `sent`, and whether it is known to have damage.
    fn steps(
        &self,
        branch: &BranchId,
        source: &Source,
        sent: Option<&LedgerFile>,
    ) -> anyhow::Result<(Vec<Step>, bool)> {
        let lacks = || Diverged(format!("the ledger's {} has lost or changed what was sent of it", source.name));
        let (nothing, last) = (LedgerFile { name: String::new(), parts: Vec::new() }, &self.sent.manifest);
        let (file, known) = (sent.unwrap_or(&nothing), sent.and_then(|file| self.sent.files.get(&file.name)));
        let checked = match known.filter(|known| known.identity == source.identity) {
            Some(known) if known.stamp == source.stamp => file.parts.len(),
            Some(_) => file.parts.len().saturating_sub(1),
            None => 0,
        };
        if !self.has(source, file.placed().skip(checked))? {
            let is_compacted =
                |known: &SentFile| known.identity != source.identity && known.ancestor == source.ancestor;
            let (len, is_damaged) = source.examine(0)?;
            ensure!(known.is_some_and(is_compacted) && !is_damaged, lacks());
            return Ok((plan(&nothing, len, None, |_| false), false));
        }
        let ((len, is_damaged), sent_at) = (source.examine(file.len())?, (last.number > 0).then_some(last.time));
        let steps = plan(file, len.max(file.len()), sent_at, |part| self.sent.lost.contains(&branch.object(part)));
        // Rot must not take the place of a good copy.
        let resent = file.placed().enumerate().filter(|(n, _)| !matches!(steps.get(*n), Some(Step::Keep(_))));
        ensure!(self.has(source, resent.map(|(_, placed)| placed))?, lacks());
        Ok((steps, is_damaged || known.is_some_and(|known| known.is_damaged)))
    }

    /// Sends the next manifest with its parts, if anything has changed. False if its number is taken.
    fn write(&mut self, branch: &BranchId, time: u64, sources: &[Source]) -> anyhow::Result<bool> {
        let (last, about) = (&self.sent.manifest, self.replica.home().about()?.unwrap_or_default());
        let has_expired = |name: &str| export::collection_of(name).is_some_and(|id| about.erased.contains(&id));
        let is_lost = |file: &&LedgerFile| source_of(file, last, sources).is_none() && !has_expired(&file.name);
        if let Some(file) = last.files.iter().find(is_lost) {
            bail!(Diverged(format!("the ledger's {} is gone", file.name)));
        }
        let steps = |source: &Source| {
            let is_its = |file: &&LedgerFile| source_of(file, last, sources).is_some_and(|one| one.name == source.name);
            self.steps(branch, source, last.files.iter().find(is_its))
        };
        let (steps, damaged): (Vec<_>, Vec<_>) = sources.iter().map(steps).collect::<anyhow::Result<_>>()?;
        let files =
            sources.iter().zip(damaged).map(|(one, is_damaged)| (one.name.clone(), SentFile::of(one, is_damaged)));
        let (machine, palace, horizon) = (processes::machine_name(), about.palace, about.horizon);
        let mut next = Manifest { format: FORMAT, number: 0, time, machine, palace, horizon, files: Vec::new() };
        if last.number == 0 {
            self.write_head(branch, &next)?;
        }
        next.number = last.number + 1;
        let inline = self.write_parts(branch, &mut next, sources, steps)?;
        let name = branch.manifest(next.number);
        let is_new =
            next.files != last.files || last.number == 0 || self.sent.lost.contains(&branch.manifest(last.number));
        let marks = sources.iter().zip(&next.files).map(|(source, file)| source.mark(file.len()));
        self.replica.leave_marks(&marks.collect::<Result<Vec<_>, _>>()?)?;
        self.sent.behind_since.get_or_insert(time);
        if is_new {
            self.sent.pending = Some((next.clone(), files.clone().collect()));
            self.replica.note(self.lock, self.sent)?;
            let is_written = self.remote.objects().create(&name, self.remote.seal(&name, Some(&next), &inline)?)?;
            crash::point("replica-manifest-sent");
            self.sent.pending = None;
            if !is_written {
                return Ok(false);
            }
            self.sent.manifest = next;
        }
        self.sent.files = files.collect();
        Ok(true)
    }

    /// Lists the files in `next`, and sends their new parts. Returns the last of those, which goes with the manifest.
    fn write_parts(
        &self,
        branch: &BranchId,
        next: &mut Manifest,
        sources: &[Source],
        steps: Vec<Vec<Step>>,
    ) -> anyhow::Result<Vec<u8>> {
        let len = |step: &Step| if let Step::Send { len, .. } = step { *len } else { 0 };
        let (total, hash) = (steps.iter().flatten().map(len).sum::<u64>(), self.remote.key().hasher());
        // A part is named by its bytes, so an attempt that was cut short need not be repeated.
        let is_long = total > PART_LEN;
        let present = if is_long { self.remote.objects().list(&branch.dir())? } else { Listing::new() };
        let (mut done, mut inline) = (0, Vec::new());
        for (source, steps) in sources.iter().zip(steps) {
            let mut parts = Vec::new();
            for step in steps {
                let (start, len, needed_after) = match step {
                    Step::Send { start, len, needed_after } => (start, len, needed_after),
                    Step::Keep(part) => {
                        parts.push(part);
                        continue;
                    }
                };
                ensure!(!self.replica.is_removed(), "it has been removed");
                let bytes = source.read(start, len)?.ok_or(Overtaken)?;
                let part =
                    Part { len, hash: hash(&bytes), number: next.number, inline: done + len == total, needed_after };
                let name = branch.object(&part);
                if part.inline {
                    inline = bytes;
                } else if !present.contains_key(&name) {
                    self.remote.objects().put(&name, self.remote.seal(&name, None, &bytes)?)?;
                    crash::point("replica-part-sent");
                }
                done += len;
                (self.progress)(done, total);
                parts.push(part);
            }
            next.files.push(LedgerFile { name: source.name.clone(), parts });
        }
        Ok(inline)
    }
}

/// The ledger's file that `file` of `manifest` is a copy of. It has another name once its collection is dropped.
fn source_of<'a>(file: &LedgerFile, manifest: &Manifest, sources: &'a [Source]) -> Option<&'a Source> {
    let is_renamed = |source: &&Source| {
        Some(source.collection) == export::collection_of(&file.name)
            && manifest.files.iter().all(|other| other.name != source.name)
    };
    sources.iter().find(|source| source.name == file.name).or_else(|| sources.iter().find(is_renamed))
}
