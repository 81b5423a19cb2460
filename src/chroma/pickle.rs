//! `index_metadata.pickle`: which drawer has which label.

mod machine;

use std::io::BufRead;

use machine::{Item, Machine};
use rustc_hash::FxHashMap;

use super::Dialect;
use super::header::Label;
use super::{DrawerId, Flaw, SeqId, require};

const KEYS: [&str; 6] =
    ["dimensionality", "total_elements_added", "max_seq_id", "id_to_label", "label_to_id", "id_to_seq_id"];
const CLASS: &str = "PersistentData";
const MODULE: &str = "chromadb.segment.impl.vector.local_persistent_hnsw";
/// The entries between two marks, as Python and Chroma both write them.
const BATCH: usize = 1000;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct IdMap {
    /// Chroma 1.x leaves this empty, but keeps a number that it finds.
    pub dimensionality: Option<u64>,
    /// The highest label ever given out. The next drawer gets the one after it.
    pub last_label: Label,
    pub labels: FxHashMap<DrawerId, Label>,
    /// The number of each drawer's last change. Only Chroma 0.6 and earlier write these.
    pub seqs: Option<FxHashMap<DrawerId, SeqId>>,
    /// Chroma 0.6 wrote it with no `max_seq_id`, and cannot load it unless the database has a watermark.
    pub needs_watermark: bool,
}

/// The two shapes of the file. Chroma 1.x reads both; 0.6 reads only its own.
#[derive(Clone, Copy, Debug)]
pub enum Form {
    Dict,
    /// 0.6 also wants a sequence number for each drawer.
    Instance(SeqId),
}

impl IdMap {
    #[tracing::instrument(level = "debug", skip_all)]
    pub fn parse(mut input: impl BufRead) -> Result<Self, Flaw> {
        let mut machine = Machine::default();
        let (top, is_instance) = match machine.run(&mut input)? {
            Item::Dict(top) => (top, false),
            Item::Instance(class, top) if &*class == CLASS => (top, true),
            _ => return Err(Flaw::Damaged("the pickle holds something other than an index's ids".into())),
        };
        let mut fields: [Option<Item>; 6] = Default::default();
        let mut stranger = None;
        for (key, value) in std::mem::take(&mut machine.dicts[top]) {
            let Item::Str(key) = key else { return Err(Flaw::Damaged("the pickle has a field with no name".into())) };
            match KEYS.iter().position(|known| **known == *key) {
                Some(at) => fields[at] = Some(value),
                None => stranger = Some(key),
            }
        }
        let [
            dimensionality,
            Some(Item::Int(last_label @ 0..)),
            watermark,
            Some(Item::Dict(forward)),
            Some(Item::Dict(backward)),
            Some(Item::Dict(seqs)),
        ] = fields
        else {
            return Err(Flaw::Damaged("the pickle lacks a field that Chroma needs".into()));
        };
        if let Some(key) = stranger {
            return Err(Flaw::Unknown(format!("the pickle has a field {key:?} that palacefs does not know")));
        }
        let dimensionality = match dimensionality {
            None | Some(Item::None) => None,
            Some(Item::Int(number @ 1..)) => Some(number as u64),
            Some(_) => return Err(Flaw::Damaged("the pickle's dimensionality is no positive number".into())),
        };
        let forward = std::mem::take(&mut machine.dicts[forward]);
        let (count, backward) = (forward.len(), &machine.dicts[backward]);
        let mut labels = FxHashMap::with_capacity_and_hasher(count, Default::default());
        labels.extend(forward.into_iter().filter_map(|(id, label)| pair(id, label)));
        let agrees = |entry: &(Item, Item)| match entry {
            (Item::Int(label), Item::Str(id)) => labels.get(id) == Some(&label.cast_unsigned()),
            _ => false,
        };
        require!(
            labels.len() == count && backward.len() == count && backward.iter().all(agrees),
            "the pickle's two maps between ids and labels disagree"
        );
        let seqs = std::mem::take(&mut machine.dicts[seqs]).into_iter().filter_map(|(id, seq)| pair(id, seq));
        let seqs = is_instance.then(|| seqs.map(|(id, seq)| (id, SeqId(seq))).collect());
        let needs_watermark = is_instance && watermark.is_none();
        Ok(Self { dimensionality, last_label: last_label as u64, labels, seqs, needs_watermark })
    }

    /// For an index that holds the changes up to `covered`, in the form that this Chroma reads.
    pub fn encode_for(&self, dialect: Dialect, covered: SeqId) -> Vec<u8> {
        self.encode(if dialect == Dialect::Python { Form::Instance(covered) } else { Form::Dict })
    }

    pub fn encode(&self, form: Form) -> Vec<u8> {
        let mut out = b"\x80\x03".to_vec();
        if let Form::Instance(_) = form {
            out.extend(format!("c{MODULE}\n{CLASS}\n)").bytes().chain([0x81]));
        }
        out.extend(b"}(");
        put_str(&mut out, KEYS[0]);
        match self.dimensionality {
            Some(number) => put_int(&mut out, number),
            None => out.push(b'N'),
        }
        put_str(&mut out, KEYS[1]);
        put_int(&mut out, self.last_label);
        put_str(&mut out, KEYS[2]);
        match form {
            Form::Dict => out.push(b'N'),
            // 0.6 takes this for the watermark if the database has none.
            Form::Instance(_) => put_int(&mut out, 0),
        }
        self.put_dict(&mut out, KEYS[3], |out, id, label| {
            put_str(out, id);
            put_int(out, label);
        });
        self.put_dict(&mut out, KEYS[4], |out, id, label| {
            put_int(out, label);
            put_str(out, id);
        });
        match form {
            Form::Dict => {
                put_str(&mut out, KEYS[5]);
                out.extend(b"}u.");
            }
            Form::Instance(seq) => {
                self.put_dict(&mut out, KEYS[5], |out, id, _| {
                    put_str(out, id);
                    put_int(out, seq.0);
                });
                out.extend(b"ub.");
            }
        }
        out
    }

    fn put_dict(&self, out: &mut Vec<u8>, key: &str, put: impl Fn(&mut Vec<u8>, &str, Label)) {
        put_str(out, key);
        out.extend(b"}(");
        for (n, (id, label)) in self.labels.iter().enumerate() {
            if n > 0 && n % BATCH == 0 {
                out.extend(b"u(");
            }
            put(out, id, *label);
        }
        out.push(b'u');
    }
}

fn put_str(out: &mut Vec<u8>, text: &str) {
    out.push(b'X');
    out.extend((text.len() as u32).to_le_bytes());
    out.extend(text.as_bytes());
}

fn put_int(out: &mut Vec<u8>, number: u64) {
    match i32::try_from(number) {
        Ok(small) => out.extend([b'J'].into_iter().chain(small.to_le_bytes())),
        Err(_) => out.extend([0x8a, 8].into_iter().chain(number.to_le_bytes())),
    }
}

fn pair(id: Item, label: Item) -> Option<(DrawerId, Label)> {
    match (id, label) {
        (Item::Str(id), Item::Int(label @ 0..)) => Some((id, label as u64)),
        _ => None,
    }
}

/// What is wrong with the beginning of a whole pickle.
pub fn cut_short() -> Flaw {
    Flaw::Damaged("the pickle is cut short".into())
}

/// The envelope: whether these can be the first and last bytes of a whole pickle.
pub fn starts_whole(head: &[u8]) -> bool {
    head.first() == Some(&0x80)
}

pub fn ends_whole(tail: &[u8]) -> bool {
    matches!(tail, [.., b'u' | b'b' | b's', b'.'])
}

/// Chroma 1.x's pickle with a number in place of its `dimensionality: None`, and all else as it was.
pub fn with_dimensionality(pickle: &[u8], dimension: usize) -> Option<Vec<u8>> {
    const START: &[u8] = b"\x80\x03}(X\x0e\0\0\0dimensionality";
    let rest = pickle.strip_prefix(START)?.strip_prefix(b"N")?;
    let mut out = START.to_vec();
    put_int(&mut out, dimension as u64);
    out.extend(rest);
    Some(out)
}

/// Whatever mapping survives in a damaged pickle. An id or a label with two different partners is left out.
pub fn salvage(bytes: &[u8]) -> FxHashMap<Label, DrawerId> {
    let mut rest = bytes;
    let mut machine = Machine::default();
    let whole = machine.run(&mut rest).is_ok();
    let mut pairs = before_damage(machine, whole);
    if !whole {
        pairs.extend(after_damage(rest));
    }
    pairs.sort_unstable();
    pairs.dedup();
    let mut uses: FxHashMap<Label, u32> = FxHashMap::default();
    for (_, label) in &pairs {
        *uses.entry(*label).or_default() += 1;
    }
    let lone = pairs.chunk_by(|a, b| a.0 == b.0).filter_map(|group| if let [only] = group { Some(only) } else { None });
    lone.filter(|(_, label)| uses[label] == 1).map(|(id, label)| (*label, id.clone())).collect()
}

fn before_damage(mut machine: Machine, whole: bool) -> Vec<(DrawerId, Label)> {
    // A dict is known by the key just before it: `id_to_seq_id` has the same shape as `id_to_label`.
    let top = machine.dicts.first().into_iter().flatten().map(|(key, value)| [key.clone(), value.clone()]);
    let named: Vec<_> =
        top.chain(machine.stack.array_windows().cloned()).filter(|[_, v]| matches!(v, Item::Dict(_))).collect();
    if let Some(mark) = machine.stack.iter().rposition(|item| *item == Item::Mark)
        && let Some(&Item::Dict(open @ 1..)) = mark.checked_sub(1).map(|below| &machine.stack[below])
    {
        let unfinished =
            machine.stack[mark + 1..].as_chunks().0.iter().map(|[key, value]| (key.clone(), value.clone()));
        machine.dicts[open].extend(unfinished);
    }
    if !whole && !machine.ran_out {
        // The damage may have begun inside the last entry that could still be read.
        machine.dicts.last_mut().and_then(Vec::pop);
    }
    let mut pairs = Vec::new();
    for entry in named {
        let [Item::Str(key), Item::Dict(dict)] = entry else { continue };
        let entries = std::mem::take(&mut machine.dicts[dict]).into_iter();
        match &*key {
            "id_to_label" => pairs.extend(entries.filter_map(|(id, label)| pair(id, label))),
            "label_to_id" => pairs.extend(entries.filter_map(|(label, id)| pair(id, label))),
            _ => {}
        }
    }
    pairs
}

/// Whole batches of `label_to_id` in Chroma 1.x's form. No other batch starts with a number.
fn after_damage(mut rest: &[u8]) -> Vec<(DrawerId, Label)> {
    fn entry(bytes: &[u8]) -> Option<((DrawerId, Label), &[u8])> {
        let (label, bytes) = bytes.strip_prefix(b"J")?.split_first_chunk()?;
        let (len, bytes) = bytes.strip_prefix(b"X")?.split_first_chunk()?;
        let (id, bytes) = bytes.split_at_checked(u32::from_le_bytes(*len) as usize)?;
        Some(((std::str::from_utf8(id).ok()?.into(), u32::from_le_bytes(*label).into()), bytes))
    }
    let mut pairs = Vec::new();
    while let Some(start) = rest.windows(3).position(|window| matches!(window, b"u(J" | b"}(J")) {
        rest = &rest[start + 2..];
        let before = pairs.len();
        while let Some((pair, after)) = entry(rest) {
            pairs.push(pair);
            rest = after;
        }
        if !rest.starts_with(b"u") && pairs.len() > before {
            pairs.pop();
        }
    }
    pairs
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn id_map() -> impl Strategy<Value = IdMap> {
        (prop::collection::btree_set(".{1,12}", 0..30), prop::option::of(1..4096u64)).prop_map(
            |(ids, dimensionality)| {
                let labels: FxHashMap<_, _> = ids.into_iter().map(DrawerId::from).zip(1..).collect();
                IdMap { dimensionality, last_label: labels.len() as u64 + 3, labels, ..IdMap::default() }
            },
        )
    }

    fn form() -> impl Strategy<Value = Form> {
        prop_oneof![Just(Form::Dict), Just(Form::Instance(SeqId(7)))]
    }

    fn numbered(count: u64) -> IdMap {
        IdMap {
            last_label: count,
            labels: (1..=count).map(|n| (format!("d{n}").into(), n)).collect(),
            ..IdMap::default()
        }
    }

    #[test]
    fn a_pickle_that_calls_a_function_is_damage() {
        let flaw = IdMap::parse(&b"\x80\x03cos\nsystem\n)R."[..]).unwrap_err();
        assert_eq!(flaw, Flaw::Damaged("the pickle asks for code to be run, which an index never does".into()));
    }

    #[test]
    fn a_later_protocol_or_a_new_field_is_unknown() {
        assert!(matches!(IdMap::parse(&b"\x80\x06}."[..]), Err(Flaw::Unknown(_))));
        let mut bytes = numbered(2).encode(Form::Dict);
        bytes.splice(4..4, *b"X\x03\0\0\0newN");
        assert!(matches!(IdMap::parse(&bytes[..]), Err(Flaw::Unknown(_))));
    }

    #[test]
    fn endless_input_is_refused_early() {
        for byte in [0, b'(', b'}', b'N', 0x94] {
            let input = std::io::Read::chain(&b"\x80\x03N"[..], std::io::repeat(byte));
            assert!(matches!(IdMap::parse(std::io::BufReader::new(input)), Err(Flaw::Damaged(_))));
        }
    }

    #[test]
    fn either_half_of_a_pickle_yields_the_whole_mapping() {
        let bytes = numbered(2500).encode(Form::Dict);
        assert_eq!(salvage(&bytes[..bytes.len() * 3 / 4]).len(), 2500);
        let mut holed = bytes.clone();
        holed[..bytes.len() / 4].fill(0);
        assert_eq!(salvage(&holed).len(), 2500);
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn ids_read_back_as_written(map in id_map(), form in form()) {
            let bytes = map.encode(form);
            prop_assert!(starts_whole(&bytes) && ends_whole(&bytes));
            let seqs = matches!(form, Form::Instance(_)).then(|| map.labels.keys().map(|id| (id.clone(), SeqId(7))).collect());
            prop_assert_eq!(IdMap::parse(&bytes[..]), Ok(IdMap { seqs, ..map }));
        }

        #[test]
        fn a_torn_pickle_is_damage_and_yields_only_true_pairs(map in id_map(), form in form(), cut: prop::sample::Index) {
            let bytes = map.encode(form);
            let torn = &bytes[..cut.index(bytes.len())];
            prop_assert!(matches!(IdMap::parse(torn), Err(Flaw::Damaged(_))));
            for (label, id) in salvage(torn) {
                prop_assert_eq!(map.labels.get(&id), Some(&label));
            }
        }

        #[test]
        fn a_zeroed_stretch_never_gives_a_drawer_another_label(map in id_map(), form in form(), at: prop::sample::Index) {
            let mut bytes = map.encode(form);
            let start = at.index(bytes.len());
            bytes[start..].iter_mut().take(64).for_each(|byte| *byte = 0);
            for (label, id) in salvage(&bytes) {
                prop_assert!(map.labels.get(&id).is_none_or(|known| *known == label));
            }
        }

        #[test]
        fn one_altered_byte_never_changes_an_accepted_mapping(map in id_map(), at: prop::sample::Index, byte: u8) {
            let mut bytes = map.encode(Form::Dict);
            *at.get_mut(&mut bytes) = byte;
            if let Ok(parsed) = IdMap::parse(&bytes[..]) {
                prop_assert_eq!(parsed.labels, map.labels);
            }
        }
    }
}
