"""Ways to damage the seeded palace. Each takes the rig and the segment's directory."""

import os
import pickle
import random
import shutil
import struct

from . import PICKLE

POISON = int.from_bytes(b"\x11\x11000250", "big")


def poke(file, offset, data):
    with file.open("r+b") as opened:
        opened.seek(offset)
        opened.write(data)


def record_len(segment):
    return struct.unpack_from("<Q", (segment / "header.bin").read_bytes(), 28)[0]


def cut(name, share):
    return lambda rig, segment: os.truncate(segment / name, int((segment / name).stat().st_size * share))


def garble(name):
    return lambda rig, segment: (segment / name).write_bytes(random.Random(1).randbytes(5000))


def bloat(name):
    return lambda rig, segment: os.truncate(segment / name, 200 << 30)


def remove(name):
    return lambda rig, segment: (segment / name).unlink()


def edit_pickle(segment, edit):
    fields = pickle.loads((segment / PICKLE).read_bytes())
    edit(fields)
    (segment / PICKLE).write_bytes(pickle.dumps(fields, protocol=3))


def rename_ids(fields):
    fields["id_to_label"] = {f"other_{name}": label for name, label in fields["id_to_label"].items()}
    fields["label_to_id"] = {label: name for name, label in fields["id_to_label"].items()}


def each_slot(offset, data, slots=range(200)):
    def damage(rig, segment):
        for slot in slots:
            poke(segment / "data_level0.bin", slot * record_len(segment) + offset, data)

    return damage


def set_watermark(scope, value):
    query = "UPDATE max_seq_id SET seq_id = ? WHERE segment_id IN (SELECT id FROM segments WHERE scope LIKE ?)"
    return lambda rig, segment: rig.sql(query, value, scope)


def fifo(rig, segment):
    (segment / "link_lists.bin").unlink()
    os.mkfifo(segment / "link_lists.bin")


# The files are damaged, and every vector can still be salvaged from them. With what `check` must say.
SALVAGEABLE = {
    "pickle torn": (cut(PICKLE, 0.75), "cut short"),
    "pickle huge": (bloat(PICKLE), "cut short"),
    "pickle's dimensionality wrong": (
        lambda _, s: edit_pickle(s, lambda f: f.update(dimensionality=7)),
        "dimensionality",
    ),
    "pickle's last label low": (
        lambda _, s: edit_pickle(s, lambda f: f.update(total_elements_added=9)),
        "never gave out",
    ),
    "pickle's maps disagree": (lambda _, s: edit_pickle(s, lambda f: f["label_to_id"].pop(5)), "disagree"),
    "header garbage": (garble("header.bin"), "header.bin"),
    "header missing": (remove("header.bin"), "header.bin is missing"),
    "header counts too many": (lambda _, s: poke(s / "header.bin", 20, struct.pack("<Q", 1 << 40)), "counts"),
    "header counts too few": (lambda _, s: poke(s / "header.bin", 20, struct.pack("<Q", 150)), "slot|bytes"),
    "entry point out of range": (lambda _, s: poke(s / "header.bin", 56, struct.pack("<I", 5000)), "starts searches"),
    "links huge": (bloat("link_lists.bin"), "link_lists.bin has"),
    "links empty": (cut("link_lists.bin", 0), "link_lists.bin has 0 bytes"),
    "links a fifo": (fifo, "not a regular file"),
    "link size wrong": (lambda _, s: poke(s / "link_lists.bin", 0, struct.pack("<I", 6_800_000)), "no level has"),
    "data huge": (bloat("data_level0.bin"), "data_level0.bin has"),
    "neighbour out of range": (each_slot(4, struct.pack("<I", 99999), [17]), "neighbour 99999"),
    "neighbour count too high": (each_slot(0, b"\xff\x00", [17]), "more neighbours"),
    "neighbours wiped": (each_slot(0, bytes(132)), "no neighbours"),
    "marked deleted": (each_slot(2, b"\x01", [17]), "no slot of its own"),
}

# Vectors are gone from the files, so only the ledger has them.
DESTRUCTIVE = {
    "segment removed": (lambda _, segment: shutil.rmtree(segment), "no vector"),
    "pickle missing": (remove(PICKLE), "pickle is missing"),
    "pickle garbage": (garble(PICKLE), "pickle"),
    "pickle of other ids": (lambda _, segment: edit_pickle(segment, rename_ids), "that the database does not"),
    "data cut": (cut("data_level0.bin", 0.5), "data_level0.bin has"),
    "lengths cut": (cut("length.bin", 0.5), "length.bin has"),
    "vectors rotted": (each_slot(140, bytes(40), range(30, 60)), "30 drawers have a vector that is not theirs"),
    "vectors not numbers": (each_slot(140, b"\xff" * 40, range(30, 60)), "30 drawers have a vector that is not theirs"),
}

# The database is damaged, and no vector is gone.
NUMBERING = {
    "both watermarks poisoned": (set_watermark("%", POISON), "poisoned"),
    "vector watermark poisoned": (set_watermark("VECTOR", POISON), "vector watermark is poisoned"),
    "vector watermark too high": (set_watermark("VECTOR", 9999), "vector watermark is 9999"),
    "vector watermark past its index": (set_watermark("VECTOR", 240), "40 of 250 drawers have no vector"),
    "vector watermark a blob": (set_watermark("VECTOR", (200).to_bytes(8, "big")), "type"),
    "vector watermark text": (set_watermark("VECTOR", "many"), "poisoned"),
    "metadata watermark too high": (set_watermark("METADATA", 9999), "metadata watermark is 9999"),
    "metadata watermark in digits": (set_watermark("METADATA", b"\x11\x11000250"), "type"),
}


def database(rig):
    return rig.palace / "chroma.sqlite3"


def garble_database(rig):
    with database(rig).open("r+b") as file:
        for offset in range(10 * 4096, database(rig).stat().st_size, 7 * 4096):
            os.pwrite(file.fileno(), b"\xa5" * 4096, offset)


# These take the rig alone.
OF_THE_DATABASE = {
    "garbled": garble_database,
    "no header": lambda rig: poke(database(rig), 0, bytes(4096)),
    "cut short": lambda rig: os.truncate(database(rig), 100_000),
    "emptied": lambda rig: database(rig).write_bytes(b""),
}
