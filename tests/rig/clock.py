"""A time of day for a rig's guard and commands that is not the machine's."""

import struct

from rig.preload import preload

HOUR, DAY = 3600, 24 * 3600


class Clock:
    def __init__(self, rig):
        self.file = preload(rig, "clock", "CLOCK_OFFSET")
        self.set(0)

    def set(self, seconds_ahead):
        """Also for the processes that are running."""
        self.ahead = seconds_ahead
        with self.file.open("r+b") as file:
            file.write(struct.pack("q", seconds_ahead))
