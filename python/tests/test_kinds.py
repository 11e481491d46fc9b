"""A new array library and a new sort of object each need only a kind, and its place in the registry."""

import array
import ctypes
from typing import NamedTuple

from rig import stored_names

import ckpt
from ckpt._arrays import registry as arrays
from ckpt._arrays.array_kind import ArrayKind
from ckpt._arrays.view import View, form_of
from ckpt._state import registry as objects
from ckpt._state.object_kind import ObjectKind


class ByteArrays(ArrayKind):
    """Its views have a layout, so that the kind itself does the copying."""

    tag, library = "$toy", "array"

    def owns(self, cls):
        return cls is array.array

    def view(self, own):
        return View(own, form_of("uint8", 1, (len(own),)), own.buffer_info()[0], "opaque", True)

    def empty(self, dtype, shape, like):
        return array.array("B", bytes(*shape))

    def copy(self, memory, blocks, *, to_memory):
        for view, position in blocks:
            ends = memory.address + position, view.address
            ctypes.memmove(*(ends if to_memory else reversed(ends)), view.form.size)

    def footprint(self, own):
        return len(own), None


class Word(NamedTuple):
    text: str


class Words(ObjectKind):
    """A word cannot change, so a load makes a new one after the read."""

    def owns(self, cls):
        return cls is Word

    def encode(self, walk, value, path, writer):
        return walk.encode(self.contents(value)[0], path, writer)

    def fill(self, walk, value, node, path):
        letters = walk.make(node, path)
        return lambda: Word(letters.tobytes().decode())

    def contents(self, value):
        return [array.array("B", value.text.encode())]


arrays.KINDS.append(ByteArrays())
objects.KINDS.insert(0, Words())


def test_a_toy_library_and_a_toy_object_resume(root):
    for total in (1, 3, 3):  # the last run only loads
        counts = array.array("B", [0, 7])
        state = {"counts": counts, "pair": (Word("a"), 1)}
        with ckpt.Saver(root) as saver:
            for _ in saver.steps(state, total):
                counts[0] += 1
                state["pair"] = Word(state["pair"][0].text + "b"), 2
    assert state["counts"] is counts and counts.tolist() == [3, 7]
    assert state["pair"] == (Word("abbb"), 2)
    assert stored_names(root, 2) == ["counts", "pair.0"]
