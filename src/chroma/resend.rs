//! Statements that give a drawer a state which it has lost, unless someone else has changed it meanwhile.

use super::SeqId;
use super::catalogue::Collection;
use super::fields::{Cell, Fields, TEXT};
use super::queue::RowKind;
use super::vector::to_bytes;
use crate::sqlite::{Statement, Value};

/// Puts rows for one drawer at the end of the queue, provided that the row `seen` is still there and the drawer has none
/// after it. `state` is `None` for a deletion. `present` is what the tables have; a drawer that they lack is put there at
/// once, so that a deletion by filter finds it. The first statement returns a row if it is done.
pub fn resend(
    collection: &Collection,
    id: &str,
    seen: SeqId,
    state: Option<(&Fields, &[f32])>,
    present: Option<&Fields>,
) -> Vec<Statement> {
    let choose = "INSERT INTO temp.resent SELECT topic FROM embeddings_queue last WHERE seq_id = ?1 AND substr(topic, -36) = ?2
        AND NOT EXISTS (SELECT 1 FROM embeddings_queue q WHERE q.seq_id > ?1 AND q.topic = last.topic AND q.id = ?3) RETURNING 1";
    let enqueue = |kind: RowKind, vector: Option<&[f32]>, metadata: String| {
        let sql = "INSERT INTO embeddings_queue (topic, id, operation, vector, encoding, metadata)
            SELECT topic, ?1, ?2, ?3, CASE WHEN ?3 IS NOT NULL THEN 'FLOAT32' END, ?4 FROM temp.resent";
        let vector = vector.map_or(Value::Null, |vector| Value::Blob(to_bytes(vector)));
        Statement::new(sql, [id.into(), Value::Integer(kind as i64), vector, metadata.into()])
    };
    let mut batch = vec![Statement::new(choose, [seen.into(), collection.id.into(), id.into()])];
    // No row removes a text alone.
    if state.is_none_or(|(fields, _)| {
        fields.string(TEXT).is_none() && present.is_some_and(|now| now.string(TEXT).is_some())
    }) {
        batch.push(enqueue(RowKind::Delete, None, "{}".into()));
    }
    if let Some((fields, vector)) = state {
        batch.push(enqueue(RowKind::Upsert, Some(vector), fields.as_change_of(present.unwrap_or(fields))));
        batch.extend(present.is_none().then(|| insert(collection, id, fields)).into_iter().flatten());
    }
    batch.push(Statement::new("DELETE FROM temp.resent", []));
    batch
}

/// Comes before the first [`resend`] in a batch.
pub fn begin() -> Statement {
    Statement::new("CREATE TEMP TABLE resent (topic)", [])
}

fn insert(collection: &Collection, id: &str, fields: &Fields) -> Vec<Statement> {
    let own = || vec![Value::from(collection.metadata_segment), id.into()];
    let is_back =
        "DELETE FROM temp.resent WHERE EXISTS (SELECT 1 FROM embeddings WHERE segment_id = ? AND embedding_id = ?)";
    let drawer = "INSERT INTO embeddings (segment_id, embedding_id, seq_id)
        SELECT ?, ?, (SELECT max(seq_id) FROM embeddings_queue) FROM temp.resent";
    let scalar = "INSERT INTO embedding_metadata (id, key, string_value, int_value, float_value, bool_value)
        SELECT id, ?3, ?4, ?5, ?6, ?7 FROM temp.resent, embeddings WHERE segment_id = ?1 AND embedding_id = ?2";
    let item = "INSERT INTO embedding_metadata_array (id, key, string_value, int_value, float_value, bool_value)
        SELECT id, ?3, ?4, ?5, ?6, ?7 FROM temp.resent, embeddings WHERE segment_id = ?1 AND embedding_id = ?2";
    let full_text = "INSERT INTO embedding_fulltext_search (rowid, string_value)
        SELECT id, ?3 FROM temp.resent, embeddings WHERE segment_id = ?1 AND embedding_id = ?2";
    let cell = |Cell { key, in_list, columns }| {
        Statement::new(if in_list { item } else { scalar }, [own(), vec![key.into()], columns.into()].concat())
    };
    let text = fields.string(TEXT).map(|text| Statement::new(full_text, [own(), vec![text.into()]].concat()));
    [Statement::new(is_back, own()), Statement::new(drawer, own())]
        .into_iter()
        .chain(fields.cells().map(cell))
        .chain(text)
        .collect()
}
