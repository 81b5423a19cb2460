"""Small real filesystems under a rig's root: one in memory, and one whose power can be cut. Both can fill up."""

import contextlib
import fcntl
import os
import struct
import subprocess
import time

from . import until

EXT4_IOC_SHUTDOWN, NO_LOG_FLUSH = 0x8004587D, 2


def move_to(rig, disk):
    rig.root = disk / "root"
    rig.palace = rig.root / "palace"
    rig.root.mkdir()
    rig.env["PALACEFS_LEDGER_DIR"] = str(disk / "ledgers")


class Disk:
    def __init__(self, rig):
        self.dir = rig.home / "disk"
        self.dir.mkdir()

    def fill(self, leave=0):
        assert self.dir.is_mount(), "it would fill the machine's own disk"
        self.free()
        with (self.dir / "ballast").open("wb") as ballast:
            # Others take and free space meanwhile, so it is topped up until it stays full.
            for _ in range(20):
                space = os.statvfs(self.dir)
                if (excess := space.f_bavail * space.f_frsize - leave) >= space.f_frsize:
                    with contextlib.suppress(OSError):
                        os.posix_fallocate(ballast.fileno(), os.fstat(ballast.fileno()).st_size, excess // 4096 * 4096)
                time.sleep(0.002)

    def free(self):
        (self.dir / "ballast").unlink(missing_ok=True)


class SmallDisk(Disk):
    def __init__(self, rig, megabytes):
        super().__init__(rig)
        subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={megabytes}m", "tmpfs", self.dir], check=True)
        move_to(rig, self.dir)


class FragileDisk(Disk):
    def __init__(self, rig, megabytes=64):
        super().__init__(rig)
        # In memory, so that a sync is quick.
        self.image = rig.home / "platter/disk.img"
        self.image.parent.mkdir()
        subprocess.run(["mount", "-t", "tmpfs", "tmpfs", self.image.parent], check=True)
        subprocess.run(["mkfs.ext4", "-q", "-m0", self.image, f"{megabytes}M"], check=True, capture_output=True)
        self._mount()
        move_to(rig, self.dir)

    def _mount(self):
        # With these options ext4 saves nothing that was not asked for.
        subprocess.run(["mount", "-o", "loop,noauto_da_alloc,commit=300", self.image, self.dir], check=True)

    def sync(self):
        subprocess.run(["sync", "-f", self.dir], check=True)

    def cut_power(self):
        """Whatever has not been synced is lost."""
        assert self.dir.is_mount(), "it would shut down the machine's own disk"
        descriptor = os.open(self.dir, os.O_RDONLY)
        fcntl.ioctl(descriptor, EXT4_IOC_SHUTDOWN, struct.pack("I", NO_LOG_FLUSH))
        os.close(descriptor)

    def restart(self):
        until(lambda: subprocess.run(["umount", self.dir], capture_output=True).returncode == 0, "the disk to be free")
        # Another test's mount namespace may still hold the dead filesystem, which a mount of the same file would share.
        copy = self.image.with_suffix(".copy")
        subprocess.run(["cp", "--sparse=always", self.image, copy], check=True)
        copy.rename(self.image)
        self._mount()
