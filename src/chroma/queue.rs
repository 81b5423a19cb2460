//! What SQLite knows of a collection: its drawers, its queue rows and its watermarks, each read in one transaction.

use std::sync::Arc;

use rustc_hash::FxHashMap;
use xxhash_rust::xxh3::{Xxh3, xxh3_64};

use super::Dialect;
use super::catalogue::Collection;
use super::index::Index;
use super::vector::{Vector, floats};
use super::watermark::{Watermark, decode_seq};
use super::{CollectionId, DrawerId, SeqId, TextHash};
use crate::sqlite::{Database, Error, Mode, Row, Statement, Value, query};

/// Selects the rows that meet a condition, as [`decode_change`] needs them.
macro_rules! changes {
    ($condition:literal) => {
        concat!(
            r#"SELECT seq_id, id, operation, vector, encoding, created_at,
            text_hash(CASE WHEN json_valid(metadata) THEN json_extract(metadata, '$."chroma:document"') END), is_torn(metadata),
            metadata, unixepoch(created_at), substr(topic, -36) FROM embeddings_queue WHERE "#,
            $condition,
            " ORDER BY seq_id"
        )
    };
}

/// In the order of Chroma's codes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RowKind {
    Add,
    Update,
    Upsert,
    Delete,
}

impl RowKind {
    /// `None` for a code that Chroma does not write.
    pub fn decode(code: &Value) -> Option<Self> {
        [Self::Add, Self::Update, Self::Upsert, Self::Delete].get(usize::try_from(code.integer()?).ok()?).copied()
    }

    /// Whether Chroma acts on such a row, given whether its drawer exists. It ignores the row otherwise. The tables and
    /// the index each go by their own drawers.
    pub fn applies(self, exists: bool) -> bool {
        match self {
            Self::Add => !exists,
            Self::Update | Self::Delete => exists,
            Self::Upsert => true,
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Operation {
    Add(Vector),
    Update(Vector),
    Upsert(Vector),
    /// An update of text or metadata alone.
    Touch,
    Delete,
    /// A row that Chroma's index would choke on.
    Unreadable,
}

impl Operation {
    pub fn kind(&self) -> RowKind {
        match self {
            Self::Add(_) => RowKind::Add,
            Self::Update(_) | Self::Touch | Self::Unreadable => RowKind::Update,
            Self::Upsert(_) => RowKind::Upsert,
            Self::Delete => RowKind::Delete,
        }
    }

    pub fn vector(&self) -> Option<&Vector> {
        if let Self::Add(vector) | Self::Update(vector) | Self::Upsert(vector) = self { Some(vector) } else { None }
    }
}

#[derive(Clone, Debug)]
pub struct Change {
    pub seq: SeqId,
    pub id: DrawerId,
    pub operation: Operation,
    pub text: Option<TextHash>,
    /// A JSON object: what it changes in the drawer's text, URI and metadata.
    pub metadata: Arc<[u8]>,
    /// When it was written, in seconds since 1970.
    pub time: Option<u64>,
    /// Its metadata is no JSON object, so Chroma fails whenever it reads the row.
    pub torn: bool,
    /// The length of its vector, whether or not that is the collection's.
    pub dimension: Option<usize>,
    /// Tells this row from another that got the same number after a restore.
    pub digest: u64,
}

impl Change {
    /// Whether Chroma can read it.
    pub fn is_whole(&self) -> bool {
        !self.torn && self.operation != Operation::Unreadable
    }
}

#[derive(Clone, Debug)]
pub struct Drawer {
    pub id: DrawerId,
    /// Its last change, of any kind.
    pub seq: Option<SeqId>,
    pub text: Option<TextHash>,
    /// [`super::fields::Fields::digest`], if it was asked for.
    pub fields: Option<i64>,
}

#[derive(Clone, Copy, Debug)]
pub struct Marks {
    pub metadata: Watermark,
    pub vector: Watermark,
    /// The lowest and highest number in the queue, of any collection; 0 if it is empty.
    pub bottom: SeqId,
    pub top: SeqId,
}

pub struct Contents {
    pub marks: Marks,
    pub drawers: Vec<Drawer>,
    pub changes: Vec<Change>,
}

#[tracing::instrument(level = "debug", skip_all)]
pub fn contents(
    db: &mut dyn Database,
    mode: Mode,
    collection: &Collection,
    with_fields: bool,
) -> Result<Contents, Error> {
    macro_rules! digest {
        ($table:literal, $in_list:literal) => {
            concat!(
                "(SELECT coalesce(sum(field_hash(key, ",
                $in_list,
                ", string_value, int_value, float_value, bool_value)), 0) FROM ",
                $table,
                " WHERE id = e.id)"
            )
        };
    }
    macro_rules! drawers {
        ($($digest:expr),+) => {
            concat!("SELECT e.embedding_id, e.seq_id, text_hash(m.string_value), ", $($digest),+, " FROM embeddings e NOT INDEXED
                LEFT JOIN embedding_metadata m ON m.id = e.id AND m.key = 'chroma:document' WHERE e.segment_id = ?")
        };
    }
    let drawers = match (with_fields, collection.has_lists) {
        (false, _) => drawers!("NULL"),
        (true, false) => drawers!(digest!("embedding_metadata", 0)),
        (true, true) => drawers!(digest!("embedding_metadata", 0), " + ", digest!("embedding_metadata_array", 1)),
    };
    let drawers = Statement::new(drawers, [collection.metadata_segment.into()]);
    let [marks, changes, drawers] =
        query(db, mode, [select_marks(collection), select_changes(collection, SeqId(0)), drawers])?;
    let drawer = |row: Row| Drawer {
        id: row[0].text().unwrap_or_default().into(),
        seq: decode_seq(&row[1]),
        text: hash(&row[2]),
        fields: row[3].integer(),
    };
    Ok(Contents {
        marks: decode_marks(&marks),
        drawers: drawers.into_iter().map(drawer).collect(),
        changes: changes.into_iter().map(|row| decode_change(&row, collection)).collect(),
    })
}

/// The recent end of a collection's queue.
pub struct Tail {
    pub marks: Marks,
    pub changes: Vec<Change>,
    /// The rows in the range that was asked to be counted, but for the torn ones.
    pub counted: u64,
}

/// The rows from `from` on, and the number of those above `count.0` and up to `count.1`.
pub fn tail(db: &mut dyn Database, collection: &Collection, from: SeqId, count: (SeqId, SeqId)) -> Result<Tail, Error> {
    let counted = "SELECT count(*) FROM embeddings_queue WHERE seq_id > ? AND seq_id <= ? AND substr(topic, -36) = ?
        AND NOT is_torn(metadata)";
    let counted = Statement::new(counted, [count.0.into(), count.1.into(), collection.id.into()]);
    let [marks, changes, counted] =
        query(db, Mode::Read, [select_marks(collection), select_changes(collection, from), counted])?;
    Ok(Tail {
        marks: decode_marks(&marks),
        changes: changes.into_iter().map(|row| decode_change(&row, collection)).collect(),
        counted: number(&counted),
    })
}

/// What one look at the end of the whole queue saw.
pub struct Latest {
    rows: Vec<Row>,
    pub top: SeqId,
    watermarks: Vec<Row>,
    /// The `collections` table, by which to tell that it has changed.
    pub collections: Vec<Row>,
}

impl Latest {
    pub fn changes(&self, collection: &Collection) -> impl Iterator<Item = Change> {
        let topic = Value::from(collection.id);
        self.rows.iter().filter(move |row| row[10] == topic).map(|row| decode_change(row, collection))
    }

    pub fn applied(&self, collection: &Collection) -> Option<SeqId> {
        decode_seq(&self.watermarks.iter().find(|row| row[0] == collection.metadata_segment.into())?[1])
    }

    pub fn lists(&self, collection: CollectionId) -> bool {
        self.collections.iter().any(|row| row.contains(&collection.into()))
    }
}

/// Every collection's rows after `after`, and those with the numbers `asked`.
pub fn latest(db: &mut dyn Database, after: SeqId, asked: &[SeqId]) -> Result<Latest, Error> {
    let earlier: Vec<_> = asked.iter().filter(|seq| **seq <= after).collect();
    let batch = [
        Statement::new(changes!("seq_id IN (SELECT value FROM json_each(?))"), [json(&earlier)]),
        Statement::new(changes!("seq_id > ?"), [after.into()]),
        Statement::new("SELECT max(seq_id) FROM embeddings_queue", []),
        Statement::new("SELECT segment_id, seq_id FROM max_seq_id", []),
        Statement::all_of("collections"),
    ];
    let [mut rows, later, top, watermarks, collections] = query(db, Mode::Inspect, batch)?;
    rows.extend(later);
    Ok(Latest { rows, top: SeqId(number(&top)), watermarks, collections })
}

/// Up to `limit` of a collection's rows after a number, each with its own.
pub fn page(
    db: &mut dyn Database,
    collection: &Collection,
    after: i64,
    limit: i64,
) -> Result<Vec<(i64, Change)>, Error> {
    let sql = concat!(changes!("seq_id > ? AND substr(topic, -36) = ?"), " LIMIT ?");
    let rows = db.select(Mode::Inspect, sql, &[after.into(), collection.id.into(), limit.into()])?;
    Ok(rows.iter().map(|row| (row[0].integer().unwrap_or(0), decode_change(row, collection))).collect())
}

/// The number of the collection's first row in the queue, and that of the last which the tables have taken in.
pub fn reach(db: &mut dyn Database, mode: Mode, collection: &Collection) -> Result<(SeqId, SeqId), Error> {
    let first = "SELECT seq_id FROM embeddings_queue WHERE substr(topic, -36) = ? ORDER BY seq_id LIMIT 1";
    let [first, marks] = query(db, mode, [Statement::new(first, [collection.id.into()]), select_marks(collection)])?;
    Ok((SeqId(number(&first)), decode_marks(&marks).metadata.usable().unwrap_or_default()))
}

/// The rows of those drawers that have several among the queue's last 100,000.
pub fn repeated(db: &mut dyn Database, collection: &Collection) -> Result<Vec<Change>, Error> {
    let sql = changes!(
        "seq_id IN (SELECT seq_id FROM (SELECT seq_id, count(*) OVER (PARTITION BY id) AS n FROM embeddings_queue
            WHERE seq_id > (SELECT max(seq_id) FROM embeddings_queue) - 100000 AND substr(topic, -36) = ?) WHERE n > 1)"
    );
    Ok(db.select(Mode::Read, sql, &[collection.id.into()])?.iter().map(|row| decode_change(row, collection)).collect())
}

/// The highest number in the queue, of any collection.
pub fn top(db: &mut dyn Database) -> Result<SeqId, Error> {
    Ok(SeqId(number(&db.select(Mode::Inspect, "SELECT max(seq_id) FROM embeddings_queue", &[])?)))
}

/// The last row that the tables have taken in, by the metadata segment's watermark.
pub fn applied(db: &mut dyn Database, collection: &Collection) -> Result<Option<SeqId>, Error> {
    let rows = db.select(
        Mode::Inspect,
        "SELECT seq_id FROM max_seq_id WHERE segment_id = ?",
        &[collection.metadata_segment.into()],
    )?;
    Ok(rows.first().and_then(|row| decode_seq(&row[0])))
}

/// The texts of these drawers. One with no text is left out.
pub fn texts(
    db: &mut dyn Database,
    collection: &Collection,
    ids: &[DrawerId],
) -> Result<Vec<(DrawerId, String)>, Error> {
    let sql = "SELECT e.embedding_id, m.string_value FROM json_each(?) wanted
        CROSS JOIN embeddings e ON e.segment_id = ? AND e.embedding_id = wanted.value
        JOIN embedding_metadata m ON m.id = e.id AND m.key = 'chroma:document'";
    let rows = db.select(Mode::Inspect, sql, &[json(ids), collection.metadata_segment.into()])?;
    Ok(rows.iter().filter_map(|row| Some((row[0].text()?.into(), row[1].text()?.to_owned()))).collect())
}

/// The number of the last change of each of these drawers that exists.
pub fn last_changes(
    db: &mut dyn Database,
    collection: &Collection,
    ids: &[&DrawerId],
) -> Result<Vec<(DrawerId, SeqId)>, Error> {
    let sql = "SELECT e.embedding_id, e.seq_id FROM json_each(?) wanted
        CROSS JOIN embeddings e ON e.segment_id = ? AND e.embedding_id = wanted.value";
    let rows = db.select(Mode::Inspect, sql, &[json(ids), collection.metadata_segment.into()])?;
    Ok(rows.iter().filter_map(|row| Some((row[0].text()?.into(), decode_seq(&row[1])?))).collect())
}

pub fn count(db: &mut dyn Database, mode: Mode, collection: &Collection) -> Result<u64, Error> {
    let sql = "SELECT count(*) FROM embeddings WHERE segment_id = ?";
    Ok(number(&db.select(mode, sql, &[collection.metadata_segment.into()])?))
}

/// How many of these drawers exist.
pub fn count_among(db: &mut dyn Database, collection: &Collection, ids: &[DrawerId]) -> Result<u64, Error> {
    let sql =
        "SELECT count(*) FROM embeddings WHERE segment_id = ? AND embedding_id IN (SELECT value FROM json_each(?))";
    Ok(number(&db.select(Mode::Inspect, sql, &[collection.metadata_segment.into(), json(ids)])?))
}

pub fn every_nth(db: &mut dyn Database, mode: Mode, collection: &Collection, n: u64) -> Result<Vec<DrawerId>, Error> {
    let sql = "SELECT id FROM (SELECT embedding_id AS id, row_number() OVER () AS n FROM embeddings WHERE segment_id = ?) WHERE n % ? = 0";
    let rows = db.select(mode, sql, &[collection.metadata_segment.into(), n.cast_signed().into()])?;
    Ok(rows.iter().filter_map(|row| Some(row[0].text()?.into())).collect())
}

/// Empties the metadata of the torn rows up to `applied`. The tables have what those said, and the index needs none of it.
pub fn mend_torn(collection: &Collection, applied: SeqId) -> Statement {
    let sql = "UPDATE embeddings_queue SET metadata = NULL WHERE seq_id <= ? AND substr(topic, -36) = ? AND is_torn(metadata)";
    Statement::new(sql, [applied.into(), collection.id.into()])
}

/// A list, for `json_each`.
pub(super) fn json(values: &[impl serde::Serialize]) -> Value {
    serde_json::json!(values).to_string().into()
}

pub(super) fn seq(value: &Value) -> SeqId {
    SeqId(value.integer().unwrap_or(0).cast_unsigned())
}

pub(super) fn hash(value: &Value) -> Option<TextHash> {
    value.integer().map(|hash| TextHash(hash.cast_unsigned()))
}

fn number(rows: &[Row]) -> u64 {
    rows.first().and_then(|row| row[0].integer()).unwrap_or(0).cast_unsigned()
}

pub fn text_hash(text: &str) -> TextHash {
    TextHash(xxh3_64(text.as_bytes()))
}

fn select_marks(collection: &Collection) -> Statement {
    let sql = "SELECT 'metadata', seq_id FROM max_seq_id WHERE segment_id = ?
        UNION ALL SELECT 'vector', seq_id FROM max_seq_id WHERE segment_id = ?
        UNION ALL SELECT 'migration', max(version) FROM migrations WHERE dir = 'metadb'
        UNION ALL SELECT 'bottom', (SELECT min(seq_id) FROM embeddings_queue)
        UNION ALL SELECT 'top', (SELECT max(seq_id) FROM embeddings_queue)";
    Statement::new(sql, [collection.metadata_segment.into(), collection.segment.into()])
}

fn decode_marks(rows: &[Row]) -> Marks {
    let value = |name| rows.iter().find(|row| row[0].text() == Some(name)).map(|row| &row[1]);
    let seq = |name| SeqId(value(name).and_then(Value::integer).unwrap_or(0).max(0).cast_unsigned());
    let dialect = Dialect::at(value("migration").and_then(Value::integer).unwrap_or(0));
    let watermark = |name| Watermark::decode(value(name), dialect);
    Marks { metadata: watermark("metadata"), vector: watermark("vector"), bottom: seq("bottom"), top: seq("top") }
}

fn select_changes(collection: &Collection, from: SeqId) -> Statement {
    Statement::new(changes!("seq_id >= ? AND substr(topic, -36) = ?"), [from.into(), collection.id.into()])
}

fn decode_change(row: &Row, collection: &Collection) -> Change {
    let (id, code) = (row[1].text().unwrap_or_default(), row[2].integer());
    let bytes = if let Value::Blob(bytes) = &row[3] { bytes.as_slice() } else { &[] };
    let readable = Some(bytes.len()) == collection.dimension.map(|d| d * 4) && row[4].text() == Some("FLOAT32");
    let operation = match (RowKind::decode(&row[2]), readable.then(|| floats(bytes).collect())) {
        (Some(RowKind::Add), Some(vector)) => Operation::Add(vector),
        (Some(RowKind::Update), Some(vector)) => Operation::Update(vector),
        (Some(RowKind::Upsert), Some(vector)) => Operation::Upsert(vector),
        (Some(RowKind::Update), None) if row[3] == Value::Null => Operation::Touch,
        (Some(RowKind::Delete), _) => Operation::Delete,
        _ => Operation::Unreadable,
    };
    let mut digest = Xxh3::new();
    for field in [id.as_bytes(), &code.unwrap_or(-1).to_le_bytes(), row[5].text().unwrap_or_default().as_bytes(), bytes]
    {
        digest.update(field);
    }
    Change {
        seq: seq(&row[0]),
        id: id.into(),
        operation,
        text: hash(&row[6]),
        metadata: row[8].text().unwrap_or("{}").as_bytes().into(),
        time: row[9].integer().and_then(|time| time.try_into().ok()),
        torn: row[7].integer() == Some(1),
        dimension: (!bytes.is_empty()).then_some(bytes.len() / 4),
        digest: digest.digest(),
    }
}

/// Drawers with the new vector that they end with, or `None` if they end deleted.
pub type Replayed = FxHashMap<DrawerId, Option<Vector>>;

/// What Chroma makes of the rows above `watermark`, starting from `index`.
pub fn replay(changes: &[Change], watermark: SeqId, index: Option<&Index>) -> Replayed {
    replay_onto(changes, watermark, &|id| index.is_some_and(|index| index.has(id)))
}

/// The same, given which drawers the index `has`.
pub fn replay_onto(changes: &[Change], watermark: SeqId, has: &dyn Fn(&str) -> bool) -> Replayed {
    let mut outcome = Replayed::default();
    for Change { id, operation, .. } in changes.iter().filter(|change| change.seq > watermark) {
        let exists = outcome.get(id).map_or_else(|| has(id), Option::is_some);
        if operation.kind().applies(exists) && !matches!(operation, Operation::Touch | Operation::Unreadable) {
            outcome.insert(id.clone(), operation.vector().cloned());
        }
    }
    outcome
}
