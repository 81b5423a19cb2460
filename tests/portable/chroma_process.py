"""One real ChromaDB process, driven by JSON lines on its standard streams."""

import json
import runpy
import sys
from pathlib import Path

client = runpy.run_path(str(Path(__file__).parents[1] / "rig/chroma_server.py"))["Client"]()
for line in sys.stdin:
    call = json.loads(line)
    print(json.dumps(getattr(client, call.pop("op"))(**call)), flush=True)
