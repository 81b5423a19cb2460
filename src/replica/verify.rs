//! Checks all of a replica that this machine writes to.

use std::collections::BTreeSet;

use super::branch::Branch;
use super::fetch::{Fetched, Progress};
use super::remote::{Damage, Remote};
use super::settings::Replica;
use crate::store::now;

/// Reads the whole replica. What is damaged in this ledger's branch, or in the labels, is noted for the next send.
pub fn verify(replica: &Replica, progress: Progress<'_>) -> anyhow::Result<(Vec<Damage>, Vec<Fetched>)> {
    let (before, remote) = (replica.sent()?, replica.connect()?);
    let all = Branch::all(&remote)?.into_iter().map(|branch| Fetched::read(&remote, branch, None, progress));
    let (all, mut damage) = (all.collect::<anyhow::Result<Vec<_>>>()?, remote.label_damage()?);
    let own = all.iter().map(|one| &one.branch).find(|branch| Some(&branch.id) == before.branch.as_ref());
    // Only this side can tell that the store has gone back to an earlier state.
    if let Some(id) = before.branch.filter(|_| own.map_or(0, |own| own.manifest.number) < before.manifest.number) {
        damage.push(Damage::new(&id.manifest(before.manifest.number), "is missing"));
    }
    let found = damage.iter().chain(own.iter().flat_map(|own| &own.damage));
    let found: BTreeSet<_> = found.map(|damage| damage.object.clone()).collect();
    if !found.is_empty() {
        let lock = replica.lock()?;
        let mut sent = replica.sent()?;
        sent.error = Some("objects were found damaged, and are to be sent again".into());
        sent.behind_since.get_or_insert_with(now);
        sent.lost.extend(found);
        replica.note(&lock, &sent)?;
    }
    Ok((damage, all))
}

/// Reads this ledger's branch, and returns whether that has all that was sent.
pub fn is_whole(replica: &Replica, remote: &Remote, progress: Progress<'_>) -> anyhow::Result<bool> {
    let Some(id) = replica.branch()? else { return Ok(false) };
    Ok(Fetched::read(remote, Branch::read(remote, id)?, None, progress)?.is_complete())
}
