//! A palace, its guard and its processes, beside a map of what they were told to hold.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;

use super::chroma::{self, Chroma, SEGMENT, Vectors, Write, segment_id};
use super::host::TestHost;
use super::process::{self, Process};
use crate::chroma::names::DATABASE;
use crate::chroma::vector::Space;
use crate::guard::{self, Caller, End, Guard, Host, Options, PalaceGuard, background};
use crate::heal::report::{CollectionReport, Status};
use crate::heal::{PalaceContext, RepairMode, heal_palace};
use crate::os::disk;
use crate::sqlite::Direct;
use crate::store::State;
use crate::store::audit::Verdict;

pub const GRACE: Duration = Duration::from_secs(7 * 24 * 3600);
const DRAWERS: u64 = 60;

pub struct World {
    pub processes: Vec<Process>,
    guard: Option<Arc<PalaceGuard>>,
    pub host: Arc<TestHost>,
    pub chroma: Chroma,
    /// Each drawer's vector, by the seed that it was made from.
    pub model: BTreeMap<u64, u64>,
    /// The queue has an update that Chroma ignored. If it replays that over an index which has the drawer, it applies it.
    pub has_ignored_update: bool,
    last_pid: u32,
}

impl World {
    pub fn new(space: Space) -> Self {
        let (chroma, host, model) = (Chroma::create(space), TestHost::new(), BTreeMap::new());
        Self { processes: Vec::new(), guard: None, host, chroma, model, has_ignored_update: false, last_pid: 1 << 30 }
    }

    pub fn palace(&self) -> &Arc<PalaceGuard> {
        self.guard.as_ref().unwrap()
    }

    pub fn mount(&mut self) {
        let (location, installation) = (self.chroma.location(), Default::default());
        let (events, on_alarm) = (Box::new(|_| {}), Box::new(|_: &_| {}));
        let options = Options { heal: true, grace: GRACE, configured: None, location, installation, events, on_alarm };
        let (root, (changes, _)) = (File::open(self.chroma.root.path()).unwrap(), std::sync::mpsc::sync_channel(1));
        let guard = Guard::new(crate::guard::Base::Covered(root.into()), options, self.host.clone(), changes);
        self.guard = guard.unwrap().palaces().pop();
        self.palace().expect_opening();
        self.palace().open();
    }

    /// Kills the guard and every process.
    pub fn crash(&mut self) {
        self.processes.clear();
        self.guard = None;
        // Older kernels give two changes within a tick the same time.
        std::thread::sleep(Duration::from_millis(10));
    }

    pub fn unmount(&mut self) {
        self.processes.clear();
        self.palace().settle().unwrap();
        self.crash();
    }

    pub fn pass_time(&self, time: Duration) {
        *self.host.elapsed.lock() += time;
        background::run(self.palace(), &self.palace().coordinator, false);
    }

    fn newcomer(&mut self) -> Caller {
        self.last_pid += 1;
        self.host.caller(self.last_pid)
    }

    /// A process that has opened the database, and has not loaded the index yet.
    pub fn start(&mut self) -> io::Result<Process> {
        let caller = self.newcomer();
        Process::start(&self.chroma, self.palace(), caller)
    }

    /// Loads the index, which must hold what the model does.
    pub fn load(&self, process: &mut Process) {
        process.load(&self.chroma).unwrap();
        assert!(self.is_model(&process.held), "a process has loaded other vectors");
    }

    /// Another program changes the index's files or the database, through the mount if there is one.
    pub fn interfere<T>(&mut self, with_database: bool, change: impl FnOnce(&Chroma) -> T) -> T {
        let caller = self.newcomer();
        let Some(palace) = &self.guard else { return change(&self.chroma) };
        if !with_database {
            palace.await_recording(caller).unwrap();
            return palace.tamper(segment_id(), || change(&self.chroma));
        }
        let (handle, outcome) = (process::connect(palace, caller).unwrap(), change(&self.chroma));
        palace.committed(caller.process);
        drop(handle);
        self.pass_time(Duration::ZERO);
        outcome
    }

    /// Renames a directory in the palace through the mount.
    pub fn rename(&mut self, from: &str, to: &str) -> io::Result<()> {
        let (caller, dir, mut outcome) = (self.newcomer(), self.chroma.dir().to_owned(), None);
        let end = |name: &str, leaves| End { palace: self.guard.clone(), name: name.into(), leaves, arrives: !leaves };
        let perform = || disk::rename(dir.join(from), dir.join(to));
        guard::rename(caller, [end(from, true), end(to, false)], perform, |answer| outcome = Some(answer));
        outcome.unwrap()
    }

    pub fn write(&mut self, write: Write, drawer: u64, seed: u64) {
        match (write, self.model.contains_key(&drawer)) {
            (Write::Add, false) | (Write::Update, true) | (Write::Upsert, _) => drop(self.model.insert(drawer, seed)),
            (Write::Delete, _) => drop(self.model.remove(&drawer)),
            (Write::Update, false) => self.has_ignored_update = true,
            _ => {}
        }
        self.chroma.write(write, drawer, seed);
    }

    pub fn write_randomly(&mut self, count: usize, random: &mut Rng) {
        for _ in 0..count {
            let (drawer, kinds) = (random.u64(..DRAWERS), [Write::Add, Write::Update, Write::Retag, Write::Delete]);
            // Few vectors for each drawer, so that a write often brings back an earlier one.
            self.write(*kinds.get(random.usize(..6)).unwrap_or(&Write::Upsert), drawer, drawer * 3 + random.u64(..3));
        }
    }

    /// Damage to a value's lowest bits cannot be told from rounding, and changes no search.
    fn is_model(&self, held: &Vectors) -> bool {
        let is_right = |(&drawer, &seed): (&u64, &u64)| {
            let close = |(held, right): (&f32, f32)| (held - right).abs() < 1e-4;
            held.get(&chroma::id(drawer)).is_some_and(|held| held.iter().zip(chroma::vector(seed)).all(close))
        };
        held.len() == self.model.len() && self.model.iter().all(is_right)
    }

    /// Whether a Chroma on bare disk would hold what the model does.
    pub fn is_whole(&self) -> bool {
        self.chroma.load().is_some_and(|held| self.is_model(&held))
    }

    /// `palacefs check` or `heal`, with no guard.
    pub fn run(&self, repair: RepairMode) -> CollectionReport {
        let (dir, writer) = (self.chroma.dir(), &Default::default());
        let (db, state) = (&mut Direct::new(dir.join(DATABASE), Duration::ZERO), State::of(dir).unwrap());
        let context = &mut PalaceContext {
            dir,
            name: dir,
            db,
            state,
            home: self.chroma.home(),
            writer,
            events: &|_| {},
            sharing: crate::heal::Sharing::Exclusive,
        };
        heal_palace(context, repair, &Default::default()).collections.remove(0)
    }

    /// The palace is whole and called healthy, and the ledger has each vector too.
    pub fn assert_protected(&self) {
        let report = self.run(RepairMode::Inspect);
        let found = (self.is_whole(), report.status, report.in_ledger);
        assert_eq!(found, (true, Status::Healthy, self.model.len()), "{}", serde_json::json!(report));
    }

    pub fn logged(&self, verdict: Verdict) -> u64 {
        self.palace().root.audit.lock().counts().get(&verdict).copied().unwrap_or(0)
    }

    /// A name for the segment's directory that nothing has.
    pub fn name_aside(&mut self, mark: &str) -> String {
        format!("{SEGMENT}.{mark}-{}", self.newcomer().process.0)
    }
}
