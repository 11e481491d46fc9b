"""Python's own dicts, lists, tuples, sets and deques."""

import functools
from collections.abc import Iterable

from . import values
from .object_kind import Filling, ObjectKind, Replacement, Saving, Writer
from .values import Node, Value, child_path


class ContainerKind(ObjectKind):
    is_container = True

    def owns(self, cls: type) -> bool:
        return cls in values.CONTAINERS

    def encode(self, walk: Saving, value: Value, path: str, writer: Writer) -> Node:
        items = values.items_of(value)
        if items is None:
            raise values.unsupported(value)
        nodes = {key: walk.encode(item, child_path(path, key), writer) for key, item in items}
        return values.encode_container(value, nodes)

    def fill(self, walk: Filling, value: Value, node: Node, path: str) -> Replacement | None:
        if next(walk.live_parts(value), None) is None:
            return replace(walk, value, node, path)  # its keys need not match
        stored = values.children_of(node)
        if stored is None or values.is_mapping(node) != isinstance(value, dict):
            walk.plan.misfit(path, f"is a {type(value).__name__} here, and not in the checkpoint")
            return None
        items = dict(values.items_of(value) or ())
        if not isinstance(value, tuple | set | frozenset):
            fill_in_place(walk, value, items, stored, path)
            return None
        replacements = _fill_items(walk, items, stored, path)
        if not replacements:
            return None
        return lambda: type(value)(replacements[i]() if i in replacements else items[i] for i in items)

    def contents(self, value: Value) -> Iterable[Value]:
        return (item for _, item in values.items_of(value) or ())


def fill_in_place(
    walk: Filling, container: Value, items: dict[Value, Value], stored: dict[Value, Node], path: str
) -> None:
    for key, replacement in _fill_items(walk, items, stored, path).items():
        walk.plan.last.append(functools.partial(_set_item, container, key, replacement))


def _set_item(container: Value, key: Value, replacement: Replacement) -> None:
    container[key] = replacement()


def _fill_items(
    walk: Filling, items: dict[Value, Value], stored: dict[Value, Node], path: str
) -> dict[Value, Replacement]:
    walk.plan.check_keys(items, stored, path)
    replacements = {}
    for key, item in items.items():
        if key in stored and (replacement := walk.fill(item, stored[key], child_path(path, key))):
            replacements[key] = replacement
    return replacements


def replace(walk: Filling, value: Value, node: Node, path: str) -> Replacement | None:
    """Loads a plain value. A list, dict or set stays the same object, since others may refer to it."""
    new = walk.make(node, path, value)
    if type(new) is type(value) and isinstance(value, list | dict | set):
        walk.plan.last += [
            value.clear,
            functools.partial(value.extend if isinstance(value, list) else value.update, new),
        ]
        return None
    return None if new is value else lambda: new


KIND = ContainerKind()
