//! Whole drawers in Chroma's tables: reading them, and writing them as Chroma would.

use rusqlite::{Connection, OptionalExtension, params};
use rustc_hash::FxHashMap;

use super::catalogue::Collection;
use super::fields::{Cell, Fields, TEXT};
use super::queue::{RowKind, json};
use super::vector::to_bytes;
use super::watermark::decode_seq;
use super::{Dialect, DrawerId, SegmentId, SeqId};
use crate::sqlite::{Database, Error, Mode, Statement, Value};

/// Those of these drawers that exist, each with the number of its last change.
pub fn read(
    db: &mut dyn Database,
    mode: Mode,
    collection: &Collection,
    ids: &[&DrawerId],
) -> Result<FxHashMap<DrawerId, (SeqId, Fields)>, Error> {
    let scalars = "SELECT e.embedding_id, e.seq_id, m.key, m.string_value, m.int_value, m.float_value, m.bool_value
        FROM json_each(?) wanted CROSS JOIN embeddings e ON e.segment_id = ? AND e.embedding_id = wanted.value
        LEFT JOIN embedding_metadata m ON m.id = e.id";
    let lists = "SELECT e.embedding_id, e.seq_id, m.key, m.string_value, m.int_value, m.float_value, m.bool_value
        FROM json_each(?) wanted CROSS JOIN embeddings e ON e.segment_id = ? AND e.embedding_id = wanted.value
        CROSS JOIN embedding_metadata_array m ON m.id = e.id ORDER BY m.rowid";
    let select = |sql| Statement::new(sql, [json(ids), collection.metadata_segment.into()]);
    let batch: Vec<_> =
        [Some(scalars), collection.has_lists.then_some(lists)].into_iter().flatten().map(select).collect();
    let mut drawers = FxHashMap::<DrawerId, (SeqId, Fields)>::default();
    for (in_list, rows) in [false, true].into_iter().zip(db.run(mode, &batch)?) {
        for row in rows {
            let (seq, fields) = drawers.entry(row[0].text().unwrap_or_default().into()).or_default();
            *seq = decode_seq(&row[1]).unwrap_or_default();
            row[2].text().inspect(|key| fields.add(key, in_list, &row[3..]));
        }
    }
    Ok(drawers)
}

/// A drawer, and the number of its last change.
pub type Listed = (DrawerId, SeqId);

/// Up to `limit` of a collection's drawers after a row number, each with its own.
pub fn page(
    db: &mut dyn Database,
    collection: &Collection,
    after: i64,
    limit: i64,
) -> Result<Vec<(i64, Listed)>, Error> {
    let sql = "SELECT id, embedding_id, seq_id FROM embeddings NOT INDEXED WHERE id > ? AND segment_id = ? ORDER BY id LIMIT ?";
    let rows = db.select(Mode::Inspect, sql, &[after.into(), collection.metadata_segment.into(), limit.into()])?;
    let listed = |row: &Vec<Value>| Some((row[0].integer()?, (row[1].text()?.into(), decode_seq(&row[2])?)));
    rows.iter().map(listed).collect::<Option<_>>().ok_or_else(|| Error::Corrupt("a drawer's row is garbled".into()))
}

/// Writes to one collection, inside a transaction of the caller's.
pub struct Writer<'a> {
    pub db: &'a Connection,
    pub collection: &'a Collection,
}

impl Writer<'_> {
    fn number(&self, seq: SeqId) -> Value {
        match self.collection.dialect {
            Dialect::Python => Value::Blob(seq.0.to_be_bytes().to_vec()),
            Dialect::Rust => seq.into(),
        }
    }

    fn select_seq(&self, sql: &str, values: impl rusqlite::Params) -> rusqlite::Result<Option<SeqId>> {
        let found = self.db.prepare_cached(sql)?.query_row(values, |row| row.get_ref(0).map(Value::from));
        Ok(found.optional()?.as_ref().and_then(decode_seq))
    }

    pub fn watermark(&self, segment: SegmentId) -> rusqlite::Result<SeqId> {
        let sql = "SELECT seq_id FROM max_seq_id WHERE segment_id = ?";
        Ok(self.select_seq(sql, [Value::from(segment)])?.unwrap_or_default())
    }

    pub fn set_watermark(&self, segment: SegmentId, seq: SeqId) -> rusqlite::Result<()> {
        let sql = "REPLACE INTO max_seq_id (segment_id, seq_id) VALUES (?, ?)";
        self.db.execute(sql, [segment.into(), self.number(seq)]).map(drop)
    }

    /// The number of a drawer's last change in the tables, if they have it.
    pub fn last_change(&self, id: &str) -> rusqlite::Result<Option<SeqId>> {
        let sql = "SELECT seq_id FROM embeddings WHERE segment_id = ? AND embedding_id = ?";
        self.select_seq(sql, [self.collection.metadata_segment.into(), Value::from(id)])
    }

    /// The number of each drawer's last row in the queue.
    pub fn last_rows(&self) -> rusqlite::Result<FxHashMap<String, SeqId>> {
        let sql = "SELECT id, seq_id FROM embeddings_queue WHERE substr(topic, -36) = ? ORDER BY seq_id";
        let row = |row: &rusqlite::Row<'_>| Ok((row.get(0)?, SeqId(row.get::<_, i64>(1)?.cast_unsigned())));
        self.db.prepare(sql)?.query_map([Value::from(self.collection.id)], row)?.collect()
    }

    /// A number above every row's and above the collection's watermarks.
    pub fn next_number(&self) -> rusqlite::Result<SeqId> {
        let top = self.select_seq("SELECT max(seq_id) FROM embeddings_queue", [])?.unwrap_or_default();
        let claimed = self.watermark(self.collection.metadata_segment)?.max(self.watermark(self.collection.segment)?);
        Ok(SeqId(top.max(claimed).0 + 1))
    }

    pub fn enqueue(
        &self,
        seq: SeqId,
        kind: RowKind,
        id: &str,
        vector: Option<&[f32]>,
        metadata: &str,
    ) -> rusqlite::Result<()> {
        let sql = "INSERT INTO embeddings_queue (seq_id, operation, topic, id, vector, encoding, metadata)
            VALUES (?, ?, 'persistent://default/default/' || ?, ?, ?, ?, ?)";
        let (seq, topic, encoding) = (Value::from(seq), Value::from(self.collection.id), vector.map(|_| "FLOAT32"));
        let row = params![seq, kind as u8, topic, id, vector.map(to_bytes), encoding, metadata];
        self.db.prepare_cached(sql)?.execute(row).map(drop)
    }

    /// Adds a drawer that the tables lack, and leaves the full-text table to the caller. Returns its row.
    pub fn insert(&self, id: &str, seq: SeqId, fields: &Fields) -> rusqlite::Result<i64> {
        let sql = "INSERT INTO embeddings (segment_id, embedding_id, seq_id) VALUES (?, ?, ?)";
        let values = [self.collection.metadata_segment.into(), id.into(), self.number(seq)];
        let row = self.db.prepare_cached(sql)?.insert(values)?;
        self.insert_fields(row, fields).map(|()| row)
    }

    fn insert_fields(&self, row: i64, fields: &Fields) -> rusqlite::Result<()> {
        let scalar = "INSERT INTO embedding_metadata (id, key, string_value, int_value, float_value, bool_value)
            VALUES (?, ?, ?, ?, ?, ?)";
        let item = "INSERT INTO embedding_metadata_array (id, key, string_value, int_value, float_value, bool_value)
            VALUES (?, ?, ?, ?, ?, ?)";
        for Cell { key, in_list, columns: [text, integer, real, truth] } in fields.cells() {
            let values = params![row, key, text, integer, real, truth];
            self.db.prepare_cached(if in_list { item } else { scalar })?.execute(values)?;
        }
        Ok(())
    }

    /// Gives a drawer exactly these fields, whether or not it exists.
    pub fn replace(&self, id: &str, seq: SeqId, fields: &Fields) -> rusqlite::Result<()> {
        let sql = "UPDATE embeddings SET seq_id = ? WHERE segment_id = ? AND embedding_id = ? RETURNING id";
        let values = [self.number(seq), self.collection.metadata_segment.into(), id.into()];
        let row = match self.db.prepare_cached(sql)?.query_row(values, |row| row.get(0)).optional()? {
            Some(row) => row,
            None => self.insert(id, seq, &Fields::default())?,
        };
        let removals = [
            Some("DELETE FROM embedding_metadata WHERE id = ?"),
            Some("DELETE FROM embedding_fulltext_search WHERE rowid = ?"),
            self.collection.has_lists.then_some("DELETE FROM embedding_metadata_array WHERE id = ?"),
        ];
        for sql in removals.into_iter().flatten() {
            self.db.prepare_cached(sql)?.execute([row])?;
        }
        if let Some(text) = fields.string(TEXT) {
            let sql = "INSERT INTO embedding_fulltext_search (rowid, string_value) VALUES (?, ?)";
            self.db.prepare_cached(sql)?.execute(params![row, text])?;
        }
        self.insert_fields(row, fields)
    }
}
