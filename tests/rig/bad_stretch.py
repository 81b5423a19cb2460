"""A stretch of a file that a rig's guard and commands fail to read, as they would a bad sector."""

import struct

from rig.preload import preload


class BadStretch:
    def __init__(self, rig):
        self.file = preload(rig, "bad_stretch", "BAD_STRETCH")
        self.clear()

    def set(self, path, start, end=None):
        """Up to the file's present end by default. Also for the processes that are running."""
        stat = path.stat()
        self.write(stat.st_ino, *slice(start, end).indices(stat.st_size)[:2])

    def clear(self):
        self.write(0, 0, 0)

    def write(self, *numbers):
        with self.file.open("r+b") as file:
            file.write(struct.pack("3q", *numbers))
