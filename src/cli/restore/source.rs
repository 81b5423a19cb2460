//! `restore --from`: from a replica to a ledger on this machine, which the rest of `restore` then reads.

use std::io::IsTerminal;
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};

use crate::chroma::names;
use crate::cli::output::{self, Meter, clean, note};
use crate::cli::passphrase::Passphrase;
use crate::cli::{replicas, stores, time};
use crate::ledger::download::Download;
use crate::ledger::{Home, Location};
use crate::os::disk;
use crate::replica::address::{Address, Variables};
use crate::replica::branch::{Branch, Summary};
use crate::replica::fetch::Fetched;
use crate::replica::remote::{Damage, Locked, Remote};

#[derive(clap::Args)]
pub struct Source {
    /// Read this replica instead of the ledger: a directory, file:///PATH or s3://BUCKET/PATH
    #[arg(long, value_name = "URL")]
    from: Option<String>,
    /// Which of the replica's branches, if it has several
    #[arg(long, value_name = "ID", requires = "from")]
    branch: Option<String>,
    /// Take all that can be read of a damaged replica, though it is no state that the palace ever had
    #[arg(long, requires = "from")]
    salvage: bool,
    #[command(flatten)]
    passphrase: Passphrase,
}

pub struct Arrival {
    pub address: Address,
    pub branch: Summary,
    pub download: Download,
    /// The moment to restore.
    pub time: Option<u64>,
    pub damage: Vec<Damage>,
    /// It is the whole ledger.
    pub is_complete: bool,
    is_moment_whole: bool,
}

impl Arrival {
    /// False if damage has cost something of the moment that is restored, or may hide a later one.
    pub fn is_as_asked(&self) -> bool {
        self.damage.is_empty() || self.is_moment_whole
    }
}

impl Source {
    pub fn is_given(&self) -> bool {
        self.from.is_some()
    }

    /// Downloads a branch for the palace at `palace`.
    pub fn fetch(&self, palace: &Path, location: &Location, time: Option<u64>) -> anyhow::Result<Arrival> {
        let address = Address::parse(self.from.as_deref().unwrap_or_default())?;
        let fetch = || {
            let found = Locked::find(&address, &Variables::from_env(&address)?, None)?;
            let remote = found.unlock(|| self.passphrase.read())?;
            let (branch, mut damage) = (self.choose(&remote)?, remote.label_damage()?);
            let (download, meter) = (Download::open(palace, location)?, Meter::new("downloading, in kB"));
            let fetched =
                Fetched::read(&remote, branch, Some(download.home()), &|done, all| meter.show_bytes(done, all))?;
            damage.extend(fetched.branch.damage.clone());
            damage.iter().for_each(|damage| note(clean(format_args!("the replica's {damage}"))));
            let (time, is_complete) = (self.moment(&fetched, download.home(), time)?, fetched.is_complete());
            let is_moment_whole = time.is_some() && time <= fetched.whole_until();
            let (address, branch) = (address.clone(), fetched.branch.summary());
            note(clean(format_args!("from branch {}", replicas::describe_branch(&branch))));
            if time.map(time::timestamp) > branch.time {
                note("that is before the time that you ask for; it lacks whatever was changed in between");
            }
            anyhow::Ok(Arrival { address, branch, download, time, damage, is_complete, is_moment_whole })
        };
        fetch().with_context(|| format!("cannot restore from {address}"))
    }

    fn choose(&self, remote: &Remote) -> anyhow::Result<Branch> {
        let mut all = Branch::all(remote)?;
        all.retain(|branch| !branch.is_empty());
        ensure!(!all.is_empty(), "it has no whole copy of a palace; its first was never finished");
        let line = |branch: &Branch| replicas::describe_branch(&branch.summary());
        let list: String = all.iter().map(|branch| format!("\n  {}", clean(line(branch)))).collect();
        let wanted = match &self.branch {
            Some(wanted) => wanted.clone(),
            None if all.len() == 1 => String::new(),
            None if std::io::stdin().is_terminal() => {
                note(format_args!("The replica has {} branches:{list}", all.len()));
                output::ask("Which one? Type the start of its id: ")?
            }
            None => bail!("it has {} branches, the latest first; choose one with --branch ID:{list}", all.len()),
        };
        all.retain(|branch| branch.id.to_string().starts_with(&wanted));
        ensure!(all.len() == 1, "{wanted:?} does not name one of its branches:{list}");
        Ok(all.remove(0))
    }

    /// The time to restore, which after damage is no later than the last whole moment.
    fn moment(&self, fetched: &Fetched, home: &Home, time: Option<u64>) -> anyhow::Result<Option<u64>> {
        if fetched.is_complete() || self.salvage {
            return Ok(time);
        }
        let salvage = "`--salvage` takes all that can be read";
        let whole = fetched.whole_until().with_context(|| format!("no moment of it is whole; {salvage}"))?;
        let offer = format!("it is whole until {}", time::show(whole));
        let time = match time {
            Some(time) if time <= whole => time,
            None if std::io::stdin().is_terminal()
                && output::confirm(&format!("The replica is damaged; {offer}. Take that?"))? =>
            {
                whole
            }
            _ => bail!("{offer}; `--at {}` restores that, and {salvage}", time::timestamp(whole)),
        };
        Ok(fetched.cut_at_gaps(home).map(|()| Some(time))?)
    }
}

/// Where a palace from a replica goes. It takes the place of nothing but a palace.
pub fn destination(path: Option<&Path>) -> anyhow::Result<PathBuf> {
    let named = stores::palace(path)?;
    let is_home = |dir: &PathBuf| disk::real_path(dir).is_ok_and(|dir| dir == named);
    let is_home =
        named.ends_with(".mempalace") || crate::mempalace::config_dirs().unwrap_or_default().iter().any(is_home);
    let palace = if is_home && !names::is_palace(&named) { named.join("palace") } else { named };
    // An earlier palace leaves its other files.
    let is_its = palace.ends_with("palace") || crate::mempalace::configured().as_ref() == Some(&palace);
    let is_empty = || disk::names(&palace).is_ok_and(|names| names.is_empty()) && !palace.is_file();
    ensure!(
        names::is_palace(&palace) || (is_its && palace.is_dir()) || is_empty(),
        "{} is no palace, and is not empty; name a new directory",
        palace.display()
    );
    Ok(palace)
}
