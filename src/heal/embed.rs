//! The last resort for vectors that have no copy: a user's command that embeds their drawers' texts again.

use std::io::{BufRead, BufReader, BufWriter, Write};
use std::process::Stdio;

use anyhow::{Context, bail, ensure};
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use super::diagnosis::Diagnosis;
use crate::chroma::catalogue::Collection;
use crate::chroma::vector::{Space, Vector, dot};
use crate::chroma::{DrawerId, TextHash, queue};
use crate::os::processes;
use crate::sqlite::Database;

const SAMPLES: usize = 5;
/// The same model on another processor stays far within this share of a vector's length; another model is far outside.
const TOLERANCE: f32 = 0.02;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Sample {
    id: DrawerId,
    vector: Vector,
}

/// A few drawers with a text and a certain vector, from the oldest to the newest.
pub fn samples(diagnosis: &Diagnosis) -> Vec<Sample> {
    let sure = diagnosis
        .found()
        .filter(|(case, _)| case.drawer.text.is_some() && case.finding.as_ref().is_some_and(|f| !f.doubtful));
    let sure: Vec<_> = sure.collect();
    let chosen = sure.iter().step_by(sure.len().div_ceil(SAMPLES).max(1));
    let sample =
        |id: &DrawerId, source| Some(Sample { id: id.clone(), vector: diagnosis.evidence.vector(id, source).ok()? });
    let finite = |sample: &Sample| dot(&sample.vector, &sample.vector).is_finite();
    chosen.filter_map(|(case, source)| sample(&case.drawer.id, source)).filter(finite).collect()
}

/// Vectors for those of the `lost` drawers that have a text, once the command has reproduced the `samples`.
pub fn embed(
    command: &str,
    db: &mut dyn Database,
    collection: &Collection,
    samples: &[Sample],
    lost: &[DrawerId],
    progress: &dyn Fn(usize, usize),
) -> anyhow::Result<FxHashMap<DrawerId, (TextHash, Vector)>> {
    let known = queue::texts(db, collection, &samples.iter().map(|sample| sample.id.clone()).collect::<Vec<_>>())?;
    let answers = run(command, &known, collection, &|_, _| {})?;
    for (sample, (_, vector)) in samples.iter().filter_map(|sample| Some((sample, answers.get(&sample.id)?))) {
        let space = collection.parameters.space;
        let (expected, found) = (space.store(&sample.vector).values, space.store(vector).values);
        ensure!(
            Space::L2.distance(&expected, &found).sqrt() <= TOLERANCE * dot(&expected, &expected).sqrt(),
            "the command does not reproduce the known vector of {:?}, so it is not this collection's embedder",
            sample.id
        );
    }
    run(command, &queue::texts(db, collection, lost)?, collection, progress)
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Answer {
    Named {
        id: Option<DrawerId>,
        #[serde(alias = "embedding")]
        vector: Vector,
    },
    Bare(Vector),
}

fn run(
    command: &str,
    texts: &[(DrawerId, String)],
    collection: &Collection,
    progress: &dyn Fn(usize, usize),
) -> anyhow::Result<FxHashMap<DrawerId, (TextHash, Vector)>> {
    if texts.is_empty() {
        return Ok(FxHashMap::default());
    }
    let child = processes::shell(command).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
    let mut child = child.context("cannot start the shell")?;
    let (input, output) = child.stdin.take().zip(child.stdout.take()).context("the command has no pipes")?;
    let vectors = std::thread::scope(|scope| {
        // A command that stops reading shows by its exit status or its missing answers.
        scope.spawn(|| {
            let mut input = BufWriter::new(input);
            texts.iter().try_for_each(|(id, text)| writeln!(input, "{}", serde_json::json!({ "id": id, "text": text })))
        });
        let vectors = read_answers(BufReader::new(output), texts, collection, progress);
        if vectors.is_err() {
            let _ = child.kill();
        }
        vectors
    });
    let (status, vectors) = (child.wait()?, vectors?);
    ensure!(status.success(), "the command failed ({status})");
    ensure!(vectors.len() == texts.len(), "the command answered for {} of {} texts", vectors.len(), texts.len());
    Ok(vectors)
}

fn read_answers(
    output: impl BufRead,
    texts: &[(DrawerId, String)],
    collection: &Collection,
    progress: &dyn Fn(usize, usize),
) -> anyhow::Result<FxHashMap<DrawerId, (TextHash, Vector)>> {
    let mut asked: FxHashMap<_, _> = texts.iter().map(|(id, text)| (id, queue::text_hash(text))).collect();
    let mut vectors = FxHashMap::default();
    for (number, line) in (1..).zip(output.lines()) {
        let line = line.with_context(|| format!("cannot read line {number} from the command"))?;
        let line = line.trim_start_matches('\u{feff}').trim();
        if line.is_empty() {
            continue;
        }
        let (id, vector) = match serde_json::from_str(line) {
            Ok(Answer::Named { id, vector }) => (id, vector),
            Ok(Answer::Bare(vector)) => (None, vector),
            Err(_) => bail!(r#"line {number} from the command is not {{"id": ..., "vector": [...]}}"#),
        };
        let id = id.or_else(|| texts.get(vectors.len()).map(|(id, _)| id.clone())).unwrap_or_default();
        let text = asked
            .remove(&id)
            .with_context(|| format!("line {number} from the command answers for {id:?}, unasked or twice"))?;
        let dimension = collection.geometry().dimension;
        ensure!(
            vector.len() == dimension,
            "the command gave {id:?} {} dimensions; the collection has {dimension}",
            vector.len()
        );
        ensure!(dot(&vector, &vector).is_finite(), "the command gave {id:?} numbers that are out of range");
        vectors.insert(id, (text, vector));
        progress(vectors.len(), texts.len());
    }
    Ok(vectors)
}
