//! Erases deleted drawers from the ledger for good.

use std::ops::RangeInclusive;

use anyhow::ensure;

use super::{Past, is_named};
use crate::chroma::DrawerId;
use crate::ledger::{Home, Ledger, Origin, Retention, Scope, retirement};
use crate::store::Overtaken;

#[derive(Default)]
pub struct Forgotten {
    pub ids: Vec<DrawerId>,
    pub versions: usize,
    /// When each existed, in seconds since 1970.
    pub lifetimes: Vec<RangeInclusive<u64>>,
    /// Copies of damaged ledger files, which cannot be edited and may still hold them.
    pub damaged_copies: Vec<String>,
    /// Copies of the palace, whose own ledgers have one of them.
    pub other_palaces: Vec<String>,
}

/// Nothing is erased unless each of the drawers is known and deleted.
pub fn forget(past: &Past, named: &[String]) -> anyhow::Result<Forgotten> {
    let is_meant = |id: &str| named.iter().any(|named| is_named(id, named));
    let (mut forgotten, mut ledgers) = (Forgotten::default(), Vec::new());
    for known in past.catalogues.known() {
        let Some(dimension) = known.listed.dimension else { continue };
        let ledger = Ledger::new(&past.home, known.listed.id, dimension);
        let history = ledger.read_some(Scope::Only(&is_meant))?;
        require_whole(&ledger, &history)?;
        for (id, versions) in history.all() {
            let (first, last) = (&versions[0], &versions[versions.len() - 1]);
            let end = known.dropped.filter(|_| last.exists()).or((!last.exists()).then_some(last.time));
            let Some(end) = end else {
                anyhow::bail!("{id:?} is still in the palace; delete it there first");
            };
            let start = if first.origin == Origin::Queue { first.time } else { 0 };
            forgotten.lifetimes.push(start..=end);
            forgotten.ids.push(id.clone());
            forgotten.versions += versions.iter().filter(|version| version.exists()).count();
        }
        let copies = retirement::damaged(&past.home)?.into_iter().filter(|(id, _)| *id == known.listed.id);
        forgotten
            .damaged_copies
            .extend(copies.map(|(_, name)| past.home.shown().join(name).to_string_lossy().into_owned()));
        for palace in past.home.location().palaces().iter().filter(|palace| *palace != past.home.palace()) {
            let read = |home| Ledger::new(&home, known.listed.id, dimension).read_some(Scope::Only(&is_meant));
            let is_free =
                Home::find(palace, past.home.location()).and_then(read).is_ok_and(|one| one.all().next().is_none());
            forgotten.other_palaces.extend((!is_free).then(|| palace.to_string_lossy().into_owned()));
        }
        ledgers.extend(history.all().next().map(|_| ledger));
    }
    for name in named {
        ensure!(forgotten.ids.iter().any(|id| is_named(id, name)), "the ledger has no drawer {name:?}");
    }
    forgotten.ids.sort();
    forgotten.ids.dedup();
    forgotten.other_palaces.sort();
    forgotten.other_palaces.dedup();
    let live: Vec<_> =
        past.catalogues.known().iter().filter(|known| known.dropped.is_none()).map(|known| known.listed.id).collect();
    for ledger in ledgers {
        let erase = || {
            let history = ledger.read()?;
            require_whole(&ledger, &history)?;
            let is_back = live.contains(&ledger.collection()) && history.live().any(|id| is_meant(id));
            ensure!(!is_back, "one of the drawers has just been added again");
            ledger.compact(&history, Retention::KEEP_ALL, |id| !is_meant(id)).map(drop)
        };
        let outcomes = std::iter::repeat_with(erase).take(20);
        let mut outcomes = outcomes.skip_while(|outcome| outcome.as_ref().is_err_and(|error| error.is::<Overtaken>()));
        outcomes
            .next()
            .unwrap_or_else(|| anyhow::bail!("the palace keeps changing; try again when its writers have finished"))?;
    }
    Ok(forgotten)
}

fn require_whole(ledger: &Ledger, history: &crate::ledger::History) -> anyhow::Result<()> {
    let damage = ledger.damage(history);
    ensure!(damage.is_empty(), "{}; run `palacefs heal` first", damage.join("; "));
    Ok(())
}
