//! The flags that say how a mount behaves.

use std::time::Duration;

use bytesize::ByteSize;

use crate::ledger::Location;
use crate::mempalace;
use crate::os::disk;
use crate::snapshot::schedule::SnapshotPolicy;

#[derive(Clone, clap::Args)]
pub struct Settings {
    /// Let other users, root included, use the mount as the files' permissions allow
    #[arg(long)]
    pub allow_other: bool,
    /// Report damage instead of healing it, at mount and when a process opens the palace
    #[arg(long)]
    pub no_heal: bool,
    /// How far back the history reaches: deleted and overwritten drawers are erased after this long [default: 30days]
    #[arg(long, value_name = "DURATION", env = "PALACEFS_GRACE")]
    grace: Option<humantime::Duration>,
    /// Keep the ledger in this directory, and move it there [default: palacefs in your data directory]
    #[arg(long, value_name = "DIR", env = Location::VARIABLE, value_parser = absolute)]
    pub ledger_dir: Option<String>,
    /// Run this shell command for each alarm, with the log's entry as JSON on its standard input
    #[arg(long, value_name = "COMMAND", env = "PALACEFS_ON_ALARM")]
    pub on_alarm: Option<String>,
    #[command(flatten)]
    pub snapshots: SnapshotFlags,
}

#[derive(Clone, clap::Args)]
pub struct SnapshotFlags {
    /// Take a snapshot this often while the palace changes; 0s takes none [default: 1h]
    #[arg(long, value_name = "DURATION", env = "PALACEFS_SNAPSHOT_EVERY")]
    snapshot_every: Option<humantime::Duration>,
    /// Keep this many of the latest automatic snapshots, besides one for each of the last 7 days and 8 weeks that have any [default: 24]
    #[arg(long, value_name = "COUNT", env = "PALACEFS_SNAPSHOT_KEEP")]
    snapshot_keep: Option<usize>,
    /// Delete the oldest automatic snapshots beyond this much disk [default: 3 times the palace, and at least 1 GiB]
    #[arg(long, value_name = "SIZE", env = "PALACEFS_SNAPSHOT_BUDGET")]
    snapshot_budget: Option<ByteSize>,
}

/// The daemon has another working directory. An empty value chooses none.
fn absolute(dir: &str) -> anyhow::Result<String> {
    let real = (!dir.is_empty()).then(|| disk::real_path(&mempalace::expand(dir.as_ref()))).transpose()?;
    real.unwrap_or_default().into_os_string().into_string().map_err(|_| anyhow::anyhow!("its path is not UTF-8"))
}

impl Settings {
    pub fn location(&self) -> std::io::Result<Location> {
        Location::new(self.ledger_dir.as_deref().filter(|dir| !dir.is_empty()).map(AsRef::as_ref))
    }

    pub fn grace(&self) -> Duration {
        self.grace.map_or(Duration::from_secs(30 * 24 * 3600), Into::into)
    }

    /// The flags that were given, on the command line or in the environment.
    pub fn given(&self) -> Vec<String> {
        let switches = [(self.allow_other, "--allow-other"), (self.no_heal, "--no-heal")];
        let switches = switches.into_iter().filter(|(on, _)| *on).map(|(_, flag)| flag.to_owned());
        let values = [
            ("grace", &self.grace.map(|grace| grace.to_string())),
            ("ledger-dir", &self.ledger_dir),
            ("on-alarm", &self.on_alarm),
        ];
        let values = values.into_iter().filter_map(|(flag, value)| Some(format!("--{flag}={}", value.as_ref()?)));
        switches.chain(values).chain(self.snapshots.given()).collect()
    }

    /// Those flags, and the defaults of the others.
    pub fn effective(&self) -> Vec<String> {
        let SnapshotPolicy { every, keep, .. } = self.snapshots.policy();
        let snapshots =
            SnapshotFlags { snapshot_every: Some(every.into()), snapshot_keep: Some(keep), ..self.snapshots };
        Self { grace: Some(self.grace().into()), snapshots, ..self.clone() }.given()
    }
}

impl SnapshotFlags {
    pub fn policy(&self) -> SnapshotPolicy {
        SnapshotPolicy {
            every: self.snapshot_every.map_or(Duration::from_secs(3600), Into::into),
            keep: self.snapshot_keep.unwrap_or(24),
            budget: self.snapshot_budget.map(|budget| budget.as_u64()),
        }
    }

    pub fn given(&self) -> Vec<String> {
        let every = self.snapshot_every.map(|every| format!("--snapshot-every={every}"));
        let keep = self.snapshot_keep.map(|keep| format!("--snapshot-keep={keep}"));
        let budget = self.snapshot_budget.map(|budget| format!("--snapshot-budget={}", budget.as_u64()));
        [every, keep, budget].into_iter().flatten().collect()
    }
}
