"""What each drawer may be, and what its history must have.

A drawer's state is its version and its room, or None while it does not exist. A call that got no answer may have taken
effect or not, so a drawer can have several possible states.
"""

import collections
import contextlib
import re
import time
from typing import NamedTuple

from rig.history import changes

REDO_TIME = 45


class State(NamedTuple):
    version: int
    room: str | None


class Change(NamedTuple):
    """No two calls have the same number. It is the version that a write gives, or names the room that a retag gives."""

    action: str
    number: int

    @property
    def room(self):
        return f"room_{self.number}"

    def applied_to(self, state):
        if self.action == "write":
            return State(self.number, state and state.room)
        return state._replace(room=self.room) if state and self.action == "retag" else None


def state_of(n, text, metadata):
    """All of the text and the metadata must belong to it."""
    state = State(metadata["version"], metadata.get("room"))
    whole = {"wing": f"wing_{n % 5}", "version": state.version} | ({"room": state.room} if state.room else {})
    assert (text, metadata) == (f"memory {n} version {state.version}", whole)
    return state


def number(name):
    return int(name.removeprefix("drawer_"))


def states(client, ns=None):
    return {number(name): state_of(number(name), *rest) for name, *rest in client.call("records", ns=ns)}


class Oracle:
    def __init__(self):
        self.possible = collections.defaultdict(lambda: {None})
        self.asked = collections.defaultdict(set)
        # For each acknowledged change that is sure to have changed the drawer, the states that it may have left.
        self.steps = collections.defaultdict(list)
        self.calls = collections.defaultdict(list)
        # The drawers that have ended with the room of a retag that came before they were added.
        self.repeated = set()

    @contextlib.contextmanager
    def asking(self, change, ns):
        """Around the call. It was acknowledged unless it raises."""
        before = {n: self.possible[n] for n in ns}
        after = {n: set(map(change.applied_to, before[n])) for n in ns}
        for n in ns:
            self.possible[n] = before[n] | after[n]
            self.asked[n].add(change)
            self.calls[n].append(f"{time.strftime('%T')} {change}")
        yield
        for n in ns:
            self.possible[n] = after[n]
            self.calls[n][-1] += ", acknowledged"
            if not before[n] & after[n]:
                self.steps[n].append(after[n])

    def count_steps(self):
        return sum(map(len, self.steps.values()))

    def was_asked_for(self, n, state):
        is_written = Change("write", state.version) in self.asked[n]
        return is_written and state.room in {None} | {one.room for one in self.asked[n] if one.action == "retag"}

    def fits(self, n, state, expected):
        """A slow Chroma can repeat a retag that came before the drawer was added, as on bare disk."""
        return state in expected or bool(
            state and state._replace(room=None) in expected and self.was_asked_for(n, state)
        )

    def settle(self, n, state):
        """A retag that Chroma repeats has no row of its own, so the ledger lacks its room until the next comparison."""
        if state not in self.possible[n]:
            self.repeated.add(n)
            self.possible[n] = {state, state._replace(room=None)}
        elif n not in self.repeated:
            self.possible[n] = {state}

    def judge_before_a_change(self, rig, client, ns):
        """Afterwards only the history could show that the last change was lost. A guard may still be redoing it."""

        def misfits():
            found = states(client, ns)
            return [n for n in ns if not self.fits(n, found.get(n), self.possible[n])]

        deadline = time.monotonic() + REDO_TIME
        while wrong := misfits():
            assert time.monotonic() < deadline, self.describe(rig, wrong[0])
            time.sleep(0.1)

    def judge_drawers(self, rig):
        """The first palace that is judged settles which of its possible states each drawer has."""
        with contextlib.closing(rig.client()) as client:
            found = states(client)
        for n in found.keys() | self.possible.keys():
            assert self.fits(n, found.get(n), self.possible[n]), self.describe(rig, n)
            self.settle(n, found.get(n))
        rig.live = {n: state.version for n, state in found.items()}
        with contextlib.closing(rig.client()) as client:
            wrong = [n for n, _, is_right in client.call("contents") if not is_right]
        assert not wrong, f"{len(wrong)} vectors are lost or wrong, such as:\n{self.describe(rig, wrong[0])}"
        rig.audit()

    def judge_history(self, rig, is_whole):
        stories = collections.defaultdict(list)
        for change in changes(rig, *(f"--id=drawer_{n}" for n in self.possible)):
            n, is_gone = number(change["id"]), change["action"] == "deleted"
            stories[n].append(None if is_gone else state_of(n, change["text"], change["metadata"]))
        for n in self.possible:
            story = stories[n]
            assert all(self.was_asked_for(n, state) for state in story if state), self.describe(rig, n)
            if story or is_whole:
                assert [None, *story][-1] in self.possible[n], self.describe(rig, n)
            rest = iter(story)
            for step in self.steps[n] if is_whole else []:
                assert any(self.fits(n, state, step) for state in rest), self.describe(rig, n)

    def describe(self, rig, n):
        history = rig.run("history", f"--id=drawer_{n}", rig.palace, exit=None).stdout
        check = rig.run("check", "--quick", rig.palace, exit=None).stdout
        faults = re.findall(r"^[\d:]{8} \w+$", (rig.home / "daemon.log").read_text(errors="replace"), re.MULTILINE)
        return "\n".join([*self.calls[n], history, check, ", ".join(faults)])
