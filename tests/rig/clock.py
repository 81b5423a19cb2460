"""A time of day for a rig's guard and commands that is not the machine's."""

import struct
import subprocess
from pathlib import Path

HOUR, DAY = 3600, 24 * 3600


class Clock:
    def __init__(self, rig):
        library, self.file = rig.home / "clock.so", rig.home / "clock-offset"
        subprocess.run(["cc", "-shared", "-fPIC", "-o", library, Path(__file__).with_suffix(".c")], check=True)
        self.file.touch()
        self.set(0)
        rig.env |= {"LD_PRELOAD": str(library), "CLOCK_OFFSET": str(self.file)}

    def set(self, seconds_ahead):
        """Also for the processes that are running."""
        self.ahead = seconds_ahead
        with self.file.open("r+b") as file:
            file.write(struct.pack("q", seconds_ahead))
