//! Chroma's formats: the SQLite catalogue and queue, the HNSW files and the pickle. No policy lives here.
//!
//! Every reader takes its input for hostile. What it allocates is bounded by what it has really read, or by the limits
//! in [`header`].

pub mod catalogue;
pub mod fields;
pub mod header;
pub mod image;
pub mod index;
pub mod integrity;
pub mod links;
pub mod names;
pub mod parameters;
pub mod pickle;
pub mod purge;
pub mod queue;
pub mod resend;
pub mod salvage;
pub mod tables;
pub mod vector;
pub mod watermark;

use std::sync::Arc;

use derive_more::Display;
use serde::{Deserialize, Serialize};
use uuid::Uuid;

/// The id of a drawer, as its writer chose it.
pub type DrawerId = Arc<str>;

/// Which Chroma last migrated the database.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dialect {
    /// 0.6 and earlier: watermarks are big-endian blobs, and the pickle is a class instance.
    Python,
    Rust,
}

impl Dialect {
    /// The `metadb` migration that gave the full-text table its present form.
    pub const TRIGRAMS: i64 = 3;
    /// The one that turned watermarks from blobs into integers.
    pub const INTEGER_WATERMARKS: i64 = 5;

    /// The one that added a table for lists in metadata.
    pub const LISTS: i64 = 6;

    pub fn at(metadb_migration: i64) -> Self {
        if metadb_migration >= Self::INTEGER_WATERMARKS { Self::Rust } else { Self::Python }
    }
}

/// A position in the queue. All collections of a palace share one numbering, which starts at 1.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Display, Serialize, Deserialize)]
pub struct SeqId(pub u64);

/// A hash of a drawer's text: evidence of which text a vector was made from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TextHash(pub u64);

/// Two hashes contradict each other only if both are known.
pub fn texts_agree(a: Option<TextHash>, b: Option<TextHash>) -> bool {
    a.is_none() || b.is_none() || a == b
}

macro_rules! uuid_type {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord, Display, Serialize, Deserialize)]
        pub struct $name(pub Uuid);

        impl $name {
            /// Accepts only the spelling that Chroma uses: lower case, with hyphens.
            pub fn parse(text: &str) -> Option<Self> {
                let canonical = text.len() == 36 && !text.bytes().any(|byte| byte.is_ascii_uppercase());
                canonical.then(|| Uuid::try_parse(text).ok()).flatten().map(Self)
            }
        }

        impl From<$name> for crate::sqlite::Value {
            fn from(id: $name) -> Self {
                Self::Text(id.to_string())
            }
        }
    };
}

uuid_type!(
    /// The id of a segment. That of a vector segment names its directory.
    SegmentId
);
uuid_type!(CollectionId);

impl SegmentId {
    /// Its last group of digits, in which the ids that one collection's index has in turn differ.
    const OWN_BITS: u32 = 48;

    /// A new id for the same collection's index.
    pub fn successor(self) -> Self {
        Self(Uuid::from_u128(self.0.as_u128() ^ fastrand::u128(1..1 << Self::OWN_BITS)))
    }

    /// Whether they are one, or one comes from the other by [`Self::successor`].
    pub fn is_kin(self, other: Self) -> bool {
        (self.0.as_u128() ^ other.0.as_u128()) >> Self::OWN_BITS == 0
    }
}

/// Why a file cannot be taken for what its name says.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Flaw {
    #[error("{0}")]
    Damaged(String),
    /// A format that palacefs does not know, and so neither judges nor changes.
    #[error("{0}")]
    Unknown(String),
}

/// Returns [`Flaw::Damaged`] with this message unless the condition holds.
macro_rules! require {
    ($holds:expr, $($message:tt)+) => {
        let holds: bool = $holds;
        if !holds {
            return Err($crate::chroma::Flaw::Damaged(format!($($message)+)).into());
        }
    };
}
pub(crate) use require;
