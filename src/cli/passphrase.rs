//! A replica's passphrase: from a file, from the environment or from the terminal, and never from an argument.

use std::io::{IsTerminal, Read};
use std::path::PathBuf;

use age::secrecy::SecretString;
use anyhow::{Context, ensure};

const VARIABLE: &str = "PALACEFS_PASSPHRASE";
const LONGEST: usize = 4096;

#[derive(clap::Args)]
pub struct Passphrase {
    /// A file that holds the replica's passphrase [default: $PALACEFS_PASSPHRASE, or else it asks]
    #[arg(long, value_name = "FILE", env = "PALACEFS_PASSPHRASE_FILE")]
    passphrase_file: Option<PathBuf>,
}

impl Passphrase {
    pub fn read(&self) -> anyhow::Result<SecretString> {
        self.read_or(|| ask("Passphrase: "))
    }

    /// For a new replica, for which it is typed twice.
    pub fn choose(&self) -> anyhow::Result<SecretString> {
        self.read_or(|| {
            let first = ask("New passphrase: ")?;
            ensure!(first.is_empty() || first == ask("The same again: ")?, "the passphrases differ");
            Ok(first)
        })
    }

    fn read_or(&self, ask: impl FnOnce() -> anyhow::Result<String>) -> anyhow::Result<SecretString> {
        let text = match (&self.passphrase_file, std::env::var_os(VARIABLE).filter(|value| !value.is_empty())) {
            (Some(path), _) => {
                let file = std::fs::File::open(crate::mempalace::expand(path));
                let text = file.and_then(|file| std::io::read_to_string(file.take(2 * LONGEST as u64)));
                text.with_context(|| format!("cannot read the passphrase from {}", path.display()))?
            }
            (None, Some(value)) => value.into_string().ok().with_context(|| format!("{VARIABLE} is not UTF-8"))?,
            (None, None) => ask()?,
        };
        let text = text.trim_start_matches('\u{feff}').trim_end();
        ensure!(!text.is_empty(), "the passphrase is empty");
        ensure!(text.len() <= LONGEST, "the passphrase is longer than {LONGEST} bytes");
        // It may have to be typed on the next machine.
        ensure!(!text.contains(char::is_control), "the passphrase must be one line, with no control characters");
        Ok(text.into())
    }
}

fn ask(prompt: &str) -> anyhow::Result<String> {
    let terminal = console::Term::stderr();
    ensure!(
        terminal.is_term() && std::io::stdin().is_terminal(),
        "there is no passphrase, and no terminal to ask at; set {VARIABLE} or give --passphrase-file"
    );
    terminal.write_str(prompt)?;
    Ok(terminal.read_secure_line()?)
}
