"""What the kinds of pytrees, modules and variables share."""

import sys
from abc import abstractmethod
from collections.abc import Iterable

from ..._arrays.view import Array, Unsupported
from .. import containers, values
from ..object_kind import Filling, ObjectKind, Replacement, Saving, Surveying, Writer
from ..values import Node, Value, child_path
from . import statics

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
        statics.survey(walk, statics.attributes_of(value, items), path)

    def encode(self, walk: Saving, value: Value, path: str, writer: Writer) -> Node:
        nodes = {key: walk.encode(v, child_path(path, key), writer) for key, v in self.items(value).items()}
        return {"$dict": values.encode_pairs(nodes), CLASS: type(value).__qualname__}

    def fill(self, walk: Filling, value: Value, node: Node, path: str) -> Replacement | None:
        if not (values.is_mapping(node) or values.tag_of(node) == "$record"):
            raise Unsupported(f"a {type(value).__qualname__} here, and not in the checkpoint")
        items, stored = self.items(value), values.children_of(node) or {}
        new_items = containers.fill_matching(walk, items, stored, path)
        changed = statics.changed(walk, statics.attributes_of(value, items), items, path)
        return lambda: statics.put(self.put(value, new_items()), changed)

    def make(self, walk: Filling, node: Node, path: str, like: Value, parameter: Array) -> Value:
        items = self.items(like)
        stored = walk.plan.match_keys(items, values.children_of(node) or {}, path)
        made = {key: walk.make(child, child_path(path, key), items[key]) for key, child in stored.items()}
        if walk.is_provisional():
            return like
        changed = statics.changed(walk, statics.attributes_of(like, items), items, path)
        return statics.put(self.put(self.copy(like), items | made), changed)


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
