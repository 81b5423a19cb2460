"""Real Chroma processes write, update, delete and search while they and the daemon are killed and the disk fills.

Each worker owns a range of drawers and knows which versions of each may exist: the last one acknowledged, and any that
it asked for since without getting an answer. The seed fixes the choices; the timing is the machine's.
"""

import collections
import contextlib
import itertools
import os
import random
import shutil
import signal
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from rig import Refused, until
from rig.disks import SmallDisk

WORKERS, DRAWERS_EACH = 4, 400
HUNG = 15
FAULTS = ["kill client"] * 4 + ["kill daemon", "fill disk"] * 2 + ["stop client"]


class Torture:
    def __init__(self, rig, seed, wal, watch):
        self.rig, self.chance, self.counts = rig, random.Random(seed), collections.Counter()
        self.start = rig.watch if watch else rig.mount
        rig.env["PALACEFS_SNAPSHOT_EVERY"] = "3s"
        self.disk = SmallDisk(rig, 256)
        rig.options = {"sync": 25}
        rig.client().close()
        rig.sql(f"PRAGMA journal_mode = {'WAL' if wal else 'DELETE'}")
        self.possible = collections.defaultdict(lambda: {None})
        self.clients, self.over, self.versions = {}, threading.Event(), itertools.count(1)
        # Held while there is no mount, so that no client opens the bare files.
        self.mounting = threading.Lock()

    def work(self, worker, chance):
        while not self.over.is_set():
            client = self.rig.client(["new", "old"][worker % 2], opened=False)
            with contextlib.suppress(Refused), self.allowing_chroma_to_hang(client):
                with self.mounting:
                    client.call("open", palace=str(self.rig.palace), **self.rig.options)
                self.clients[worker] = client
                while not self.over.is_set():
                    self.act(client, worker, chance)
            with self.mounting:
                self.clients.pop(worker, None)
                client.close()
            time.sleep(0.05)

    @contextlib.contextmanager
    def allowing_chroma_to_hang(self, client):
        """Until a watcher has mended it, Chroma can load a torn graph and hang in it for good, as on bare disk."""
        if self.start == self.rig.watch:
            client.socket.settimeout(HUNG)
        try:
            yield
        except TimeoutError:
            assert self.start == self.rig.watch, "a client hangs under the mount"
            assert not any(client.is_waiting_for_a_lock() for _ in range(100)), "the database stays locked"
            self.counts["clients that Chroma hung"] += 1

    def act(self, client, worker, chance):
        ns = chance.sample(range(worker * DRAWERS_EACH, (worker + 1) * DRAWERS_EACH), chance.randint(1, 15))
        action = chance.choice(["write"] * 5 + ["delete", "retag", "search"])
        version = next(self.versions) if action == "write" else None
        if action == "search":
            client.call("search", n=ns[0])
        elif action == "retag":
            client.call("retag", ns=ns)
        else:
            for n in ns:
                self.possible[n].add(version)
            client.call(action, ns=ns, **({"how": "upsert", "version": version} if version else {}))
            self.possible.update({n: {version} for n in ns})
            self.counts["acknowledged changes"] += len(ns)

    def inflict(self, fault):
        with self.mounting:
            victims = list(self.clients.values())
            victim = victims[self.chance.randrange(WORKERS) % len(victims)] if victims else None
            if fault == "kill daemon":
                self.rig.daemon.kill()
                self.rig.daemon.wait()
                # Without a mount they go on, and for a while unwatched.
                if self.rig.is_watched():
                    victims = []
                    time.sleep(self.chance.uniform(0, 0.5))
                for client in victims:
                    client.signal(signal.SIGKILL)
                until(lambda: not any(os.path.exists(f"/proc/{client.pid}") for client in victims), "clients to die")
                self.start("--grace", "5s")
            elif fault == "kill client" and victim:
                victim.signal(signal.SIGKILL)
            elif fault == "stop client" and victim:
                victim.signal(signal.SIGSTOP)
                time.sleep(0.3)
                victim.signal(signal.SIGCONT)
            elif fault != "fill disk":
                return
        if fault == "fill disk":
            self.disk.fill(leave=self.chance.randrange(300 << 10))
            time.sleep(0.4)
            self.disk.free()
        self.counts[fault] += 1

    def descriptors(self):
        """Those that the daemon holds once a remount has made the kernel forget its inodes."""
        if not self.rig.is_watched():
            subprocess.run(["mount", "-i", "-o", "remount", self.rig.root], check=True)
        fds = f"/proc/{self.rig.daemon.pid}/fd"
        with contextlib.suppress(FileNotFoundError):
            return [os.readlink(f"{fds}/{name}") for name in os.listdir(fds)]

    def run(self, faults):
        rig = self.start("--grace", "5s")
        with ThreadPoolExecutor() as pool:
            workers = [pool.submit(self.work, n, random.Random(self.chance.random())) for n in range(WORKERS)]
            try:
                while sum(self.counts[fault] for fault in set(FAULTS)) < faults and not any(w.done() for w in workers):
                    time.sleep(self.chance.uniform(0.1, 0.6))
                    self.inflict(self.chance.choice(FAULTS))
                # The last daemon gets its share of dead clients too, which is where descriptors would leak.
                for _ in range(8):
                    time.sleep(0.2)
                    self.inflict("kill client")
            finally:
                self.over.set()
        for worker in workers:
            worker.result()

        if rig.is_watched():
            rig.mended()
        client = rig.client()
        rig.live = {n: version for n, version, _ in client.call("contents")}
        client.close()
        wrong = {
            n: (rig.live.get(n), versions) for n, versions in self.possible.items() if rig.live.get(n) not in versions
        }
        assert not wrong and set(rig.live) <= set(self.possible)
        # Standard streams, /dev/fuse twice, the control socket, the mount table, the root, the palace, its locked
        # database, its helper and its index, and three to watch the files outside the mount.
        until(lambda: len(self.descriptors() or range(99)) <= 15, f"descriptors to be closed: {self.descriptors()}")
        interventions = rig.json("status", rig.root, exit=None)["interventions"]
        self.counts.update({"absorbed persists": interventions["absorbed"], "heals": interventions["healed"]})
        self.counts["drawers"] = len(rig.live)
        rig.verdict()
        rig.run("snapshot", "verify", rig.palace)
        shutil.rmtree(rig.segment())
        rig.run("heal", rig.palace)
        rig.audit()
        return dict(self.counts)
