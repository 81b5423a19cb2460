use std::collections::BTreeMap;

use proptest::prelude::*;

use super::*;
use crate::chroma::fields::Fields;
use crate::chroma::queue::{Operation, RowKind};
use crate::chroma::vector::Vector;
use crate::chroma::{DrawerId, SeqId};

const COLLECTION: CollectionId = CollectionId(uuid::uuid!("d612d770-b0d8-457f-9cba-b1815e0c7196"));

fn scratch(dimension: usize) -> (tempfile::TempDir, Ledger) {
    let dir = tempfile::tempdir().unwrap();
    let location = Location { chosen: Some(dir.path().join("ledgers")), ..Location::default() };
    let ledger = Ledger::new(&Home::find(dir.path(), &location).unwrap(), COLLECTION, dimension);
    (dir, ledger)
}

/// Rows on five drawers. A row's vector is its sequence number, and so are its time and the one field that it sets.
fn changes() -> impl Strategy<Value = Vec<Change>> {
    prop::collection::vec((0..5u8, 0..5u8), 1..60).prop_map(|rows| {
        let change = |(seq, (id, code)): (u64, (u8, u8))| {
            let vector = Vector::from([seq as f32]);
            let operations = [
                Operation::Add(vector.clone()),
                Operation::Update(vector.clone()),
                Operation::Upsert(vector),
                Operation::Touch,
                Operation::Delete,
            ];
            let operation = operations[usize::from(code)].clone();
            Change {
                seq: SeqId(seq),
                id: format!("d{id}").into(),
                operation,
                text: None,
                metadata: format!(r#"{{"k{}":{seq}}}"#, seq % 3).as_bytes().into(),
                time: Some(seq),
                torn: false,
                dimension: None,
                digest: seq,
            }
        };
        (1..).zip(rows).map(change).collect()
    })
}

type Model = BTreeMap<DrawerId, (SeqId, f32)>;

fn model(changes: &[Change]) -> Model {
    let mut drawers = Model::new();
    for Change { seq, id, operation, .. } in changes {
        match (operation, drawers.get(id).copied()) {
            (Operation::Add(v), None) | (Operation::Update(v), Some(_)) | (Operation::Upsert(v), _) => {
                drawers.insert(id.clone(), (*seq, v[0]))
            }
            (Operation::Touch, Some((_, value))) => drawers.insert(id.clone(), (*seq, value)),
            (Operation::Delete, _) => drawers.remove(id),
            _ => None,
        };
    }
    drawers
}

fn fill(ledger: &Ledger, changes: &[Change]) {
    let mut stamp = ledger.append(None, 0, std::iter::empty()).unwrap();
    for batch in changes.chunks(7) {
        stamp = ledger.append(Some(stamp), stamp.len, batch.iter().map(|change| Ok(change.into()))).unwrap();
    }
}

/// The fields that a drawer has after the row with this number.
fn fields_after(changes: &[Change], id: &DrawerId, seq: SeqId) -> Fields {
    let mut fields = Fields::default();
    for (n, change) in changes[..seq.0 as usize].iter().enumerate().filter(|(_, change)| change.id == *id) {
        match change.operation.kind() {
            RowKind::Delete => fields = Fields::default(),
            kind if kind.applies(model(&changes[..n]).contains_key(id)) => assert!(fields.merge(&change.metadata)),
            _ => {}
        }
    }
    fields
}

fn value(history: &History, version: &Version) -> Option<f32> {
    if let Content::Vector(place) = version.content { Some(history.vector(place).unwrap()[0]) } else { None }
}

fn current(history: &History) -> Model {
    let entry =
        |id: &DrawerId| history.current(id).and_then(|last| Some((id.clone(), (last.seq, value(history, last)?))));
    history.live().filter_map(entry).collect()
}

#[test]
fn a_newer_format_is_refused_by_name() {
    let (_dir, ledger) = scratch(1);
    fill(&ledger, &[]);
    fs::write(ledger.path(), frames::heading(3, COLLECTION, 1)).unwrap();
    let error = ledger.read().err().unwrap().to_string();
    assert_eq!(error, "the ledger has format 3, and this palacefs reads up to 2; upgrade palacefs");
}

#[test]
fn a_compacted_ledger_is_within_a_tenth_of_its_vectors() {
    let (_dir, ledger) = scratch(384);
    let put =
        |n: u64| Ok(Record::put(&format!("drawer_{:057}", n % 100).into(), SeqId(n), None, vec![n as f32; 384].into()));
    ledger.append(None, 0, (0..500).map(put)).unwrap();
    ledger.compact(&ledger.read().unwrap(), Retention { cutoff: u64::MAX, acknowledged: 0 }, |_| true).unwrap();
    assert!(ledger.stamp().unwrap().unwrap().len < 100 * 384 * 4 * 11 / 10);
    assert_eq!(ledger.read().unwrap().live().count(), 100);
}

#[test]
fn a_drawer_that_vanished_or_has_no_vector_keeps_its_old_ones() {
    let (_dir, ledger) = scratch(1);
    let [vanished, deleted, hole] = ["vanished", "deleted", "hole"].map(DrawerId::from);
    let puts = [&vanished, &deleted, &hole].map(|id| Record::put(id, SeqId(1), None, [1.0].into()));
    let ends = [
        Record::delete(&vanished, SeqId(2)).vanished(true),
        Record::delete(&deleted, SeqId(2)),
        Record::hole(&hole, SeqId(2), None),
    ];
    ledger.append(None, 0, puts.into_iter().chain(ends).map(|record| Ok(record.dated(5)))).unwrap();
    for (acknowledged, left) in [(4, [2, 0, 2]), (5, [0, 0, 2])] {
        let retention = Retention { cutoff: 9, acknowledged };
        ledger.compact(&ledger.read().unwrap(), retention, |_| true).unwrap();
        let history = ledger.read().unwrap();
        assert_eq!([&vanished, &deleted, &hole].map(|id| history.versions(id).len()), left);
        assert_eq!(history.superseded_since(retention), None);
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 64, ..crate::seeded() })]

    #[test]
    fn compaction_keeps_every_state_since_the_cutoff_and_no_older_vector(changes in changes(), cutoff: prop::sample::Index) {
        let (_dir, ledger) = scratch(1);
        fill(&ledger, &changes);
        prop_assert_eq!(current(&ledger.read().unwrap()), model(&changes));

        let cutoff = cutoff.index(changes.len() + 1);
        ledger.compact(&ledger.read().unwrap(), Retention { cutoff: cutoff as u64, acknowledged: 0 }, |_| true).unwrap();
        let history = ledger.read().unwrap();
        prop_assert_eq!(current(&history), model(&changes));
        let needed: Vec<_> = (cutoff..=changes.len()).flat_map(|end| model(&changes[..end])).collect();
        for (id, (seq, vector)) in &needed {
            prop_assert!(history.versions(id).iter().any(|v| v.seq == *seq && value(&history, v) == Some(*vector)));
            let versions = history.versions(id);
            let end = versions.iter().position(|version| version.seq == *seq).unwrap();
            prop_assert_eq!(history.reader().fields(&versions[..=end]).unwrap(), Some(fields_after(&changes, id, *seq)));
        }
        for held in history.all().flat_map(|(_, versions)| versions).filter_map(|version| value(&history, version)) {
            prop_assert!(needed.iter().any(|(_, (_, vector))| *vector == held));
        }
    }

    #[test]
    fn a_torn_tail_is_a_shorter_history_and_no_damage(changes in changes(), cut: prop::sample::Index) {
        let (_dir, ledger) = scratch(1);
        fill(&ledger, &changes);
        let bytes = fs::read(ledger.path()).unwrap();
        fs::write(ledger.path(), &bytes[..cut.index(bytes.len())]).unwrap();
        let history = ledger.read().unwrap();
        prop_assert_eq!(&history.damaged, &[]);
        prop_assert!((0..changes.len()).any(|end| current(&history) == model(&changes[..end])));
    }

    #[test]
    fn damage_never_gives_a_version_the_wrong_vector(changes in changes(), at: prop::sample::Index, flip in 1..=255u8) {
        let (_dir, ledger) = scratch(1);
        fill(&ledger, &changes);
        let mut bytes = fs::read(ledger.path()).unwrap();
        let whole = bytes.len() as u64;
        *at.get_mut(&mut bytes) ^= flip;
        fs::write(ledger.path(), bytes).unwrap();
        let history = ledger.read().unwrap();
        prop_assert!(!history.damaged.is_empty() || history.end < whole);
        for (id, (seq, vector)) in model(&changes) {
            for version in history.versions(&id).iter().filter(|version| version.seq == seq) {
                prop_assert!(value(&history, version).is_none_or(|held| held == vector));
            }
        }
    }
}
