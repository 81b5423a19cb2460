//! Brings the ledger level with the database: by the queue's rows while it has missed none, and otherwise by the facts
//! that a diagnosis has found.

use std::io;
use std::path::Path;

use serde::{Deserialize, Serialize};

use super::context::{Event, PalaceContext};
use super::diagnosis::{Case, Diagnosis};
use super::evidence::{Finding, Source};
use super::seal::Seal;
use crate::chroma::catalogue::{self, Collection};
use crate::chroma::fields::{Fields, TEXT};
use crate::chroma::names::DATABASE;
use crate::chroma::queue;
use crate::chroma::{SeqId, tables};
use crate::ledger::catalogues::Catalogues;
use crate::ledger::{Content, Home, Ledger, Origin, Record, Scope, catalogues, migration};
use crate::os::disk::{Stamp, if_found, with_suffix};
use crate::os::file::{Identity, Stat};
use crate::sqlite::{Database, Mode};
use crate::store::audit::Verdict;

/// How many drawers' fields are read in one transaction.
const DRAWERS_AT_ONCE: usize = 2000;
const COMPARED: &str = "compared.json";

/// The database's files as they are. While they stay so, nothing in the database has changed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct DatabaseFiles {
    stamps: [Option<Stamp>; 2],
    /// Tells a file that was emptied from a new one.
    identity: Option<Identity>,
}

impl DatabaseFiles {
    pub fn of(palace: &Path) -> io::Result<Self> {
        let database = palace.join(DATABASE);
        let (meta, log) = (if_found(database.lstat())?, Stamp::at(&with_suffix(&database, "-wal"))?);
        let stamps = [meta.as_ref().map(Stamp::of), log.filter(|log| log.len > 0)];
        Ok(Self { stamps, identity: meta.as_ref().map(Identity::of) })
    }

    /// As they were when the ledger was last known to have all that is in them. If its own files have changed since,
    /// only which file the database was.
    pub fn compared(home: &Home) -> Option<Self> {
        let (files, ledger): (Self, String) = home.recall(COMPARED)?;
        Some(if home.signature().is_ok_and(|now| now == ledger) { files } else { Self { stamps: [None; 2], ..files } })
    }

    pub fn note_compared(&self, home: &Home) {
        if Self::compared(home).as_ref() != Some(self) {
            let noted = home.signature().and_then(|ledger| home.remember(COMPARED, &(self, ledger)));
            noted.unwrap_or_else(|error| tracing::debug!("the next start will compare everything: {error}"));
        }
    }

    /// Notes only which file the database is.
    pub fn note_identity(self, home: &Home) {
        if !Self::compared(home).is_some_and(|known| known.is_same_file(&self)) {
            Self { stamps: [None; 2], ..self }.note_compared(home);
        }
    }

    pub fn is_same_file(&self, other: &Self) -> bool {
        self.identity == other.identity
    }
}

/// Whether a collection's file is gone or shorter than when it was sealed.
pub fn has_lost_bytes(home: &Home) -> anyhow::Result<bool> {
    for known in Catalogues::read(home)?.known().iter().filter(|known| known.dropped.is_none()) {
        let Some(sealed) = home.state().and_then(|state| Seal::load(state, known.listed.id)?.ledger) else { continue };
        if Ledger::new(home, known.listed.id, 0).stamp()?.is_none_or(|now| now.len < sealed.len) {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Gets the ledger ready to be written to.
pub fn prepare(context: &PalaceContext<'_>) -> anyhow::Result<()> {
    if migration::settle(&context.home)? {
        let reason = format!(
            "it is now in {}, and keeps the texts of deleted and overwritten drawers too, for as long as --grace says; `palacefs forget` erases one",
            context.home.shown().display()
        );
        (context.events)(Event::Notice { action: "upgrade the ledger".into(), verdict: Verdict::Reported, reason });
    }
    Ok(())
}

/// The same, and records the catalogue. On a full disk the work that needs no ledger goes on.
pub fn begin(context: &mut PalaceContext<'_>) -> anyhow::Result<()> {
    let file = context.dir.join(DATABASE);
    match prepare(context).and_then(|()| catalogues::record(&context.home, context.db, Mode::Read, &file)) {
        Err(error) if crate::os::disk::is_full(&error) => Ok(()),
        outcome => outcome,
    }
}

/// What is damaged in the ledger's files other than those of the `live` collections. With `mend` they are written anew.
pub(super) fn review_rest(home: &Home, live: &[Collection], mend: bool) -> anyhow::Result<Vec<String>> {
    let (mut ledgers, mut damage) = (Vec::from(Ledger::others(home)), Vec::new());
    for known in Catalogues::read(home).iter().flat_map(Catalogues::known) {
        let dimension = known.listed.dimension.filter(|_| live.iter().all(|one| one.id != known.listed.id));
        ledgers.extend(dimension.map(|dimension| Ledger::new(home, known.listed.id, dimension)));
    }
    for ledger in ledgers {
        let history = ledger.read_remains(Scope::All)?;
        damage.extend(ledger.damage(&history));
        if mend && !history.damaged.is_empty() && home.is_linked() {
            ledger.require_all_it_gives(&history)?;
            ledger.extend(&history, history.has_base.then(|| Ok(Record::anchor(None))).into_iter())?;
        }
    }
    Ok(damage)
}

/// Appends the collection's rows that the ledger lacks. False if they do not follow on from those that it has.
pub fn follow(context: &mut PalaceContext<'_>, collection: &Collection) -> anyhow::Result<bool> {
    prepare(context)?;
    let ledger = Ledger::of(&context.home, collection);
    ledger.revive()?;
    let Some(anchor) = ledger.read_some(Scope::Only(&|_| false))?.anchor else { return Ok(false) };
    let rows = queue::tail(context.db, collection, anchor.seq, Default::default())?.changes;
    anchor.rows_after(&rows).map_or(Ok(false), |rows| ledger.follow(Some(anchor), rows))
}

/// Runs `write`, which changes an unguarded palace through the queue alone, and records its rows without a comparison.
pub fn with_queued_writes<T>(
    context: &mut PalaceContext<'_>,
    write: impl FnOnce() -> anyhow::Result<T>,
) -> anyhow::Result<T> {
    let was_level = DatabaseFiles::compared(&context.home) == Some(DatabaseFiles::of(context.dir)?);
    let written = write()?;
    let mut record = || {
        let files = DatabaseFiles::of(context.dir)?;
        begin(context)?;
        let mut is_level = was_level;
        for collection in catalogue::read(context.db, Mode::Read)?.known()?.iter().filter(|one| one.dimension.is_some())
        {
            is_level &= follow(context, collection)?;
        }
        is_level.then(|| files.note_compared(&context.home));
        anyhow::Ok(())
    };
    record().unwrap_or_else(|error| tracing::warn!("the ledger is brought up to date later: {error:#}"));
    Ok(written)
}

/// The records that bring the ledger level with the database.
pub(super) fn facts<'a>(
    db: &'a mut dyn Database,
    diagnosis: &'a Diagnosis,
) -> impl Iterator<Item = io::Result<Record>> {
    let origin = if diagnosis.evidence.ledger.has_base { Origin::Comparison } else { Origin::Base };
    let batches = diagnosis.cases.chunks(DRAWERS_AT_ONCE).map(move |cases| {
        let cases: Vec<_> = cases.iter().filter(|case| !case.recorded || !case.described).collect();
        let ids: Vec<_> =
            cases.iter().filter(|case| case.drawer.in_tables.is_some()).map(|case| &case.drawer.id).collect();
        let read = (!ids.is_empty()).then(|| tables::read(db, Mode::Read, &diagnosis.collection, &ids));
        let mut stored = read.transpose().map_err(io::Error::other)?.unwrap_or_default();
        let record = |case: &&Case| {
            let fields = fields(case, stored.remove(&case.drawer.id));
            Ok(vector_fact(diagnosis, case)?.with_body(fields.as_ref().map(Fields::encode)).with_origin(origin))
        };
        Ok(cases.iter().map(record).collect::<Vec<_>>())
    });
    let vanished = diagnosis.has_mass_departure();
    let departed =
        diagnosis.departed.iter().map(move |id| Record::delete(id, diagnosis.numbering.head).vanished(vanished));
    let changed = batches.flat_map(|batch: io::Result<_>| batch.unwrap_or_else(|error| vec![Err(error)]));
    changed.chain(departed.chain([Record::anchor(diagnosis.anchor)]).map(Ok))
}

/// A drawer's fields as the waiting rows will leave them. `stored` was read after the diagnosis, and is of no use if
/// the drawer has got another text since.
fn fields(Case { drawer, .. }: &Case, stored: Option<(SeqId, Fields)>) -> Option<Fields> {
    let mut fields = match drawer.in_tables {
        Some(seq) => {
            stored
                .filter(|(found, fields)| *found == seq || fields.string(TEXT).map(queue::text_hash) == drawer.text)?
                .1
        }
        None => Fields::default(),
    };
    drawer.waiting.iter().all(|change| fields.merge(change)).then_some(fields)
}

fn vector_fact(Diagnosis { evidence, .. }: &Diagnosis, case: &Case) -> io::Result<Record> {
    let (id, seq, text) = (&case.drawer.id, case.drawer.seq, case.drawer.text);
    let last = evidence.ledger.current(id).map(|last| last.content);
    Ok(match &case.finding {
        None => Record::hole(id, seq, text),
        Some(_) if case.recorded => Record::touch(id, seq, text),
        Some(Finding { source: Source::Ledger(place), .. }) if last == Some(Content::Vector(*place)) => {
            Record::touch(id, seq, text)
        }
        Some(Finding { source, doubtful }) => {
            Record::put(id, seq, text, evidence.vector(id, source)?).doubted(*doubtful)
        }
    })
}
