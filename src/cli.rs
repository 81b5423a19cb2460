//! The command line. Results go to standard output; progress, warnings and errors to standard error.

mod check;
mod embed;
mod forget;
mod gc;
mod guarding;
mod heal;
mod history;
mod log;
mod manual;
mod output;
mod palace_client;
mod passphrase;
mod past;
mod quarantine;
mod removed;
mod replica;
mod replicas;
mod restore;
mod snapshot;
mod stores;
mod time;
mod undo;
mod uninstall;

use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};
use tracing_subscriber::EnvFilter;
use tracing_subscriber::fmt::format::FmtSpan;

use crate::os::processes::Busy;

/// The exit codes of every command.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Exit {
    Done = 0,
    /// The palace needs attention, or other processes are in the way.
    Attention = 1,
    /// The command could not do its work.
    Failed = 2,
    /// `run` alone, whose lower codes are its command's.
    Unguarded = 125,
    NotRunnable = 126,
    NotFound = 127,
}

impl Exit {
    /// That of another palacefs, which does not run a command.
    fn of(code: u8) -> Self {
        [Self::Done, Self::Attention].get(usize::from(code)).copied().unwrap_or(Self::Failed)
    }
}

/// Keeps every memory in a MemPalace recoverable.
///
/// Mount it over the directory that holds the palace, or have it watch that, and use MemPalace exactly as before.
#[derive(Parser)]
#[command(name = "palacefs", version, after_long_help = EPILOGUE)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

const EPILOGUE: &str = "\
Without a path, a command finds the palace the way MemPalace does.

Exit codes:
  0  done; the palace is healthy
  1  the palace needs attention, or other processes are in the way
  2  the command could not do its work

Set PALACEFS_LOG=debug for diagnostics.";

#[derive(Subcommand)]
enum Command {
    #[command(flatten)]
    Guarding(guarding::Command),
    History(history::History),
    Undo(undo::Undo),
    Restore(restore::Restore),
    Forget(forget::Forget),
    #[command(subcommand)]
    Replica(replica::Replica),
    Log(log::Log),
    Check(check::Check),
    Heal(heal::Heal),
    Quarantine(quarantine::Quarantine),
    Embed(embed::Embed),
    Snapshot(snapshot::Snapshot),
    #[command(alias = "ack")]
    Acknowledge(snapshot::Acknowledge),
    Gc(gc::Gc),
    Uninstall(uninstall::Uninstall),
    Completions(manual::Completions),
    Man(manual::Man),
}

pub fn main() -> ExitCode {
    let command = Cli::parse().command;
    start_tracing(&command);
    let outcome = match command {
        Command::Guarding(command) => command.run(),
        Command::History(command) => command.run(),
        Command::Undo(command) => command.run(),
        Command::Restore(command) => command.run(),
        Command::Forget(command) => command.run(),
        Command::Replica(command) => command.run(),
        Command::Log(command) => command.run(),
        Command::Check(command) => command.run(),
        Command::Heal(command) => command.run(),
        Command::Quarantine(command) => command.run(),
        Command::Embed(command) => command.run(),
        Command::Snapshot(command) => command.run(),
        Command::Acknowledge(command) => command.run(),
        Command::Gc(command) => command.run(),
        Command::Uninstall(command) => command.run(),
        Command::Completions(command) => command.run(Cli::command()),
        Command::Man(command) => command.run(Cli::command()),
    };
    let exit = outcome.unwrap_or_else(|error| {
        output::complain(&error);
        if error.is::<Busy>() { Exit::Attention } else { Exit::Failed }
    });
    ExitCode::from(exit as u8)
}

fn start_tracing(command: &Command) {
    let default = match command {
        Command::Guarding(guarding::Command::Mount(_) | guarding::Command::Watch(_)) => "error,palacefs=info",
        _ => "error,palacefs=warn",
    };
    let filter = ["PALACEFS_LOG", "RUST_LOG"].iter().find_map(|name| EnvFilter::try_from_env(name).ok());
    // Their diagnostics have requests in them, and so credentials.
    let silenced = ["object_store=off", "reqwest=off", "hyper=off", "h2=off", "rustls=off"];
    let filter = filter.unwrap_or_else(|| EnvFilter::new(default));
    let filter = silenced.iter().flat_map(|directive| directive.parse()).fold(filter, EnvFilter::add_directive);
    let format = tracing_subscriber::fmt().with_writer(std::io::stderr).with_target(false).log_internal_errors(false);
    format.with_span_events(FmtSpan::CLOSE).with_env_filter(filter).with_ansi(console::colors_enabled_stderr()).init();
}
