"""Python's own dicts, lists, tuples, sets and deques."""

import collections
import functools
from collections.abc import Callable, Iterable

from .._arrays.view import LacksData
from . import values
from .object_kind import Filling, ObjectKind, Replacement, Saving, Surveying, Writer
from .values import Node, Value, child_path

_MUTABLE = (dict, list, set, collections.deque)


class ContainerKind(ObjectKind):
    is_container = True

    def owns(self, cls: type) -> bool:
        return cls in values.CONTAINERS

    def survey(self, walk: Surveying, value: Value, path: str) -> None:
        walk.facts("keys")[path] = tuple(value) if isinstance(value, dict) else len(value)
        if values.is_flat(value):
            return
        for key, item in walk.visit_arrays(dict(values.items_of(value) or ()), path).items():
            walk.visit(item, child_path(path, key))

    def encode(self, walk: Saving, value: Value, path: str, writer: Writer) -> Node:
        if values.is_flat(value):
            return values.encode_flat(value)
        items = values.items_of(value)
        if items is None:
            raise values.unsupported(value)
        if _is_unordered(value) and next(walk.live_parts(value), None) is not None:
            raise LacksData(_UNORDERED)
        nodes = {key: walk.encode(item, child_path(path, key), writer) for key, item in items}
        return values.encode_container(value, nodes)

    def fill(self, walk: Filling, value: Value, node: Node, path: str) -> Replacement | None:
        if values.is_flat(value) or (type(value) is list and not value):
            return replace(walk, value, node, path)
        stored, items = values.children_of(node), dict(values.items_of(value) or ())
        is_live = next(walk.live_parts(value), None) is not None
        if (
            stored is None
            or values.class_of(node) is None
            or values.is_mapping(node) != isinstance(value, dict)
        ):
            if is_live and not walk.has_changed("keys", path):
                walk.plan.misfit(path, f"is a {type(value).__name__} here, and not in the checkpoint")
                return None
            return replace(walk, value, node, path)
        if is_live and _is_unordered(value):
            raise LacksData(_UNORDERED)
        if not is_live:
            if values.class_of(node) is not type(value) or values.SCALARS.issuperset(
                map(type, items.values())
            ):
                return replace(walk, value, node, path)
            if not walk.plan.claim(value, node):
                return _new(walk, node, path)
        fill = fill_matching if is_live and not walk.has_changed("keys", path) else fill_items
        new_items = fill(walk, items, stored, path)
        if isinstance(value, _MUTABLE):
            walk.plan.last.append(lambda: _refill(value, new_items()))
            return None
        return lambda: _unless_same(value, type(value)(new_items().values()))

    def contents(self, value: Value) -> Iterable[Value]:
        if values.is_flat(value):
            return ()
        return (item for _, item in values.items_of(value) or ())


_UNORDERED = "a set of tensors or objects, whose order changes from run to run; use a list or a dict"


def _is_unordered(value: Value) -> bool:
    return isinstance(value, set | frozenset) and len(value) > 1


def fill_items(
    walk: Filling, items: dict[Value, Value], stored: dict[Value, Node], path: str
) -> Callable[[], dict[Value, Value]]:
    """Returns what gives the items for the stored keys, once the arrays are read."""
    replacements = {
        key: walk.fill(items[key], node, child_path(path, key))
        if key in items
        else _new(walk, node, child_path(path, key))
        for key, node in stored.items()
    }
    return lambda: {
        key: replacement() if replacement else items[key] for key, replacement in replacements.items()
    }


def fill_matching(
    walk: Filling, items: dict[Value, Value], stored: dict[Value, Node], path: str
) -> Callable[[], dict[Value, Value]]:
    """Like fill_items, where the keys are to stay those of items."""
    new_items = fill_items(walk, items, walk.plan.match_keys(items, stored, path), path)
    return lambda: items | new_items()


def _new(walk: Filling, node: Node, path: str) -> Replacement:
    new = walk.make(node, path)
    return lambda: new


def _unless_same(old: Value, new: Value) -> Value:
    return old if list(map(id, old)) == list(map(id, new)) else new


def _refill(container: Value, items: dict[Value, Value]) -> None:
    if not isinstance(container, dict):
        _refill_sequence(container, items.values())
        return
    container.clear()
    for key, item in items.items():  # a Counter's update would add
        container[key] = item


def _refill_sequence(container: Value, items: Iterable[Value]) -> None:
    container.clear()
    (container.update if isinstance(container, set) else container.extend)(items)


def replace(walk: Filling, value: Value, node: Node, path: str) -> Replacement | None:
    """Loads a plain value. One that can change stays the same object, since others may refer to it."""
    new = walk.make_anew(node, path, value)
    if new is value:
        return None
    is_refilled = type(new) is type(value) and isinstance(value, (*_MUTABLE, bytearray))
    if not is_refilled or not walk.plan.claim(value, node):
        return lambda: new
    walk.plan.last.append(functools.partial(_take_contents, value, new))
    return None


def _take_contents(old: Value, new: Value) -> None:
    if isinstance(new, dict):
        _refill(old, dict(new))
    else:
        _refill_sequence(old, new)
    if hasattr(old, "__dict__"):  # a subclass, which was pickled
        _refill(vars(old), dict(vars(new)))


KIND = ContainerKind()
