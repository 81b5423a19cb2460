//! The hidden command by which a daemon sends to a replica. It is run in the ledger's directory.

use parking_lot::Mutex;

use crate::cli::Exit;
use crate::daemon::senders::Outcome;
use crate::daemon::wire;
use crate::ledger::Home;
use crate::os::processes;
use crate::replica::send::send;
use crate::replica::settings::Replica;

#[derive(clap::Args)]
pub struct Send {
    replica: String,
}

impl Send {
    pub fn run(self) -> anyhow::Result<Exit> {
        processes::take_own_name();
        processes::take_usual_mask();
        let notices = Mutex::new(Vec::new());
        let attempt = || {
            let Some(replica) = Replica::load(&Home::at(".".as_ref())?, &self.replica)? else { return Ok(()) };
            let lock = replica.lock()?;
            // Whoever had the lock may have done it.
            if replica.is_removed() || replica.lag()?.up_to_date {
                return Ok(());
            }
            send(&replica, &lock, &|_, _| {}, &|notice| notices.lock().push(notice))
        };
        let error = attempt().err().map(|error| format!("{error:#}"));
        wire::send(std::io::stdout(), &Outcome { error, notices: notices.into_inner() })?;
        Ok(Exit::Done)
    }
}
