"""Fails if a macOS binary leaves a symbol to be found at run time that is not one of Apple's frameworks'."""

import re
import struct
import sys

from macholib import mach_o
from macholib.MachO import MachO

FRAMEWORKS = re.compile(rb"_k?(CF|FSEvents?|Sec|CMS|SSL|Authorization)[A-Z]\w+")
# The numbers that stand for no library. Zig writes the first.
NO_LIBRARY = (0, 0xFE)

(header,) = MachO(sys.argv[1]).headers
assert header.header.cputype == 0x0100000C and header.header.filetype == mach_o.MH_EXECUTE, "it is no arm64 program"
(table,) = (command for kind, command, _ in header.commands if kind.cmd == mach_o.LC_SYMTAB)
with open(sys.argv[1], "rb") as file:
    data = file.read()
symbols = struct.iter_unpack("<IBBHQ", data[table.symoff : table.symoff + 16 * table.nsyms])
starts = [table.stroff + at for at, kind, _, where, _ in symbols if kind == 1 and where >> 8 in NO_LIBRARY]
unbound = [data[start : data.index(0, start)] for start in starts]
assert unbound, "it finds not even the frameworks' symbols"
strays = [name.decode() for name in unbound if not FRAMEWORKS.fullmatch(name)]
sys.exit(f"macOS has no {', '.join(strays)}" if strays else 0)
