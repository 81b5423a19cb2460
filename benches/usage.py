"""What a running process uses."""

import collections
import contextlib
import re
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

READ = re.compile(r"^\w+\(\d+<(.+?)>.* = (\d+)$", re.MULTILINE)


def _number(pid: int, file: str, name: str) -> int:
    return int(Path(f"/proc/{pid}/{file}").read_text().split(f"{name}:")[1].split()[0])


def _of_threads(pid: int, column: int) -> int:
    return sum(int(path.read_text().split()[column]) for path in Path(f"/proc/{pid}/task").glob("*/schedstat"))


def resident_bytes(pid: int) -> int:
    return _number(pid, "status", "VmRSS") << 10


def peak_bytes(pid: int) -> int:
    return _number(pid, "status", "VmHWM") << 10


@contextlib.contextmanager
def reads(pid: int) -> Iterator[collections.Counter[Path]]:
    """The bytes that it reads of each file meanwhile. They are counted at the end."""
    counts: collections.Counter[Path] = collections.Counter()
    with tempfile.TemporaryDirectory() as traces:
        command = ["strace", "-ff", "-y", "-s0", "-e", "trace=read,pread64,readv,preadv", "-o", f"{traces}/thread"]
        with subprocess.Popen([*command, "-p", str(pid)], stderr=subprocess.PIPE, text=True) as tracer:
            try:
                assert tracer.stderr and "attached" in (line := tracer.stderr.readline()), line
                yield counts
            finally:
                tracer.kill()
                tracer.communicate()
        for trace in Path(traces).iterdir():
            for path, count in READ.findall(trace.read_text()):
                counts[Path(path)] += int(count)


def processor_seconds(pid: int) -> float:
    return _of_threads(pid, 0) / 1e9


def wake_ups(pid: int) -> int:
    return _of_threads(pid, 2)
