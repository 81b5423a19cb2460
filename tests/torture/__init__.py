"""Real Chroma processes write, update, delete and search while faults are inflicted on them, the guard and the disk.

The seed fixes the choices; the timing is the machine's.
"""

import collections
import contextlib
import os
import random
import shutil
import subprocess
import time

from rig import until
from rig.disks import FragileDisk

from .faults import MISSED, Faults
from .oracle import Change, Oracle
from .writers import Writers


class Torture:
    def __init__(self, rig, store, seed, wal, watch, stacks):
        self.rig, self.store, self.chance, self.counts = rig, store, random.Random(seed), collections.Counter()
        # Half of the runs erase old versions all the time. The others must have every version at the end.
        self.erases = bool((seed + wal) % 2)
        rig.env |= {"PALACEFS_SNAPSHOT_EVERY": "3s", "PALACEFS_GRACE": "5s" if self.erases else "30d"}
        disk = FragileDisk(rig, 256)
        rig.options, rig.stack = {"sync": 25}, stacks[0]
        self.oracle = Oracle()
        # A watcher starts a collection's history only once that has a drawer.
        with self.oracle.asking(Change("write", 0), [0]):
            rig.client().put(0, 1).close()
        rig.sql(f"PRAGMA journal_mode = {'WAL' if wal else 'DELETE'}")
        self.writers = Writers(rig, self.oracle, self.counts, stacks)
        self.faults = Faults(rig, disk, store, self.writers, self.chance, watch)

    def run(self, count):
        self.faults.start_guard()
        self.store.add()
        with self.writers.working(self.chance):
            for fault in self.faults.deal(count):
                time.sleep(self.chance.uniform(0.1, 0.6))
                self.writers.await_a_change()
                assert self.rig.daemon.poll() is None, "the daemon has died by itself"
                print(time.strftime("%T"), fault.__name__, file=self.rig.log, flush=True)
                self.counts["faults that missed" if fault() is MISSED else fault.__name__] += 1
            # The last daemon gets its share of dead clients too, which is where descriptors would leak.
            for _ in range(8):
                time.sleep(0.2)
                self.faults.kill_client()
        self.faults.end()
        self.judge()
        self.counts["acknowledged changes"] = self.oracle.count_steps()
        self.counts["drawers that ended with a repeated retag"] = len(self.oracle.repeated)
        return dict(self.counts)

    def descriptors(self):
        """Those that the daemon holds once a remount has made the kernel forget its inodes."""
        if not self.rig.is_watched():
            subprocess.run(["mount", "-i", "-o", "remount", self.rig.root], check=True)
        fds = f"/proc/{self.rig.daemon.pid}/fd"
        with contextlib.suppress(FileNotFoundError):
            return [os.readlink(f"{fds}/{name}") for name in os.listdir(fds)]

    def judge(self):
        rig = self.rig
        if rig.is_watched():
            rig.mended()
        self.judge_palace(rig)
        # Standard streams, /dev/fuse twice, the control socket, the mount table, the root, the palace, its locked
        # database, its helper and its index, and three to watch the files outside the mount.
        until(lambda: len(self.descriptors() or range(99)) <= 15, f"descriptors to be closed: {self.descriptors()}")
        log = (rig.home / "daemon.log").read_text(errors="replace")
        self.counts.update({"absorbed persists": log.count("verdict=Absorbed"), "heals": log.count("verdict=Healed")})
        self.store.await_sent()
        machine = self.store.restore()
        rig.verdict()
        for snapshot in rig.json("snapshot", "verify", rig.palace, exit=None)["snapshots"]:
            # One can have been taken between the damage to the database and its heal.
            assert snapshot["intact"] or snapshot["error"].startswith("it is a true copy of a damaged palace")
        shutil.rmtree(rig.segment())
        rig.run("heal", rig.palace)
        rig.audit()

        shutil.rmtree(rig.root)
        rig.run("restore", rig.palace)
        self.judge_palace(rig)
        self.judge_palace(machine)

    def judge_palace(self, rig):
        self.oracle.judge_drawers(rig)
        # The rows of 0.6 are gone once it has committed, so a ledger that fails in that moment misses a version.
        self.oracle.judge_history(rig, is_whole=not self.erases and not self.writers.is_legacy)
