"""Never worse than bare disk: one random script of work and faults is played with palacefs and without it.

A script has three episodes, and fresh Chromas read the palace after each. The first has only what bare disk should
survive, so that there is always much to compare; the others may ruin the bare palace. The seed fixes the script, and
DIFFERENTIAL_SEEDS says how many seeds are played.
"""

import collections
import contextlib
import itertools
import os
import random
import subprocess
import tempfile
from pathlib import Path

import pytest

from rig import PICKLE, Refused, Rig, damage
from rig.clients import PATIENCE

SEEDS = range(int(os.environ.get("DIFFERENTIAL_SEEDS", 2)))
# At 384 dimensions this many overflow the cache of 0.6.3's SQLite, which then holds the exclusive lock as it persists.
SPILLING_BATCH = 1500
# Chroma can spend minutes on each write to a corrupt index. After this many seconds a harmed bare palace is given up.
BARE_PATIENCE = 5
FRESH = "fresh"
MILD_FAULTS = ["kill_client", "kill_daemon", "unmount_lazily"]
HARSH_FAULTS = ["kill_in_persist", "fail_index_writes", "quarantine", "damage_index", "empty_queue"]
DAMAGE = ["segment removed", "pickle missing", "pickle torn", "header missing", "data cut", "vectors rotted"]


class Script:
    """Episodes of steps. A step is the name of a method of `Player`, and its arguments."""

    def __init__(self, seed):
        chance = self.chance = random.Random(seed)
        spills = seed % 3 == 0
        self.wal, self.sync = seed % 2 == 1, chance.choice([20, 50, 100])
        self.options = {"sync": self.sync, "dim": 384 if spills else 24, "space": chance.choice(["cosine", "l2", "ip"])}
        self.versions, self.top = itertools.count(1), 0

        first = [[self.grow(0, 3 * self.sync + 7)], *([self.work(0)] for _ in range(6))]
        first += [self.fault(kind, [0]) for kind in MILD_FAULTS]
        first += [[self.grow(0, SPILLING_BATCH)]] if spills else []
        self.episodes = [first[0] + self.shuffled(first[1:])]
        for turn in range(2):
            processes = [*range(chance.randint(1, 3)), FRESH]
            # In rotation, so that two seeds have every kind.
            kinds = [HARSH_FAULTS[(3 * seed + turn + n) % len(HARSH_FAULTS)] for n in range(turn + 1)]
            kinds.append(chance.choice(MILD_FAULTS))
            parts = [[self.work(chance.choice(processes))] for _ in range(10)]
            self.episodes.append(self.shuffled(parts + [self.fault(kind, processes[:-1]) for kind in kinds]))

    def shuffled(self, parts):
        return [step for part in self.chance.sample(parts, len(parts)) for step in part]

    def size(self, *kinds):
        low, high = {"below": (0, 0.4), "across": (1, 1.5), "far above": (2.5, 4)}[self.chance.choice(kinds)]
        return 1 + int(self.sync * self.chance.uniform(low, high))

    def grow(self, process, count):
        self.top += count
        how = self.chance.choice(["add", "upsert"])
        return ("change", process, how, range(self.top - count, self.top), next(self.versions))

    def work(self, process):
        how = self.chance.choice(["grow", "grow", "upsert", "upsert", "add", "update", "delete", "retag", "search"])
        start = self.chance.randrange(self.top)
        if how == "search":
            return ("search", process, start)
        count = self.size("below", "below", "across", *([] if how == "delete" else ["far above"]))
        if how == "grow":
            return self.grow(process, count)
        return ("change", process, how, range(start, start + count), next(self.versions))

    def fault(self, kind, processes):
        """The fault, with the work that makes it matter."""
        chance, process = self.chance, self.chance.choice(processes)
        before, across = self.grow(process, self.size("below")), self.grow(process, self.size("across", "far above"))
        if kind == "kill_client":
            start = chance.randrange(self.sync)
            return [before, ("change", process, "delete", range(start, start + 5), None), (kind, process), across]
        if kind == "unmount_lazily":
            return [before, (kind, process, [across[2:], self.grow(process, self.size("below"))[2:]])]
        if kind == "kill_in_persist":
            file, when = chance.choice([("header.bin", 1), ("data_level0.bin", 2), ("link_lists.bin", 1), (PICKLE, 1)])
            return [before, ("inject", process, file, f"signal=KILL:when={when}"), across, ("kill_client", process)]
        if kind == "fail_index_writes":
            file = chance.choice(["header.bin", "data_level0.bin", "length.bin", "link_lists.bin"])
            fault = f"error={chance.choice(['EIO', 'ENOSPC'])}:when={chance.choice(['1', '1+', '2+'])}"
            return [before, ("inject", process, file, fault), across, self.work(process), ("kill_client", process)]
        if kind == "damage_index":
            # MemPalace's next cold start may set the damaged index aside, which lets the bare palace work again.
            sequel = chance.choice([[], [("restart",), ("quarantine",)]])
            return [before, (kind, chance.choice(DAMAGE)), *sequel, across]
        return [before, (kind,), across]


def outcome(how, old, version):
    """The version that a change leaves a drawer at. None is a drawer that does not exist."""
    exists = old is not None
    applies = {"upsert": True, "add": not exists, "update": exists, "delete": True, "retag": False}[how]
    return (None if how == "delete" else version) if applies else old


class Player:
    """Plays a script on one rig, and knows which versions of each drawer may exist there."""

    def __init__(self, rig, stack, script, guarded):
        self.rig, self.stack, self.guarded = rig, stack, guarded
        self.possible = collections.defaultdict(lambda: {None})
        self.deleted, self.processes, self.counts = {}, {}, collections.Counter()
        # The processes for which a fault is in force: those that it was aimed at, or that ran when it struck.
        self.troubled = set()
        # For each change in turn: what it was, its error if it failed, and whether a fault was in force.
        self.changes = []
        self.patience, self.given_up, self.is_detached = PATIENCE, False, False
        rig.options = script.options
        if guarded:
            rig.mount()
        rig.client(stack).close()
        rig.sql(f"PRAGMA journal_mode = {'WAL' if script.wal else 'DELETE'}")
        self.segment = rig.segment()

    def play(self, steps):
        for name, *arguments in steps:
            if name in ("inject", "damage_index") and not self.guarded:
                self.patience = BARE_PATIENCE
            getattr(self, name)(*arguments)
        self.restart()

    def call(self, process, op, **arguments):
        """Starts the process if it is not running. Returns the error, if there is one."""
        if self.given_up:
            return "the palace hangs Chroma"
        try:
            if process not in self.processes:
                self.processes[process] = self.rig.client(self.stack, opened=False)
                self.processes[process].socket.settimeout(BARE_PATIENCE if self.is_detached else PATIENCE)
                self.processes[process].call("open", palace=str(self.rig.palace), **self.rig.options)
            self.processes[process].socket.settimeout(BARE_PATIENCE if self.is_detached else self.patience)
            self.processes[process].call(op, **arguments)
        except Refused as error:
            return str(error)
        except TimeoutError:
            # A connection that Chroma opens after a lazy unmount waits for the lock on the covered file.
            if self.is_detached and any(self.processes[process].is_waiting_for_a_lock() for _ in range(100)):
                self.processes.pop(process).close()
                return "the covered database is locked"
            if self.guarded:
                pytest.fail(f"under the mount, process {process} hangs in its {op} after: {self.changes[-1:]}")
            self.restart()
            self.given_up = True
            return "the palace hangs Chroma"
        return None

    def attempt(self, process, how, ns, version):
        troubled = process in self.troubled
        if how in ("delete", "retag"):
            error = self.call(process, how, ns=list(ns))
        else:
            error = self.call(process, "write", how=how, ns=list(ns), version=version)
        for n in ns:
            old = self.possible[n]
            if how == "delete" and not error and old != {None}:
                self.deleted[n] = max(old - {None})
            self.possible[n] = {outcome(how, each, version) for each in old} | (old if error else set())
        self.changes.append((f"{how} of {ns} by process {process}", error, troubled))
        self.counts["failed changes" if error else "acknowledged changes"] += 1
        return error

    def change(self, process, how, ns, version):
        if self.attempt(process, how, ns, version) or process == FRESH:
            self.kill_client(process)

    def search(self, process, n):
        if self.call(process, "search", n=n) or process == FRESH:
            self.kill_client(process)

    def kill_client(self, process):
        self.troubled.discard(process)
        if client := self.processes.pop(process, None):
            client.close()

    def restart(self):
        for process in list(self.processes):
            self.kill_client(process)

    def inject(self, process, file, fault):
        if process in self.processes:
            self.processes[process].inject(self.segment / file, fault)
            self.troubled.add(process)

    def quarantine(self):
        self.counts["quarantines"] += 1
        try:
            self.segment.rename(f"{self.segment}.drift-20260101-{self.counts['quarantines']:06}")
        except PermissionError:
            assert self.guarded
        except FileNotFoundError:
            pass
        else:
            self.troubled.update(self.processes)

    def damage_index(self, kind):
        with contextlib.suppress(FileNotFoundError):
            (damage.SALVAGEABLE | damage.DESTRUCTIVE)[kind][0](self.rig, self.segment)
        self.troubled.update(self.processes)

    def empty_queue(self):
        self.rig.sql("DELETE FROM embeddings_queue")
        self.troubled.update(self.processes)

    def kill_daemon(self):
        if self.guarded:
            self.rig.crash()
            self.rig.mount()
        self.restart()

    def unmount_lazily(self, process, changes):
        """The writer has the palace open through the mount, while its paths now lead to the bare files."""
        self.call(process, "search", n=0)
        if self.guarded:
            subprocess.run(["fusermount3", "-uz", self.rig.root], check=True)
        self.troubled.add(process)
        self.is_detached = self.guarded
        for change in changes:
            self.attempt(process, *change)
        self.is_detached = False
        self.restart()
        if self.guarded:
            self.rig.daemon.wait(PATIENCE)
            self.rig.mount()

    def read(self, deleted):
        """What a fresh Chroma holds, as {drawer: (version, whether its text and vector are right)}, and which of the
        `deleted` a search still finds."""
        client = self.rig.client(self.stack, opened=False)
        with contextlib.closing(client):
            client.call("open", palace=str(self.rig.palace), **self.rig.options)
            held = {n: (version, right) for n, version, right in client.call("contents")}
            found = set(deleted)
            with contextlib.suppress(Refused):
                found = {n for n, version in deleted.items() if n in client.call("search", n=n, version=version)}
        return held, found


class Baseline:
    """What survived an episode on bare disk."""

    def __init__(self, bare):
        gone = [n for n in sorted(bare.deleted) if None in bare.possible[n]]
        self.probes = {n: bare.deleted[n] for n in gone[:: 1 + len(gone) // 10]}
        self.survivors, self.deletions, self.unsearchable = {}, set(), set()
        # A palace that Chroma cannot open, or that crashes or hangs it, has no survivors.
        if bare.given_up:
            return
        with contextlib.suppress(Refused, TimeoutError):
            held, found = bare.read(self.probes)
            self.survivors = {
                n: version for n, (version, right) in held.items() if right and version in bare.possible[n]
            }
            self.deletions = set(gone) - set(held)
            self.unsearchable = self.deletions & set(self.probes) - found

    def shortfalls(self, guarded):
        """Each way in which the guarded palace is worse."""
        try:
            held, found = guarded.read(self.probes)
        except Refused as error:
            return [f"Chroma cannot read it: {error}"] if self.survivors or self.deletions else []
        worse = collections.defaultdict(list)
        for n, survivor in sorted(self.survivors.items()):
            version, right = held.get(n, (None, True))
            if version not in guarded.possible[n] | {survivor}:
                worse["are missing" if version is None else "are at a wrong version"].append(n)
            elif not right:
                worse["have a lost or wrong text or vector"].append(n)
        for n in sorted(self.deletions):
            if n in held and held[n][0] not in guarded.possible[n]:
                worse["are back after their deletion"].append(n)
            elif n not in held and n in found & self.unsearchable:
                worse["are deleted, and a search finds them or fails"].append(n)
        return [f"{len(ns)} drawers {what}: {ns[:5]} to {ns[-1]}" for what, ns in worse.items()]


@pytest.fixture
def bare_rig():
    rig = Rig(Path(tempfile.mkdtemp(prefix="palacefs-test-")).resolve())
    yield rig
    rig.stop()


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("stack", ["legacy", "new"])
def test_whatever_survives_on_bare_disk_survives_under_palacefs(rig, bare_rig, stack, seed):
    script = Script(seed)
    guarded, bare = Player(rig, stack, script, guarded=True), Player(bare_rig, stack, script, guarded=False)
    print(script.options, "in WAL mode" if script.wal else "with a journal")
    for number, steps in enumerate(script.episodes):
        print(f"episode {number}:", *steps, sep="\n  ")
        bare.play(steps)
        baseline = Baseline(bare)
        print(f"on bare disk {len(baseline.survivors)} drawers and {len(baseline.deletions)} deletions survive")
        if number == 0:
            written = sum(None not in versions for versions in bare.possible.values())
            assert len(baseline.survivors) >= max(50, written // 2), "too little survives on bare disk to compare"

        if not rig.daemon:
            rig.mount()
        guarded.play(steps)
        print("bare:", dict(bare.counts), "guarded:", dict(guarded.counts))
        worse = [
            f"the {what} failed under the mount alone: {error}"
            for (what, error, troubled), (_, bare_error, _) in zip(guarded.changes, bare.changes, strict=True)
            if error and not bare_error and not troubled
        ]
        worse += [f"through the mount, {shortfall}" for shortfall in baseline.shortfalls(guarded)]
        rig.unmount()
        worse += [f"after the unmount, {shortfall}" for shortfall in baseline.shortfalls(guarded)]
        assert not worse, "\n".join([f"episode {number} is worse than on bare disk:", *worse])
