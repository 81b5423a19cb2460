"""The Chroma processes. Each owns a range of drawers, and is started again whenever it fails."""

import collections
import contextlib
import itertools
import math
import os
import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

from rig import Refused, until

from .oracle import Change

DRAWERS_EACH = 400
HUNG = 15


class Writers:
    def __init__(self, rig, oracle, counts, stacks):
        self.rig, self.oracle, self.counts, self.stacks = rig, oracle, counts, stacks
        self.clients, self.over, self.numbers = {}, threading.Event(), itertools.count(1)
        self.workers, self.answers, self.seen, self.is_legacy = [], 0, 0, "legacy" in stacks
        self.refusals = collections.deque(maxlen=40)
        self.reads_fail_until, self.reads_fail_by = 0, None
        # While it is held, no client opens the palace and none is closed.
        self.starting = threading.Lock()

    @contextlib.contextmanager
    def working(self, chance):
        with ThreadPoolExecutor(len(self.stacks)) as pool:
            self.workers = [pool.submit(self.work, n, random.Random(chance.random())) for n in range(len(self.stacks))]
            try:
                yield
            finally:
                self.over.set()
        self.raise_failures()

    def raise_failures(self):
        for worker in self.workers:
            if worker.done():
                worker.result()

    def await_a_change(self):
        """One that was acknowledged after the last wait, so that no fault falls on a palace that nobody can use."""
        try:
            until(lambda: self.raise_failures() or self.answers > self.seen, "a write")
        except AssertionError:
            print(*self.refusals, sep="\n")
            for command in ("status", "check"):
                print(self.rig.run(command, self.rig.palace, exit=None))
            raise
        self.seen = self.answers

    def work(self, worker, chance):
        while not self.over.is_set():
            client = self.rig.client(self.stacks[worker], opened=False)
            with self.allowing_chroma_to_fail(client):
                with self.starting:
                    if self.rig.is_watched():
                        client.socket.settimeout(HUNG)
                    self.clients[worker] = client
                    client.call("open", palace=str(self.rig.palace), **self.rig.options)
                while not self.over.is_set():
                    self.act(client, worker, chance)
            # A fault that holds the lock may be waiting for the palace to be closed.
            client.signal(signal.SIGKILL)
            with self.starting:
                self.clients.pop(worker, None)
                client.close()
            time.sleep(0.05)

    @contextlib.contextmanager
    def allowing_chroma_to_fail(self, client):
        """Until a watcher has mended it, Chroma can load a torn graph and hang in it for good, as on bare disk."""
        try:
            yield
        except Refused as error:
            self.refusals.append(f"{time.strftime('%T')} {error}")
        except TimeoutError:
            self.refusals.append(f"{time.strftime('%T')} it hangs")
            assert client.socket.gettimeout() == HUNG, "a client hangs under the mount"
            # One 0.6 that hangs has the others wait for its lock.
            if self.stacks.count("legacy") < 2:
                assert not any(client.is_waiting_for_a_lock() for _ in range(100)), "the database stays locked"
            self.counts["clients that Chroma hung"] += 1
            # 0.6 hangs inside its transaction, and the watcher needs a moment with the lock.
            client.signal(signal.SIGKILL)
            time.sleep(3 * self.is_legacy)

    def act(self, client, worker, chance):
        ns = chance.sample(range(worker * DRAWERS_EACH, (worker + 1) * DRAWERS_EACH), chance.randint(1, 15))
        action = chance.choice(["write"] * 5 + ["delete", "retag", "search"])
        if action == "search":
            client.call("search", n=ns[0])
            return
        self.oracle.judge_before_a_change(self.rig, client, ns)
        change = Change(action, next(self.numbers))
        details = {"write": {"how": "upsert", "version": change.number}, "retag": {"room": change.room}, "delete": {}}
        with self.oracle.asking(change, ns):
            began = time.monotonic()
            client.call(action, ns=ns, **details[action])
            if self.is_legacy:
                # After a read error it acknowledges what SQLite has rolled back.
                if (errors := client.call("swallowed_sqlite_errors")) and began < self.reads_fail_until:
                    self.counts[f"errors that 0.6 swallowed, from {self.reads_fail_by}"] += 1
                    raise Refused(errors)
                # Its one commit is the removal of a journal, which a power cut takes back, as on bare disk.
                client.call("sync_directory", path=str(self.rig.palace))
        self.answers += 1

    @contextlib.contextmanager
    def with_failing_reads(self, cause):
        self.reads_fail_until, self.reads_fail_by = math.inf, cause
        yield
        self.reads_fail_until = time.monotonic()

    @contextlib.contextmanager
    def one(self, chance):
        until(lambda: self.raise_failures() or self.clients, "a client to start")
        with self.starting:
            clients = list(self.clients.values())
            if clients:
                yield clients[chance.randrange(len(self.stacks)) % len(clients)]
                return
        with self.one(chance) as client:
            yield client

    def kill_all(self):
        """For a caller that holds `starting`."""
        for client in self.clients.values():
            client.signal(signal.SIGKILL)
        until(lambda: not any(os.path.exists(f"/proc/{each.pid}") for each in self.clients.values()), "clients to die")
