"""The test's end of a Chroma process."""

import contextlib
import ctypes
import functools
import json
import os
import select
import signal
import socket
import subprocess
import time
from pathlib import Path

TOOLS = Path(os.environ["PALACEFS_TEST_TOOLS"])
PATIENCE = 90
PIDFD_GETFD = 438


class Refused(Exception):
    """Chroma raised an error, or died, instead of acknowledging."""


@functools.cache
def server(stack):
    ours, theirs = socket.socketpair()
    env = {"HOME": "/nonexistent", "ANONYMIZED_TELEMETRY": "False", "OPENBLAS_NUM_THREADS": "1"}
    env["ORT_DISABLE_TELEMETRY"] = "1"
    command = [TOOLS / stack / "bin/python", "-B", Path(__file__).with_name("chroma_server.py"), str(theirs.fileno())]
    subprocess.Popen(command, pass_fds=[theirs.fileno()], env=env, cwd="/", stderr=subprocess.DEVNULL)
    theirs.close()
    return ours


class Client:
    """Records a write in `live`, as {drawer: version}, only once Chroma has returned from it."""

    def __init__(self, stack, live):
        self.live, self.tracers = live, []
        self.socket, theirs = socket.socketpair()
        socket.send_fds(server(stack), [b"."], [theirs.fileno()])
        theirs.close()
        self.socket.settimeout(PATIENCE)
        self.replies = self.socket.makefile("r")
        self.pid = self._reply()
        self.handle = os.pidfd_open(self.pid)

    def _reply(self):
        reply = json.loads(self.replies.readline() or '{"error": "the process died"}')
        if "error" in reply:
            raise Refused(reply["error"])
        return reply["ok"]

    def call(self, op, **arguments):
        try:
            self.socket.sendall(json.dumps({"op": op, **arguments}).encode() + b"\n")
            return self._reply()
        except ConnectionError as error:
            raise Refused("the process died") from error

    def put(self, start, stop, version=0, batch=50, how="upsert"):
        for low in range(start, stop, batch):
            ns = list(range(low, min(stop, low + batch)))
            self.call("write", how=how, ns=ns, version=version)
            applies = {"upsert": ns, "add": set(ns) - set(self.live), "update": set(ns) & set(self.live)}
            self.live.update(dict.fromkeys(applies[how], version))
        return self

    def delete(self, start, stop):
        self.call("delete", ns=list(range(start, stop)))
        for n in range(start, stop):
            self.live.pop(n, None)
        return self

    def retag(self, start, stop):
        self.call("retag", ns=list(range(start, stop)))
        return self

    def inject(self, file, fault, calls="write,writev,pwrite64"):
        """Applies an strace fault, such as `signal=KILL:when=3`, to this process's calls on `file`."""
        command = ["strace", "-f", "-o", os.devnull, "-p", str(self.pid), "-P", file]
        tracer = subprocess.Popen(
            [*command, "-e", f"trace={calls}", "-e", f"inject={calls}:{fault}"], stderr=subprocess.PIPE
        )
        self.tracers.append(tracer)
        assert b"attached" in tracer.stderr.readline()
        return self

    def evict(self, name):
        """Has the kernel write back and drop the pages of a file that this process has open."""
        (number,) = (int(fd.name) for fd in Path(f"/proc/{self.pid}/fd").iterdir() if name in os.readlink(fd))
        with open(ctypes.CDLL(None).syscall(PIDFD_GETFD, self.handle, number, 0), "rb") as file:
            os.fsync(file)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def has_open(self, path):
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            return any(link.readlink() == path for link in Path(f"/proc/{self.pid}/fd").iterdir())

    def is_held_up(self):
        """Whether an injected delay holds one of its threads. A tracer stops them at every call, but not for long."""
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            stats = Path(f"/proc/{self.pid}/task").glob("*/stat")
            return any(all(time.sleep(0.01) or ") t " in stat.read_text() for _ in range(30)) for stat in stats)

    def is_waiting_for_a_lock(self):
        """SQLite sleeps between attempts, and none of Chroma's other threads does."""
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            return any("nanosleep" in stack.read_text() for stack in Path(f"/proc/{self.pid}/task").glob("*/wchan"))

    def signal(self, number):
        with contextlib.suppress(ProcessLookupError):
            signal.pidfd_send_signal(self.handle, number)

    def close(self):
        """Chroma does nothing at exit, so this is both how a process ends and how it is killed."""
        if self.handle is not None:
            self.signal(signal.SIGKILL)
            for tracer in self.tracers:
                tracer.kill()
                tracer.wait()
            assert select.select([self.handle], [], [], PATIENCE)[0], "a killed client does not die"
            os.close(self.handle)
            self.handle = None
            self.replies.close()
            self.socket.close()
