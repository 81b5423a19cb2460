"""Each file operation of a command fails in turn, and nothing is lost.

A clean run under strace lists the system calls that touch the scratch home. Then, from a fresh copy of the same state
each time, strace fails one of them. A long run of one call on one file is represented by its first, its last and one
other, unless FAILING_CALLS=all.
"""

import collections
import contextlib
import hashlib
import json
import os
import random
import re
import shutil
import sqlite3
import subprocess
import tempfile
import time
import zlib
from dataclasses import dataclass
from pathlib import Path

import pytest

from rig import BINARY, PICKLE, Refused, Rig, damage, files
from rig.clients import PATIENCE

EVERY_CALL = os.environ.get("FAILING_CALLS") == "all"
LONG_RUN = 3
# Rust ignores an error from closing a file, and its standard library panics at one from closing a directory.
NEVER_FAILED = {"execve", "close"}
# A debug build asks this of each file that it is about to close. It is no call of the program that users run.
ASSERTION = "F_GETFD"
NEED_SPACE = {"write", "writev", "pwrite64", "pwritev", "copy_file_range", "ftruncate", "fallocate", "mkdir", "mkdirat"}
# With these SQLite finds and locks a file, at each connection. The heals of an index fail them all.
CONNECTING = frozenset({"newfstatat", "fcntl", "readlink"})
DATABASE, GRAPH = "chroma.sqlite3", "knowledge_graph.sqlite3"
# Ends the path of each `.palacefs`, and of the ledgers' directory.
OWN = "palacefs/"

CALL = re.compile(r"(\d+) +(?:<\.\.\. (\w+) resumed>|(\w+)\()(.*)")
PATH = re.compile(r'\d<(/[^>]*)>|"([^"]+)"')
# Times, inode numbers and checksums, by which palacefs's own text files differ from one run to the next.
STAMP = re.compile(rb"\d{4}-\d\d-\d\dT[\d:.]+|[0-9a-f]{5,}")


@dataclass
class Call:
    thread: str
    name: str
    paths: list
    is_assertion: bool
    failed: bool = False
    # The same in every run: the call, its files, and how many such calls came before it.
    identity: tuple = None

    def filterable(self):
        """The paths by which `strace -P` finds this call."""
        paths = self.paths[:1] if self.name in ("rename", "link", "symlink") else self.paths
        return [path for path in paths if path.startswith("/")]


def parse(trace):
    calls, latest = [], {}
    for match in filter(None, map(CALL.match, trace.splitlines())):
        thread, _, name, rest = match.groups()
        if name:
            arguments = rest.rsplit(" = ", 1)[0]
            paths = [opened or named for opened, named in PATH.findall(arguments)]
            latest[thread] = Call(thread, name, paths, ASSERTION in arguments)
            calls.append(latest[thread])
        if "(INJECTED)" in rest:
            latest[thread].failed = True
    return calls


def tree(directory):
    """Each path below a directory, with its bytes if it is a file."""
    found = {}
    for parent, directories, names in os.walk(directory):
        below = parent[len(str(directory)) :]
        found |= {f"{below}/{name}": None for name in directories}
        for name in names:
            with open(f"{parent}/{name}", "rb") as file:
                found[f"{below}/{name}"] = file.read()
    return found


def digest(entries):
    total = hashlib.sha1()
    for name, data in sorted((name, data or b"") for name, data in entries):
        total.update(f"{name} {len(data)} ".encode())
        total.update(data)
    return total.digest()


def facts(graph, *new):
    if not new and not graph.exists():
        return None
    with contextlib.closing(sqlite3.connect(graph)) as db, db:
        db.execute("CREATE TABLE IF NOT EXISTS facts (n)")
        db.executemany("INSERT INTO facts VALUES (?)", [(n,) for n in new])
        return [n for (n,) in db.execute("SELECT n FROM facts")]


class Case:
    """A starting state, a command, and what the command promises. The palace has 50 drawers, 10 of them in the queue,
    and a parked backup in which some vectors are outdated."""

    parts = 1
    # Calls that are failed only with FAILING_CALLS=all.
    spared = frozenset()

    def __init__(self, rig, scratch):
        self.rig, self.scratch, self.audits = rig, scratch, {}
        rig.options = {"sync": 20, "dim": 8}
        writer = rig.client().put(0, 20)
        self.segment = rig.segment()
        self.parked = shutil.copytree(self.segment, self.segment.with_suffix(".mine"))
        # Older than the quarantines, whose names date them to January 2026.
        for file in self.parked.iterdir():
            os.utime(file, (1_700_000_000, 1_700_000_000))
        writer.put(0, 5, version=1).put(20, 35).put(35, 55, batch=20).delete(7, 12).close()
        self.command = self.prepare()
        self.backup = files(self.parked)

    def prepare(self):
        """Makes the starting state, and returns the command's arguments."""
        raise NotImplementedError

    def assert_told_the_truth(self, output):
        """Of a run that exited with 0."""

    def assert_done(self):
        raise NotImplementedError

    def assert_nothing_lost(self):
        self.rig.run("heal", self.rig.palace)
        assert self.drawers(self.rig.palace) == self.rig.live, "the palace has other drawers"
        assert files(self.parked) == self.backup, "the parked backup has changed"

    def drawers(self, palace):
        """{drawer: version} by a real Chroma, which must find every text and vector right. It is given a copy."""
        used = [path for path in palace.glob(f"{DATABASE}*")] + list(palace.glob(f"{self.segment.name}/*"))
        contents = {str(path.relative_to(palace)): path.read_bytes() for path in used}
        key = digest(contents.items())
        if key not in self.audits:
            copy = self.scratch / "audited"
            shutil.rmtree(copy, ignore_errors=True)
            for name, data in contents.items():
                (copy / name).parent.mkdir(parents=True, exist_ok=True)
                (copy / name).write_bytes(data)
            self.audits[key] = self.audit(copy)
        assert not isinstance(self.audits[key], str), f"in {palace.name}, {self.audits[key]}"
        return self.audits[key]

    def audit(self, palace):
        """The drawers, or else what is wrong."""
        try:
            with contextlib.closing(sqlite3.connect(palace / DATABASE)) as db:
                if (verdict := db.execute("PRAGMA integrity_check").fetchone()[0]) != "ok":
                    return f"the database is damaged: {verdict}"
                db.execute(
                    "INSERT INTO embedding_fulltext_search(embedding_fulltext_search) VALUES ('integrity-check')"
                )
            with contextlib.closing(self.rig.client(palace=str(palace))) as client:
                rows = client.call("contents")
        except (sqlite3.Error, Refused) as error:
            return f"the drawers cannot be read or searched: {error}"
        wrong = [n for n, _, right in rows if not right]
        return f"{len(wrong)} vectors are lost or wrong" if wrong else {n: version for n, version, _ in rows}


class Heal(Case):
    parts = 2

    def prepare(self):
        self.spoil()
        return ["heal", self.rig.palace]

    def spoil(self):
        pass

    def assert_done(self):
        assert self.drawers(self.rig.palace) == self.rig.live, "the palace has other drawers"
        report = self.rig.report()
        assert report["in_ledger"] == len(self.rig.live), f"the ledger has {report['in_ledger']} drawers"


class HealTornPickle(Heal):
    def spoil(self):
        damage.cut(PICKLE, 0.75)(self.rig, self.segment)


class HealTornPickleFromLedger(Heal):
    def spoil(self):
        self.rig.run("heal", self.rig.palace)
        damage.cut(PICKLE, 0.1)(self.rig, self.segment)


class HealFromQuarantine(Heal):
    parts = 3

    def spoil(self):
        self.segment.rename(f"{self.segment}.drift-20260101-000000")
        self.rig.client().put(60, 85).close()
        self.segment.rename(f"{self.segment}.corrupt-20260102-000000")


class HealSecondaryIndex(Heal):
    def spoil(self):
        name = "embedding_metadata_string_value"
        ((whole,),) = self.rig.sql("SELECT sql FROM sqlite_master WHERE name = ?", name)
        with contextlib.closing(sqlite3.connect(self.rig.palace / DATABASE)) as db, db:
            db.executescript(f"DROP INDEX {name}; {whole} AND id NOT BETWEEN 20 AND 30; PRAGMA writable_schema = ON")
            db.execute("UPDATE sqlite_master SET sql = ? WHERE name = ?", (whole, name))


class HealFullTextIndex(Heal):
    def spoil(self):
        self.rig.sql("DELETE FROM embedding_fulltext_search_data WHERE id > 10")


class HealDatabaseCutShort(Heal):
    parts, spared = 3, CONNECTING

    def spoil(self):
        self.rig.run("heal", self.rig.palace)
        os.truncate(self.rig.palace / DATABASE, 50_000)


class Undo(Case):
    parts, spared = 2, CONNECTING

    def prepare(self):
        self.rig.run("heal", self.rig.palace)
        self.rig.client(live={}).delete(20, 23).close()
        return ["undo", "--yes", *(f"--id=drawer_{n}" for n in range(20, 23)), "--deletions", self.rig.palace]

    def assert_done(self):
        assert self.drawers(self.rig.palace) == self.rig.live, "the palace has other drawers"


class RestoreRemovedPalace(Case):
    parts, spared = 3, CONNECTING

    def prepare(self):
        facts(self.rig.root / GRAPH, 1)
        self.rig.run("heal", self.rig.palace)
        self.parked = self.parked.rename(self.rig.home / self.parked.name)
        shutil.rmtree(self.rig.root)
        return ["restore", self.rig.palace]

    def assert_done(self):
        assert self.drawers(self.rig.palace) == self.rig.live, "the palace has other drawers"
        assert facts(self.rig.root / GRAPH) == [1], "the knowledge graph is not back"


class Gc(Case):
    def prepare(self):
        self.garbage = {shutil.copytree(self.segment, f"{self.segment}.drift-20260101-000000")}
        return ["gc", self.rig.palace, "--json"]

    def assert_told_the_truth(self, output):
        """To keep a directory and say why is an honest answer."""
        kept = {fate["name"]: fate["kept"] for fate in json.loads(output)["directories"]}
        for name in kept.keys() | {Path(path).name for path in self.garbage}:
            exists = (self.rig.palace / name).exists()
            assert exists == bool(kept.get(name)), f"{name} is {'there' if exists else 'gone'}, and gc says otherwise"

    def assert_done(self):
        assert self.drawers(self.rig.palace) == self.rig.live, "the palace has other drawers"

    def assert_nothing_lost(self):
        assert not any(map(os.path.exists, self.garbage)), "a second gc leaves the quarantined directory"
        super().assert_nothing_lost()


class GcWithTheOnlyCopy(Gc):
    def prepare(self):
        self.garbage = set()
        self.segment.rename(f"{self.segment}.drift-20260101-000000")
        return ["gc", self.rig.palace, "--json"]

    def assert_done(self):
        pass


class GcWithTheDatabaseReplaced(GcWithTheOnlyCopy):
    """Chroma has made an empty database, in which the only index looks orphaned."""

    def prepare(self):
        self.garbage, self.database = set(), (self.rig.palace / DATABASE).read_bytes()
        (self.rig.palace / DATABASE).unlink()
        self.rig.client().close()
        return ["gc", self.rig.palace, "--json"]

    def assert_nothing_lost(self):
        assert self.segment.is_dir(), "gc removed the only index"
        (self.rig.palace / DATABASE).write_bytes(self.database)
        super().assert_nothing_lost()


class SnapshotCase(Case):
    """The palace has changed since the snapshot "early", so a later one stores its blocks as differences from those."""

    def change_after_a_snapshot(self):
        rig = self.rig
        # To a snapshot one file is like another, and each costs some fifty calls.
        for file in self.parked.glob("*.bin"):
            file.unlink()
        self.early = dict(rig.live), facts(rig.root / GRAPH, 1)
        rig.run("snapshot", "create", "--name", "early", rig.palace)
        rig.client().put(20, 25, version=2).put(55, 75).close()
        self.late = dict(rig.live), facts(rig.root / GRAPH, 2)
        self.kept = {"early": self.early}

    def holding(self, palace, graph):
        assert files(palace / self.parked.name) == self.backup, f"the parked backup in {palace.name} has changed"
        return self.drawers(palace), facts(graph)

    def snapshots(self):
        """What each holds. All must verify."""
        found, copy = {}, self.scratch / "snapshot"
        for snapshot in self.rig.json("snapshot", "verify", self.rig.palace)["snapshots"]:
            shutil.rmtree(copy, ignore_errors=True)
            self.rig.run("snapshot", "export", snapshot["name"], copy, self.rig.palace)
            found[snapshot["name"]] = self.holding(copy, copy / GRAPH)
        return found

    def assert_nothing_lost(self):
        found = self.snapshots()
        for name, held in self.kept.items():
            assert found.get(name) == held, f"the snapshot {name} does not hold what it held"
        super().assert_nothing_lost()


class Create(SnapshotCase):
    parts = 2

    def prepare(self):
        self.change_after_a_snapshot()
        return ["snapshot", "create", "--name", "late", self.rig.palace]

    def assert_done(self):
        assert self.snapshots().get("late") == self.late, "the new snapshot does not hold the palace and its graph"


class Delete(SnapshotCase):
    def prepare(self):
        self.change_after_a_snapshot()
        self.rig.run("snapshot", "create", "--name", "late", self.rig.palace)
        self.kept = {"late": self.late}
        return ["snapshot", "delete", "early", self.rig.palace]

    def assert_done(self):
        names = [snapshot["name"] for snapshot in self.rig.json("snapshot", "list", self.rig.palace)["snapshots"]]
        assert names == ["late"], f"the snapshots are {names}"


class Export(SnapshotCase):
    def prepare(self):
        self.change_after_a_snapshot()
        self.target = self.rig.home / "exported"
        return ["snapshot", "export", "early", self.target, self.rig.palace]

    def assert_done(self):
        assert self.holding(self.target, self.target / GRAPH) == self.early, "the export is not the snapshot"


class Restore(SnapshotCase):
    parts = 6

    def prepare(self):
        self.change_after_a_snapshot()
        # The snapshot lacks this one, so the restore has to carry it over.
        self.newer_backup = self.rig.palace / "my-newer-backup"
        self.newer_backup.mkdir()
        self.index = {PICKLE: Path(shutil.copy(self.segment / PICKLE, self.newer_backup)).read_bytes()}
        self.rig.live = self.early[0]
        return ["snapshot", "restore", "early", self.rig.palace]

    def assert_done(self):
        assert self.holding(self.rig.palace, self.rig.root / GRAPH) == self.early, "the palace is not the snapshot"
        assert files(self.newer_backup) == self.index, "the backup parked since the snapshot is gone or changed"

    def assert_nothing_lost(self):
        found = self.snapshots()
        assert found.get("early") == self.early, "the restored snapshot does not hold what it held"
        assert self.late in found.values(), "no snapshot holds the palace and the graph that were replaced"
        Case.assert_nothing_lost(self)


class Trial:
    """Runs a case's command again and again from the same state, and judges each distinct state that it leaves."""

    def __init__(self, case):
        self.case, self.rig, self.home = case, case.rig, str(case.rig.home)
        # With one worker, each call is made by the same thread in every run.
        self.rig.env["RAYON_NUM_THREADS"] = "1"
        self.start, self.verdicts, self.checks = tree(self.home), {}, {}
        self.stats = {name: os.stat(self.home + name) for name in self.start}

    def reset(self):
        for entry in os.scandir(self.home):
            shutil.rmtree(entry) if entry.is_dir() else os.unlink(entry)
        for name, data in self.start.items():
            path, stat = self.home + name, self.stats[name]
            if data is None:
                os.mkdir(path, stat.st_mode)
            else:
                with open(os.open(path, os.O_WRONLY | os.O_CREAT, stat.st_mode), "wb") as file:
                    file.write(data)
                os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))

    def run(self, traced, *options):
        self.reset()
        trace = self.case.scratch / "trace"
        # strace stops a new thread at every call until it has made a traced one, and each thread starts with this.
        options = ["-e", f"trace={traced},set_robust_list", *options]
        command = ["strace", "-f", "--seccomp-bpf", "-qq", "-y", "-s0", "-o", trace, *options, BINARY]
        done = subprocess.run(
            [*command, *self.case.command], capture_output=True, text=True, env=self.rig.env, timeout=PATIENCE
        )
        return done, parse(trace.read_text())

    def is_ours(self, call):
        return call.name not in NEVER_FAILED and any(
            path.startswith((self.home, "/proc/self/fd/")) for path in call.paths
        )

    def masked(self, path):
        return "/".join(name if name in self.lasting else "*" for name in path.removeprefix(self.home).split("/"))

    def identify(self, calls):
        seen = collections.Counter()
        for call in filter(self.is_ours, calls):
            kind = call.name, " ".join(map(self.masked, call.paths))
            seen[kind] += 1
            call.identity = (*kind, seen[kind])
        return calls

    def survey(self):
        """The calls of a clean run. A name that a second run does not use again has a time or a random part."""
        names, results = [], []
        for again in (False, True):
            time.sleep(again * (1.01 - time.time() % 1))
            done, calls = self.run("%file,%desc")
            names.append({name for call in calls for path in call.paths for name in path.split("/")})
            results.append(tree(self.home))
        self.lasting = names[0] & names[1] | {name for path in self.start for name in path.split("/")}
        differences = set(self.steady(results[0])) ^ set(self.steady(results[1]))
        self.unsteady = {name for name, _ in differences if OWN in name}
        assert done.returncode == 0 or isinstance(self.case, GcWithTheOnlyCopy), done.stdout + done.stderr
        verdict = self.judge(done)
        assert not verdict, f"with no fault at all: {verdict}"
        return self.identify(calls)

    def fail(self, target, calls):
        """Aims at `target`, which is one of `calls`. strace counts in each thread, and here on one path if it lasts."""
        path = next((path for path in target.filterable() if "*" not in self.masked(path)), None)
        earlier = calls[: next(index for index, call in enumerate(calls) if call is target)]
        when = 1 + sum(
            (call.thread, call.name) == (target.thread, target.name) and (not path or path in call.filterable())
            for call in earlier
        )
        fault = f"inject={target.name}:error={'ENOSPC' if target.name in NEED_SPACE else 'EIO'}:when={when}"
        done, calls = self.run(target.name, "-e", fault, *(["-P", path] if path else []))
        return done, self.identify(calls)

    def steady(self, contents):
        """Files without the times and random parts in their names, or in palacefs's own JSON."""
        return [
            (self.masked(name), STAMP.sub(b"", data) if OWN in name and data and data.startswith(b"{") else data)
            for name, data in contents.items()
        ]

    def state(self):
        """A hash of the home. A file that no two runs write alike counts by its size, and by what `check` says."""
        entries = self.steady(tree(self.home))
        if all(data == self.start.get(name) for name, data in entries if name in self.unsteady):
            return digest(entries)
        if (exact := digest(entries)) not in self.checks:
            self.checks[exact] = self.rig.run("check", self.rig.palace, "--json", exit=None).stdout
        sized = [(name, bytes(len(data)) if data and name in self.unsteady else data) for name, data in entries]
        return digest(sized), self.checks[exact]

    def once(self, *checks):
        """What the first of the checks to fail says. They are not run again on a state that they have seen."""
        key = self.state(), checks
        if key not in self.verdicts:
            try:
                for check in checks:
                    check()
                self.verdicts[key] = None
            except (AssertionError, sqlite3.Error) as error:
                self.verdicts[key] = " ".join(str(error).split("\nassert")[0].replace(self.home, "~").split())[:300]
        return self.verdicts[key]

    def recover(self):
        # It may refuse, as when the failed run had got as far as to take the snapshot's name.
        again = self.rig.run(*self.case.command, exit=None)
        assert again.returncode in (0, 1, 2), f"exit {again.returncode}: {again.stderr}"
        verdict = self.once(self.case.assert_done, self.case.assert_nothing_lost)
        assert not verdict, verdict

    def judge(self, done):
        if done.returncode not in (0, 1, 2) or "panicked" in done.stderr:
            return f"exit {done.returncode}: {' '.join(done.stderr.split())[:300]}"
        if done.returncode == 0:
            try:
                self.case.assert_told_the_truth(done.stdout)
            except AssertionError as error:
                return f"exit 0, but {str(error).splitlines()[0]}"
            if verdict := self.once(self.case.assert_done):
                return f"exit 0, but {verdict}"
        verdict = self.once(self.recover)
        return verdict and f"exit {done.returncode}, and after a second run {verdict}"


def choose(calls):
    """Every call, but for the middle of a long run: of one call on one file, while its thread uses no other file."""
    runs, stretch, latest = collections.defaultdict(list), collections.Counter(), {}
    for call in calls:
        if call.identity:
            # SQLite turns from a database to its journal and back for each page.
            file = re.sub(r"-(journal|wal|shm)$", "", call.paths[0])
            stretch[call.thread] += latest.get(call.thread) != file
            latest[call.thread] = file
            runs[call.thread, stretch[call.thread], call.identity[:2]].append(call)
    chance = random.Random(0)
    for run in runs.values():
        yield from run if EVERY_CALL or len(run) <= LONG_RUN else [run[0], chance.choice(run[1:-1]), run[-1]]


def share(call):
    """A number by which calls are dealt to a case's parts. Each part has a palace with other UUIDs and hashes."""
    return zlib.crc32(re.sub(r"[0-9a-f-]{8,}", "", " ".join(call.identity[:2])).encode())


@pytest.fixture
def workplace():
    """A rig, and a directory beside its home. In memory if possible, since thousands of runs each sync their files."""
    memory = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None
    with tempfile.TemporaryDirectory(prefix="palacefs-test-", dir=memory) as directory:
        home, scratch = Path(directory).resolve() / "home", Path(directory).resolve() / "scratch"
        home.mkdir()
        scratch.mkdir()
        rig = Rig(home)
        yield rig, scratch
        rig.stop()


CASES = {
    "heal a healthy palace": Heal,
    "heal a torn pickle": HealTornPickle,
    "heal a torn pickle from the ledger": HealTornPickleFromLedger,
    "heal from quarantined directories": HealFromQuarantine,
    "heal a secondary index": HealSecondaryIndex,
    "heal the full-text index": HealFullTextIndex,
    "heal a database that was cut short": HealDatabaseCutShort,
    "undo": Undo,
    "restore a removed palace": RestoreRemovedPalace,
    "gc": Gc,
    "gc with the only copy in quarantine": GcWithTheOnlyCopy,
    "gc with the database replaced": GcWithTheDatabaseReplaced,
    "snapshot create": Create,
    "snapshot delete": Delete,
    "snapshot export": Export,
    "snapshot restore": Restore,
}


@pytest.mark.timeout(2400)
@pytest.mark.parametrize(("name", "part"), [(name, part) for name, case in CASES.items() for part in range(case.parts)])
def test_no_failing_call_loses_anything_or_passes_for_success(workplace, name, part):
    trial = Trial(CASES[name](*workplace))
    clean = trial.survey()
    chosen = [call for call in choose(clean) if not call.is_assertion and share(call) % trial.case.parts == part]
    chosen = [call for call in chosen if EVERY_CALL or call.name not in trial.case.spared]
    reached, exits, problems = set(), collections.Counter(), collections.defaultdict(list)
    for wanted in chosen:
        target, calls = wanted, clean
        # A call on a passing name is counted among all of its kind. Their number changes with the processes that
        # palacefs looks through, so a miss is aimed again by its own trace, or by that of a new clean run.
        for _ in range(4):
            if wanted.identity in reached:
                break
            done, calls = trial.fail(target, calls)
            failed = [call for call in calls if call.failed]
            if failed and all(call.identity for call in failed):
                reached.update(call.identity for call in failed)
                exits[done.returncode] += 1
                if verdict := trial.judge(done):
                    problems[verdict].append(" and ".join("{} {} #{}".format(*call.identity) for call in failed))
            if wanted.identity in reached or any(call.thread != calls[0].thread for call in failed):
                break
            if not any(call.identity == wanted.identity for call in calls):
                calls = trial.identify(trial.run(wanted.name)[1])
            if not (target := next((call for call in calls if call.identity == wanted.identity), None)):
                break

    # Of two threads that make the same call on one file, strace can fail only the earlier, or both.
    missed = [call.identity for call in chosen if call.identity not in reached]
    print(f"{name}: {len(chosen)} calls chosen, {exits.total()} runs with a fault, exits {dict(exits)}")
    print(f"{len(trial.verdicts)} states judged, {len(trial.case.audits)} by Chroma; {len(missed)} missed: {missed}")
    told = [
        f"{verdict}\n    when failing: " + "\n                  ".join(calls) for verdict, calls in problems.items()
    ]
    if problems:
        pytest.fail("\n".join(told), pytrace=False)
    assert len(chosen) >= 20 and len(missed) <= len(chosen) // 4, "too few calls were failed to prove anything"
