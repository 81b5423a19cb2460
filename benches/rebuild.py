"""The graphs that palacefs builds, beside Chroma's own."""

import contextlib
import shutil
import statistics
from pathlib import Path

from bench import BINARY, Bench, row, spread


def replay(bench: Bench, count: int, rounds: int) -> None:
    """A whole heal beside Chroma's replay of the same vectors: with no graph, and with one that lacks a tenth."""
    palace, tenth = bench.home / "replay/palace", count // 10
    with contextlib.closing(bench.chroma()) as chroma:
        chroma.do("open", palace=str(palace), threshold=10**7)
        chroma.do("add", start=0, calls=9 * tenth // 1000, size=1000)
        older = damaged_copy(palace, bench.home / "older/palace")
        chroma.do("add", start=9 * tenth, calls=tenth // 1000, size=1000)
    bench.measure(BINARY, "heal", older)
    segment = next(older.glob("*/header.bin")).parent
    whole, grafted = [], []
    for _ in range(rounds):
        own = bench.cold_open(palace)
        damaged = damaged_copy(palace, bench.home / "damaged/palace")
        whole.append(bench.measure(BINARY, "heal", "--quick", damaged)[0] / own)
        shutil.copytree(segment, damaged / segment.name, dirs_exist_ok=True)
        grafted.append(bench.measure(BINARY, "heal", "--quick", damaged)[0] / own)
        shutil.rmtree(damaged)
        shutil.rmtree(bench.ledgers)
    row(f"heal of {count:,} ÷ Chroma's replay", f"rebuilt {spread(whole)}", f"a tenth grafted {spread(grafted)}")


def damaged_copy(palace: Path, target: Path) -> Path:
    shutil.copytree(palace, target)
    next(target.glob("*/header.bin")).write_text("damage")
    return target


def recall(bench: Bench, count: int) -> None:
    """A rebuilt graph beside Chroma's own, on data that neither searches perfectly."""
    for rank in (32, 256):
        palace, recalls = bench.home / f"recall{rank}/palace", []
        for own in (True, False):
            if not own:
                next(palace.glob("*/header.bin")).write_text("damage")
                bench.measure(BINARY, "heal", "--quick", palace)
            with contextlib.closing(bench.chroma()) as chroma:
                chroma.do("open", palace=str(palace))
                recalls.append(statistics.mean(chroma.do("recall", count=count, rank=rank, fill=own)))
        row(
            f"recall@10 of {count:,}, {rank} intrinsic dimensions",
            f"rebuilt {recalls[1]:.4f}",
            f"Chroma's own {recalls[0]:.4f}",
        )
