"""Stateful loaders that a state holds: torchdata's, its wrappers, and other iterables with a state."""

import dataclasses
import functools
from collections.abc import Iterable

from .data import parts, ranks, watching
from .data.dealing import PlaceLost, Progress, carry_over, deal_of
from .object_kind import Filling, Saving, Writer
from .plan import Call
from .stateful import StatefulKind
from .values import Node, Value

_RESIZE_ADVICE = (
    "To start the epoch over, leave it out of the load; to take rank 0's place, wrap it in ckpt.Replicated"
)
_ADVICE = "To start the epoch over, leave it out of the load. ckpt.Batches can resume more loaders"


class LoaderKind(StatefulKind):
    may_be_tried_before_training = False  # asking for the state may start the loader

    def owns(self, cls: type) -> bool:
        return super().owns(cls) and (hasattr(cls, "__iter__") or hasattr(cls, "__next__"))

    def is_loader(self, value: Value) -> bool:
        return True

    def contents(self, value: Value) -> Iterable[Value]:
        watching.watch(value)  # a first run asks nothing else of a loader before its first epoch
        return super().contents(value)

    def get_state(self, value: Value) -> Value:
        watching.watch(value)
        return watching.state_of(value)

    def encode(self, walk: Saving, value: Value, path: str, writer: Writer) -> Node:
        node = super().encode(walk, value, path, writer)
        if self.is_loader(value):
            ranks.write_notes(walk, path, watching.notes_of(value))
        return node

    def fill(self, walk: Filling, value: Value, node: Node, path: str) -> None:
        calls, first, notes = walk.plan.calls, len(walk.plan.calls), ranks.read_notes(walk.document, path)
        if notes is None and parts.is_torchdata(value):
            value.state_dict()  # it draws, as it did in the releases that took no notes
        super().fill(walk, value, node, path)
        if not self.is_loader(value):
            return
        if notes and "loaders" not in notes:
            walk.plan.misfit(path, "is a ckpt.Batches in the checkpoint")
            return
        try:
            notes = _on_other_ranks(walk, value, path, notes) if ranks.is_resized(walk) else notes
        except PlaceLost as why:
            problem = f"differs among the {walk.saved_world_size} ranks that saved it, or may: {why}"
            walk.plan.misfit(path, f"{problem}. {_RESIZE_ADVICE}")
        calls[first:] = [
            _with_notes(call, value, notes) if call.path == path else call for call in calls[first:]
        ]


def _with_notes(call: Call, value: Value, notes: Node) -> Call:
    def load(saved: tuple[Value, Node]) -> None:
        try:
            watching.load_with(value, saved[1], functools.partial(call.load, saved[0]))
        except PlaceLost as why:
            raise PlaceLost(f"{why}. {_ADVICE}") from None

    def remember() -> tuple[Value, Node]:
        return call.remember(), watching.notes_of(value)

    def undo(saved: tuple[Value, Node]) -> None:
        watching.load_with(value, saved[1], functools.partial(call.undo or call.load, saved[0]))

    return dataclasses.replace(call, load=load, state=(call.state, notes), remember=remember, undo=undo)


def _on_other_ranks(walk: Filling, value: Value, path: str, notes: Node) -> Node:
    """Equal states prove nothing here: ranks that have come equally far have had different examples."""
    loaders, takes_rank_0s = watching.loaders_in(value), ranks.is_replicated(walk, path)
    if notes is None or not loaders or loaders.keys() != notes["loaders"].keys():
        if _is_split(value) and not takes_rank_0s:
            raise PlaceLost("nothing tells which examples the other ranks have had")
        return notes
    if takes_rank_0s and not all(map(deal_of, loaders.values())):
        return notes
    saved, dealt = ranks.notes_of_ranks(walk, path), {}
    for name, loader in loaders.items():
        _, offset = carry_over(
            [Progress(**each["loaders"][name]["progress"]) for each in saved], deal_of(loader)
        )
        dealt[name] = watching.resized(notes["loaders"][name], offset)
    walk.plan.replicated_paths.append(path)
    return notes | {"loaders": dealt}


def _is_split(value: Value) -> bool:
    names = "num_replicas", "world_size", "num_processes"
    return any(hasattr(part, name) for part in parts.chain_of(value).values() for name in names)


KIND = LoaderKind()
