//! `palacefs completions` and `palacefs man`.

use std::io::Write;
use std::path::PathBuf;

use anyhow::Context;

use super::Exit;

/// Print the completion script for a shell.
#[derive(clap::Args)]
pub struct Completions {
    shell: clap_complete::Shell,
}

impl Completions {
    pub fn run(self, mut cli: clap::Command) -> anyhow::Result<Exit> {
        // clap_complete panics on a write that fails.
        let mut script = Vec::new();
        clap_complete::generate(self.shell, &mut cli, "palacefs", &mut script);
        let _ = std::io::stdout().write_all(&script);
        Ok(Exit::Done)
    }
}

/// Print the man page, or write one for each command into a directory.
#[derive(clap::Args)]
pub struct Man {
    /// Such as ~/.local/share/man/man1
    dir: Option<PathBuf>,
}

impl Man {
    pub fn run(self, cli: clap::Command) -> anyhow::Result<Exit> {
        match self.dir.as_deref().map(crate::mempalace::expand) {
            Some(dir) => {
                let write = std::fs::create_dir_all(&dir).and_then(|()| clap_mangen::generate_to(cli, &dir));
                write.with_context(|| format!("cannot write to {}", dir.display()))?;
            }
            None => drop(clap_mangen::Man::new(cli).render(&mut std::io::stdout())),
        }
        Ok(Exit::Done)
    }
}
