"""The faults. Each returns with a guard running."""

import signal
import subprocess
import time

from rig import damage, until
from rig.clients import PATIENCE
from rig.clock import DAY, HOUR, Clock

DECK = {
    "kill_client": 8,
    "stop_client": 2,
    "kill_daemon": 4,
    "fill_disk": 4,
    "fail_reads": 2,
    "cut_power": 2,
    "corrupt_database": 2,
    "move_replica": 2,
    "switch_guard": 2,
    "unmount_lazily": 2,
    "move_clock": 2,
}
# What a fault returns if it came to nothing.
MISSED = object()


class Faults:
    def __init__(self, rig, disk, store, writers, chance, watch):
        self.rig, self.disk, self.store, self.writers, self.chance = rig, disk, store, writers, chance
        self.start_guard, self.start_other_guard = (rig.watch, rig.mount) if watch else (rig.mount, rig.watch)
        # On a full disk 0.6 swallows SQLite's error, and acknowledges what was rolled back. No watcher can see that.
        left_out = ["unmount_lazily", *["fill_disk"] * writers.is_legacy] if watch else []
        self.deck = [name for name, count in DECK.items() if name not in left_out for _ in range(count)]
        self.is_replica_away, self.clock = False, Clock(rig)

    def deal(self, count):
        """The whole deck in a random order, and then again, so that a short run has every kind."""
        names = []
        while len(names) < count:
            names += self.chance.sample(self.deck, len(self.deck))
        return [getattr(self, name) for name in names[:count]]

    def kill_client(self):
        with self.writers.one(self.chance) as client:
            client.signal(signal.SIGKILL)

    def stop_client(self):
        with self.writers.one(self.chance) as client:
            client.signal(signal.SIGSTOP)
            time.sleep(0.3)
            client.signal(signal.SIGCONT)

    def kill_daemon(self):
        with self.writers.starting:
            if self.rig.is_watched():
                self.rig.daemon.kill()
                self.rig.daemon.wait()
                # Without a mount the clients go on, and for a while unwatched.
                time.sleep(self.chance.uniform(0, 0.5))
            else:
                with self.writers.with_failing_reads("a dead mount"):
                    self.rig.daemon.kill()
                    self.rig.daemon.wait()
                    self.writers.kill_all()
            self.start_guard()

    def fill_disk(self):
        self.disk.fill(leave=self.chance.randrange(300 << 10))
        time.sleep(0.4)
        self.disk.free()
        # SQLite maps its `-shm` file, and has reserved only one of each page's blocks.
        # In the background a parent would start the next watcher.
        if self.rig.is_watched() and self.rig.daemon.poll() == -signal.SIGBUS:
            self.writers.counts["watchers that SQLite crashed"] += 1
            self.start_guard()

    def fail_reads(self):
        """For half a second, or for longer if none has yet, some of the daemon's reads from files fail."""
        fault = f"inject=pread64:error=EIO:when={self.chance.randint(1, 20)}+{self.chance.randint(1, 20)}"
        trace = self.rig.home / "reads"
        command = ["strace", "-f", "-o", trace, "-e", "trace=pread64", "-e", fault, "-p", str(self.rig.daemon.pid)]
        with self.writers.with_failing_reads("the disk"):
            tracer = self.rig.spawn(*command, stderr=subprocess.PIPE)
            assert b"attached" in tracer.stderr.readline()
            for _ in range(6):
                time.sleep(0.5)
                if has_failed := b"(INJECTED)" in trace.read_bytes():
                    break
            # Asked to end, it can wait for good for a thread that is starting a process.
            tracer.kill()
            tracer.communicate()
        return None if has_failed else MISSED

    def cut_power(self):
        with self.writers.starting:
            with self.writers.with_failing_reads("the disk"):
                self.disk.cut_power()
                self.kill_guard_and_clients()
            self.disk.restart()
            self.start_guard()

    def corrupt_database(self):
        with self.writers.starting:
            self.writers.kill_all()
            if self.rig.is_watched():
                # A watcher can lose the last second with its database.
                self.rig.run("history", self.rig.palace, "--since", "1s", exit=None)
            name = self.chance.choice(list(damage.OF_THE_DATABASE))
            damage.OF_THE_DATABASE[name](self.rig)
            healed = self.rig.run("heal", self.rig.palace, exit=None)
            # 0.6 may have been killed between its persist and its commit. Without the database nothing tells which.
            is_in_doubt = self.writers.is_legacy and "had changes that the ledger lacks" in healed.stdout
            assert healed.returncode == 0 or (is_in_doubt and healed.returncode == 1), healed
            # They are the user's to remove, and would fill the disk.
            for kept in self.rig.palace.glob("chroma.sqlite3.damaged-*"):
                kept.unlink()

    def move_replica(self):
        """Unplugs its disk, or plugs it in again."""
        if self.is_replica_away:
            self.store.clear_mount_point()
            self.store.come_back()
        else:
            self.store.go_away()
        self.is_replica_away = not self.is_replica_away

    def move_clock(self):
        """Ahead or back, or to the right time again."""
        self.clock.set(0 if self.clock.ahead else self.chance.choice([HOUR, 400 * DAY]) * self.chance.choice([1, -1]))

    def end(self):
        self.clock.set(0)
        if self.is_replica_away:
            self.move_replica()

    def switch_guard(self):
        """To the other kind, and back."""
        self.replace_guard(self.start_other_guard)
        time.sleep(self.chance.uniform(0.3, 1))
        self.replace_guard(self.start_guard)

    def replace_guard(self, start):
        with self.writers.starting:
            self.writers.kill_all()
            if self.chance.random() < 0.5:
                self.kill_guard_and_clients()
            elif not self.rig.is_watched():
                # The snapshot that a killed watcher had begun keeps the mount busy until it is done.
                until(lambda: self.rig.run("unmount", self.rig.root, exit=None).returncode == 0, "the unmount")
                assert self.rig.daemon.wait(PATIENCE) == 0
                self.rig.daemon = None
            # A mount takes over from a watcher by itself.
            start()

    def unmount_lazily(self):
        with self.writers.starting:
            subprocess.run(["fusermount3", "-uz", self.rig.root], check=True)
            time.sleep(self.chance.uniform(0, 0.5))
            self.writers.kill_all()
            assert self.rig.daemon.wait(PATIENCE) == 0
            self.start_guard()

    def kill_guard_and_clients(self):
        self.rig.daemon.kill()
        self.rig.daemon.wait()
        self.writers.kill_all()
        if not self.rig.is_watched():
            subprocess.run(["umount", "-l", self.rig.root], check=True)
