"""Libraries that a rig's guard and commands are started with."""

import subprocess
from pathlib import Path


def preload(rig, name, variable):
    """Builds `name`.c of this directory. Returns the file that steers it, which it finds through `variable`."""
    library, file = rig.home / f"{name}.so", rig.home / f"{name}.setting"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, Path(__file__).with_name(f"{name}.c")], check=True)
    file.touch()
    rig.env |= {"LD_PRELOAD": str(library), variable: str(file)}
    return file
