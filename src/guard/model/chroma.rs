//! What Chroma 1.x does to a palace's files, as far as vectors go.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use rusqlite::{Connection, params};
use tempfile::TempDir;

use crate::chroma::header::{Geometry, Header};
use crate::chroma::index::{Files, Health, Index};
use crate::chroma::names::{DATABASE, Part};
use crate::chroma::pickle::Form;
use crate::chroma::vector::{Space, Stored, floats, to_bytes};
use crate::chroma::{DrawerId, SegmentId};
use crate::index::build;
use crate::ledger::{Home, Location};

pub const GEOMETRY: Geometry = Geometry { dimension: 24, m: 16 };
pub const SEGMENT: &str = "00000000-0000-4000-8000-000000000002";
pub const METADATA: &str = "00000000-0000-4000-8000-000000000003";
const COLLECTION: &str = "00000000-0000-4000-8000-000000000001";

const TABLES: &str = "PRAGMA synchronous = OFF;
    CREATE TABLE migrations (dir, version);
    CREATE TABLE collections (id, name, dimension, database_id, config_json_str, schema_str);
    CREATE TABLE segments (id, type, scope, collection);
    CREATE TABLE segment_metadata (segment_id, key, str_value, int_value);
    CREATE TABLE max_seq_id (segment_id PRIMARY KEY, seq_id);
    CREATE TABLE embeddings (id INTEGER PRIMARY KEY, segment_id, embedding_id UNIQUE, seq_id);
    CREATE TABLE embedding_metadata (id, key, string_value, int_value, float_value, bool_value, PRIMARY KEY (id, key));
    CREATE TABLE embedding_metadata_array (id, key, string_value, int_value, float_value, bool_value);
    CREATE TABLE embeddings_queue (seq_id INTEGER PRIMARY KEY, created_at DEFAULT '', operation, topic, id, vector,
        encoding, metadata);
    INSERT INTO migrations VALUES ('sysdb', 10), ('metadb', 6), ('embeddings_queue', 2);";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Write {
    Add,
    Update,
    Upsert,
    /// An update of the metadata alone.
    Retag,
    Delete,
}

/// How far a persist gets before its process is killed.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd)]
pub enum Stage {
    Files,
    Watermark,
    Purge,
}

pub type Vectors = BTreeMap<DrawerId, Vec<f32>>;
pub type IndexFiles = [Option<Vec<u8>>; 5];

pub fn segment_id() -> SegmentId {
    SegmentId::parse(SEGMENT).unwrap()
}

pub fn id(drawer: u64) -> DrawerId {
    format!("drawer_{drawer}").into()
}

pub fn vector(seed: u64) -> Vec<f32> {
    let mut random = fastrand::Rng::with_seed(seed);
    (0..GEOMETRY.dimension).map(|_| random.f32() - 0.5).collect()
}

pub struct Chroma {
    pub db: Connection,
    pub space: Space,
    dir: PathBuf,
    pub root: TempDir,
}

impl Chroma {
    pub fn create(space: Space) -> Self {
        // In memory if possible, since each heal syncs its files.
        let root = tempfile::tempdir_in("/dev/shm").or_else(|_| tempfile::tempdir()).unwrap();
        let dir = root.path().join("palace");
        fs::create_dir(&dir).unwrap();
        let db = Connection::open(dir.join(DATABASE)).unwrap();
        db.execute_batch(&format!(
            "{TABLES} INSERT INTO collections (id, name, dimension) VALUES ('{COLLECTION}', 'drawers', {});
            INSERT INTO segments VALUES ('{METADATA}', '', 'METADATA', '{COLLECTION}'),
                ('{SEGMENT}', 'urn:chroma:segment/vector/hnsw-local-persisted', 'VECTOR', '{COLLECTION}');
            INSERT INTO segment_metadata VALUES ('{SEGMENT}', 'hnsw:space', {}, NULL),
                ('{SEGMENT}', 'hnsw:construction_ef', NULL, 20)",
            GEOMETRY.dimension,
            serde_json::json!(space).to_string().replace('"', "'"),
        ))
        .unwrap();
        Self { db, space, dir, root }
    }

    pub fn dir(&self) -> &Path {
        &self.dir
    }

    pub fn location(&self) -> Location {
        Location { chosen: Some(self.root.path().join(".ledgers")), ..Location::default() }
    }

    pub fn home(&self) -> Home {
        Home::find(self.dir(), &self.location()).unwrap()
    }

    pub fn ledger(&self) -> PathBuf {
        self.home().dir().join(format!("{COLLECTION}.log"))
    }

    pub fn segment(&self) -> PathBuf {
        self.dir().join(SEGMENT)
    }

    pub fn index_files(&self) -> IndexFiles {
        Part::ALL.map(|part| fs::read(self.segment().join(part.name())).ok())
    }

    pub fn set_watermark(&self, segment: &str, value: impl rusqlite::ToSql) {
        self.db.execute("REPLACE INTO max_seq_id VALUES (?, ?)", params![segment, value]).unwrap();
    }

    /// `None` if it is no integer.
    pub fn watermark(&self, segment: &str) -> Option<i64> {
        let sql = "SELECT coalesce((SELECT seq_id FROM max_seq_id WHERE segment_id = ?), 0)";
        self.db.query_row(sql, [segment], |row| row.get(0)).ok()
    }

    pub fn write(&self, write: Write, drawer: u64, seed: u64) {
        let (id, text) = (id(drawer).to_string(), format!("text {seed}"));
        let has_vector = !matches!(write, Write::Retag | Write::Delete);
        let code = match write {
            Write::Add => 0,
            Write::Update | Write::Retag => 1,
            Write::Upsert => 2,
            Write::Delete => 3,
        };
        let row = params![
            code,
            format!("persistent://default/default/{COLLECTION}"),
            id,
            has_vector.then(|| to_bytes(&vector(seed))),
            has_vector.then(|| serde_json::json!({ "chroma:document": text }).to_string()),
        ];
        let transaction = self.db.unchecked_transaction().unwrap();
        let run = |sql, values: &[&dyn rusqlite::ToSql]| self.db.execute(sql, values).unwrap();
        run(
            "INSERT INTO embeddings_queue (operation, topic, id, vector, encoding, metadata) VALUES (?, ?, ?, ?, 'FLOAT32', ?)",
            row,
        );
        let seq = self.db.last_insert_rowid();
        assert!(Some(seq) > self.watermark(METADATA), "Chroma would ignore row {seq}");
        let exists = self.db.prepare("SELECT 1 FROM embeddings WHERE embedding_id = ?").unwrap().exists([&id]).unwrap();
        match (write, exists) {
            (Write::Delete, _) => drop(run("DELETE FROM embeddings WHERE embedding_id = ?", params![id])),
            (Write::Add, true) | (Write::Update | Write::Retag, false) => {}
            _ => {
                let upsert =
                    "INSERT INTO embeddings VALUES (NULL, ?, ?, ?) ON CONFLICT DO UPDATE SET seq_id = excluded.seq_id";
                run(upsert, params![METADATA, id, seq]);
                let set_text = "REPLACE INTO embedding_metadata (id, key, string_value) SELECT id, 'chroma:document', ? FROM embeddings
                    WHERE embedding_id = ? AND ?";
                run(set_text, params![text, id, has_vector]);
            }
        }
        self.set_watermark(METADATA, seq);
        transaction.commit().unwrap();
    }

    /// The vectors that a new process would hold: the index, and then the queue above its watermark. `None` if it would fail.
    pub fn load(&self) -> Option<Vectors> {
        let mut held = self.vectors(self.index_at(&self.segment())?.as_ref())?;
        self.replay(&mut held, self.watermark(SEGMENT)?);
        Some(held)
    }

    /// `None` if Chroma would not survive loading it.
    pub fn index_at(&self, dir: &Path) -> Option<Option<Index>> {
        match Files::open(dir).ok()?.validate(Some(GEOMETRY.dimension)).ok()? {
            Health::Sound(index) => Some(Some(*index)),
            Health::Unflushed => Some(None),
            Health::Flawed(_) => None,
        }
    }

    pub fn vectors(&self, index: Option<&Index>) -> Option<Vectors> {
        let Some(index) = index else { return Some(Vectors::new()) };
        let restore = |stored: Stored| self.space.restore(&stored).unwrap_or(stored.values.into());
        let vector = |id: &DrawerId| index.stored(index.metadata.slot(id)?).ok().map(restore);
        index.metadata.ids.labels.keys().map(|id| Some((id.clone(), vector(id)?.to_vec()))).collect()
    }

    /// Applies the rows above `from`.
    pub fn replay(&self, held: &mut Vectors, from: i64) {
        let sql = "SELECT operation, id, vector FROM embeddings_queue WHERE seq_id > ? ORDER BY seq_id";
        let mut select = self.db.prepare(sql).unwrap();
        let rows = select.query_map([from], |row| <(u8, String, Option<Vec<u8>>)>::try_from(row));
        for (code, id, bytes) in rows.unwrap().map(Result::unwrap) {
            match (code, held.contains_key(&*id), bytes) {
                (0, false, Some(bytes)) | (1, true, Some(bytes)) | (2, _, Some(bytes)) => {
                    held.insert(id.into(), floats(&bytes).collect())
                }
                (3, ..) => held.remove(&*id),
                _ => None,
            };
        }
    }

    /// A persist on bare disk.
    pub fn persist(&self, stage: Stage) {
        let held = self.load().unwrap();
        if !held.is_empty() {
            self.write_index(&self.segment(), &held);
            self.finish_persist(stage);
        }
    }

    pub fn write_index(&self, dir: &Path, held: &Vectors) {
        let (ids, vectors): (Vec<_>, Vec<_>) = held.clone().into_iter().unzip();
        fs::create_dir_all(dir).unwrap();
        let path = |part: Part| dir.join(part.name());
        let data = fs::File::options().read(true).write(true).create(true).truncate(true).open(path(Part::Data));
        let space = self.space;
        let fetch = |n: usize| Ok(space.store(&vectors[n]));
        let mut index =
            build(Header::empty(GEOMETRY, 20), self.space, &ids, &fetch, data.unwrap(), &|_, _| {}).unwrap();
        index.ids.dimensionality = None;
        for (part, bytes) in [
            (Part::Header, index.header.encode()),
            (Part::Length, to_bytes(&index.norms)),
            (Part::Links, index.links.encode(&index.header)),
            (Part::Pickle, index.ids.encode(Form::Dict)),
        ] {
            fs::write(path(part), bytes).unwrap();
        }
    }

    pub fn finish_persist(&self, stage: Stage) {
        let top = self.watermark(METADATA).unwrap();
        if stage >= Stage::Watermark {
            self.set_watermark(SEGMENT, top);
        }
        if stage >= Stage::Purge {
            self.db.execute("DELETE FROM embeddings_queue WHERE seq_id < ?", [top]).unwrap();
        }
    }
}
