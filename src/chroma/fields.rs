//! All of a drawer but its id and its vector: its text, its URI and its metadata, each value with its type.

use std::collections::BTreeMap;

use serde_json::{Map, Number, Value as Json, json};

use crate::sqlite::{Value, field_hash};

pub const TEXT: &str = "chroma:document";
pub const URI: &str = "chroma:uri";
/// Holds a real number as text. JSON has no infinity, and its parsers may change the last bit.
const REAL: &str = "real";

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Fields(BTreeMap<String, Json>);

/// One value as Chroma's two metadata tables hold it.
pub struct Cell<'a> {
    pub key: &'a str,
    pub in_list: bool,
    /// `string_value`, `int_value`, `float_value` and `bool_value`.
    pub columns: [Value; 4],
}

impl Fields {
    /// Applies a queue row's metadata as Chroma does: absent keys stay, and null removes one. False if it cannot be read.
    pub fn merge(&mut self, change: &[u8]) -> bool {
        let Ok(change) = serde_json::from_slice::<Map<String, Json>>(change) else { return false };
        for (key, value) in change {
            let value = match value {
                Json::Array(items) => {
                    let has_real = items.iter().any(Json::is_f64);
                    let item = |item: Json| item.as_f64().filter(|_| has_real).map_or_else(|| scalar(item), real);
                    Json::Array(items.into_iter().map(item).collect())
                }
                value => scalar(value),
            };
            if value.is_null() || value.as_array().is_some_and(Vec::is_empty) {
                self.0.remove(&key);
            } else {
                self.0.insert(key, value);
            }
        }
        true
    }

    /// Takes in a row of one of the tables.
    pub fn add(&mut self, key: &str, in_list: bool, columns: &[Value]) {
        let value = match columns {
            [Value::Text(text), ..] => text.as_str().into(),
            [_, Value::Integer(number), ..] => (*number).into(),
            [_, _, Value::Real(bits), _] => real(f64::from_bits(*bits)),
            [_, _, _, Value::Integer(truth)] => (*truth != 0).into(),
            _ => return,
        };
        match self.0.get_mut(key) {
            Some(Json::Array(items)) if in_list => items.push(value),
            _ => drop(self.0.insert(key.to_owned(), if in_list { json!([value]) } else { value })),
        }
    }

    pub fn cells(&self) -> impl Iterator<Item = Cell<'_>> {
        self.0.iter().flat_map(|(key, value)| {
            let items = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
            items.iter().map(move |item| Cell { key, in_list: value.is_array(), columns: columns(item) })
        })
    }

    /// What [`super::queue::contents`] works out in SQL for a drawer with these fields.
    pub fn digest(&self) -> i64 {
        self.cells().map(|cell| field_hash(cell.key, cell.in_list, &cell.columns)).sum()
    }

    /// JSON from which [`Self::merge`] makes the very same fields.
    pub fn encode(&self) -> Vec<u8> {
        fn exact(value: &Json) -> Json {
            match value {
                Json::Array(items) => items.iter().map(exact).collect(),
                Json::Number(number) if number.is_f64() => json!({ REAL: number.to_string() }),
                other => other.clone(),
            }
        }
        Json::Object(self.0.iter().map(|(key, value)| (key.clone(), exact(value))).collect()).to_string().into()
    }

    /// The metadata of a queue row that turns `present` into these. Chroma cannot read a number that is not finite there.
    pub fn as_change_of(&self, present: &Self) -> String {
        let is_plain =
            |value: &Json| value.as_array().map_or(!value.is_object(), |all| !all.iter().any(Json::is_object));
        let removed = present.0.keys().filter(|key| *key != TEXT).map(|key| (key.clone(), Json::Null));
        let kept = self.0.iter().filter(|(_, value)| is_plain(value)).map(|(key, value)| (key.clone(), value.clone()));
        Json::Object(removed.chain(kept).collect()).to_string()
    }

    pub fn string(&self, key: &str) -> Option<&str> {
        self.0.get(key)?.as_str()
    }

    /// All but the text and the URI.
    pub fn metadata(&self) -> BTreeMap<&str, &Json> {
        self.0.iter().map(|(key, value)| (key.as_str(), value)).filter(|(key, _)| ![TEXT, URI].contains(key)).collect()
    }

    /// The keys whose values differ.
    pub fn differences(&self, other: &Self) -> Vec<String> {
        let hashes = |fields: &Self| {
            let mut hashes = BTreeMap::<_, Vec<_>>::new();
            for Cell { key, in_list, columns } in fields.cells() {
                hashes.entry(key.to_owned()).or_default().push(field_hash(key, in_list, &columns));
            }
            hashes
        };
        let (own, mut others) = (hashes(self), hashes(other));
        let mut keys: Vec<_> = own.into_iter().filter(|(key, own)| others.remove(key).as_ref() != Some(own)).collect();
        keys.extend(others);
        keys.into_iter().map(|(key, _)| key).collect()
    }
}

fn real(number: f64) -> Json {
    Number::from_f64(number).map_or_else(|| json!({ REAL: number.to_string() }), Json::Number)
}

fn as_real(value: &Json) -> Option<f64> {
    value.as_f64().or_else(|| value.get(REAL)?.as_str()?.parse().ok())
}

/// Null for what Chroma's tables cannot hold.
fn scalar(value: Json) -> Json {
    match value {
        Json::Bool(_) | Json::String(_) => value,
        _ if value.is_i64() => value,
        _ => as_real(&value).map_or(Json::Null, real),
    }
}

fn columns(value: &Json) -> [Value; 4] {
    [
        value.as_str().map(Value::from),
        value.as_i64().map(Value::from),
        as_real(value).filter(|_| !value.is_i64()).map(|number| Value::Real(number.to_bits())),
        value.as_bool().map(|truth| Value::Integer(truth.into())),
    ]
    .map(|column| column.unwrap_or(Value::Null))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn merged(changes: &[&str]) -> Fields {
        let mut fields = Fields::default();
        assert!(changes.iter().all(|change| fields.merge(change.as_bytes())));
        fields
    }

    #[test]
    fn absent_keys_stay_null_removes_one_and_types_are_kept() {
        let fields = merged(&[r#"{"a":1,"b":1.0,"c":"x","d":[1,2.5],"e":true}"#, r#"{"c":null,"e":[true]}"#]);
        assert_eq!(json!(fields.metadata()).to_string(), r#"{"a":1,"b":1.0,"d":[1.0,2.5],"e":[true]}"#);
        assert_eq!(
            fields.differences(&merged(&[r#"{"a":1.0,"b":1.0,"d":[2.5,1.0],"e":true,"f":0}"#])),
            ["a", "d", "e", "f"]
        );
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_real_number_comes_back_bit_for_bit(number in prop::num::f64::NORMAL | prop::num::f64::INFINITE, in_list: bool) {
            let (mut fields, mut read) = (Fields::default(), Fields::default());
            let columns = [Value::Null, Value::Null, Value::Real(number.to_bits()), Value::Null];
            fields.add("x", in_list, &columns);
            prop_assert!(read.merge(&fields.encode()));
            prop_assert_eq!(Vec::from_iter(read.cells().map(|cell| (cell.in_list, cell.columns))), [(in_list, columns)]);
        }
    }
}
