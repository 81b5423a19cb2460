//! macOS: a launchd agent.

use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use plist::{Dictionary, Value};

use super::manager::{self, Job, Manager, text};
use crate::cli::output::{clean, note};
use crate::daemon::control;
use crate::os::retry;
use crate::os::service::AGENT;
use crate::os::users::User;

pub struct Launchd;

impl Manager for Launchd {
    fn path(&self) -> anyhow::Result<PathBuf> {
        Ok(manager::home()?.join(format!("Library/LaunchAgents/{AGENT}.plist")))
    }

    fn unit(&self, job: &Job) -> anyhow::Result<Vec<u8>> {
        let (arguments, mut words) = (job.in_foreground(), vec![job.binary.as_os_str()]);
        words.extend(arguments.iter().map(std::ffi::OsStr::new).chain([job.root.as_os_str()]));
        let words = words.into_iter().map(|word| text(word).map(Value::from)).collect::<anyhow::Result<Vec<_>>>()?;
        let variables = job.variables().into_iter().map(|(name, value)| Ok((name, text(&value)?.to_owned())));
        let agent = Dictionary::from_iter([
            ("Label", Value::from(AGENT)),
            ("ProgramArguments", words.into()),
            ("EnvironmentVariables", variables.collect::<anyhow::Result<Dictionary>>()?.into()),
            ("RunAtLoad", true.into()),
            // After a crash, and not after `unwatch`.
            ("KeepAlive", Dictionary::from_iter([("SuccessfulExit", false)]).into()),
            ("ExitTimeOut", 120.into()),
        ]);
        let mut unit = Vec::new();
        Value::from(agent).to_writer_xml(&mut unit)?;
        Ok(unit)
    }

    fn register(&self, _: &Path) -> anyhow::Result<()> {
        launchctl(&["enable", &service()])
    }

    fn advice(&self) -> &'static str {
        "it starts when you next log in at the screen"
    }

    /// launchd goes on with the agent that it has loaded, and a watcher can be stopped at any time. So it is always replaced.
    fn start(&self, job: &Job, path: &Path, _: bool) -> anyhow::Result<()> {
        let (_, path, mut outcome) = (launchctl(&["bootout", &service()]), text(path)?, Ok(()));
        // The old one may take a while to end.
        retry(&[1000; 120], || launchctl(&["print", &service()]).is_err());
        retry(&[1000; 3], || {
            outcome = launchctl(&["bootstrap", &domain(), path]);
            outcome.is_ok()
        });
        outcome.context("the agent did not start")?;
        let is_running = retry(&[100; 300], || control::find(&job.root).is_some());
        ensure!(is_running, "the agent did not start; `palacefs watch` says why");
        Ok(())
    }

    fn unregister(&self, _: &Path, remove: &dyn Fn() -> anyhow::Result<()>) -> anyhow::Result<()> {
        if let Err(error) = launchctl(&["bootout", &service()]) {
            note(clean(format_args!("the agent was not stopped ({error:#})")));
        }
        remove()
    }
}

fn domain() -> String {
    format!("gui/{}", User::own())
}

fn service() -> String {
    format!("{}/{AGENT}", domain())
}

fn launchctl(arguments: &[&str]) -> anyhow::Result<()> {
    manager::call("launchctl", arguments)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_word_is_read_back_as_it_was_given() {
        let (root, alarm) = ("/Users/é/<a> & \"b\"", "--on-alarm=say '</string>'");
        let palace = format!("{root}/work");
        let job = Job {
            binary: "/bin/p".into(),
            root: root.into(),
            palace: Some((&palace).into()),
            flags: vec![alarm.into()],
        };
        let agent = Value::from_reader_xml(&Launchd.unit(&job).unwrap()[..]).unwrap().into_dictionary().unwrap();
        let words = ["/bin/p", "mount", "--foreground", "--or-watch", alarm, root];
        assert_eq!(agent["ProgramArguments"], Value::Array(words.map(Value::from).into()));
        assert_eq!(agent["EnvironmentVariables"].as_dictionary().unwrap()["MEMPALACE_PALACE_PATH"], palace.into());
        assert!(Launchd.unit(&Job { root: "/a\x01".into(), ..job }).is_err());
    }
}
