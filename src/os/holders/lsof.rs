//! For systems without `/proc`.

use std::io;
use std::path::{Path, PathBuf};

use super::Holder;
use crate::os::processes::{Pid, Process};

/// lsof goes by inodes itself.
pub fn holders(dir: &Path, _: &[PathBuf]) -> io::Result<Vec<Holder>> {
    if !dir.try_exists()? {
        return Ok(Vec::new());
    }
    let mut lsof = std::process::Command::new("lsof");
    let output = lsof.args(["-w", "-Fpctn", if dir.is_dir() { "+D" } else { "--" }]).arg(dir).output()?;
    // 1 is also what it ends with when some file is open nowhere.
    if !matches!(output.status.code(), Some(0 | 1)) || !output.stderr.is_empty() {
        return Err(io::Error::other(format!(
            "lsof ({}): {}",
            output.status,
            String::from_utf8_lossy(&output.stderr).trim()
        )));
    }
    let (mut holders, mut process, mut is_file) = (Vec::new(), Process { pid: Pid(0), name: String::new() }, false);
    for line in String::from_utf8_lossy(&output.stdout).lines() {
        match line.split_at_checked(1) {
            Some(("p", pid)) => process.pid = Pid(pid.parse().unwrap_or(0)),
            Some(("c", name)) => process.name = name.to_owned(),
            Some(("t", kind)) => is_file = kind == "REG",
            Some(("n", path)) if process.pid != Pid::own() => {
                let (process, path) = (process.clone(), path.into());
                holders.push(Holder { process, path, is_file, is_named: false, only_reads: false });
            }
            _ => {}
        }
    }
    Ok(holders)
}
