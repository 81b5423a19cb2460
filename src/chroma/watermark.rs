//! `max_seq_id`: how far into the queue a segment claims to be. And the edits that palacefs makes to the database.

use super::catalogue::Collection;
use super::{Dialect, SegmentId, SeqId};
use crate::sqlite::{Statement, Value};

/// No real sequence number is this high.
const POISON: u64 = 1 << 53;

#[derive(Clone, Copy, Debug, PartialEq, Eq, derive_more::Display)]
#[display(rename_all = "lowercase")]
pub enum Watermark {
    Absent,
    Sane(SeqId),
    #[display("{_0}, stored as a type that Chroma cannot read")]
    Mistyped(SeqId),
    /// Chroma acknowledges every write and drops it.
    Poisoned,
}

impl Watermark {
    pub fn decode(value: Option<&Value>, dialect: Dialect) -> Self {
        let Some(value) = value else { return Self::Absent };
        let native = match value {
            Value::Integer(number) if number.cast_unsigned() > POISON => return Self::Poisoned,
            Value::Integer(_) => dialect == Dialect::Rust,
            Value::Blob(bytes) => dialect == Dialect::Python && bytes.first() == Some(&0),
            _ => false,
        };
        decode_seq(value).map_or(Self::Poisoned, if native { Self::Sane } else { Self::Mistyped })
    }

    /// What Chroma takes it for, if it can use it.
    pub fn usable(self) -> Option<SeqId> {
        match self {
            Self::Absent => Some(SeqId(0)),
            Self::Sane(seq) => Some(seq),
            Self::Mistyped(_) | Self::Poisoned => None,
        }
    }
}

/// A sequence number in any of its spellings: an integer, eight big-endian bytes, or `11 11` and six ASCII digits,
/// also when those were misread as an integer.
pub fn decode_seq(value: &Value) -> Option<SeqId> {
    let bytes: [u8; 8] = match value {
        Value::Integer(number) => number.to_be_bytes(),
        Value::Blob(bytes) => bytes.as_slice().try_into().ok()?,
        _ => return None,
    };
    let number = match bytes {
        [0x11, 0x11, digits @ ..] => std::str::from_utf8(&digits).ok()?.parse().ok()?,
        _ => u64::from_be_bytes(bytes),
    };
    (number <= POISON).then_some(SeqId(number))
}

impl From<SeqId> for Value {
    fn from(seq: SeqId) -> Self {
        Self::Integer(seq.0.cast_signed())
    }
}

/// The statement picks the type itself, since Chroma may have migrated the database since it was last looked at.
pub fn set(segment: SegmentId, seq: SeqId) -> Statement {
    let sql = "REPLACE INTO max_seq_id (segment_id, seq_id)
        SELECT ?, CASE WHEN max(version) >= ? THEN ? ELSE ? END FROM migrations WHERE dir = 'metadb'";
    let blob = Value::Blob(seq.0.to_be_bytes().to_vec());
    Statement::new(sql, [segment.into(), Dialect::INTEGER_WATERMARKS.into(), seq.into(), blob])
}

/// Clears a vector segment's watermark, whatever its value. A metadata segment's is never touched.
pub fn clear(segment: SegmentId) -> Statement {
    let sql = "DELETE FROM max_seq_id WHERE segment_id IN (SELECT id FROM segments WHERE id = ? AND scope = 'VECTOR')";
    Statement::new(sql, [segment.into()])
}

/// Gives a vector segment another id, and no watermark. A running Chroma 1.x loads that directory at its next call.
pub fn rename_segment(from: SegmentId, to: SegmentId) -> [Statement; 3] {
    let rename = |sql| Statement::new(sql, [to.into(), from.into()]);
    [
        clear(from),
        rename("UPDATE segments SET id = ? WHERE id = ?"),
        rename("UPDATE segment_metadata SET segment_id = ? WHERE segment_id = ?"),
    ]
}

/// Makes the queue's numbering go on after `seq`, with a row that updates nothing on a drawer that cannot exist.
pub fn continue_after(collection: &Collection, seq: SeqId) -> Statement {
    let sql = "INSERT INTO embeddings_queue (seq_id, operation, topic, id, metadata)
        SELECT ?1, 1, 'persistent://default/default/' || ?2, '', '{}'
        WHERE (SELECT coalesce(max(seq_id), 0) FROM embeddings_queue) < ?1";
    Statement::new(sql, [seq.into(), collection.id.into()])
}

/// Moves a collection's queue rows, in order, above `seq` and above every other row.
pub fn renumber_above(collection: &Collection, seq: SeqId) -> Statement {
    let sql = "UPDATE embeddings_queue SET seq_id = seq_id + max(?, (SELECT max(seq_id) FROM embeddings_queue))
        WHERE substr(topic, -36) = ?";
    Statement::new(sql, [seq.into(), collection.id.into()])
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn the_spellings_of_a_watermark_are_told_apart(n in 0..1_000_000u64) {
            let decode = |value: Value, dialect| Watermark::decode(Some(&value), dialect);
            let digits: [u8; 8] = format!("\x11\x11{n:06}").into_bytes().try_into().unwrap();
            let big_endian = Value::Blob(n.to_be_bytes().to_vec());
            prop_assert_eq!(decode(SeqId(n).into(), Dialect::Rust), Watermark::Sane(SeqId(n)));
            prop_assert_eq!(decode(big_endian.clone(), Dialect::Python), Watermark::Sane(SeqId(n)));
            prop_assert_eq!(decode(big_endian, Dialect::Rust), Watermark::Mistyped(SeqId(n)));
            prop_assert_eq!(decode(Value::Blob(digits.to_vec()), Dialect::Rust), Watermark::Mistyped(SeqId(n)));
            prop_assert_eq!(decode(Value::Integer(i64::from_be_bytes(digits)), Dialect::Rust), Watermark::Poisoned);
            prop_assert_eq!(decode(Value::Integer(-1 - n as i64), Dialect::Rust), Watermark::Poisoned);
        }
    }
}
