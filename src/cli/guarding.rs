//! The commands that start, stop and ask a guard.

mod maintenance;
mod mount;
mod protection;
mod run;
mod send;
mod service;
mod settings;
mod start;
mod status;
mod watch;

use std::path::Path;

use super::Exit;
use crate::daemon::{scheduler, senders};

#[derive(clap::Subcommand)]
pub enum Command {
    Mount(mount::Mount),
    Unmount(mount::Unmount),
    Watch(watch::Watch),
    Unwatch(watch::Unwatch),
    Status(status::Status),
    Run(run::Run),
    #[command(subcommand)]
    Service(service::Service),
    #[command(name = scheduler::COMMAND, hide = true)]
    Maintenance(maintenance::Maintenance),
    #[command(name = senders::COMMAND, hide = true)]
    Send(send::Send),
    #[command(name = crate::mount::SQL_COMMAND, hide = true)]
    SqlWorker,
}

impl Command {
    pub fn run(self) -> anyhow::Result<Exit> {
        match self {
            Self::Mount(command) => command.run(),
            Self::Unmount(command) => command.run(),
            Self::Watch(command) => command.run(),
            Self::Unwatch(command) => command.run(),
            Self::Status(command) => command.run(),
            Self::Run(command) => command.run(),
            Self::Service(command) => command.run(),
            Self::Maintenance(command) => command.run(),
            Self::Send(command) => command.run(),
            Self::SqlWorker => crate::mount::daemon::serve_sql().map(|()| Exit::Done),
        }
    }
}

/// For `uninstall`. The guard is stopped first, since stopping the service would kill a daemon whose palace is in use.
pub fn stop(root: &Path) -> anyhow::Result<()> {
    service::stop_guard(root)?;
    service::uninstall().map(drop)
}
