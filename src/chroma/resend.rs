//! Queue rows as they bear on the `embeddings` table, and how to put copies of them at the end of the queue.

use rustc_hash::FxHashMap;

use super::catalogue::Collection;
use super::queue::{RowKind, hash, json, seq};
use super::{DrawerId, SeqId, TextHash};
use crate::sqlite::{Database, Error, Mode, Row, Statement, Value, query};

/// The [`bodies`] form of a delete.
pub const DELETE: &str = r#"[3,"",null,"{}"]"#;

/// A queue row without its vector and metadata.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Head {
    pub seq: SeqId,
    pub id: DrawerId,
    /// `None` for a code that Chroma does not write.
    pub row_kind: Option<RowKind>,
    pub text: Option<TextHash>,
    /// The length of its body.
    pub size: usize,
}

/// A drawer's last change and its text, as the database has them.
pub type Entry = (SeqId, Option<TextHash>);

/// What one transaction saw.
pub struct View {
    pub heads: Vec<Head>,
    pub entries: FxHashMap<DrawerId, Entry>,
    /// Chroma has yet to apply the rows from here on.
    pub waiting_from: SeqId,
}

/// The rows from `from` on, and those of `ids` that exist.
pub fn view(db: &mut dyn Database, collection: &Collection, from: SeqId, ids: &[&DrawerId]) -> Result<View, Error> {
    let heads = r#"SELECT id, seq_id,
        text_hash(CASE WHEN json_valid(metadata) THEN json_extract(metadata, '$."chroma:document"') END),
        operation, 2 * coalesce(length(vector), 0) + coalesce(octet_length(metadata), 0)
        FROM embeddings_queue WHERE seq_id >= ? AND substr(topic, -36) = ? ORDER BY seq_id"#;
    let entries = "SELECT e.embedding_id, e.seq_id, text_hash(m.string_value) FROM json_each(?) wanted
        CROSS JOIN embeddings e ON e.segment_id = ? AND e.embedding_id = wanted.value
        LEFT JOIN embedding_metadata m ON m.id = e.id AND m.key = 'chroma:document'";
    let waiting = "SELECT seq_id FROM embeddings_queue WHERE substr(topic, -36) = ?
        AND seq_id > coalesce((SELECT seq_id FROM max_seq_id WHERE segment_id = ?), 0) ORDER BY seq_id LIMIT 1";
    let (topic, segment) = (Value::from(collection.id), Value::from(collection.metadata_segment));
    let heads = Statement::new(heads, [from.into(), topic.clone()]);
    let entries = Statement::new(entries, [json(ids), segment.clone()]);
    let [heads, entries, waiting] = query(db, Mode::Read, [heads, entries, Statement::new(waiting, [topic, segment])])?;
    let entry = |row: &Row| (DrawerId::from(row[0].text().unwrap_or_default()), (seq(&row[1]), hash(&row[2])));
    let head = |row: &Row| {
        let (id, (seq, text)) = entry(row);
        Head { seq, id, row_kind: RowKind::decode(&row[3]), text, size: row[4].integer().unwrap_or(0) as usize }
    };
    Ok(View {
        heads: heads.iter().map(head).collect(),
        entries: entries.iter().map(entry).collect(),
        waiting_from: waiting.first().map_or(SeqId(u64::MAX), |row| seq(&row[0])),
    })
}

/// All that [`resend`] needs of these rows, as one JSON text each.
pub fn bodies(db: &mut dyn Database, seqs: &[SeqId]) -> Result<Vec<(SeqId, String)>, Error> {
    let sql = "SELECT seq_id, json_array(operation, hex(vector), encoding, metadata) FROM embeddings_queue
        WHERE seq_id IN (SELECT value FROM json_each(?))";
    let rows = db.select(Mode::Read, sql, &[json(seqs)])?;
    Ok(rows.iter().filter_map(|row| Some((seq(&row[0]), row[1].text()?.to_owned()))).collect())
}

/// Appends rows for a drawer, provided that `last` is still in the queue and the drawer has no row after it. The
/// statement returns a row for each that it appended.
pub fn resend(id: &str, bodies: &[&str], last: &Head) -> Statement {
    let sql = "INSERT INTO embeddings_queue (topic, id, operation, vector, encoding, metadata)
        SELECT last.topic, ?1, value ->> 0, unhex(nullif(value ->> 1, '')), value ->> 2, value ->> 3
        FROM json_each(?2) body, embeddings_queue last WHERE last.seq_id = ?3 AND last.id = ?4 AND NOT EXISTS
        (SELECT 1 FROM embeddings_queue q WHERE q.seq_id > ?3 AND q.topic = last.topic AND q.id = ?1)
        ORDER BY body.key RETURNING seq_id";
    let bodies = Value::Text(format!("[{}]", bodies.join(",")));
    Statement::new(sql, [id.into(), bodies, last.seq.into(), Value::from(&*last.id)])
}
