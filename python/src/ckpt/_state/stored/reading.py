"""Reads stored values with no state to fill."""

import difflib
from collections.abc import Callable, Sequence

from ..._engine.load import Candidate, Staged
from ..._errors import IncompatibleError, UsageError
from ..._types import Ranks
from .. import resize
from ..planner import Planner
from ..survey import Survey
from ..values import Node, Value, child_path, children_of
from .documents import as_state, describe_top, read_document
from .nodes import dict_node, new_document
from .parts import some


def read_values(
    candidate: Candidate, document: Node, wanted: Callable[[str], bool], models: Value = None
) -> dict[str, Value]:
    """Returns the wanted keys of an encoded state, as new values with their tensors on the CPU.

    A tensor that has a counterpart in the tree models is placed as that is, and only its share is read.
    """
    planner = Planner(candidate, document, Ranks(), Survey({}))
    stored = children_of(document["state"]) or {}
    values = {
        key: planner.make(node, key, models and models[key]) for key, node in stored.items() if wanted(key)
    }
    plan = planner.plan
    if plan.misfits:
        raise IncompatibleError("it cannot be loaded:\n  " + "\n  ".join(plan.misfits))
    if plan.new:
        plan.blocks.copy_in(candidate.read(plan.blocks), plan.new)
    return values


def differing_among_ranks(candidate: Candidate, first: Node, keys: Sequence[Value]) -> list[str]:
    return resize.differing_paths(candidate, Ranks(), first, keys, [], [])


class NothingToApply:
    """What a load has staged, if it changes no live state."""

    def overwrite(self) -> None: ...

    def undo(self) -> None: ...

    def apply(self) -> None: ...


class PathRead:
    """One Reader.read. Without a rank, all ranks that have the path must have saved the same there."""

    def __init__(self, path: str, rank: int | None) -> None:
        if not isinstance(path, str):
            raise UsageError(f'a path is text, such as "model.head.weight", not {path!r}')
        if rank is not None and (type(rank) is not int or rank < 0):
            raise UsageError(f"rank must be a whole number from 0, not {rank!r}")
        self._path, self._rank = path, rank
        self.value: Value = None

    def stage(self, candidate: Candidate) -> Staged:
        path, rank = self._path, self._rank
        if rank is not None and rank >= candidate.world_size:
            raise IncompatibleError(f"it has no rank {rank}, since {candidate.world_size} saved it")
        candidate = as_state(candidate, {path: None}, Survey({}), Ranks())
        first = read_document(candidate, rank or 0)
        found = {rank or 0: _find(first["state"], path)}
        for other in range(1, candidate.world_size) if rank is None else ():
            found[other] = _find(read_document(candidate, other)["state"], path)
        nodes = {other: nodes[0] for other, nodes in found.items() if nodes}
        if not nodes:
            raise IncompatibleError(_describe_absent(first, path))
        key, node = path or "the state", next(iter(nodes.values()))

        def document(other: int) -> Node:
            return new_document(dict_node({key: nodes.get(other, node)})) | {"replicated": replicated}

        replicated = [key if f"{path}.".startswith(f"{each}.") else each for each in first["replicated"]]
        if not path:
            replicated = [child_path(key, each) for each in replicated]
        if differing := differing_among_ranks(candidate.adapted(document), document(0), [key]):
            raise IncompatibleError(
                f"the ranks saved different values as {some(differing)}; pick one with rank="
            )
        self.value = read_values(candidate, document(0), lambda _: True)[key]
        return NothingToApply()


def _find(node: Node, path: str) -> list[Node]:
    """Returns one node or none. A path may end within a key, as "layer" does in "layer.weight"."""
    if not path:
        return [node]
    children = {str(key): child for key, child in (children_of(node) or {}).items()}
    if path in children:
        return [children[path]]
    for key, child in children.items():
        if path.startswith(f"{key}.") and (found := _find(child, path[len(key) + 1 :] or ".")):
            return found
    below = {key[len(path) + 1 :]: child for key, child in children.items() if key.startswith(f"{path}.")}
    return [dict_node(below)] if below else []


def _describe_absent(document: Node, path: str) -> str:
    """Lists what lies at the longest start of the path that is there."""
    start = path
    while not (found := _find(document["state"], start)):
        start = start.rpartition(".")[0]
    if not start:
        return f"it has no {path}. {describe_top(document)}"
    keys = list(map(str, children_of(found[0]) or ()))
    if not keys:
        return f"it has no {path}: {start} holds nothing further"
    close = difflib.get_close_matches(path[len(start) + 1 :], keys)
    return f"it has no {path}: {start} has {some(list(dict.fromkeys((*close, *keys))))}"
