use std::path::Path;

use proptest::prelude::*;

use super::*;
use crate::chroma::header::{Geometry, Header};
use crate::chroma::index::{Files, Fingerprint, Health, Index};
use crate::chroma::names::{DATABASE, Part};
use crate::chroma::pickle::Form;
use crate::chroma::salvage::Salvage;
use crate::chroma::vector::Space;
use crate::index::draft::{Draft, WriterLock, patch};

const GEOMETRY: Geometry = Geometry { dimension: 6, m: 4 };

fn vector(seed: u64) -> Vector {
    let mut random = fastrand::Rng::with_seed(seed);
    (0..GEOMETRY.dimension).map(|_| random.f32() * 4.0 - 2.0).collect()
}

fn id(n: u64) -> DrawerId {
    format!("d{n}").into()
}

fn publish(palace: &Path, fill: impl FnOnce(&mut Draft) -> IndexMetadata) -> Index {
    std::fs::write(palace.join(DATABASE), "").unwrap();
    let live = palace.join("live");
    let before: Fingerprint = Files::open(&live).unwrap().fingerprint().unwrap();
    let mut draft = Draft::at(palace.join("spare"), &live).unwrap();
    let metadata = fill(&mut draft);
    draft.describe(&metadata, &metadata.ids.encode(Form::Dict)).unwrap();
    draft.publish(before, &WriterLock::default()).unwrap();
    match Files::open(&live).unwrap().validate(Some(GEOMETRY.dimension)).unwrap() {
        Health::Sound(index) => *index,
        Health::Flawed(flaw) => panic!("{flaw}"),
        Health::Unflushed => panic!("nothing was published"),
    }
}

fn built(palace: &Path, space: Space, count: u64) -> Index {
    let ids: Vec<_> = (0..count).map(id).collect();
    let fetch = |n| Ok(space.store(&vector(n as u64)));
    publish(palace, |draft| {
        build(Header::empty(GEOMETRY, 50), space, &ids, &fetch, draft.create(Part::Data).unwrap(), &|_, _| {}).unwrap()
    })
}

fn space() -> impl Strategy<Value = Space> {
    prop::sample::select(&[Space::Cosine, Space::L2, Space::Ip][..])
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 40, ..crate::seeded() })]

    #[test]
    fn any_series_of_grafts_leaves_a_valid_index_of_the_right_vectors(
        space in space(),
        count in 1..300u64,
        rounds in prop::collection::vec(prop::collection::btree_map(0..400u64, any::<Option<u64>>(), 0..60), 0..4),
    ) {
        let palace = tempfile::tempdir().unwrap();
        let mut index = built(palace.path(), space, count);
        let mut model: BTreeMap<_, _> = (0..count).map(|n| (n, Some(n))).collect();
        for round in rounds {
            let edits: Vec<_> = round.iter().map(|(&n, seed)| (id(n), seed.map(vector))).collect();
            model.extend(round);
            index = publish(palace.path(), |draft| {
                let revision = graft(&index, space, &edits, &|_, _| {}).unwrap();
                patch(&draft.follow(&index, None).unwrap(), GEOMETRY, &revision.records).unwrap();
                revision.metadata
            });
        }
        prop_assert_eq!(index.metadata.ids.labels.len(), model.values().flatten().count());
        for (n, seed) in model.into_iter().filter_map(|(n, seed)| Some((n, seed?))) {
            prop_assert!(space.holds(&index.stored(index.metadata.slot(&id(n)).unwrap()).unwrap(), &vector(seed)));
        }
    }

    #[test]
    fn a_cut_file_is_damage_and_salvage_gives_only_true_vectors(space in space(), part in 0..5usize, cut: prop::sample::Index) {
        let palace = tempfile::tempdir().unwrap();
        built(palace.path(), space, 50);
        let (live, part) = (palace.path().join("live"), Part::ALL[part]);
        let bytes = std::fs::read(live.join(part.name())).unwrap();
        std::fs::write(live.join(part.name()), &bytes[..cut.index(bytes.len())]).unwrap();
        let files = Files::open(&live).unwrap();
        prop_assert!(matches!(files.validate(None).unwrap(), Health::Flawed(_)));

        let salvage = Salvage::read(files, GEOMETRY).unwrap();
        let found: Vec<_> = (0..50).filter_map(|n| Some((n, salvage.stored(&id(n)).unwrap()?))).collect();
        prop_assert!(found.len() == 50 || matches!(part, Part::Data | Part::Pickle));
        for (n, stored) in found {
            prop_assert_eq!(stored.values, space.store(&vector(n)).values);
        }
    }
}
