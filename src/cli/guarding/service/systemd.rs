//! Linux: a systemd user unit.

use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};

use super::manager::{self, Job, Manager};
use crate::cli::output::{clean, note};
use crate::os::removal::{self, Requested};

const UNIT: &str = "palacefs.service";
const TEMPLATE: &str = include_str!("../../../../mount-scripts/palacefs.service");

pub struct Systemd;

impl Manager for Systemd {
    fn path(&self) -> anyhow::Result<PathBuf> {
        let configured = std::env::var_os("XDG_CONFIG_HOME").map(PathBuf::from).filter(|dir| dir.is_absolute());
        let config = configured.map_or_else(|| manager::home().map(|home| home.join(".config")), Ok)?;
        Ok(config.join("systemd/user").join(UNIT))
    }

    fn unit(&self, job: &Job) -> anyhow::Result<Vec<u8>> {
        ensure!(
            !job.binary.as_os_str().as_encoded_bytes().contains(&b'='),
            "{} cannot be named in a unit, for the = in it; move it",
            job.binary.display()
        );
        let assign = |(name, value): (&str, OsString)| OsString::from_iter([name.into(), "=".into(), value]);
        let mut words = vec![OsString::from("/usr/bin/env")];
        words.extend(job.variables().into_iter().map(assign).chain([job.binary.clone().into()]));
        let command = |arguments: &[String]| {
            let arguments = arguments.iter().map(OsStr::new).chain([job.root.as_os_str()]);
            words.iter().map(AsRef::as_ref).chain(arguments).map(quote).collect::<Vec<_>>().join(" ")
        };
        let line = |line: &str| match line.split_once('=') {
            Some(("ExecStart", _)) => format!("ExecStart={}\n", command(&job.in_foreground())),
            Some(("ExecStopPost", _)) => {
                format!("ExecStopPost=-{}\n", command(&["unmount".into(), "--after-stop".into()]))
            }
            _ => format!("{line}\n"),
        };
        Ok(String::from_iter(TEMPLATE.lines().map(line)).into())
    }

    fn register(&self, _: &Path) -> anyhow::Result<()> {
        systemctl(&["daemon-reload"])
    }

    fn advice(&self) -> &'static str {
        "in a login session, run `systemctl --user enable --now palacefs.service`"
    }

    fn start(&self, _: &Job, _: &Path, is_outdated: bool) -> anyhow::Result<()> {
        let start = || {
            if is_outdated {
                systemctl(&["enable", UNIT])?;
                systemctl(&["restart", UNIT])?;
            }
            systemctl(&["enable", "--now", UNIT])?;
            systemctl(&["is-active", UNIT])
        };
        start().context("the unit did not start; `journalctl --user -u palacefs` says why")
    }

    fn unregister(&self, path: &Path, remove: &dyn Fn() -> anyhow::Result<()>) -> anyhow::Result<()> {
        // Without waiting: a daemon whose palace is in use goes on serving until systemd's time is up.
        if let Err(error) = systemctl(&["disable", "--now", "--no-block", UNIT]) {
            note(clean(format_args!("the unit was not stopped ({error:#})")));
        }
        removal::remove(&path.with_file_name("default.target.wants").join(UNIT), &Requested)?;
        remove().inspect(|()| drop(systemctl(&["daemon-reload"])))
    }
}

fn systemctl(arguments: &[&str]) -> anyhow::Result<()> {
    manager::call("systemctl", &[&["--user"], arguments].concat())
}

/// One word of a unit's command line, in which systemd would otherwise expand `%` and `$`.
fn quote(word: &OsStr) -> String {
    let mut quoted = String::from('"');
    for chunk in word.as_encoded_bytes().utf8_chunks() {
        for character in chunk.valid().chars() {
            match character {
                '%' | '$' | '\\' => quoted.extend([character; 2]),
                '"' | '\0'..' ' | '\x7f' => quoted += &format!("\\x{:02x}", u32::from(character)),
                _ => quoted.push(character),
            }
        }
        quoted.extend(chunk.invalid().iter().map(|byte| format!("\\x{byte:02x}")));
    }
    quoted + "\""
}

#[cfg(all(test, unix))]
mod tests {
    use super::*;

    #[test]
    fn a_path_stays_one_literal_word() {
        assert_eq!(
            quote(crate::os::file::name_from_bytes(b"/a b%h$X\"\\\n\xc3\xa9\xff")),
            r#""/a b%%h$$X\x22\\\x0aé\xff""#
        );
    }
}
