//! `palacefs service`.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, ensure};

use super::mount::Unmount;
use super::settings::Settings;
use super::start::{self, Placement};
use super::watch::{self, Unwatch};
use crate::cli::Exit;
use crate::cli::output::{clean, note, say};
use crate::daemon::control::{self, FrontEnd};
use crate::os::removal::{Requested, remove};

const UNIT: &str = "palacefs.service";
const TEMPLATE: &str = include_str!("../../../mount-scripts/palacefs.service");

/// Keep the palace guarded by a systemd user unit, from login on and after a crash: by a mount, or else by a watcher.
#[derive(clap::Subcommand)]
#[command(after_help = "Exit codes: 0 done, 1 the unit is written but not running as written, 2 it could not start.")]
pub enum Service {
    /// Write, enable and start the unit
    Install {
        /// What to guard, as for `mount` [default: MemPalace's palace]
        dir: Option<PathBuf>,
        #[command(flatten)]
        settings: Settings,
    },
    /// Stop, disable and remove the unit
    Uninstall,
}

impl Service {
    pub fn run(self) -> anyhow::Result<Exit> {
        match self {
            Self::Install { dir, settings } => return install(dir.as_deref(), &settings),
            Self::Uninstall => {
                if !uninstall()? {
                    say("no unit is installed");
                }
            }
        }
        Ok(Exit::Done)
    }
}

fn unit_path() -> anyhow::Result<PathBuf> {
    let configured = std::env::var_os("XDG_CONFIG_HOME").map(PathBuf::from).filter(|dir| dir.is_absolute());
    let config = configured
        .or_else(|| Some(std::env::home_dir()?.join(".config")))
        .context("there is no home directory; set HOME")?;
    Ok(config.join("systemd/user").join(UNIT))
}

fn install(dir: Option<&Path>, settings: &Settings) -> anyhow::Result<Exit> {
    let Placement { root, palace, .. } = start::place(dir)?;
    start::create_root(&root)?;
    // The service has none of this shell's variables, so it is told the palace and the directories outright.
    let mut words = vec![std::ffi::OsString::from("/usr/bin/env")];
    words.extend(
        palace
            .filter(|palace| palace.starts_with(&root))
            .map(|palace| [OsStr::new("MEMPALACE_PALACE_PATH="), palace.as_ref()].into_iter().collect()),
    );
    for name in ["XDG_DATA_HOME", "XDG_CONFIG_HOME", "MEMPALACE_CONFIG_DIR"] {
        words
            .extend(std::env::var_os(name).map(|value| [name.as_ref(), OsStr::new("="), &value].into_iter().collect()));
    }
    let binary = std::env::current_exe()?;
    ensure!(
        !binary.as_os_str().as_encoded_bytes().contains(&b'='),
        "{} cannot be named in a unit, for the = in it; move it",
        binary.display()
    );
    words.push(binary.into());
    let command = |arguments: &[String]| {
        let arguments = arguments.iter().map(OsStr::new).chain([root.as_os_str()]);
        words.iter().map(AsRef::as_ref).chain(arguments).map(quote).collect::<Vec<_>>().join(" ")
    };
    let line = |line: &str| match line.split_once('=') {
        Some(("ExecStart", _)) => format!(
            "ExecStart={}\n",
            command(&[vec!["mount".into(), "--foreground".into(), "--or-watch".into()], settings.given()].concat())
        ),
        Some(("ExecStopPost", _)) => format!("ExecStopPost=-{}\n", command(&["unmount".into(), "--after-stop".into()])),
        _ => format!("{line}\n"),
    };
    let unit: String = TEMPLATE.lines().map(line).collect();

    let path = unit_path()?;
    let had_unit = path.exists();
    let write = || std::fs::create_dir_all(path.parent().unwrap_or(&path)).and_then(|()| std::fs::write(&path, unit));
    write().with_context(|| format!("cannot write {}", path.display()))?;
    say(clean(format_args!("wrote {}, which guards {}", path.display(), root.display())));
    if let Err(error) = systemctl(&["daemon-reload"]) {
        note(clean(format_args!(
            "it is not running ({error:#}); in a login session, run `systemctl --user enable --now {UNIT}`"
        )));
        return Ok(Exit::Attention);
    }
    // Not by systemd, which would kill a daemon whose palace is in use.
    if control::find(&root)
        .map(|running| running.status())
        .transpose()?
        .is_some_and(|status| status.flags != settings.effective())
    {
        stop_guard(&root).context("the guard has other settings, and keeps them until this command is run again")?;
    }
    let start = || {
        if had_unit && control::find(&root).is_none() {
            systemctl(&["enable", UNIT])?;
            systemctl(&["restart", UNIT])?;
        }
        systemctl(&["enable", "--now", UNIT])?;
        systemctl(&["is-active", UNIT])
    };
    start().context("the unit did not start; `journalctl --user -u palacefs` says why")?;
    say("it is enabled and running");
    Ok(Exit::Done)
}

/// Whichever kind it is, or was when it died.
pub fn stop_guard(root: &Path) -> anyhow::Result<()> {
    let dir = root.exists().then(|| root.to_owned());
    if control::find(root).is_none_or(|running| running.front_end == FrontEnd::Mount) {
        Unmount { dir: dir.clone(), after_stop: false }.run()?;
    }
    if control::find(root).is_some() || !watch::abandoned(root).is_empty() {
        Unwatch { dir }.run()?;
    }
    Ok(())
}

/// Returns whether there was a unit.
pub fn uninstall() -> anyhow::Result<bool> {
    let path = unit_path()?;
    if !path.exists() {
        return Ok(false);
    }
    // Without waiting: a daemon whose palace is in use goes on serving until systemd's time is up.
    if let Err(error) = systemctl(&["disable", "--now", "--no-block", UNIT]) {
        note(clean(format_args!("the unit was not stopped ({error:#})")));
    }
    remove(&path.with_file_name("default.target.wants").join(UNIT), &Requested)?;
    remove(&path, &Requested).with_context(|| format!("cannot remove {}", path.display()))?;
    let _ = systemctl(&["daemon-reload"]);
    say(clean(format_args!("removed {}", path.display())));
    Ok(true)
}

fn systemctl(arguments: &[&str]) -> anyhow::Result<()> {
    let output = Command::new("systemctl")
        .arg("--user")
        .args(arguments)
        .stdin(Stdio::null())
        .output()
        .context("cannot run systemctl")?;
    ensure!(output.status.success(), "systemctl: {}", String::from_utf8_lossy(&output.stderr).trim());
    Ok(())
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

#[cfg(test)]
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
