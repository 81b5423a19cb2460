"""What a running process has used so far."""

from pathlib import Path


def _number(pid: int, file: str, name: str) -> int:
    return int(Path(f"/proc/{pid}/{file}").read_text().split(f"{name}:")[1].split()[0])


def _of_threads(pid: int, column: int) -> int:
    return sum(int(path.read_text().split()[column]) for path in Path(f"/proc/{pid}/task").glob("*/schedstat"))


def resident_bytes(pid: int) -> int:
    return _number(pid, "status", "VmRSS") << 10


def peak_bytes(pid: int) -> int:
    return _number(pid, "status", "VmHWM") << 10


def bytes_read(pid: int) -> int:
    return _number(pid, "io", "rchar")


def processor_seconds(pid: int) -> float:
    return _of_threads(pid, 0) / 1e9


def wake_ups(pid: int) -> int:
    return _of_threads(pid, 2)
