"""The attributes of a pytree that are not among its items, such as a dropout layer's mode."""

import contextlib
import enum

from ..._arrays.view import Unsupported
from .. import values
from ..classes import find_class, name_of
from ..object_kind import Filling
from ..values import Node, Value, child_path


def nodes_of(value: Value, items: dict[Value, Value]) -> dict[str, Node]:
    """Takes the plain ones: numbers and the like, members of enums, and tuples of those."""
    nodes = {}
    for name, item in getattr(value, "__dict__", {}).items():
        if name not in items and not name.startswith("_"):
            with contextlib.suppress(Unsupported):
                nodes[name] = _encode(item)
    return nodes


def changed(walk: Filling, value: Value, items: dict[Value, Value], path: str) -> dict[str, Value]:
    """Returns those that the load is to set."""
    nodes = walk.live_changes.get("static", {}) | walk.stored_changes.get("static", {})
    paths = {name: child_path(path, name) for name in (nodes_of(value, items) if nodes else ())}
    return {name: _decode(nodes[at], getattr(value, name)) for name, at in paths.items() if at in nodes}


def put(value: Value, statics: dict[str, Value]) -> Value:
    for name, item in statics.items():
        object.__setattr__(value, name, item)
    return value


def _encode(item: Value) -> Node:
    if isinstance(item, enum.Enum):
        return {"$enum": _encode(item.value), "class": name_of(type(item))}
    if type(item) is tuple:
        return list(map(_encode, item))
    if type(item) not in values.SCALARS:
        raise values.unsupported(item)
    return values.encode_scalar(item)


def _decode(node: Node, like: Value) -> Value:
    if type(node) is list:
        return tuple(_decode(child, None) for child in node)
    if values.tag_of(node) != "$enum":
        return values.decode_scalar(node)
    cls = type(like)
    if cls.__qualname__ != node["class"][1]:
        cls = find_class(node["class"], lambda found: issubclass(found, enum.Enum))
    try:
        return cls(_decode(node["$enum"], None))
    except ValueError:
        raise Unsupported(f"saved with a {cls.__qualname__} of {node['$enum']!r}, which has gone") from None
