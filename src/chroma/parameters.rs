//! A collection's index parameters, taken from where its Chroma takes them.

use serde_json::Value as Json;

use super::Dialect;
use super::header::MAX_M;
use super::vector::Space;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Parameters {
    pub space: Space,
    pub m: usize,
    pub ef_construction: u64,
}

pub const DEFAULTS: Parameters = Parameters { space: Space::L2, m: 16, ef_construction: 100 };

/// The places in which a database can state them. What it lacks is null.
pub struct Statements<'a> {
    /// `collections.schema_str`.
    pub schema: &'a Json,
    /// `collections.config_json_str`.
    pub configuration: &'a Json,
    /// The vector segment's `hnsw:*` settings, as an object.
    pub settings: &'a Json,
}

/// `None` for a space or a number that palacefs cannot work with.
///
/// Chroma 0.6 reads the segment's settings alone. 1.x reads the schema, or the configuration if there is no schema, and
/// falls back on the settings only if every value there is the default. So a change to any one, such as the sync
/// threshold, turns a cosine collection that 0.6 made into an l2 one.
pub fn read(stated: &Statements<'_>, dialect: Dialect) -> Option<Parameters> {
    let index = ["/keys/#embedding/float_list/vector_index/config", "/defaults/float_list/vector_index/config"];
    let index = index.into_iter().find_map(|pointer| stated.schema.pointer(pointer)).unwrap_or(&Json::Null);
    let configured = &stated.configuration["vector_index"]["hnsw"];
    let (space, hnsw) =
        if stated.schema.is_null() { (&configured["space"], configured) } else { (&index["space"], &index["hnsw"]) };
    let own = decode(space, &hnsw["max_neighbors"], &hnsw["ef_construction"]);
    let cores = std::thread::available_parallelism().map_or(1, usize::from) as f64;
    let others = [
        ("ef_search", 100.0),
        ("resize_factor", 1.2),
        ("sync_threshold", 1000.0),
        ("batch_size", 100.0),
        ("num_threads", cores),
    ];
    let is_default = own == Some(DEFAULTS)
        && others.iter().all(|(key, default)| hnsw[key].as_f64().is_none_or(|value| value == *default));
    if dialect == Dialect::Rust && !is_default {
        return own;
    }
    decode(&stated.settings["hnsw:space"], &stated.settings["hnsw:M"], &stated.settings["hnsw:construction_ef"])
}

fn decode(space: &Json, m: &Json, ef_construction: &Json) -> Option<Parameters> {
    let number = |value: &Json, default| if value.is_null() { Some(default) } else { value.as_u64() };
    Some(Parameters {
        space: if space.is_null() {
            DEFAULTS.space
        } else {
            space.as_str().and(serde_json::from_value(space.clone()).ok())?
        },
        m: number(m, DEFAULTS.m as u64).map(|m| m as usize).filter(|m| (2..=MAX_M).contains(m))?,
        ef_construction: number(ef_construction, DEFAULTS.ef_construction).filter(|ef| *ef < 1 << 31)?,
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_segments_settings_count_only_while_all_else_is_the_default() {
        let space = |schema: Json, hnsw: Json, dialect| {
            let (configuration, settings) =
                (json!({ "vector_index": { "hnsw": hnsw } }), json!({ "hnsw:space": "cosine" }));
            read(&Statements { schema: &schema, configuration: &configuration, settings: &settings }, dialect)
                .unwrap()
                .space
        };
        let schema =
            |config| json!({ "keys": { "#embedding": { "float_list": { "vector_index": { "config": config } } } } });
        assert_eq!(space(Json::Null, json!({ "sync_threshold": 1000 }), Dialect::Rust), Space::Cosine);
        assert_eq!(space(Json::Null, json!({ "sync_threshold": 500 }), Dialect::Rust), Space::L2);
        assert_eq!(space(Json::Null, json!({ "space": "ip" }), Dialect::Python), Space::Cosine);
        assert_eq!(space(schema(json!({})), json!({ "space": "ip" }), Dialect::Rust), Space::Cosine);
        assert_eq!(space(schema(json!({ "hnsw": { "ef_search": 9 } })), Json::Null, Dialect::Rust), Space::L2);
    }
}
