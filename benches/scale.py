"""What palacefs's own work costs as a palace grows."""

import contextlib
import shutil
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import usage
from bench import BINARY, CHUNK, TOOLS, Bench, megabytes, row, size_of

SAMPLE = 200
REST = 35
WITH_FULL_TEXT = 100_000
# Before 3.44 it does not check a full-text index.
SQLITE = TOOLS / "sqlite/bin/sqlite3"


def run(bench: Bench, count: int) -> None:
    root = bench.home / "root"
    palace = root / "palace"
    segment = bench.generate(palace, count, searchable_text=count <= WITH_FULL_TEXT)
    row(f"{count:,} drawers", "measured", "compared with")
    row(*["---"] * 3)
    heal(bench, palace, segment, count)

    files = [palace / "chroma.sqlite3", *segment.iterdir(), *bench.ledgers.glob("*/*.log")]
    cat = min(bench.measure("cat", *files)[0] for _ in range(3))
    check, peak = min(bench.measure(BINARY, "check", "--quick", palace) for _ in range(3))
    row("check --quick", f"{check:.2f} s, {megabytes(peak)}", f"{check / cat:.1f} x `cat`")
    if count <= WITH_FULL_TEXT:
        own = min(bench.measure(SQLITE, files[0], "PRAGMA integrity_check")[0] for _ in range(3))
        check = min(bench.measure(BINARY, "check", palace)[0] for _ in range(3))
        row("check", f"{check:.1f} s", f"{check / own:.2f} x `sqlite3`'s integrity_check")

    shutil.rmtree(palace / ".palacefs")
    shutil.rmtree(bench.ledgers)
    first = bench.mount(root, "--snapshot-every=0s")
    row("first mount", f"{first:.2f} s, {megabytes(usage.peak_bytes(bench.ask('status', root)['pid']))}", "")
    bench.measure(BINARY, "unmount", root)
    start = time.perf_counter()
    bench.cold_open(palace)
    cold, mounts = time.perf_counter() - start, []
    for _ in range(3):
        mounts.append(bench.mount(root, "--snapshot-every=0s"))
        bench.measure(BINARY, "unmount", root)
    again = statistics.median(mounts)
    row("mount, unchanged", f"{again:.3f} s", f"{again / cold:.3f} x Chroma's cold open, with Python's start")

    bench.mount(root, "--snapshot-every=0s")
    snapshots(bench, palace, count)
    time.sleep(REST)
    pid = bench.ask("status", root)["pid"]
    time.sleep(1)
    before = usage.wake_ups(pid)
    time.sleep(5)
    resident, after = usage.resident_bytes(pid), usage.wake_ups(pid)
    row(f"daemon, {REST} s after those writes", megabytes(resident), f"{after - before} wake-ups in 5 s")


def heal(bench: Bench, palace: Path, segment: Path, count: int) -> None:
    seconds, peak = bench.measure(BINARY, "heal", "--quick", palace)
    size = size_of(segment)
    with contextlib.closing(bench.chroma()) as chroma:
        embedding = chroma.do("embed", count=SAMPLE)[0] / SAMPLE * count
        chroma.do("open", palace=str(palace))
        found = statistics.mean(chroma.do("found", start=0, count=min(count, CHUNK), step=20))
    row(
        "heal, whole rebuild",
        f"{seconds:.1f} s",
        f"{embedding / seconds:.0f} x faster than re-embedding ({count / embedding:.0f} a second)",
    )
    row("its peak memory", megabytes(peak), f"{peak / size:.2f} x the index")
    row("drawers that Chroma then finds first", f"{found:.3f}", "")


def snapshots(bench: Bench, palace: Path, count: int) -> None:
    seconds, peak = bench.measure(BINARY, "snapshot", "create", palace)
    with contextlib.closing(bench.chroma()) as chroma, ThreadPoolExecutor() as pool:
        chroma.do("open", palace=str(palace))
        chroma.do("add", start=10**7, calls=1 + count // 500_001, size=min(count // 100, 5000))
        bench.measure(BINARY, "snapshot", "create", palace)
        first, second = (snapshot["added_bytes"] for snapshot in bench.ask("snapshot", "list", palace)["snapshots"])
        taking, waits = pool.submit(bench.measure, BINARY, "snapshot", "create", palace), list[float]()
        # Slowly, so that no persist falls among these adds.
        while not taking.done() or not waits:
            waits += chroma.do("add", start=10**8 + len(waits), calls=1, size=1)
            time.sleep(count / 5e6)
        taking.result()
    row("first snapshot", f"{seconds:.1f} s, {megabytes(peak)}", f"takes {megabytes(first)}")
    row("snapshot after 1% more", f"takes {second / 1e6:.1f} MB", f"{second / first:.1%} of the first")
    row("slowest add during a snapshot", f"{max(waits):.2f} s", "")
