//! One Chroma process, making the calls that a mount passes on to the guard.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::PathBuf;
use std::sync::Arc;

use super::chroma::{Chroma, GEOMETRY, METADATA, SEGMENT, Vectors, segment_id};
use crate::chroma::header::Header;
use crate::chroma::index::Index;
use crate::chroma::names::Part;
use crate::chroma::pickle::Form;
use crate::chroma::vector::{same, to_bytes};
use crate::guard::{Caller, DatabaseUse, IndexFile, OpenHandle, Opening, PalaceGuard};
use crate::index::draft::patch;
use crate::index::{Edit, Revision, graft};
use crate::os::file::{OpenFlags, OpenMode};

const GRAPH: [Part; 4] = [Part::Header, Part::Data, Part::Length, Part::Links];

/// Opens the database as SQLite does.
pub fn connect(palace: &Arc<PalaceGuard>, caller: Caller) -> io::Result<OpenHandle> {
    if palace.is_database_gated(caller, DatabaseUse::ReadWrite) {
        palace.pass_database_gate(caller, DatabaseUse::ReadWrite)?;
    }
    Ok(OpenHandle::new(palace, caller, DatabaseUse::ReadWrite).unwrap())
}

/// What goes wrong, unnoticed by the process, among the writes of a persist.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Slip {
    SkipsRecord,
    AltersVector,
}

pub struct Process {
    pub caller: Caller,
    palace: Arc<PalaceGuard>,
    _database: OpenHandle,
    graph: Vec<IndexFile>,
    /// Its graph as it last loaded or persisted it, and the directory that holds that.
    index: Option<Index>,
    memory: PathBuf,
    pub held: Vectors,
    /// It has read the queue up to here. It never sees rows that another process purges first.
    seen: i64,
}

impl Process {
    pub fn start(chroma: &Chroma, palace: &Arc<PalaceGuard>, caller: Caller) -> io::Result<Self> {
        let (_database, memory) = (connect(palace, caller)?, chroma.root.path().join(format!(".{}", caller.process.0)));
        fs::create_dir(&memory)?;
        let (palace, graph, held) = (palace.clone(), Vec::new(), Vectors::new());
        Ok(Self { caller, palace, _database, graph, index: None, memory, held, seen: 0 })
    }

    pub fn has_loaded(&self) -> bool {
        !self.graph.is_empty()
    }

    fn open(&self, part: Part, mode: OpenMode) -> io::Result<IndexFile> {
        let flags = OpenFlags { mode, truncate: mode == OpenMode::Write, append: false };
        let opening = Opening { caller: self.caller, segment: segment_id(), part, flags };
        let mut real = File::options();
        real.read(true).write(mode != OpenMode::Read).create(flags.truncate).truncate(flags.truncate);
        self.palace.pass_index_gate(opening)?;
        IndexFile::open(self.palace.clone(), opening, || real.open(self.palace.dir().join(SEGMENT).join(part.name())))
    }

    pub fn load(&mut self, chroma: &Chroma) -> io::Result<()> {
        let look = || chroma.segment().join(Part::Pickle.name()).metadata();
        match look().or_else(|_| self.palace.pickle_missed(self.caller, segment_id(), look)) {
            Ok(_) => {
                for part in [Part::Pickle].into_iter().chain(GRAPH) {
                    let (opened, mut bytes) = (self.open(part, OpenMode::Read)?, Vec::new());
                    opened.will_read(self.caller.thread.0, 0)?;
                    (&**opened.file().unwrap()).take(1 << 24).read_to_end(&mut bytes)?;
                    fs::write(self.memory.join(part.name()), bytes)?;
                }
            }
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                fs::create_dir_all(chroma.segment())?;
                for part in GRAPH {
                    let stub = if part == Part::Header { Header::empty(GEOMETRY, 20).encode() } else { Vec::new() };
                    (&**self.open(part, OpenMode::Write)?.file().unwrap()).write_all(&stub)?;
                }
            }
            Err(refusal) => return Err(refusal),
        }
        self.graph = GRAPH.iter().map(|part| self.open(*part, OpenMode::ReadWrite)).collect::<io::Result<_>>()?;
        assert!(self.graph.iter().all(|file| file.file().is_none()), "the load was not recognised");
        self.index = chroma.index_at(&self.memory).expect("Chroma was handed a damaged index");
        self.held = chroma.vectors(self.index.as_ref()).unwrap();
        self.seen = chroma.watermark(SEGMENT).expect("Chroma was handed a watermark that is no number");
        self.catch_up(chroma);
        Ok(())
    }

    /// What follows each of its commits.
    pub fn catch_up(&mut self, chroma: &Chroma) {
        self.palace.committed(self.caller.process);
        chroma.replay(&mut self.held, self.seen);
        self.seen = chroma.watermark(METADATA).unwrap();
    }

    /// The slots that have changed since its last persist. `None` if it has never held a vector.
    fn revise(&mut self, chroma: &Chroma) -> Option<Revision> {
        let Some(base) = self.index.take() else {
            (!self.held.is_empty()).then(|| chroma.write_index(&self.memory, &self.held))?;
            let (all, again) = (chroma.index_at(&self.memory)??, chroma.index_at(&self.memory)?);
            let records = (0..all.metadata.header.count).map(|slot| (slot, all.record(slot).unwrap())).collect();
            self.index = again;
            return Some(Revision { metadata: all.metadata, records });
        };
        let before = chroma.vectors(Some(&base)).unwrap();
        let removed = before.keys().filter(|id| !self.held.contains_key(*id)).map(|id| (id.clone(), None));
        let changed = self.held.iter().filter(|(id, new)| !before.get(*id).is_some_and(|old| same(old, new)));
        let edits: Vec<Edit> = removed.chain(changed.map(|(id, new)| (id.clone(), Some(new[..].into())))).collect();
        let revision = graft(&base, chroma.space, &edits, &|_, _| {}).unwrap();
        let (new, path) = (&revision.metadata, |part: Part| self.memory.join(part.name()));
        patch(&File::options().write(true).open(path(Part::Data)).unwrap(), GEOMETRY, &revision.records).unwrap();
        fs::write(path(Part::Header), new.header.encode()).unwrap();
        fs::write(path(Part::Length), to_bytes(&new.norms)).unwrap();
        fs::write(path(Part::Links), new.links.encode(&new.header)).unwrap();
        fs::write(path(Part::Pickle), new.ids.encode(Form::Dict)).unwrap();
        self.index = chroma.index_at(&self.memory).unwrap();
        Some(revision)
    }

    /// Writes the graph files of a persist, and returns the pickle that comes next.
    pub fn write_graph(&mut self, chroma: &Chroma, slip: Option<Slip>) -> Option<Vec<u8>> {
        self.catch_up(chroma);
        let Revision { metadata, mut records } = self.revise(chroma)?;
        match (slip, records.last_entry()) {
            (Some(Slip::SkipsRecord), Some(last)) => drop(last.remove()),
            (Some(Slip::AltersVector), Some(mut last)) => last.get_mut()[GEOMETRY.record_len() - 10] ^= 0x40,
            _ => {}
        }
        let write = |part: Part, at: u64, bytes: &[u8]| {
            self.graph[part as usize].stage(Some(self.caller.thread.0), at, bytes).unwrap();
        };
        write(Part::Header, 0, &metadata.header.encode());
        for (slot, record) in records {
            write(Part::Data, GEOMETRY.offset(slot), &record);
            write(Part::Length, u64::from(slot) * 4, &metadata.norms[slot as usize].to_le_bytes());
        }
        write(Part::Links, 0, &metadata.links.encode(&metadata.header));
        Some(metadata.ids.encode(Form::Dict))
    }

    pub fn write_pickle(&self, pickle: &[u8]) -> io::Result<()> {
        let (file, thread) = (self.open(Part::Pickle, OpenMode::Write)?, self.caller.thread.0);
        assert!(file.stage(Some(thread), 0, pickle)?, "the pickle's end was not recognised");
        file.finish(thread, false)
    }
}
