//! Damage anywhere in Chroma's database, found by reading all of it.

use super::Dialect;
use crate::sqlite::{Database, Error, Mode, Statement, Value, query};

/// The full-text table. The names of the tables that SQLite keeps for it start with its own.
pub const FULL_TEXT: &str = "embedding_fulltext_search";
const CREATE_FULL_TEXT: &str =
    "CREATE VIRTUAL TABLE embedding_fulltext_search USING fts5(string_value, tokenize='trigram')";
/// Makes the full-text table from the drawers' texts.
pub const REBUILD_FULL_TEXT: [&str; 2] = [
    CREATE_FULL_TEXT,
    "INSERT INTO embedding_fulltext_search (rowid, string_value) SELECT id, string_value FROM embedding_metadata
    WHERE key = 'chroma:document' AND string_value IS NOT NULL AND id IN (SELECT id FROM embeddings) ORDER BY id",
];
/// The tables that every Chroma needs, and that follow from no others.
const TABLES: [&str; 10] = [
    "collection_metadata",
    "collections",
    "databases",
    "embedding_metadata",
    "embeddings",
    "embeddings_queue",
    "max_seq_id",
    "segment_metadata",
    "segments",
    "tenants",
];

#[derive(Clone, Debug, PartialEq, Eq, derive_more::Display)]
pub enum Damage {
    /// To something that can be made again from the tables.
    Derived(String),
    /// To the tables, in a file that SQLite finds nothing wrong with.
    Tables(String),
    /// To the tables, which only a copy of their rows can mend.
    Corrupt(String),
}

/// SQLite's first complaint about a database of any kind. The first is about the file's pages if any are wrong, and
/// about a full-text table only if all else is right.
pub fn first_complaint(db: &mut dyn Database) -> Result<Option<String>, Error> {
    match db.select(Mode::Inspect, "SELECT * FROM pragma_integrity_check LIMIT 1", &[]) {
        Ok(rows) => Ok(rows.first().and_then(|row| row[0].text()).filter(|text| *text != "ok").map(str::to_owned)),
        Err(Error::Corrupt(complaint)) => Ok(Some(complaint)),
        Err(Error::Failed(complaint)) if is_about_full_text(&complaint) => Ok(Some(complaint)),
        Err(error) => Err(error),
    }
}

/// SQLite's first complaint about the pages of any table or index. It takes a fraction of the time that [`inspect`] takes.
pub fn broken_page(db: &mut dyn Database) -> Result<Option<String>, Error> {
    let sql = "SELECT quick_check FROM sqlite_schema, pragma_quick_check(name)
        WHERE type = 'table' AND rootpage > 0 AND quick_check != 'ok' LIMIT 1";
    let rows = db.select(Mode::Read, sql, &[])?;
    Ok(rows.first().and_then(|row| row[0].text()?.lines().find(|line| !line.starts_with("***"))).map(str::to_owned))
}

pub fn is_about_full_text(complaint: &str) -> bool {
    !complaint.starts_with("***") && (complaint.contains(FULL_TEXT) || complaint.to_lowercase().contains("fts5"))
}

/// Runs `look` again if it finds damage: SQLite reports a read that fails as a corrupt page.
pub fn confirmed<T>(mut look: impl FnMut() -> Result<Option<T>, Error>) -> Result<Option<T>, Error> {
    match look() {
        Ok(Some(_)) | Err(Error::Corrupt(_)) => look(),
        outcome => outcome,
    }
}

/// The worst damage to a database whose schema palacefs knows. It is an error if not even the schema can be read.
pub fn inspect(db: &mut dyn Database) -> Result<Option<Damage>, Error> {
    let damage = first_damage(db)?;
    let Some(Damage::Derived(what)) = &damage else { return Ok(damage) };
    let index_disagrees = !what.starts_with("the full-text");
    Ok(loss_in_tables(db, index_disagrees)?
        .map(if index_disagrees { Damage::Corrupt } else { Damage::Tables })
        .or(damage))
}

/// When a table and what follows from it disagree, either may be the one that is wrong. This looks for a second witness
/// against the table. `index_disagrees` if one of SQLite's own indexes is the first.
fn loss_in_tables(db: &mut dyn Database, index_disagrees: bool) -> Result<Option<String>, Error> {
    let missing = "SELECT count(*) FROM embedding_fulltext_search_content
        WHERE id IN (SELECT id FROM embeddings NOT INDEXED)
        AND id NOT IN (SELECT id FROM embedding_metadata NOT INDEXED WHERE key = 'chroma:document')";
    let altered = "SELECT count(*) FROM embedding_metadata m NOT INDEXED
        CROSS JOIN embedding_fulltext_search_content f ON f.id = m.id WHERE m.key = 'chroma:document' AND f.c0 IS NOT m.string_value";
    let unlisted = "SELECT count(DISTINCT id) FROM embedding_metadata NOT INDEXED WHERE id NOT IN (SELECT id FROM embeddings NOT INDEXED)";
    for (sql, applies, loss) in [
        (missing, true, "texts are missing from embedding_metadata, and only the full-text table has them"),
        (
            altered,
            index_disagrees,
            "texts in embedding_metadata differ from the full-text table's, and an index is out of step",
        ),
        (unlisted, index_disagrees, "drawers are missing from embeddings, though their texts are there"),
    ] {
        match applies.then(|| db.select(Mode::Inspect, sql, &[])) {
            Some(Ok(rows)) if let Some(count @ 1..) = rows.first().and_then(|row| row[0].integer()) => {
                return Ok(Some(format!("{count} {loss}")));
            }
            // A full-text table that is damaged or missing is no witness.
            Some(Err(Error::Failed(reason))) if is_about_full_text(&reason) => {}
            Some(Err(error)) if !matches!(error, Error::Corrupt(_)) => return Err(error),
            _ => {}
        }
    }
    Ok(None)
}

fn first_damage(db: &mut dyn Database) -> Result<Option<Damage>, Error> {
    let tables = db.select(Mode::Inspect, "SELECT name, rootpage, sql FROM sqlite_schema WHERE type = 'table'", &[])?;
    let named = |name| tables.iter().find(|table| table[0].text() == Some(name));
    if named("segments").is_none() && named("embeddings").is_none() {
        // Chroma is still creating it.
        return Ok(None);
    }
    let complaint = first_complaint(db)?;
    if let Some(complaint) = complaint.as_deref().filter(|complaint| !is_about_full_text(complaint)) {
        let is_hit =
            |table: &&Vec<Value>| complaint.contains(&format!("Tree {} page", table[1].integer().unwrap_or(0)));
        let hit =
            tables.iter().filter(is_hit).filter_map(|table| table[0].text()).find(|name| !name.starts_with(FULL_TEXT));
        let first = complaint.lines().find(|line| !line.starts_with("***")).unwrap_or(complaint);
        return Ok(Some(match hit {
            Some(table) => Damage::Corrupt(format!("the table {table} is damaged ({first})")),
            None => Damage::Derived(format!("one of SQLite's own indexes is damaged ({first})")),
        }));
    }
    if let Some(missing) = TABLES.into_iter().find(|name| named(name).is_none()) {
        return Ok(Some(Damage::Corrupt(format!("the table {missing} is missing"))));
    }
    let migration = db.select(Mode::Inspect, "SELECT max(version) FROM migrations WHERE dir = 'metadb'", &[])?;
    if migration.first().and_then(|row| row[0].integer()).is_none_or(|version| version < Dialect::TRIGRAMS) {
        return Ok(None);
    }
    let words = |sql: &str| sql.split_whitespace().collect::<String>().replace('"', "'").to_lowercase();
    let fault = match named(FULL_TEXT).and_then(|table| table[2].text()) {
        None => Some("is missing".into()),
        Some(sql) if words(sql) != words(CREATE_FULL_TEXT) => Some("is not defined as Chroma defines it".into()),
        Some(_) => match full_text_fault(db, complaint) {
            Err(Error::Corrupt(reason)) => Some(format!("is damaged ({reason})")),
            Err(Error::Failed(reason)) if is_about_full_text(&reason) => Some(format!("is damaged ({reason})")),
            fault => fault?,
        },
    };
    Ok(fault.map(|fault| Damage::Derived(format!("the full-text table {fault}"))))
}

fn full_text_fault(db: &mut dyn Database, complaint: Option<String>) -> Result<Option<String>, Error> {
    if let Some(complaint) = complaint
        && !is_explained_by_nul(db)?
    {
        return Ok(Some(format!("is damaged ({complaint})")));
    }
    let differing = "SELECT
        (SELECT count(*) FROM embeddings e NOT INDEXED
            LEFT JOIN embedding_metadata m ON m.id = e.id AND m.key = 'chroma:document'
            LEFT JOIN embedding_fulltext_search_content f ON f.id = e.id WHERE f.c0 IS NOT m.string_value)
        + (SELECT count(*) FROM embedding_fulltext_search_content WHERE id NOT IN (SELECT id FROM embeddings))";
    let differing = db.select(Mode::Inspect, differing, &[])?.first().and_then(|row| row[0].integer()).unwrap_or(0);
    Ok((differing > 0).then(|| format!("differs from the drawers' texts in {differing} rows")))
}

/// Versions of SQLite index a text with a NUL byte in different ways, and each takes the others' for damage. So the
/// index of all other texts is compared with one that is made afresh.
fn is_explained_by_nul(db: &mut dyn Database) -> Result<bool, Error> {
    if db
        .select(
            Mode::Inspect,
            "SELECT 1 FROM embedding_fulltext_search_content WHERE instr(CAST(c0 AS BLOB), x'00') LIMIT 1",
            &[],
        )?
        .is_empty()
    {
        return Ok(false);
    }
    let [.., sums] = query(
        db,
        Mode::Inspect,
        [
            "CREATE TEMP TABLE odd AS SELECT id FROM embedding_fulltext_search_content WHERE instr(CAST(c0 AS BLOB), x'00')",
            "CREATE VIRTUAL TABLE temp.fresh USING fts5(text, tokenize='trigram', content='')",
            "INSERT INTO fresh (rowid, text) SELECT id, c0 FROM embedding_fulltext_search_content WHERE id NOT IN odd",
            "CREATE VIRTUAL TABLE temp.wanted USING fts5vocab(temp, fresh, instance)",
            "CREATE VIRTUAL TABLE temp.found USING fts5vocab(main, embedding_fulltext_search, instance)",
            "SELECT count(*), sum(text_hash(doc || ' ' || offset || ' ' || term) & 0xffffff),
                (SELECT count(*) FROM embedding_fulltext_search_content) FROM wanted
            UNION ALL SELECT count(*), sum(text_hash(doc || ' ' || offset || ' ' || term) & 0xffffff),
                (SELECT count(*) FROM embedding_fulltext_search_docsize) FROM found WHERE doc NOT IN odd",
        ]
        .map(|sql| Statement::new(sql, [])),
    )?;
    Ok(matches!(&sums[..], [wanted, found] if wanted == found))
}
