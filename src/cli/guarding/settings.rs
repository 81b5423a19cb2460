//! The flags that say how a mount behaves.

use std::time::Duration;

use bytesize::ByteSize;

use crate::snapshot::schedule::SnapshotPolicy;

#[derive(Clone, clap::Args)]
pub struct Settings {
    /// Let other users, root included, use the mount as the files' permissions allow
    #[arg(long)]
    pub allow_other: bool,
    /// Report damage instead of healing it, at mount and when a process opens the palace
    #[arg(long)]
    pub no_heal: bool,
    /// How long deleted and superseded vectors stay recoverable before they are erased [default: 7days]
    #[arg(long, value_name = "DURATION", env = "PALACEFS_GRACE")]
    grace: Option<humantime::Duration>,
    #[command(flatten)]
    pub snapshots: SnapshotFlags,
}

#[derive(Clone, clap::Args)]
pub struct SnapshotFlags {
    /// Take a snapshot this often while the palace changes; 0s takes none [default: 1h]
    #[arg(long, value_name = "DURATION", env = "PALACEFS_SNAPSHOT_EVERY")]
    snapshot_every: Option<humantime::Duration>,
    /// Keep this many of the latest automatic snapshots, besides one a day for 7 days and one a week for 8 weeks [default: 24]
    #[arg(long, value_name = "COUNT", env = "PALACEFS_SNAPSHOT_KEEP")]
    snapshot_keep: Option<usize>,
    /// Delete the oldest automatic snapshots beyond this much disk [default: 3 times the palace, and at least 1 GiB]
    #[arg(long, value_name = "SIZE", env = "PALACEFS_SNAPSHOT_BUDGET")]
    snapshot_budget: Option<ByteSize>,
}

impl Settings {
    pub fn grace(&self) -> Duration {
        self.grace.map_or(Duration::from_secs(7 * 24 * 3600), Into::into)
    }

    /// The flags that were given, on the command line or in the environment.
    pub fn given(&self) -> Vec<String> {
        let switches = [(self.allow_other, "--allow-other"), (self.no_heal, "--no-heal")];
        let switches = switches.into_iter().filter(|(on, _)| *on).map(|(_, flag)| flag.to_owned());
        switches.chain(self.grace.map(|grace| format!("--grace={grace}"))).chain(self.snapshots.given()).collect()
    }

    /// Those flags, and the defaults of the others.
    pub fn effective(&self) -> Vec<String> {
        let SnapshotPolicy { every, keep, .. } = self.snapshots.policy();
        let snapshots =
            SnapshotFlags { snapshot_every: Some(every.into()), snapshot_keep: Some(keep), ..self.snapshots };
        Self { grace: Some(self.grace().into()), snapshots, ..*self }.given()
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
