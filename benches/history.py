"""What the ledger takes, and how long its commands do, beside Chroma's own work on the same drawers."""

import contextlib
import statistics
from pathlib import Path

import drawers
from bench import BINARY, Bench, megabytes, row, size_of, spread

BATCH = 5000


def run(bench: Bench, count: int, rounds: int) -> None:
    root = bench.home / "root"
    palace = root / "palace"
    with contextlib.closing(bench.chroma()) as chroma:
        chroma.do("open", palace=str(palace))
        adding = sum(chroma.do("add", start=0, calls=count // BATCH, size=BATCH))
    whole = size_of(palace)
    row(f"history of {count:,} drawers", "measured", "compared with")
    row(*["---"] * 3)
    first = bench.mount(root, "--snapshot-every=0s")
    row("first mount, with the base image", f"{first:.1f} s", "")
    ledger = size_of(bench.ledgers)
    row("the ledger", megabytes(ledger), f"{ledger / whole:.2f} x the palace")

    times: dict[str, list[float]] = {"cold open": [], "history --id": [], "undo --id": []}
    for n in range(rounds):
        name = drawers.name(n * count // rounds)
        with contextlib.closing(bench.chroma()) as chroma:
            times["cold open"] += chroma.do("open", palace=str(palace))
            chroma.do("delete", ids=[name])
            times["history --id"].append(bench.measure(BINARY, "history", "--id", name, palace)[0])
            times["undo --id"].append(bench.measure(BINARY, "undo", "--yes", "--id", name, palace)[0])
    cold = times.pop("cold open")
    for title, seconds in times.items():
        ratios = spread([a / b for a, b in zip(seconds, cold, strict=True)])
        row(title, f"{statistics.median(seconds):.2f} s", f"{ratios} x Chroma's cold open")

    bench.measure(BINARY, "unmount", root)
    restoring, _ = bench.measure(BINARY, "restore", "--to", bench.home / "restored", palace)
    row("restore", f"{restoring:.1f} s", f"{restoring / adding:.2f} x Chroma's adds in batches of {BATCH:,}")


def memory(bench: Bench, count: int) -> None:
    """Each command's peak, on an unmounted palace."""
    palace = bench.home / "root/palace"
    segment = bench.generate(palace, count, searchable_text=False, breadth=16)
    row(f"memory at {count:,} drawers", "measured", "compared with")
    row(*["---"] * 3)

    def peak(title: str, *arguments: str | Path) -> None:
        seconds, used = bench.measure(BINARY, *arguments, palace)
        row(title, f"{seconds:.1f} s, {megabytes(used)}", f"{used / size_of(segment):.2f} x the index")

    peak("heal, with a whole index and the base image", "heal", "--quick")
    with contextlib.closing(bench.chroma()) as chroma:
        chroma.do("open", palace=str(palace))
        chroma.do("delete", ids=[drawers.name(n) for n in range(BATCH)])
    peak("history, after use while unguarded", "history")
    peak("history --json", "history", "--json")
    peak("history --grep", "history", "--grep", drawers.text(0)[:40])
    peak("forget", "forget", "--id", drawers.name(0))
    peak(f"undo of {BATCH - 1:,} deletions", "undo", "--yes")
    peak("check", "check", "--quick")
    peak("restore --to", "restore", "--to", bench.home / "restored")
    with (palace / "chroma.sqlite3").open("r+b") as database:
        database.truncate(1 << 20)
    peak("heal of a database that was cut short", "heal", "--quick")
