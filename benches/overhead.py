"""Chroma's everyday work on bare disk, bindfs and palacefs, in turns, as ratios over bare disk."""

import contextlib
import os
import shutil
import sqlite3
import statistics
import subprocess
import time
from collections.abc import Callable
from pathlib import Path

from bench import BINARY, Bench, row, spread, unmount

# Another build of palacefs, to take the place of bindfs.
BEFORE = os.environ.get("PALACEFS_BEFORE")
PLACES = ["bare", "before" if BEFORE else "bindfs", "palacefs"]


def copies(bench: Bench, template: Path, name: str) -> dict[str, Path]:
    """The same palace in each of the three places. palacefs has every protection on, and a replica."""
    base = bench.home / name
    for place in ("bare", "before" if BEFORE else "source", "palacefs"):
        shutil.copytree(template, base / place / "palace", ignore=shutil.ignore_patterns(".palacefs"))
    if BEFORE:
        bench.cleanup.callback(unmount, base / "before")
        bench.measure(BEFORE, "mount", base / "before")
        bench.measure(BEFORE, "snapshot", "create", base / "before")
    else:
        bench.bindfs(base / "source", base / "bindfs")
    bench.mount(base / "palacefs")
    # The first automatic snapshot is taken once, and would be charged to whoever ran beside it.
    while not bench.ask("snapshot", "list", base / "palacefs")["snapshots"]:
        time.sleep(0.5)
    bench.add_replica(base / "palacefs/palace")
    subprocess.run(["sync", "-f", base], check=True)
    return {place: base / place / "palace" for place in PLACES}


def warm(palaces: dict[str, Path]) -> None:
    """Bare disk starts with the database in the page cache, having just been written. This does that for all three."""
    subprocess.run(["cat", *(palace / "chroma.sqlite3" for palace in palaces.values())], stdout=subprocess.DEVNULL)


def compare(
    title: str, rounds: int, work: Callable[[str, int], list[float]], places: list[str] = PLACES
) -> dict[str, list[float]]:
    """Round 0 warms up. Returns the seconds of every other call."""
    calls: dict[str, list[list[float]]] = {place: [] for place in places}
    for n in range(rounds + 1):
        for place in places[n % 3 :] + places[: n % 3]:
            calls[place].append(work(place, n))
    totals = {place: [sum(seconds) for seconds in calls[place][1:]] for place in places}
    pairs = [(place, "bare") for place in places[1:]] + [("palacefs", "before")] * ("before" in places)
    ratios = [spread([a / b for a, b in zip(totals[one], totals[other], strict=True)]) for one, other in pairs]
    row(title, f"{statistics.median(totals['bare']) / len(calls['bare'][1]) * 1000:.1f} ms", *ratios)
    return {place: [call for seconds in calls[place][1:] for call in seconds] for place in places}


def run(bench: Bench, count: int, rounds: int) -> None:
    template = bench.home / "template/palace"
    bench.generate(template, count, searchable_text=True)
    bench.measure(BINARY, "heal", template)
    palaces = copies(bench, template, "healthy")
    ratios = [f"{place} ÷ bare" for place in PLACES[1:]] + ["palacefs ÷ before"] * bool(BEFORE)
    row(f"{count:,} drawers", "bare, one call", *ratios)
    row(*["---"] * (2 + len(ratios)))
    warm(palaces)
    compare("cold open and first query", rounds, lambda place, _: [bench.cold_open(palaces[place])])
    chromas = {place: bench.chroma() for place in PLACES}
    for place in PLACES:
        chromas[place].do("open", palace=str(palaces[place]))
    compare("query", rounds, lambda place, n: chromas[place].do("query", start=n, calls=300, filtered=False))
    compare("filtered query", rounds, lambda place, n: chromas[place].do("query", start=n, calls=10, filtered=True))
    warm(palaces)
    compare(
        "adds in batches of 100",
        rounds,
        lambda place, n: chromas[place].do("add", start=10**7 + n * 1000, calls=10, size=100),
    )

    def open_after_persist(place: str, n: int) -> list[float]:
        chromas[place].do("add", start=2 * 10**7 + n * 1000, calls=1, size=1000)
        return [bench.cold_open(palaces[place])]

    compare("cold open, first after a persist", rounds, open_after_persist)
    singles = compare(
        "single adds", rounds, lambda place, n: chromas[place].do("add", start=10**8 + n * 200, calls=200, size=1)
    )
    p99 = {place: statistics.quantiles(singles[place], n=100)[98] for place in PLACES}
    row(
        "single adds, 99th percentile",
        f"{p99['bare'] * 1000:.1f} ms",
        *(f"{p99[place] / p99['bare']:.2f}" for place in PLACES[1:]),
    )
    for place in PLACES:
        chromas[place].close()
        with contextlib.closing(sqlite3.connect(palaces[place] / "chroma.sqlite3", timeout=60)) as db:
            db.execute("PRAGMA journal_mode = WAL")
        chromas[place] = bench.chroma()
        chromas[place].do("open", palace=str(palaces[place]))
    compare(
        "single adds in WAL mode",
        rounds,
        lambda place, n: chromas[place].do("add", start=2 * 10**8 + n * 100, calls=100, size=1),
    )
    if bench.ask("status", palaces["palacefs"])["interventions"]["absorbed"]:
        print("note: some persists were absorbed")


def backlog(bench: Bench, count: int, rounds: int) -> None:
    """A palace as MemPalace 3.3.5 makes it, whose records have never been persisted."""
    template = bench.home / "unflushed/palace"
    with contextlib.closing(bench.chroma()) as chroma:
        chroma.do("open", palace=str(template), threshold=50_000)
        chroma.do("add", start=0, calls=count // 5000, size=5000)
    palaces, start = copies(bench, template, "backlog"), time.perf_counter()
    while bench.ask("check", "--quick", palaces["palacefs"])["palaces"][0]["collections"][0]["in_queue"]:
        time.sleep(5)
    title = f"cold open, {count:,} never persisted, after {time.perf_counter() - start:.0f} s idle"
    compare(title, rounds, lambda place, _: [bench.cold_open(palaces[place])])
