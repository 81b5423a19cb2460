"""A scratch home, and the mounts, processes and palaces in it."""

import contextlib
import json
import os
import pickle
import shutil
import sqlite3
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import drawers

BINARY = os.environ["PALACEFS"]
TOOLS = Path(os.environ["PALACEFS_TEST_TOOLS"])
CHUNK = 10_000


def unmount(point: Path) -> None:
    subprocess.run(["fusermount3", "-uzq", point], stderr=subprocess.DEVNULL)


class Chroma:
    def __init__(self, env: dict[str, str]) -> None:
        command = [sys.executable, "-B", str(Path(__file__).with_name("worker.py"))]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=env)

    def do(self, work: str, **arguments: Any) -> list[float]:
        assert self.process.stdin and self.process.stdout
        print(json.dumps({"work": work, **arguments}), file=self.process.stdin, flush=True)
        seconds: list[float] = json.loads(self.process.stdout.readline())
        return seconds

    def close(self) -> None:
        self.process.kill()
        self.process.wait()


class Bench:
    def __init__(self, home: Path, cleanup: contextlib.ExitStack) -> None:
        self.home, self.cleanup, self.ledgers = home, cleanup, home / ".local/share/palacefs"
        self.env = {"HOME": str(home), "PATH": os.environ["PATH"], "ANONYMIZED_TELEMETRY": "False"}
        self.env |= {"MEMPALACE_EMBEDDING_MODEL": "minilm", "ORT_DISABLE_TELEMETRY": "1", "HF_HUB_OFFLINE": "1"}
        # Or the threads that made the vectors go on spinning while Chroma is timed.
        self.env["OPENBLAS_NUM_THREADS"] = "1"
        model = home / ".cache/chroma/onnx_models/all-MiniLM-L6-v2"
        model.mkdir(parents=True)
        (model / "onnx").symlink_to(TOOLS / "model")

    def chroma(self) -> Chroma:
        chroma = Chroma(self.env)
        self.cleanup.callback(chroma.close)
        return chroma

    def cold_open(self, palace: Path) -> float:
        with contextlib.closing(self.chroma()) as chroma:
            return chroma.do("open", palace=str(palace))[0]

    def measure(self, *command: str | Path) -> tuple[float, int]:
        """Seconds, and peak resident bytes."""
        report, start = self.home / "peak", time.perf_counter()
        # A child of this process would start with this process's peak.
        subprocess.run(
            ["time", "-f", "%M", "-o", report, *command], env=self.env, stdout=subprocess.DEVNULL, check=True
        )
        return time.perf_counter() - start, int(report.read_text()) << 10

    def ask(self, *arguments: str | Path) -> Any:
        return json.loads(subprocess.run([BINARY, *arguments, "--json"], env=self.env, stdout=subprocess.PIPE).stdout)

    def mount(self, root: Path, *flags: str) -> float:
        self.cleanup.callback(unmount, root)
        return self.measure(BINARY, "mount", *flags, root)[0]

    def add_replica(self, palace: Path) -> None:
        """In a directory on the same disk. Returns once it has its first copy."""
        self.env["PALACEFS_PASSPHRASE"] = "a benchmark"
        self.measure(BINARY, "replica", "add", Path(tempfile.mkdtemp(dir=self.home)).as_uri(), palace)
        self.await_sent(palace)

    def await_sent(self, palace: Path) -> None:
        while not self.ask("replica", "list", palace)["replicas"][0]["up_to_date"]:
            time.sleep(0.5)

    def bindfs(self, source: Path, point: Path) -> None:
        point.mkdir()
        subprocess.run(["bindfs", "--no-allow-other", source, point], check=True)
        self.cleanup.callback(unmount, point)

    def generate(self, palace: Path, count: int, searchable_text: bool, breadth: int = 100) -> Path:
        """Writes a palace's drawers and vectors directly, with no graph: `palacefs heal` makes that.

        Returns the segment's directory. Without `searchable_text` the full-text index, the slow part, stays empty.
        `breadth` is the graph's ef_construction, which changes the time that it takes to build, and not its size.
        """
        with contextlib.closing(self.chroma()) as chroma:
            chroma.do("open", palace=str(palace), breadth=breadth)
        with contextlib.closing(sqlite3.connect(palace / "chroma.sqlite3")) as db, db:
            db.execute("PRAGMA cache_size = -2000000")
            segments = dict(db.execute("SELECT scope, id FROM segments"))
            db.execute("UPDATE collections SET dimension = ?", [drawers.DIMENSION])
            db.executemany("REPLACE INTO max_seq_id VALUES (?, ?)", [(segment, count) for segment in segments.values()])
            rows = ((n + 1, segments["METADATA"], drawers.name(n), n + 1) for n in range(count))
            db.executemany("INSERT INTO embeddings (id, segment_id, embedding_id, seq_id) VALUES (?, ?, ?, ?)", rows)
            values = (
                (n + 1, *pair)
                for n in range(count)
                for pair in [("chroma:document", drawers.text(n)), ("wing", f"wing_{n % 5}")]
            )
            db.executemany("INSERT INTO embedding_metadata (id, key, string_value) VALUES (?, ?, ?)", values)
            if searchable_text:
                texts = "SELECT id, string_value FROM embedding_metadata WHERE key = 'chroma:document'"
                db.execute(f"INSERT INTO embedding_fulltext_search (rowid, string_value) {texts}")
        segment = palace / str(segments["VECTOR"])
        shutil.rmtree(segment, ignore_errors=True)
        segment.mkdir()
        slot = np.dtype([("links", "V132"), ("vector", "<f4", drawers.DIMENSION), ("label", "<u8")])
        with (segment / "data_level0.bin").open("wb") as data:
            for start in range(0, count, CHUNK):
                records = np.zeros(min(CHUNK, count - start), slot)
                records["vector"], records["label"] = (
                    drawers.vectors(start, len(records)),
                    np.arange(len(records)) + start + 1,
                )
                data.write(records.tobytes())
        labels = {drawers.name(n): n + 1 for n in range(count)}
        (segment / "index_metadata.pickle").write_bytes(pickle.dumps({"id_to_label": labels}, protocol=3))
        return segment


@contextlib.contextmanager
def scratch() -> Iterator[Bench]:
    with tempfile.TemporaryDirectory(prefix="palacefs-bench-") as home, contextlib.ExitStack() as cleanup:
        yield Bench(Path(home).resolve(), cleanup)


def spread(values: Sequence[float]) -> str:
    return f"{statistics.median(values):.2f} ({min(values):.2f} to {max(values):.2f})"


def megabytes(size: float) -> str:
    return f"{size / 1e6:,.0f} MB"


def size_of(directory: Path) -> int:
    return sum(path.stat().st_size for path in directory.rglob("*") if path.is_file())


def row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)
