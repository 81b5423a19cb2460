//! The deletion of queue rows that an index holds. Chroma does it after each write, unless a watcher has taken that over.
//!
//! A watcher turns Chroma's setting off with a tab after the word `false`. Every Chroma reads past that, and it tells the
//! setting from one that the user chose: after a crash, and in a copy of the database.

use super::SeqId;
use super::catalogue::Collection;
use crate::sqlite::{Database, Error, Mode, Statement};

pub const TABLE: &str = "embeddings_queue_config";
pub const GIVE_BACK: &str =
    "UPDATE embeddings_queue_config SET config_json_str = replace(config_json_str, 'false' || char(9), 'true')
    WHERE instr(config_json_str, 'false' || char(9))";
const TAKE_OVER: &str =
    "UPDATE embeddings_queue_config SET config_json_str = replace(config_json_str, 'true', 'false' || char(9))
    WHERE json_valid(config_json_str) AND json_extract(config_json_str, '$.automatically_purge')";

/// Who purges.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purger {
    Chroma,
    Watcher,
    /// The user has turned it off, or Chroma has no such setting.
    Nobody,
}

pub fn read(db: &mut dyn Database, mode: Mode) -> Result<Purger, Error> {
    let sql =
        "SELECT instr(config_json_str, 'false' || char(9)) > 0, json_extract(config_json_str, '$.automatically_purge')
        FROM embeddings_queue_config WHERE json_valid(config_json_str) LIMIT 1";
    let has_table = "SELECT 1 FROM sqlite_schema WHERE type = 'table' AND name = ?";
    let rows = match db.select(mode, sql, &[]) {
        Err(Error::Failed(_)) if db.select(mode, has_table, &[TABLE.into()])?.is_empty() => Vec::new(),
        rows => rows?,
    };
    Ok(match rows.first().map(|row| (row[0].integer(), row[1].integer())) {
        Some((Some(1), _)) => Purger::Watcher,
        Some((_, Some(1))) => Purger::Chroma,
        _ => Purger::Nobody,
    })
}

/// It reaches a running Chroma 1.x at its next write. Chroma 0.6 goes by what it read first.
pub fn take_over(db: &mut dyn Database) -> Result<(), Error> {
    change_from(Purger::Chroma, db, TAKE_OVER).map(drop)
}

/// Returns whether a watcher had taken it over. The ledger must have all that is in the queue.
pub fn give_back(db: &mut dyn Database) -> Result<bool, Error> {
    change_from(Purger::Watcher, db, GIVE_BACK)
}

fn change_from(present: Purger, db: &mut dyn Database, sql: &'static str) -> Result<bool, Error> {
    let is_due = read(db, Mode::Read)? == present;
    is_due.then(|| db.select(Mode::Write, sql, &[])).transpose().map(|_| is_due)
}

/// Deletes a collection's rows before `end` that are `seconds` old, if a watcher purges. Like Chroma it keeps the row at
/// the lower watermark, so the numbering goes on.
pub fn delete_before(collection: &Collection, end: SeqId, seconds: u64) -> Statement {
    let sql = "DELETE FROM embeddings_queue WHERE substr(topic, -36) = ?1 AND seq_id < ?2
        AND seq_id < coalesce((SELECT seq_id FROM embeddings_queue WHERE unixepoch(created_at) > unixepoch() - ?3 ORDER BY seq_id), ?2)
        AND EXISTS (SELECT 1 FROM embeddings_queue_config WHERE instr(config_json_str, 'false' || char(9)))
        AND EXISTS (SELECT 1 FROM segments WHERE id = ?4)
        AND (SELECT count(*) FROM max_seq_id WHERE segment_id IN (?4, ?5)
            AND seq_id >= CASE typeof(seq_id) WHEN 'blob' THEN unhex(printf('%016x', ?2)) ELSE ?2 END) = 2";
    let (segments, age) = ([collection.segment, collection.metadata_segment], seconds.cast_signed().into());
    Statement::new(sql, [collection.id.into(), end.into(), age, segments[0].into(), segments[1].into()])
}
