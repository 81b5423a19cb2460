"""A scratch home for tests that need nothing but Python, and so run on Linux, macOS and Windows."""

import contextlib
import json
import os
import shutil
import sqlite3
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

PATIENCE = 120


class Chroma:
    """Records a write in `live`, as {drawer: version}, only once Chroma has returned from it."""

    def __init__(self, env, live):
        command = [sys.executable, "-B", Path(__file__).with_name("chroma_process.py")]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=env)
        self.live = live

    def send(self, op, **arguments):
        print(json.dumps({"op": op, **arguments}), file=self.process.stdin, flush=True)

    def call(self, op, **arguments):
        self.send(op, **arguments)
        return json.loads(self.process.stdout.readline())

    def put(self, start, stop, version=0):
        for low in range(start, stop, 50):
            ns = list(range(low, min(stop, low + 50)))
            self.call("write", how="upsert", ns=ns, version=version)
            self.live.update(dict.fromkeys(ns, version))
        return self

    def close(self):
        self.process.kill()
        self.process.communicate()


class Home:
    binary = os.environ["PALACEFS"]

    def __init__(self, path):
        self.path, self.root, self.palace = path, path / ".mempalace", path / ".mempalace/palace"
        self.live, self.chromas, self.watched = {}, [], [self.root]
        kept = {name: value for name, value in os.environ.items() if not name.startswith(("XDG_", "MEMPAL"))}
        self.env = kept | {"HOME": str(path), "USERPROFILE": str(path), "LOCALAPPDATA": str(path / "AppData/Local")}
        self.env |= {"PALACEFS_SNAPSHOT_EVERY": "0s", "ANONYMIZED_TELEMETRY": "False", "OPENBLAS_NUM_THREADS": "1"}
        self.env.pop("PALACEFS_LEDGER_DIR", None)

    def run(self, *arguments, exit=0, env=None, input=""):
        how = {"capture_output": True, "encoding": "utf-8", "timeout": PATIENCE, "input": input}
        done = subprocess.run([self.binary, *arguments], env=self.env | (env or {}), **how)
        assert exit in (None, done.returncode), f"exit {done.returncode}: {done.stdout}{done.stderr}"
        return done

    def json(self, *arguments, **how):
        return json.loads(self.run(*arguments, "--json", **how).stdout)

    def until(self, condition, what):
        deadline = time.monotonic() + PATIENCE
        while not (value := condition()):
            assert time.monotonic() < deadline, f"waited in vain for {what}\n{self.run('log', exit=None).stdout}"
            time.sleep(0.2)
        return value

    def chroma(self, palace=None):
        self.chromas.append(Chroma(self.env, self.live))
        self.chromas[-1].call("open", palace=str(palace or self.palace))
        return self.chromas[-1]

    def sql(self, statement):
        with contextlib.closing(sqlite3.connect(self.palace / "chroma.sqlite3", timeout=PATIENCE)) as db, db:
            return db.execute(statement).fetchall()

    def segment(self):
        return self.palace / self.sql("SELECT id FROM segments WHERE scope = 'VECTOR'")[0][0]

    def lose_index(self, segment=None):
        """On Windows a directory cannot be removed while a watcher is reading a file in it."""
        segment = Path(segment or self.segment())
        self.until(lambda: shutil.rmtree(segment, ignore_errors=True) or not segment.exists(), "the removal")

    def purges(self):
        return json.loads(self.sql("SELECT config_json_str FROM embeddings_queue_config")[0][0])["automatically_purge"]

    def mended(self):
        self.until(lambda: self.run("check", "--quick", exit=None).returncode == 0, "the palace to be mended")

    def audit(self, palace=None):
        """A fresh Chroma must hold exactly the acknowledged drawers, each with its text and vector, and find them."""
        with contextlib.closing(self.chroma(palace)) as chroma:
            assert sorted(chroma.call("contents")) == [[n, version, True] for n, version in sorted(self.live.items())]
            recall, ghosts = chroma.call("recall", drawers=list(self.live.items()), queries=30)
            assert recall >= 0.95 and not ghosts

    def close(self):
        for chroma in self.chromas:
            if chroma.process.poll() is None:
                chroma.close()
        for root in self.watched:
            self.run("unwatch", root, exit=None)


@contextlib.contextmanager
def scratch_home():
    path = Path(tempfile.mkdtemp(prefix="palacefs-test-")).resolve()
    try:
        with contextlib.closing(Home(path)) as home:
            yield home
    finally:
        shutil.rmtree(path, ignore_errors=True)


@pytest.fixture(scope="session")
def seeded():
    with scratch_home() as home:
        home.chroma().put(0, 250).close()
        yield home


@pytest.fixture
def home(seeded):
    """With a palace of 250 drawers, 199 of them in the index files alone."""
    with scratch_home() as home:
        shutil.copytree(seeded.root, home.root)
        home.live.update(seeded.live)
        yield home
