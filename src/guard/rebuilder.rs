//! Makes a corrupt database again from the ledger, without being asked.

use super::activity::{Flags, Problem};
use super::recent_rows::Chains;
use super::turn::Turn;
use crate::chroma::names::DATABASE;
use crate::heal::rebuild;
use crate::heal::recording::DatabaseFiles;
use crate::ledger::Unreadable;
use crate::os::disk::with_suffix;
use crate::os::holders;
use crate::sqlite::Error;
use crate::store::audit::Verdict;

#[derive(Default)]
pub struct Rebuilder {
    /// The files that it has failed on. It tries again once they have changed.
    given_up: Option<DatabaseFiles>,
}

impl Rebuilder {
    /// With `thorough` it reads every page. Returns whether the database has been replaced.
    pub fn run(&mut self, turn: &mut Turn<'_>, thorough: bool) -> anyhow::Result<bool> {
        let (palace, files) = (turn.palace, DatabaseFiles::of(turn.context.dir)?);
        let may_be_known = palace.root.options.heal && turn.context.home.about()?.is_some();
        if !may_be_known || palace.activity().clients.is_overwriting() || self.given_up.as_ref() == Some(&files) {
            return Ok(false);
        }
        let Some(fault) = rebuild::fault(&mut turn.context, thorough)? else { return Ok(false) };
        palace.save_rows_first(Chains::All)?;
        if !rebuild::is_possible(&turn.context.home, turn.context.dir)? {
            return Ok(false);
        }
        // A watcher cannot tell a database that is being copied in from one that was cut short.
        let is_watched = palace.root.is_watched();
        anyhow::ensure!(!is_watched || (!palace.look() && palace.is_quiet()), Error::Locked);
        let is_held = if is_watched {
            // Nor can it tell a copy that has stalled from a Chroma.
            let database = palace.path().join(DATABASE);
            holders::require_unused(&database, std::slice::from_ref(&database)).is_err()
        } else {
            // In WAL mode each connection holds a lock for as long as it is open.
            with_suffix(&turn.context.dir.join(DATABASE), "-shm").exists()
                && palace.activity().clients.users().len() > 0
        };
        anyhow::ensure!(!is_held, "{fault}; it is made again once the programs that have it open are restarted");
        let outcome = rebuild::replace_database(&mut turn.context);
        let (verdict, reason) = match &outcome {
            Ok(rebuilt) => {
                (if rebuilt.gaps.is_empty() { Verdict::Healed } else { Verdict::Alarm }, rebuilt.to_string())
            }
            Err(error) => (Verdict::Failed, format!("{error:#}")),
        };
        palace.log(None, "heal the database", verdict, format!("{fault}; {reason}"));
        let is_final = outcome.as_ref().is_err_and(|error| !error.is::<Unreadable>());
        self.given_up = is_final.then(|| DatabaseFiles::of(turn.context.dir).ok()).flatten();
        let gaps = outcome?.gaps;
        let problem = (!gaps.is_empty()).then(|| format!("the database was made again, but {}", gaps.join("; ")));
        palace.activity().problems.report(Problem::Background("heal the database"), problem);
        palace.set(Flags::REPLACED, true);
        Ok(true)
    }
}
