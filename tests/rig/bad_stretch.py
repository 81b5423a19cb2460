"""A stretch of a file that a rig's guard and commands fail to read, as they would a bad sector."""

import struct
import subprocess
from pathlib import Path


class BadStretch:
    def __init__(self, rig):
        library, self.file = rig.home / "bad-stretch.so", rig.home / "bad-stretch"
        subprocess.run(["cc", "-shared", "-fPIC", "-o", library, Path(__file__).with_suffix(".c")], check=True)
        self.file.touch()
        self.clear()
        rig.env |= {"LD_PRELOAD": str(library), "BAD_STRETCH": str(self.file)}

    def set(self, path, start, end=None):
        """Up to the file's present end by default. Also for the processes that are running."""
        stat = path.stat()
        self.write(stat.st_ino, *slice(start, end).indices(stat.st_size)[:2])

    def clear(self):
        self.write(0, 0, 0)

    def write(self, *numbers):
        with self.file.open("r+b") as file:
            file.write(struct.pack("3q", *numbers))
