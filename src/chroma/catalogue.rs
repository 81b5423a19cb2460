//! The collections of a palace, their segments and their index parameters.

use serde_json::Value as Json;

use super::header::{Geometry, MAX_DIMENSION};
use super::parameters::{self, DEFAULTS, Parameters, Statements};
use super::{CollectionId, Dialect, Flaw, SegmentId};
use crate::sqlite::{self, Database, Mode, Row, Statement, query};

/// The newest migration of each family that palacefs has been run against.
const KNOWN_MIGRATIONS: [(&str, i64); 3] = [("sysdb", 10), ("metadb", 6), ("embeddings_queue", 2)];
const MIGRATIONS: &str = "SELECT dir, max(version) FROM migrations GROUP BY dir";
const HNSW: &str = "urn:chroma:segment/vector/hnsw-local-persisted";

pub enum Schema {
    Known(Vec<Collection>),
    /// With the reason. Nothing in such a palace is judged or changed.
    Unknown(String),
}

impl Schema {
    pub fn known(self) -> Result<Vec<Collection>, Flaw> {
        match self {
            Self::Known(collections) => Ok(collections),
            Self::Unknown(reason) => Err(Flaw::Unknown(format!("unknown format: {reason}"))),
        }
    }
}

#[derive(Clone, Debug)]
pub struct Collection {
    pub id: CollectionId,
    pub name: String,
    pub dialect: Dialect,
    /// Whether the database has a table for lists in metadata.
    pub has_lists: bool,
    /// SQLite's count of changes to the schema when this was read. Chroma's own work leaves it alone.
    schema_version: i64,
    pub segment: SegmentId,
    pub metadata_segment: SegmentId,
    /// `None` until the first write.
    pub dimension: Option<usize>,
    pub parameters: Parameters,
    /// Why palacefs cannot judge this collection, if it cannot.
    pub unknown: Option<String>,
}

impl Collection {
    pub fn geometry(&self) -> Geometry {
        Geometry { dimension: self.dimension.unwrap_or(0), m: self.parameters.m }
    }
}

pub fn read(db: &mut dyn Database, mode: Mode) -> Result<Schema, sqlite::Error> {
    // `c.*` since the two configuration columns, which come last, are missing from older schemas.
    let collections = "SELECT c.id, c.name, c.dimension, v.id, v.type, m.id, c.* FROM collections c
        JOIN segments v ON v.collection = c.id AND v.scope = 'VECTOR'
        JOIN segments m ON m.collection = c.id AND m.scope = 'METADATA' ORDER BY c.name, c.id";
    let settings = "SELECT segment_id, key, str_value, int_value FROM segment_metadata";
    let statements = [MIGRATIONS, collections, settings, "PRAGMA schema_version"].map(|sql| Statement::new(sql, []));
    let [migrations, rows, settings, version] = match query(db, mode, statements) {
        Err(failure @ sqlite::Error::Failed(_)) => return other_schema(db, mode)?.ok_or(failure),
        answers => answers?,
    };
    let version = version.first().and_then(|row| row[0].integer()).unwrap_or(0);
    let collections = metadb_migration(&migrations).and_then(|migration| {
        let collections: Option<_> = rows.iter().map(|row| collection(row, &settings, migration, version)).collect();
        collections.ok_or_else(|| "a collection or segment has an id that is no UUID".into())
    });
    Ok(collections.map_or_else(Schema::Unknown, Schema::Known))
}

/// What a database is whose catalogue could not be selected from, if its tables explain that.
fn other_schema(db: &mut dyn Database, mode: Mode) -> Result<Option<Schema>, sqlite::Error> {
    let tables = db.select(mode, "SELECT name FROM sqlite_schema WHERE type = 'table'", &[])?;
    let has = |name| tables.iter().any(|row| row[0].text() == Some(name));
    if !has("migrations") && !tables.is_empty() {
        return Ok(Some(Schema::Unknown("the database has no migrations table, so it is not Chroma's".into())));
    }
    let migrations = if tables.is_empty() { Vec::new() } else { db.select(mode, MIGRATIONS, &[])? };
    Ok(match metadb_migration(&migrations) {
        Err(reason) => Some(Schema::Unknown(reason)),
        // Chroma is still creating the database.
        Ok(_) => (!has("segments")).then(|| Schema::Known(Vec::new())),
    })
}

/// Or else the reason why the schema is unknown.
fn metadb_migration(migrations: &[Row]) -> Result<i64, String> {
    let mut metadb = 0;
    for row in migrations {
        let (family, version) = (row[0].text().unwrap_or_default(), row[1].integer().unwrap_or(i64::MAX));
        if !KNOWN_MIGRATIONS.iter().any(|&(known, newest)| known == family && version <= newest) {
            return Err(format!("the database has migration {version} of {family:?}, which palacefs does not know"));
        }
        if family == "metadb" {
            metadb = version;
        }
    }
    Ok(metadb)
}

fn collection(row: &Row, settings: &[Row], migration: i64, schema_version: i64) -> Option<Collection> {
    let dialect = Dialect::at(migration);
    let dimension = row[2].integer().map(|number| number.clamp(0, u32::MAX.into()) as usize);
    let parameters = parameters(row, settings, dialect);
    let unknown = match parameters {
        _ if row[4].text() != Some(HNSW) => Some(format!("its vector segment is of type {:?}", row[4].text()?)),
        _ if dimension.is_some_and(|d| !(1..=MAX_DIMENSION).contains(&d)) => {
            Some(format!("it has {} dimensions; palacefs handles 1 to {MAX_DIMENSION}", row[2].integer()?))
        }
        None => Some("its index has a space or parameters that palacefs does not know".into()),
        Some(_) => None,
    };
    Some(Collection {
        id: CollectionId::parse(row[0].text()?)?,
        name: row[1].text().unwrap_or_default().to_owned(),
        dialect,
        has_lists: migration >= Dialect::LISTS,
        schema_version,
        segment: SegmentId::parse(row[3].text()?)?,
        metadata_segment: SegmentId::parse(row[5].text()?)?,
        dimension,
        parameters: parameters.unwrap_or(DEFAULTS),
        unknown,
    })
}

fn parameters(row: &Row, settings: &[Row], dialect: Dialect) -> Option<Parameters> {
    let document = |column: usize| row.get(column).and_then(|value| serde_json::from_str(value.text()?).ok());
    let [configuration, schema]: [Json; 2] = [10, 11].map(|column| document(column).unwrap_or_default());
    let setting =
        |row: &Row| Some((row[1].text()?.to_owned(), row[2].text().map_or(row[3].integer().into(), Json::from)));
    let settings = Json::Object(settings.iter().filter(|setting| setting[0] == row[3]).filter_map(setting).collect());
    parameters::read(&Statements { schema: &schema, configuration: &configuration, settings: &settings }, dialect)
}

/// What is wrong with the catalogue's own rows. [`read`] leaves out the collections that they are about.
pub fn defects(db: &mut dyn Database, mode: Mode) -> Result<Vec<String>, sqlite::Error> {
    let sql = "WITH scopes (scope) AS (VALUES ('VECTOR'), ('METADATA'))
        SELECT printf('collection %s has %d %s segments, and needs one', name, n, lower(scope)) FROM
            (SELECT name, scope, (SELECT count(*) FROM segments s WHERE s.collection = c.id AND s.scope = scopes.scope) AS n
            FROM collections c, scopes) WHERE n != 1
        UNION ALL SELECT printf('segment %s belongs to no collection', id) FROM segments
            WHERE scope = 'VECTOR' AND collection NOT IN (SELECT id FROM collections)";
    Ok(db.select(mode, sql, &[])?.iter().filter_map(|row| Some(row[0].text()?.to_owned())).collect())
}

/// Whether Chroma has made its catalogue in this database.
pub fn exists(db: &mut dyn Database, mode: Mode) -> Result<bool, sqlite::Error> {
    let sql = "SELECT 1 FROM sqlite_schema WHERE type = 'table' AND name = 'segments'";
    Ok(!db.select(mode, sql, &[])?.is_empty())
}

/// Whether a collection that is no longer listed went otherwise than by Chroma's drop, which leaves none of its rows,
/// and which does not count as a change to the schema as a restore by SQLite does.
pub fn has_traces(db: &mut dyn Database, collection: &Collection) -> Result<bool, sqlite::Error> {
    let sql = "SELECT 1 FROM collections WHERE id = ?1 UNION ALL SELECT 1 FROM segments WHERE collection = ?1
        UNION ALL SELECT 1 FROM pragma_schema_version WHERE schema_version != ?3
        UNION ALL SELECT 1 FROM embeddings WHERE segment_id = ?2 LIMIT 1";
    let ids = [collection.id.into(), collection.metadata_segment.into(), collection.schema_version.into()];
    Ok(!db.select(Mode::Read, sql, &ids)?.is_empty())
}
