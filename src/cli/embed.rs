//! `palacefs embed`.

use std::path::PathBuf;

use anyhow::Context;

use super::Exit;
use crate::os::{disk, processes};

/// Embed texts with MemPalace's own embedder, for `heal --embed-with 'palacefs embed'`.
///
/// Reads lines of {"id": ..., "text": ...} and writes lines of {"id": ..., "vector": [...]}, with the model that
/// MemPalace is configured to use.
#[derive(clap::Args)]
pub struct Embed {
    /// The Python that has MemPalace [default: that of the `mempalace` command, else python3]
    #[arg(long)]
    python: Option<PathBuf>,
}

impl Embed {
    pub fn run(self) -> anyhow::Result<Exit> {
        let python = self
            .python
            .or_else(python_of_mempalace)
            .unwrap_or_else(|| if cfg!(windows) { "python" } else { "python3" }.into());
        // With -c Python imports from the working directory first, where a checkout of MemPalace could stand in for it.
        let error = processes::exec(
            processes::program(&python).args(["-c", include_str!("embed.py")]).env("PYTHONSAFEPATH", "1"),
        );
        Err(error).with_context(|| format!("cannot run {}; name MemPalace's Python with --python", python.display()))
    }
}

/// pip, pipx and uv all put the command beside its environment's interpreter, or name that in its first line.
fn python_of_mempalace() -> Option<PathBuf> {
    let command = processes::find_program("mempalace")?.canonicalize().ok()?;
    let start = String::from_utf8_lossy(&disk::read(&command, 4096).ok()?).into_owned();
    let named = start.lines().next()?.strip_prefix("#!").filter(|path| path.contains("python")).map(PathBuf::from);
    let beside = command.with_file_name("python").with_extension(std::env::consts::EXE_EXTENSION);
    named.into_iter().chain([beside]).find(|python| python.is_file())
}
