//! The commands that exist only where there is a mount.

mod maintenance;
mod mount;
mod protection;
mod run;
mod send;
mod service;
mod settings;
mod status;

use std::path::Path;

use super::Exit;
use crate::mount::daemon::{scheduler, senders};
use crate::mount::sql_worker;

#[derive(clap::Subcommand)]
pub enum Command {
    Mount(mount::Mount),
    Unmount(mount::Unmount),
    Status(status::Status),
    Run(run::Run),
    #[command(subcommand)]
    Service(service::Service),
    #[command(name = scheduler::COMMAND, hide = true)]
    Maintenance(maintenance::Maintenance),
    #[command(name = senders::COMMAND, hide = true)]
    Send(send::Send),
    #[command(name = sql_worker::COMMAND, hide = true)]
    SqlWorker,
}

impl Command {
    pub fn run(self) -> anyhow::Result<Exit> {
        match self {
            Self::Mount(command) => command.run(),
            Self::Unmount(command) => command.run(),
            Self::Status(command) => command.run(),
            Self::Run(command) => command.run(),
            Self::Service(command) => command.run(),
            Self::Maintenance(command) => command.run(),
            Self::Send(command) => command.run(),
            Self::SqlWorker => Ok(sql_worker::child::serve().map(|()| Exit::Done)?),
        }
    }
}

/// For `uninstall`. The unmount comes first, since stopping the service would kill a daemon whose palace is in use.
pub fn stop(root: &Path) -> anyhow::Result<()> {
    mount::Unmount { dir: root.exists().then(|| root.to_owned()), after_stop: false }.run()?;
    service::uninstall().map(drop)
}
