//! Replicas: encrypted copies of a palace's ledger in a directory or an object store.
//!
//! Each ledger writes a branch of its own. A branch has the ledger's files, cut into parts, and a manifest that lists
//! them. Objects are only ever added, but for a branch's head, and one goes only when a later manifest is in the store with
//! all of its parts. `docs/formats.md` has the layout.

pub mod address;
pub mod branch;
pub mod fetch;
pub mod key;
pub mod manifest;
mod objects;
mod plan;
pub mod remote;
pub mod send;
mod sent;
pub mod settings;
pub mod verify;
