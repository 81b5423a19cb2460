//! `palacefs replica remove`.

use anyhow::{Context, ensure};
use serde_json::json;

use super::Palace;
use crate::cli::output::{self, Meter, clean, note, say};
use crate::cli::{Exit, replicas};
use crate::os::removal::Requested;
use crate::replica::address::Address;
use crate::replica::branch::{self, Branch, BranchId};
use crate::replica::settings::Replica;
use crate::replica::verify;

/// Stop sending to a replica, and remove its credentials and key from this machine. Its objects stay unless you say otherwise.
#[derive(clap::Args)]
#[command(after_help = "Exit codes: 0 done, 1 you said no, 2 could not.")]
pub struct Remove {
    /// As `replica list` shows it
    url: String,
    /// Delete this palace's branch in the store too
    #[arg(long)]
    delete_objects: bool,
    /// Only delete this other branch, such as that of a machine that is gone, and go on sending
    #[arg(long, value_name = "ID", conflicts_with = "delete_objects")]
    branch: Option<String>,
    /// Do not ask
    #[arg(short, long)]
    yes: bool,
    #[command(flatten)]
    palace: Palace,
}

impl Remove {
    pub fn run(self) -> anyhow::Result<Exit> {
        let (address, home) = (Address::parse(&self.url)?, self.palace.home_with_replicas()?);
        let name = Replica::name_of(&address);
        ensure!(Replica::names(&home)?.contains(&name), "{address} is no replica of {}", home.palace().display());
        let mut deleted = None;
        if self.delete_objects || self.branch.is_some() {
            let replica = Replica::load(&home, &name)?.context("it has just been removed")?;
            deleted = self.delete(&replica)?.map(|id| id.to_string());
            if deleted.is_none() {
                note("nothing was changed");
                return Ok(Exit::Attention);
            }
        } else {
            Replica::remove(&home, &name)?;
        }
        if self.palace.json {
            output::json(
                &json!({ "url": address.to_string(), "removed": self.branch.is_none(), "deleted_branch": deleted }),
            )?;
            return Ok(Exit::Done);
        }
        say(clean(match (deleted, self.branch.is_some()) {
            (Some(id), true) => format!("deleted branch {id} of {address}"),
            (Some(id), false) => format!("{address} gets nothing more, and its branch {id} is deleted"),
            (None, _) => format!("{address} gets nothing more; what it has stays, and `restore --from` reads it"),
        }));
        Ok(Exit::Done)
    }

    /// Returns the branch that it has deleted, or `None` if the user said no.
    fn delete(&self, replica: &Replica) -> anyhow::Result<Option<BranchId>> {
        let address = replica.address();
        let remote = replica.connect().with_context(|| format!("cannot reach {address}"))?;
        let own = replica.branch()?.map(|id| id.to_string());
        ensure!(self.branch.is_none() || self.branch != own, "that is this palace's branch; use --delete-objects");
        let wanted = self.branch.clone().or(own).unwrap_or_default();
        let id = Branch::ids(&remote)?.into_iter().find(|id| id.to_string() == wanted);
        let id =
            id.with_context(|| format!("{address} has no branch {wanted:?}; `palacefs replica verify` lists them"))?;
        if !self.yes {
            let described = replicas::describe_branch(&Branch::read(&remote, id.clone())?.summary());
            if !output::confirm(&clean(format_args!("Delete branch {described}, for good?")))? {
                return Ok(None);
            }
        }
        // The proofs come after the question, which may have stood for hours.
        let lock = replica.lock()?;
        if self.delete_objects {
            let advice =
                "a clone of this machine has gone on with the branch; remove the replica without --delete-objects";
            ensure!(replica.has_written(&Branch::read(&remote, id.clone())?)?, advice);
            // First, so that no guard fills the store again.
            Replica::remove(replica.home(), &Replica::name_of(address))?;
            branch::erase(&remote, &id, &Requested).with_context(|| {
                format!("{address} gets nothing more, and some of branch {id} is left; add it again, and repeat this")
            })?;
            replica.forget_branch(&lock)?;
        } else {
            let meter = Meter::new("reading, in kB");
            let is_whole = || verify::is_whole(replica, &remote, &|done, total| meter.show_bytes(done, total));
            let advice = "it is damaged; run `palacefs replica verify`, and then `palacefs replica sync`";
            let proof = replicas::send(replica, &lock).and_then(|()| is_whole()?.then_some(()).context(advice));
            proof.context("no branch is deleted until this palace's own is whole")?;
            branch::erase(&remote, &id, &Requested)?;
        }
        Ok(Some(id))
    }
}
