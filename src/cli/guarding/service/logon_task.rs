//! Windows: a task at logon. It starts a watcher in the background, whose own parent replaces it when it dies.

use std::path::{Path, PathBuf};
use std::process::Stdio;

use anyhow::{Context, ensure};
use quick_xml::escape::escape;

use super::manager::{self, Job, Manager, text};
use crate::cli::output::note;
use crate::os::processes;
use crate::os::users::{self, User};

const TEMPLATE: &str = include_str!("../../../../mount-scripts/logon-task.xml");

pub struct Scheduler;

impl Manager for Scheduler {
    fn path(&self) -> anyhow::Result<PathBuf> {
        Ok(users::data_dir().context("there is no data directory; set LOCALAPPDATA")?.join("palacefs-task.xml"))
    }

    fn unit(&self, job: &Job) -> anyhow::Result<Vec<u8>> {
        let (binary, words) = (text(&job.binary)?, arguments(job)?);
        let line = Vec::from_iter(words.iter().map(|word| quote(word))).join(" ");
        for text in [binary, &line] {
            let is_literal = text.matches('%').count() < 2 && !text.contains("$(");
            ensure!(is_literal, "{text} cannot be written into a task, which would expand its % or $(");
        }
        let values = [User::own().to_string(), binary.to_owned(), line];
        let fill = |line: &str| {
            let mut known = ["USER", "COMMAND", "ARGUMENTS"].into_iter().zip(&values);
            let found = known.find(|(name, _)| line.contains(name));
            found.map_or_else(|| line.to_owned(), |(name, value)| line.replacen(name, &escape(value), 1)) + "\r\n"
        };
        let task = String::from_iter(["\u{feff}".to_owned()].into_iter().chain(TEMPLATE.lines().map(fill)));
        Ok(task.encode_utf16().flat_map(u16::to_le_bytes).collect())
    }

    fn register(&self, path: &Path) -> anyhow::Result<()> {
        manager::call("schtasks", &["/create", "/f", "/tn", &name(), "/xml", text(path)?])
    }

    fn advice(&self) -> &'static str {
        "use `palacefs run` or `palacefs watch` instead"
    }

    /// Here and not by the scheduler, which does not say whether it has worked.
    fn start(&self, job: &Job, _: &Path, _: bool) -> anyhow::Result<()> {
        let status = processes::own_command().args(arguments(job)?).stdout(Stdio::null()).status()?;
        ensure!(status.success(), "the task is installed, and its watcher did not start");
        Ok(())
    }

    fn unregister(&self, _: &Path, remove: &dyn Fn() -> anyhow::Result<()>) -> anyhow::Result<()> {
        if manager::call("schtasks", &["/query", "/tn", &name()]).is_ok() {
            manager::call("schtasks", &["/delete", "/f", "/tn", &name()])?;
        }
        note("a watcher that is running stays until `palacefs unwatch`");
        remove()
    }
}

/// All users' tasks are in one list.
fn name() -> String {
    format!("palacefs-{}", User::own())
}

/// A task can set no variables.
fn arguments(job: &Job) -> anyhow::Result<Vec<&str>> {
    let mut words = vec!["mount", "--or-watch", "--lenient"];
    words.extend(job.flags.iter().map(text).collect::<anyhow::Result<Vec<_>>>()?);
    if let Some(palace) = &job.palace {
        words.extend(["--configured", text(palace)?]);
    }
    Ok([words, vec!["--", text(&job.root)?]].concat())
}

/// One word of a Windows command line, in which backslashes count double before a quote.
fn quote(word: &str) -> String {
    let doubled = |part: &str| format!("{part}{}", &part[part.trim_end_matches('\\').len()..]);
    format!("\"{}\"", Vec::from_iter(word.split('"').map(doubled)).join("\\\""))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_word_stays_one_literal_word() {
        assert_eq!(quote(r#"C:\a b\"c"\"#), r#""C:\a b\\\"c\"\\""#);
    }

    #[test]
    fn what_the_scheduler_would_expand_is_refused() {
        let job = |root: &str| Job { binary: "p.exe".into(), root: root.into(), palace: None, flags: Vec::new() };
        assert!(Scheduler.unit(&job(r"C:\100%")).is_ok());
        assert!(Scheduler.unit(&job(r"C:\%TEMP%")).is_err() && Scheduler.unit(&job(r"C:\$(Arg0)")).is_err());
    }
}
