//! What has happened to a palace's drawers, and taking it back.

pub mod bursts;
pub mod forget;
pub mod restore;
pub mod timeline;
pub mod undo;

use std::path::Path;

use anyhow::Context;

use crate::chroma::fields::{Fields, TEXT};
use crate::ledger::catalogues::Catalogues;
use crate::ledger::{Home, moment};

/// Which changes a command is about. Times are in seconds since 1970, and both ends count.
#[derive(Clone, Debug, Default)]
pub struct Filter {
    pub ids: Vec<String>,
    pub wing: Option<String>,
    pub source: Option<String>,
    pub text: Option<String>,
    pub since: Option<u64>,
    pub until: Option<u64>,
    pub only_deletions: bool,
}

impl Filter {
    fn has_time(&self, time: u64) -> bool {
        (self.since.unwrap_or(0)..=self.until.unwrap_or(u64::MAX)).contains(&time)
    }

    /// Whether a drawer is, or was, one of those meant.
    fn matches(&self, fields: &Fields) -> bool {
        let is_source =
            |wanted: &String| fields.string(SOURCE).is_some_and(|source| Path::new(source).ends_with(wanted));
        let has_text = |wanted: &String| {
            fields.string(TEXT).is_some_and(|text| text.to_lowercase().contains(&wanted.to_lowercase()))
        };
        self.wing.as_ref().is_none_or(|wing| fields.string(WING) == Some(wing))
            && self.source.as_ref().is_none_or(is_source)
            && self.text.as_ref().is_none_or(has_text)
    }
}

const WING: &str = "wing";
const ROOM: &str = "room";
const SOURCE: &str = "source_file";

/// Whether `id` is the drawer `named`, or one of the chunks in which MemPalace has filed that.
fn is_named(id: &str, named: &str) -> bool {
    let is_chunk = |rest: &str| rest.strip_prefix("_chunk_").is_some_and(|number| number.parse::<u32>().is_ok());
    id.strip_prefix(named).is_some_and(|rest| rest.is_empty() || is_chunk(rest))
}

/// A palace's ledger, once it is known to have a history.
pub struct Past {
    pub home: Home,
    catalogues: Catalogues,
    /// When the history starts.
    pub start: u64,
}

impl Past {
    pub fn find(home: &Home) -> anyhow::Result<Option<Self>> {
        let catalogues = Catalogues::read(home)?;
        Ok(moment::start(home, &catalogues)?.map(|start| Self { home: home.clone(), catalogues, start }))
    }

    pub fn open(home: &Home) -> anyhow::Result<Self> {
        Self::find(home)?.with_context(|| {
            let (palace, dir) = (home.palace().display(), home.shown().parent().unwrap_or(home.shown()).display());
            format!("{palace} has no history in {dir}; `palacefs mount` or `palacefs heal` starts one")
        })
    }
}
