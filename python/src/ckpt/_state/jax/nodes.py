"""What the kinds of pytrees, modules and variables share."""

import math
import sys
from abc import abstractmethod
from collections.abc import Iterable

from ..._arrays.view import Array, Unsupported
from .. import containers, values
from ..object_kind import Filling, ObjectKind, Replacement, Saving, Surveying, Writer
from ..values import Node, Value, child_path

# Names the class of a stored node. A load cannot make one without another to copy.
CLASS = "pytree"


class NodeKind(ObjectKind):
    is_container = may_hold_code = changes_in_place = True

    @abstractmethod
    def items(self, value: Value) -> dict[Value, Value]: ...

    @abstractmethod
    def put(self, value: Value, items: dict[Value, Value]) -> Value:
        """Returns value with those items. That is the same object, where its class allows it."""

    def contents(self, value: Value) -> Iterable[Value]:
        return self.items(value).values()

    def survey(self, walk: Surveying, value: Value, path: str) -> None:
        items = self.items(value)
        containers.KIND.survey(walk, items, path)
        walk.facts("static").update((child_path(path, name), v) for name, v in _statics(value, items).items())

    def encode(self, walk: Saving, value: Value, path: str, writer: Writer) -> Node:
        nodes = {key: walk.encode(v, child_path(path, key), writer) for key, v in self.items(value).items()}
        return {"$dict": values.encode_pairs(nodes), CLASS: type(value).__qualname__}

    def fill(self, walk: Filling, value: Value, node: Node, path: str) -> Replacement | None:
        if not (values.is_mapping(node) or values.tag_of(node) == "$record"):
            raise Unsupported(f"a {type(value).__qualname__} here, and not in the checkpoint")
        items, stored = self.items(value), values.children_of(node) or {}
        new_items = containers.fill_matching(walk, items, stored, path)
        statics = _changed_statics(walk, value, items, path)
        return lambda: _with_statics(self.put(value, new_items()), statics)

    def make(self, walk: Filling, node: Node, path: str, like: Value, parameter: Array) -> Value:
        items = self.items(like)
        stored = walk.plan.match_keys(items, values.children_of(node) or {}, path)
        made = {key: walk.make(child, child_path(path, key), items[key]) for key, child in stored.items()}
        if walk.is_provisional():
            return like
        statics = _changed_statics(walk, like, items, path)
        return _with_statics(self.put(self.copy(like), items | made), statics)


def _statics(value: Value, items: dict[Value, Value]) -> dict[str, Value]:
    """Returns the plain attributes that are not among the items, such as a dropout layer's mode."""
    return {
        name: item
        for name, item in getattr(value, "__dict__", {}).items()
        if name not in items
        and not name.startswith("_")
        and (type(item) in values.AS_THEY_ARE or (type(item) is float and math.isfinite(item)))
    }


def _changed_statics(walk: Filling, value: Value, items: dict[Value, Value], path: str) -> dict[str, Value]:
    live, stored = walk.live_changes.get("static", {}), walk.stored_changes.get("static", {})
    paths = {name: child_path(path, name) for name in (_statics(value, items) if live or stored else ())}
    return {name: stored.get(at, live.get(at)) for name, at in paths.items() if at in stored or at in live}


def _with_statics(value: Value, statics: dict[str, Value]) -> Value:
    for name, item in statics.items():
        object.__setattr__(value, name, item)
    return value


def example_for(walk: Filling, node: Node, path: str) -> Value:
    """Returns a value in the state of which the stored one may be a copy, as the best so far is, or None."""
    arrays, in_its_place = walk.survey.arrays, walk.survey.containers.get(path)
    if type(in_its_place).__qualname__ == node[CLASS]:
        return in_its_place

    def is_alike(start: str) -> bool:
        below = (each for each in arrays if f"{each}.".startswith(f"{start}."))
        pairs = ((arrays[each], walk.stored_at(path + each[len(start) :])) for each in below)
        return all(stored and stored.shape[: array.ndim] == tuple(array.shape) for array, stored in pairs)

    found = [
        value
        for start, value in walk.survey.containers.items()
        if type(value).__qualname__ == node[CLASS] and is_alike(start)
    ]
    structures = [sys.modules["jax"].tree.structure(value) for value in found]
    return found[0] if found and all(each == structures[0] for each in structures) else None
