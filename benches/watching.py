"""What a watcher costs the programs beside it, and how soon it has a lost index back."""

import contextlib
import json
import shutil
import sqlite3
import subprocess
import time
from pathlib import Path

import usage
from bench import BINARY, Bench, megabytes, row, size_of
from overhead import compare, warm

# The second shows how much two equal palaces differ.
PLACES = ["bare", "bare again", "watched"]
# A watcher shortens the queue 30 seconds after the last write, and frees its memory 30 seconds after that.
REST = 70
# Long enough for several of the looks that an idle watcher takes.
IDLE = 30


def segment(palace: Path) -> Path:
    with contextlib.closing(sqlite3.connect(palace / "chroma.sqlite3", timeout=600)) as db:
        return palace / str(db.execute("SELECT id FROM segments WHERE scope = 'VECTOR'").fetchone()[0])


def run(bench: Bench, count: int, rounds: int) -> None:
    template = bench.home / "template/palace"
    bench.generate(template, count, searchable_text=True)
    bench.measure(BINARY, "heal", template)
    palaces = {place: bench.home / place / "palace" for place in PLACES}
    for palace in palaces.values():
        shutil.copytree(template, palace, ignore=shutil.ignore_patterns(".palacefs"))
    watched = palaces["watched"]
    bench.cleanup.callback(bench.measure, BINARY, "unwatch", watched)
    bench.measure(BINARY, "watch", watched)
    while not bench.ask("snapshot", "list", watched)["snapshots"]:
        time.sleep(0.5)
    bench.add_replica(watched)
    subprocess.run(["sync", "-f", bench.home], check=True)
    pid = bench.ask("status", watched)["pid"]

    row(f"{count:,} drawers", "bare, one call", "bare again ÷ bare", "watched ÷ bare")
    row(*["---"] * 4)
    warm(palaces)
    chromas = {place: bench.chroma() for place in PLACES}
    for place in PLACES:
        chromas[place].do("open", palace=str(palaces[place]))
    compare("query", rounds, lambda at, n: chromas[at].do("query", start=n, calls=300, filtered=False), PLACES)
    compare(
        "adds in batches of 100",
        rounds,
        lambda at, n: chromas[at].do("add", start=10**7 + n * 1000, calls=10, size=100),
        PLACES,
    )
    compare(
        "single adds", rounds, lambda at, n: chromas[at].do("add", start=10**8 + n * 200, calls=200, size=1), PLACES
    )
    peaks = [usage.peak_bytes(chromas[place].process.pid) for place in PLACES]
    row("the writer's peak memory", megabytes(peaks[0]), *(f"{peak / peaks[0]:.2f}" for peak in peaks[1:]))
    (seal,) = watched.glob(".palacefs/seals/*.json")
    time.sleep(3)
    covered = json.loads(seal.read_text())["covered"]
    with usage.reads(pid) as read:
        chromas["watched"].do("add", start=10**9, calls=10, size=100)
        # The tracing slows the watcher down.
        while json.loads(seal.read_text())["covered"] == covered:
            time.sleep(0.1)
    index = segment(watched)
    share = sum(count for path, count in read.items() if path.parent == index) / size_of(index)
    assert share, "there was no persist"
    row("the part of the index that is read for 1,000 adds and their persist", "", "", f"{share:.2f}")
    for chroma in chromas.values():
        chroma.close()

    time.sleep(REST)
    used = usage.processor_seconds(pid)
    time.sleep(IDLE)
    idle = f"{megabytes(usage.resident_bytes(pid))}, {(usage.processor_seconds(pid) - used) / IDLE:.3%} of a core"
    row(f"the watcher, {REST} s later", "", "", idle)

    lost, start = segment(watched), time.perf_counter()
    shutil.rmtree(lost)
    while segment(watched) == lost:
        time.sleep(0.1)
    mending = time.perf_counter() - start
    bench.measure(BINARY, "unwatch", watched)
    shutil.rmtree(segment(watched))
    healing, _ = bench.measure(BINARY, "heal", watched)
    row("a lost index is back, by `heal` and by the watcher", f"{healing:.1f} s", "", f"{mending / healing:.2f}")
