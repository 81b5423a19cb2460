//! `palacefs replica add`.

use std::path::Path;

use anyhow::{Context, ensure};

use super::Palace;
use crate::chroma::names;
use crate::cli::output::{self, clean, note};
use crate::cli::palace_client::{Daemons, PalaceClient};
use crate::cli::passphrase::Passphrase;
use crate::cli::{Exit, past, replicas};
use crate::daemon::control;
use crate::guard::upkeep::Daemon;
use crate::ledger::Home;
use crate::mempalace::files::{Installation, Place, Places};
use crate::os::file::Stat;
use crate::replica::address::{Address, Variables};
use crate::replica::remote::{Locked, Remote};
use crate::replica::settings::Replica;

/// Make a replica, or join one that is there, and send the first copy. From then on the guard keeps it up to date.
///
/// For S3 it reads AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY, AWS_REGION, AWS_ENDPOINT_URL, AWS_ALLOW_HTTP and the like, and
/// stores them for you alone. Run it again to change them. The passphrase cannot be recovered.
#[derive(clap::Args)]
#[command(after_help = "Exit codes: 0 it is up to date, 1 it was added and is behind, 2 it was not added.")]
pub struct Add {
    /// A directory, file:///PATH or s3://BUCKET/PATH
    url: String,
    #[command(flatten)]
    passphrase: Passphrase,
    #[command(flatten)]
    palace: Palace,
}

impl Add {
    pub fn run(self) -> anyhow::Result<Exit> {
        let (address, home) = (Address::parse(&self.url)?, self.palace.home()?);
        let palace = home.palace();
        ensure!(names::is_palace(palace) || home.about()?.is_some(), "{} is no palace of Chroma", palace.display());
        let (remote, variables) = self.reach(&address, &home).with_context(|| format!("cannot add {address}"))?;
        if names::is_palace(palace) && !home.is_linked() {
            past::level(&mut PalaceClient::beside_others(palace)?)?;
        }
        let is_level = replicas::level(&home);

        let replica = Replica::new(&Daemons.home(palace)?, &address, variables, &remote);
        replica.save()?;
        let lock = replica.lock()?;
        let sent = replicas::send(&replica, &lock).with_context(|| format!("{address} is added, and is behind"));
        self.palace.list(replica.home())?;
        Ok(if sent.inspect_err(output::complain).is_ok() && is_level { Exit::Done } else { Exit::Attention })
    }

    /// Finds the replica or makes it, and makes sure that it can be written.
    fn reach(&self, address: &Address, home: &Home) -> anyhow::Result<(Remote, Variables)> {
        let variables = Variables::from_env(address)?;
        let known = Replica::load(home, &Replica::name_of(address)).ok().flatten();
        let mut chosen = None;
        // It may be where a disk is mounted, or on one.
        let is_expected = known.is_some() && matches!(address, Address::Directory(_));
        let absent =
            "the replica is not there; plug in its disk, or to start it anew run `palacefs replica remove` first";
        let choose = || {
            note(
                "Keep the passphrase off this machine too. It cannot be recovered, and without it the replica is useless.",
            );
            self.passphrase.choose()
        };
        if let Address::Directory(dir) = address {
            require_apart(dir, home)?;
            if !dir.try_exists()? {
                ensure!(!is_expected, absent);
                chosen = Some(choose()?);
                std::fs::create_dir_all(dir)?;
            }
        }
        let found = Locked::find(address, &variables, known.as_ref().map(Replica::label))?;
        ensure!(!is_expected || found.label().is_some(), absent);
        let is_other = |known: &Replica| {
            known.variables().endpoint() != variables.endpoint() && found.label() != Some(known.label())
        };
        ensure!(
            !known.as_ref().is_some_and(is_other),
            "this palace has a replica of that URL on another server; choose another path, or remove that one first"
        );
        let remote = match found.label() {
            Some(_) => found.unlock(|| self.passphrase.read())?,
            None => found.start(&chosen.map_or_else(choose, Ok)?)?,
        };
        if !remote.write_labels()? {
            note("this store ignores conditional writes, so a cloned machine must not write to it beside this one");
        }
        if variables.are_temporary() {
            note("these credentials are temporary; when they have expired, run this again with new ones");
        }
        if let Address::Directory(dir) = address
            && dir.stat().ok().zip(disk_of(home)).is_some_and(|(meta, own)| meta.device() == own)
        {
            note(clean(format_args!("{address} is on the ledger's own disk, and goes with it unless it is synced")));
        }
        Ok((remote, variables))
    }
}

fn disk_of(home: &Home) -> Option<u64> {
    home.dir().ancestors().find_map(|dir| dir.stat().ok()).map(|meta| meta.device())
}

/// There it would be taken for one of MemPalace's files, and be sent to itself.
fn require_apart(dir: &Path, home: &Home) -> anyhow::Result<()> {
    let (installation, mount) = (Installation::find(), control::find(dir).map(|running| running.root));
    let places = Places::of(home.palace(), &installation);
    let own = places.dirs().filter(|(place, _)| *place != Place::Beside).map(|(_, dir)| dir);
    let mut taken = own.chain(installation.dirs().chain(&mount).map(|dir| dir.as_path())).chain([home.shown()]);
    taken.find(|taken| dir.starts_with(taken)).map_or(Ok(()), |taken| {
        anyhow::bail!("it is inside {}, which is among the things that it should outlive", taken.display())
    })
}
