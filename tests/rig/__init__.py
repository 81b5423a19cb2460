"""A scratch home with a palace in it, the processes that use it, and the record of what they were told is stored."""

import contextlib
import json
import os
import shutil
import signal
import sqlite3
import subprocess
import time
from pathlib import Path

import pytest

from .clients import PATIENCE, TOOLS, Client, Refused

__all__ = ["BINARY", "PICKLE", "TOOLS", "WITHOUT_MOUNT", "Refused", "Rig", "failing", "files", "until"]

BINARY = os.environ["PALACEFS"]
WITHOUT_MOUNT = "PALACEFS_WITHOUT_MOUNT" in os.environ
PICKLE = "index_metadata.pickle"
SEEDED = {}


def until(condition, what):
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited in vain for {what}"
        time.sleep(0.01)
    return value


def files(directory):
    """Every file's bytes, but for the guard's own."""
    found = (path for path in directory.rglob("*") if path.is_file() and ".palacefs" not in path.parts)
    return {str(path.relative_to(directory)): path.read_bytes() for path in found}


def failing(calls, error, paths, when="1+"):
    """A command prefix under which these calls on these files fail. strace counts them for each thread."""
    only, fault = [word for path in paths for word in ("-P", str(path))], f"inject={calls}:error={error}:when={when}"
    return ["strace", "-f", "-o", os.devnull, *only, "-e", f"trace={calls}", "-e", fault]


def mounts_below(directory):
    points = (line.split()[4] for line in Path("/proc/self/mountinfo").read_bytes().splitlines())
    points = [Path(os.fsdecode(point.decode("unicode_escape").encode("latin-1"))) for point in points]
    return [point for point in points if point.is_relative_to(directory)]


class Rig:
    def __init__(self, home):
        self.home = home
        self.root = home / ".mempalace"
        self.palace = self.root / "palace"
        self.root.mkdir()
        self.env = {"HOME": str(home), "PATH": os.environ["PATH"], "ANONYMIZED_TELEMETRY": "False"}
        # Tests of the schedule turn it on; elsewhere it would only add noise.
        self.env["PALACEFS_SNAPSHOT_EVERY"] = "0s"
        self.env |= {name: os.environ[name] for name in ["PALACEFS_LOG"] if name in os.environ}
        self.log = (home / "daemon.log").open("a")
        self.daemon, self.children, self.clients = None, [], []
        self.live, self.options, self.stack = {}, {}, "new"

    def run(self, *arguments, exit=0, env=None, under=(), **how):
        done = subprocess.run(
            [*under, BINARY, *arguments],
            capture_output=True,
            text=True,
            env=self.env | (env or {}),
            timeout=PATIENCE,
            **how,
        )
        assert exit in (None, done.returncode), f"exit {done.returncode}: {done.stdout}{done.stderr}"
        return done

    def json(self, *arguments, **how):
        return json.loads(self.run(*arguments, "--json", **how).stdout)

    def report(self, command="check", *arguments, **how):
        """What `check` or `heal` says of the only collection."""
        ((collection,),) = (
            palace["collections"] for palace in self.json(command, self.palace, *arguments, **how)["palaces"]
        )
        return collection

    def problems(self, exit=1):
        """All that `status` says is not protected, as one text."""
        status = self.json("status", self.root, exit=exit)
        return "\n".join(status["problems"] + [text for palace in status["palaces"] for text in palace["problems"]])

    def entries(self, verdict):
        lines = map(json.loads, self.run("log", self.root, "--json").stdout.splitlines())
        return [entry for entry in lines if entry["verdict"] == verdict]

    def spawn(self, *command, **how):
        self.children.append(subprocess.Popen(command, **{"env": self.env} | how))
        return self.children[-1]

    def serving(self):
        with contextlib.suppress(OSError):
            os.statvfs(self.root)
            return os.path.ismount(self.root)
        return False

    def mount(self, *flags, crash_at=None, under=()):
        """Returns once the work at mount is done, or the daemon has died of `crash_at`."""
        if WITHOUT_MOUNT:
            pytest.skip("this binary was built without the mount")
        env = self.env | ({"PALACEFS_CRASH_AT": crash_at} if crash_at else {})
        self.daemon = self.spawn(
            *under, BINARY, "mount", "-f", *flags, self.root, env=env, stdout=subprocess.PIPE, stderr=self.log
        )
        with self.daemon.stdout:
            assert self.daemon.stdout.readline().startswith(b"mounted") or crash_at
        return self

    def watch(self, *flags, crash_at=None, under=()):
        """The same for a watcher."""
        env = self.env | ({"PALACEFS_CRASH_AT": crash_at} if crash_at else {})
        self.daemon = self.spawn(
            *under, BINARY, "watch", "-f", *flags, self.root, env=env, stdout=subprocess.PIPE, stderr=self.log
        )
        with self.daemon.stdout:
            assert self.daemon.stdout.readline().startswith(b"watching") or crash_at
        return self

    def sql_worker(self):
        """The palace's. One that touches write-ahead logs ends soon after the last write."""

        def only():
            with contextlib.suppress(OSError, ValueError):
                tasks = Path(f"/proc/{self.daemon.pid}/task").glob("*/children")
                children = [Path("/proc", pid) for task in tasks for pid in task.read_text().split()]
                (worker,) = (one for one in children if (one / "cmdline").read_bytes() == b"palacefs\0helper\0")
                return int(worker.name)

        return until(only, "the daemon to have one SQL worker")

    @contextlib.contextmanager
    def pausing_at(self, step):
        """Holds up the first thread of the daemon to reach that step, if it was started with PALACEFS_PAUSE_IN as the
        home. Yields a function that waits for that."""
        (self.home / step).touch()
        try:
            yield lambda: until((self.home / "paused").exists, f"the daemon to reach {step}")
        finally:
            for name in (step, "paused"):
                (self.home / name).unlink(missing_ok=True)

    def is_watched(self):
        return bool(self.daemon) and "watch" in self.daemon.args

    def mended(self):
        """Waits until a watcher has made the palace whole by itself."""
        until(lambda: self.run("check", "--quick", self.palace, exit=None).returncode == 0, "the palace to be mended")
        return self

    def await_no_users(self):
        """The kernel tells the daemon of a close a moment later."""
        until(lambda: not self.json("status", exit=None)["palaces"][0]["users"], "the palace's files to be closed")

    def purges(self):
        """Whether Chroma does."""
        ((setting,),) = self.sql("SELECT config_json_str FROM embeddings_queue_config", mode="ro")
        return json.loads(setting)["automatically_purge"]

    def unmount(self):
        """Ends either kind of guard."""
        self.run("unwatch" if self.is_watched() else "unmount", self.root)
        assert self.daemon.wait(PATIENCE) == 0
        self.daemon = None

    def crash(self):
        """Ends the daemon and every client, and uncovers the bare files."""
        self.daemon.kill()
        self.daemon.wait()
        was_watched, self.daemon = self.is_watched(), None
        self.close_clients()
        if not was_watched:
            subprocess.run(["umount", "-l", self.root], check=True)

    def close_clients(self):
        while self.clients:
            self.clients.pop().close()

    def client(self, stack=None, opened=True, live=None, **options):
        client = Client(stack or self.stack, self.live if live is None else live)
        self.clients.append(client)
        if opened:
            client.call("open", **{"palace": str(self.palace)} | self.options | options)
        return client

    def seed(self, wal=False, **options):
        """250 drawers, 199 of them in the index files alone."""
        self.options |= options
        # A rig's first palace is a copy of the one that Chroma made for an earlier test with the same options.
        key = None if self.live or self.palace.exists() or self.serving() else repr(self.options)
        if key and key in SEEDED:
            for name, content in SEEDED[key].items():
                (self.palace / name).parent.mkdir(parents=True, exist_ok=True)
                (self.palace / name).write_bytes(content)
            self.live.update(dict.fromkeys(range(250), 0))
        else:
            self.client().put(0, 250).close()
            if key:
                SEEDED[key] = files(self.palace)
        if wal:
            assert self.sql("PRAGMA journal_mode = WAL") == [("wal",)]
        return self

    def preflight(self, stack):
        client = self.client(stack, opened=False)
        moved = client.call("preflight", palace=str(self.palace))
        client.close()
        return moved

    def sql(self, statement, *arguments, mode="rw"):
        uri = f"{(self.palace / 'chroma.sqlite3').as_uri()}?mode={mode}"
        with contextlib.closing(sqlite3.connect(uri, uri=True, timeout=60)) as db, db:
            return db.execute(statement, arguments).fetchall()

    def segment(self):
        return self.palace / self.sql("SELECT id FROM segments WHERE scope = 'VECTOR'", mode="ro")[0][0]

    def watermark(self, scope="VECTOR", mode="ro"):
        query = "SELECT seq_id FROM max_seq_id JOIN segments ON id = segment_id WHERE scope = ?"
        return next(iter(self.sql(query, scope, mode=mode)), [None])[0]

    def ledger_dir(self):
        """It is named by a hash of the palace's path, and says whose it is."""
        base = Path(self.env.get("PALACEFS_LEDGER_DIR", self.home / ".local/share/palacefs"))
        (path,) = (
            about.parent
            for about in base.glob("*/ledger.json")
            if json.loads(about.read_text())["palace"] == str(self.palace)
        )
        return path

    def ledgers(self, pattern="*"):
        """The ledger's files for collections."""
        return [
            path
            for path in self.ledger_dir().glob(f"????????-????-*.{pattern}")
            if not path.name.startswith("0000" * 2)
        ]

    def ledger(self):
        (path,) = self.ledgers("log")
        return path

    def audit(self, live=None, stack=None, **options):
        """A fresh Chroma must hold exactly the acknowledged drawers, each with its vector, and find them."""
        live = self.live if live is None else live
        client = self.client(stack, **options)
        rows = client.call("contents")
        assert {n: version for n, version, _ in rows} == live
        wrong = [n for n, _, right in rows if not right]
        assert not wrong, f"{len(wrong)} of {len(live)} vectors are lost or wrong: {wrong[:10]}"
        if live:
            recall, ghosts = client.call("recall", drawers=list(live.items()), queries=30)
            assert recall >= 0.95 and not ghosts
        client.close()

    def verdict(self):
        """The palace is whole under its guard, and is a plain, whole palace without it."""
        self.close_clients()
        if self.is_watched():
            self.mended()
        self.audit()
        if self.daemon:
            self.unmount()
            self.audit()
        self.run("check", self.palace)
        assert self.sql("PRAGMA quick_check") == [("ok",)]

    def stop_watchers(self):
        """Those in the background, which have this home among their arguments. Each parent goes before its daemon."""
        for role in (b"--detached", b"--supervised"):
            for process in Path("/proc").glob("[0-9]*"):
                with contextlib.suppress(OSError):
                    words = (process / "cmdline").read_bytes().split(b"\0")
                    if words[1:2] == [b"watch"] and role in words and words[-2].startswith(bytes(self.home) + b"/"):
                        os.kill(int(process.name), signal.SIGKILL)

    def stop(self):
        for child in self.children:
            child.kill()
        self.close_clients()
        for child in self.children:
            child.wait()
        for point in reversed(mounts_below(self.home)):
            # A daemon in the background ends with its mount.
            subprocess.run(["umount", "-l", point], check=False)
        self.stop_watchers()
        self.log.close()
        # Colliding writers would crowd out the rest.
        lines = (self.home / "daemon.log").read_text(errors="replace").splitlines()
        print("\n".join(line for line in lines if 'reason="stale: ' not in line)[-20_000:])
        shutil.rmtree(self.home, ignore_errors=True)
