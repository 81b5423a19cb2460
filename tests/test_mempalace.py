"""Real MemPalace, with its real embedder."""

import copy
import json
import shutil
import subprocess

import pytest

from rig import BINARY, TOOLS, mounts_below, until

NOTES = {
    "garden": "The tomatoes in the greenhouse need watering every morning, and the roses were pruned in March.",
    "database": "We chose PostgreSQL over MySQL for the billing service because of its transactional schema changes.",
    "travel": "The night train from Vienna to Venice leaves at nine and has a sleeper carriage with breakfast.",
}


class MemPalace:
    def __init__(self, rig, stack, fresh=False):
        self.rig, self.bin = rig, TOOLS / stack / "bin"
        model = rig.home / ".cache/chroma/onnx_models/all-MiniLM-L6-v2"
        model.mkdir(parents=True)
        (model / "onnx").symlink_to(TOOLS / "model")
        self.prefix = [BINARY, "run", "--"] if fresh else []
        if fresh:
            rig.root.rmdir()
        else:
            (rig.root / "config.json").write_text("{}")
        rig.env |= {"PATH": f"{self.bin}:{rig.env['PATH']}", "MEMPALACE_EMBEDDING_MODEL": "minilm"}
        rig.env |= {"ORT_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_OFFLINE": "1"}

    def __call__(self, *arguments):
        done = subprocess.run(
            [*self.prefix, self.bin / "mempalace", *arguments],
            env=self.rig.env,
            cwd=self.rig.home,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0 and "Traceback" not in done.stderr, done
        return done.stdout

    def mine(self, project, notes):
        directory = self.rig.home / project
        directory.mkdir()
        for name, text in notes.items():
            (directory / f"{name}.md").write_text(f"# {name}\n\n{text}\n")
        self("init", directory, "--yes", *["--no-llm"] * ("legacy" not in self.bin.parts))
        self("mine", directory)

    def serve(self, under=()):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self.rig.log, "text": True}
        self.server = self.rig.spawn(*under, BINARY, "run", "--", "mempalace-mcp", cwd=self.rig.home, **pipes)
        self.ask("initialize", protocolVersion="2024-11-05", capabilities={}, clientInfo={"name": "test"})

    def ask(self, method, **params):
        print(
            json.dumps({"jsonrpc": "2.0", "id": 1, "method": method, "params": params}),
            file=self.server.stdin,
            flush=True,
        )
        return json.loads(self.server.stdout.readline())["result"]

    def tool(self, name, **arguments):
        return self.ask("tools/call", name=f"mempalace_{name}", arguments=arguments)["content"][0]["text"]

    def drawers(self):
        collections = self.rig.json("check", self.rig.palace)["palaces"][0]["collections"]
        (found,) = (collection for collection in collections if collection["name"] == "mempalace_drawers")
        assert found["with_vector"] == found["drawers"]
        return found["drawers"]


@pytest.mark.parametrize("stack", ["old", "new"])
def test_mempalace_works_through_the_mount(rig, stack):
    mempalace = MemPalace(rig, stack)
    mempalace.serve()
    assert rig.serving()
    mempalace.server.communicate()
    mempalace.mine(
        "notes",
        NOTES | {f"day{n}": f"On day {n} nothing much happened at the office, and it rained." for n in range(12)},
    )
    assert "PostgreSQL" in mempalace("search", "which database for billing")
    assert "Venice" in mempalace("search", "sleeper train", "--wing", "notes")

    mempalace.serve()
    assert "tomatoes" in mempalace.tool("search", query="watering the plants")
    assert '"success": true' in mempalace.tool(
        "add_drawer", wing="notes", room="pets", content="The cat is called Miso."
    )
    mempalace.tool("kg_add", subject="Miso", predicate="is_a", object="cat")
    assert "is_a" in mempalace.tool("kg_query", entity="Miso")
    mempalace.server.communicate()
    count = mempalace.drawers()
    rig.run("snapshot", "create")

    for repair in (["--yes"], ["--mode", "from-sqlite", "--archive-existing", "--yes"]):
        mempalace("repair", *repair)
        assert mempalace.drawers() == count and rig.json("status")["alarms"] == []
    assert rig.entries("failed") == []
    rig.run("unmount")
    assert "Miso" in mempalace("search", "what is the cat called")


@pytest.mark.parametrize(
    ("stack", "home"), [("legacy", ".mempalace"), ("old", ".mempalace"), ("new", ".config/mempalace")]
)
def test_each_mempalace_is_guarded_from_its_first_start(rig, stack, home):
    mempalace = MemPalace(rig, stack, fresh=True)
    rig.root, rig.palace = rig.home / home, rig.home / home / "palace"
    mempalace.mine("notes", NOTES)
    assert mounts_below(rig.home) == [rig.root]
    assert "PostgreSQL" in mempalace("search", "which database for billing")
    assert mempalace.drawers() == 3 and ": guarded" in rig.run("status").stdout
    rig.run("unmount")
    (found,) = (one for one in rig.json("check")["palaces"][0]["collections"] if one["name"] == "mempalace_drawers")
    assert found["in_ledger"] == 3


def test_a_server_that_writes_after_a_mine_has_persisted_loses_nothing(rig):
    mempalace = MemPalace(rig, "old")
    rig.options = {"dim": 384, "sync": 1000}
    rig.client("old").put(0, 2990, batch=1000).close()
    rig.mount()
    mempalace.serve()
    mempalace.tool("search", query="anything")
    mempalace.mine(
        "notes",
        {f"n{n}": f"Note {n}: {text}" for n in range(5) for text in [NOTES["garden"]]}
        | NOTES
        | {f"m{n}": f"Meeting {n} was about the budget for the coming year and nothing else." for n in range(6)},
    )
    assert rig.watermark() >= 3000
    for n in range(2):
        assert '"success": true' in mempalace.tool(
            "add_drawer", wing="notes", room="pets", content=f"Cat {n} is called Miso."
        )
    mempalace.server.communicate()
    rig.unmount()
    assert mempalace.drawers() >= 2990 + 14 + 2 and not list(rig.palace.glob("*.*-*"))
    assert "PostgreSQL" in mempalace("search", "which database for billing")


@pytest.mark.parametrize("stack", ["old", "new"])
def test_mempalaces_own_embedder_makes_lost_vectors_again(rig, stack):
    mempalace = MemPalace(rig, stack)
    rig.client(sync=2).close()
    mempalace.mine("notes", NOTES | {"work": "The quarterly report is due on Friday and needs the sales figures."})
    query = """SELECT s.id FROM segments s JOIN collections c ON c.id = collection
        WHERE scope = 'VECTOR' AND name = 'mempalace_drawers'"""
    shutil.rmtree(rig.palace / rig.sql(query)[0][0])
    rig.run("heal", exit=1)
    done = rig.run("heal", "--embed-with", f"{BINARY} embed")
    assert "from the embedder" in done.stdout and "on trust" not in done.stderr
    assert mempalace.drawers() == 4 and "PostgreSQL" in mempalace("search", "which database for billing")


@pytest.mark.parametrize("home", [".mempalace", ".config/mempalace"])
def test_accidents_are_undone_under_a_running_server_and_a_removal_is_restored(rig, store, home):
    mempalace = MemPalace(rig, "new", fresh=home != ".mempalace")
    rig.root, rig.palace = rig.home / home, rig.home / home / "palace"
    mempalace.serve()

    def tool(name, **arguments):
        return json.loads(mempalace.tool(name, **arguments))

    def drawers():
        return {id: tool("get_drawer", drawer_id=id) for id in ids.values()}

    def found():
        hits = (tool("search", query=query)["results"] for query in ["watering plants", "billing", "sleeper train"])
        return [[(hit["text"], hit["similarity"]) for hit in results] for results in hits]

    def knowledge():
        return tool("kg_query", entity="Miso"), tool("list_tunnels"), mempalace("wake-up")

    wings = {"garden": "home", "database": "work", "travel": "work"}
    ids = {room: tool("add_drawer", wing=wings[room], room=room, content=NOTES[room])["drawer_id"] for room in NOTES}
    tool("kg_add", subject="Miso", predicate="is_a", object="cat")
    tool("create_tunnel", source_wing="home", source_room="garden", target_wing="work", target_room="travel")
    for directory in {rig.root, rig.home / ".mempalace"}:
        directory.mkdir(exist_ok=True)
        (directory / "identity.txt").write_text("I am the keeper of the greenhouse.")
    # The search comes last: a server that writes right after another process has can miss the next one's write.
    known, whole, results = knowledge(), drawers(), found()
    assert [hits[0][0] for hits in results] == list(NOTES.values())
    assert known[0]["facts"] and known[1] and "keeper of the greenhouse" in known[2]

    for accident, arguments, filters in [
        ("delete_drawer", {"drawer_id": ids["garden"]}, ["--grep", "tomatoes"]),
        ("update_drawer", {"drawer_id": ids["travel"], "content": "Never mind."}, ["--id", ids["travel"]]),
        ("delete_drawers", {"drawer_ids": [ids["database"], ids["travel"]]}, ["--wing", "work", "--since", "10m"]),
    ]:
        tool(accident, **arguments)
        assert drawers() != whole
        # It has the ledger take in the accident, which the log then judges.
        rig.run("history")
        assert any("wing work" in alarm["reason"] for alarm in rig.entries("alarm")) == (accident == "delete_drawers")
        rig.run("undo", "--yes", *filters)
        assert (drawers(), found()) == (whole, results)

    mempalace.server.communicate()
    store.add()
    rig.run("unmount")
    for directory in (".mempalace", ".config"):
        shutil.rmtree(rig.home / directory, ignore_errors=True)
    rig.run("restore")
    # A new machine has the later layout, whichever the old one had.
    for machine in (rig, store.machine()):
        if machine is not rig:
            machine.root.mkdir()
            mempalace = MemPalace(machine, "new", fresh=True)
            machine.run("restore", "--from", store.url, env=store.env)
        mempalace.serve()
        assert (drawers(), found(), knowledge()) == (whole, results, known)
        mempalace.server.communicate()
        machine.run("unmount")


def test_two_servers_start_beside_a_mine_with_no_privilege_and_no_fuse(rig):
    first = MemPalace(rig, "old")
    rig.options = {"dim": 384}
    rig.seed()
    notes = rig.home / "notes"
    notes.mkdir()
    for n in range(30):
        (notes / f"day{n}.md").write_text(
            f"# Day {n}\n\nOn day {n} nothing much happened at the office, and it rained."
        )
    first("init", notes, "--yes", "--no-llm")
    miner = rig.spawn(first.bin / "mempalace", "mine", notes, stdout=rig.log, stderr=rig.log)
    until(lambda: rig.sql("SELECT count(*) FROM embeddings", mode="ro") > [(250,)], "the first drawers")
    without_fuse = 'mount -t tmpfs none /dev && mknod -m 666 /dev/null c 1 3 && mknod /dev/urandom c 1 9 && exec "$@"'
    powerless = ["setpriv", "--bounding-set=-all", "--inh-caps=-all", "--no-new-privs"]
    servers = [first, copy.copy(first)]
    for server in servers:
        server.serve(under=["unshare", "--mount", "sh", "-c", without_fuse, "sh", *powerless])
    status = rig.json("status")
    assert status["watching"] and "/dev/fuse is not available" in status["reason"]
    assert miner.wait(90) == 0
    for server, (room, text) in zip(servers, NOTES.items(), strict=False):
        assert '"success": true' in server.tool("add_drawer", wing="notes", room=room, content=text)
    rig.run("history")
    for index in rig.palace.glob("*-*/"):
        shutil.rmtree(index)
    rig.mended()
    assert first.drawers() == 250 + 30 + 2
    assert all("PostgreSQL" in server.tool("search", query="which database for billing") for server in servers)
