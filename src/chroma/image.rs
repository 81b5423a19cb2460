//! A database without its drawers: its schema as Chroma wrote it, and the rows of its catalogue.

use std::collections::BTreeMap;
use std::path::Path;

use rusqlite::Connection;
use serde::{Deserialize, Serialize};

use super::catalogue::{self, Schema};
use super::integrity::{FULL_TEXT, REBUILD_FULL_TEXT};
use super::{CollectionId, Dialect, SegmentId, purge};
use crate::sqlite::{self, Database, Mode, Row, Statement, Value, quoted};

/// The tables whose rows are kept, each after those that it refers to.
const TABLES: [&str; 9] = [
    "migrations",
    "tenants",
    "databases",
    "collections",
    "collection_metadata",
    "segments",
    "segment_metadata",
    purge::TABLE,
    "maintenance_log",
];
/// SQLite makes a full-text table's own tables along with it.
const OBJECTS: &str = "SELECT type, name, sql FROM sqlite_schema s WHERE sql IS NOT NULL AND instr(name, 'sqlite_') != 1
    AND NOT EXISTS (SELECT 1 FROM sqlite_schema v WHERE v.type = 'table' AND v.rootpage = 0 AND instr(s.name, v.name || '_') = 1)
    ORDER BY type, name";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Image {
    is_wal: bool,
    objects: Vec<Object>,
    tables: BTreeMap<String, Table>,
    pub collections: Vec<Listed>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Object {
    kind: String,
    name: String,
    sql: String,
}

impl Object {
    fn of(row: &Row) -> Self {
        Self { kind: text(&row[0]), name: text(&row[1]), sql: text(&row[2]) }
    }
}

fn text(value: &Value) -> String {
    value.text().unwrap_or_default().to_owned()
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Table {
    columns: Vec<String>,
    rows: Vec<Row>,
}

/// What the ledger needs to know of a collection.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Listed {
    pub id: CollectionId,
    pub name: String,
    pub dimension: Option<usize>,
    pub segments: [SegmentId; 2],
}

impl Image {
    /// `None` for a database that has no whole catalogue of a known schema, or whose catalogue is changing.
    pub fn read(db: &mut dyn Database, mode: Mode, file: &Path) -> anyhow::Result<Option<Self>> {
        let Schema::Known(collections) = catalogue::read(db, mode)? else { return Ok(None) };
        let objects: Vec<_> = db.select(mode, OBJECTS, &[])?.iter().map(Object::of).collect();
        let has = |table: &&str| objects.iter().any(|object| object.kind == "table" && object.name == *table);
        if !["collections", "segments", "embeddings", "embeddings_queue"].iter().all(has) {
            return Ok(None);
        }
        let names: Vec<_> = TABLES.into_iter().filter(has).collect();
        let columns = |table: &str| Statement::new("SELECT name FROM pragma_table_info(?)", [table.into()]);
        let batch: Vec<_> = names.iter().flat_map(|table| [columns(table), Statement::all_of(table)]).collect();
        let answers = db.run(mode, &batch)?;
        let table = |(name, [columns, rows]): (&&str, &[Vec<Row>; 2])| {
            (name.to_string(), Table { columns: columns.iter().map(|row| text(&row[0])).collect(), rows: rows.clone() })
        };
        let tables: BTreeMap<_, _> = names.iter().zip(answers.as_chunks().0).map(table).collect();
        let listed = |one: catalogue::Collection| Listed {
            id: one.id,
            segments: [one.segment, one.metadata_segment],
            dimension: one.dimension,
            name: one.name,
        };
        let collections: Vec<_> = collections.into_iter().map(listed).collect();
        let rows = &tables["collections"].rows;
        let has_row = |one: &Listed| {
            let dimension = one.dimension.map_or(Value::Null, |dimension| Value::Integer(dimension as i64));
            rows.iter()
                .any(|row| [&one.id.into(), &one.name.as_str().into(), &dimension].iter().all(|v| row.contains(v)))
        };
        let is_whole = rows.len() == collections.len() && collections.iter().all(has_row);
        let is_wal = sqlite::is_in_wal_mode(&std::fs::File::open(file)?)?;
        Ok(is_whole.then_some(Self { is_wal, objects, tables, collections }))
    }

    /// Whether [`Self::read`] would give this again. It takes one transaction, where that takes three.
    pub fn is_current(&self, db: &mut dyn Database, mode: Mode, file: &Path) -> anyhow::Result<bool> {
        let tables = self.tables.keys().map(|name| Statement::all_of(name));
        let mut answers = match db.run(mode, &Vec::from_iter(tables.chain([Statement::new(OBJECTS, [])]))) {
            // One of the tables may be gone.
            Err(sqlite::Error::Failed(_)) => return Ok(false),
            answers => answers?,
        };
        Ok(answers.pop().is_some_and(|rows| rows.iter().map(Object::of).eq(self.objects.iter().cloned()))
            && self.tables.values().map(|table| &table.rows).eq(&answers)
            && self.is_wal == sqlite::is_in_wal_mode(&std::fs::File::open(file)?)?)
    }

    pub fn collection(&self, id: CollectionId) -> Option<&Listed> {
        self.collections.iter().find(|one| one.id == id)
    }

    pub fn has_collections_of(&self, other: &Self) -> bool {
        other.collections.iter().all(|one| self.collection(one.id).is_some())
    }

    pub fn has_tables_of(&self, other: &Self) -> bool {
        other.tables.keys().all(|name| self.tables.contains_key(name))
    }

    fn create(&self, db: &Connection, is_wanted: impl Fn(&str) -> bool) -> anyhow::Result<()> {
        for Object { name, sql, .. } in self.objects.iter().filter(|object| is_wanted(&object.kind)) {
            anyhow::ensure!(sql.starts_with("CREATE "), "the definition of {name:?} defines nothing");
            db.execute(sql, [])?;
        }
        Ok(())
    }

    /// Makes the tables in an empty database, and fills in the catalogue.
    pub fn begin(&self, db: &Connection) -> anyhow::Result<()> {
        self.create(db, |kind| kind == "table")?;
        self.insert(db, |row| Some(row.clone()))?;
        self.tables.contains_key(purge::TABLE).then(|| db.execute(purge::GIVE_BACK, [])).transpose()?;
        Ok(())
    }

    /// Once the drawers are in, makes the full-text index, SQLite's own indexes and whatever else there was.
    pub fn finish(&self, db: &Connection) -> anyhow::Result<()> {
        if self.objects.iter().any(|object| object.name == FULL_TEXT) {
            db.execute(REBUILD_FULL_TEXT[1], [])?;
        }
        self.create(db, |kind| kind != "table")
    }

    pub fn dialect(&self) -> Dialect {
        let migrations = self.tables.get("migrations").into_iter().flat_map(|table| &table.rows);
        // Its first columns are `dir` and `version`.
        let versions = migrations.filter(|row| row.first().and_then(Value::text) == Some("metadb"));
        Dialect::at(versions.filter_map(|row| row.get(1)?.integer()).max().unwrap_or(0))
    }

    pub fn is_wal(&self) -> bool {
        self.is_wal
    }

    /// Makes an empty collection in `db` with the name and the settings of `like`, under new ids.
    pub fn create_collection(&self, db: &Connection, like: &Listed) -> rusqlite::Result<()> {
        let old = [like.id.0, like.segments[0].0, like.segments[1].0].map(|id| Value::from(id.to_string()));
        let new =
            old.each_ref().map(|_| uuid::Builder::from_random_bytes(fastrand::u128(..).to_le_bytes()).into_uuid());
        let renamed = |value: &Value| old.iter().position(|id| id == value).map(|at| new[at].to_string().into());
        self.insert(db, |row| {
            let is_its = row.iter().any(|value| old.contains(value));
            is_its.then(|| row.iter().map(|value| renamed(value).unwrap_or_else(|| value.clone())).collect())
        })
    }

    fn insert(&self, db: &Connection, choose: impl Fn(&Row) -> Option<Row>) -> rusqlite::Result<()> {
        for (name, Table { columns, rows }) in TABLES.iter().filter_map(|name| self.tables.get_key_value(*name)) {
            let (names, marks): (Vec<_>, Vec<_>) = columns.iter().map(|column| (quoted(column), "?")).unzip();
            let sql = format!("INSERT INTO {name} ({}) VALUES ({})", names.join(", "), marks.join(", "));
            for row in rows.iter().filter_map(&choose) {
                db.prepare_cached(&sql)?.execute(rusqlite::params_from_iter(row))?;
            }
        }
        Ok(())
    }
}
