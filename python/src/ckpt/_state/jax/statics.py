"""The attributes of a pytree that are not among its items, such as a dropout layer's mode."""

import contextlib
import enum
import hashlib
import inspect
import weakref

from ..._arrays.view import Unsupported
from .. import values
from ..classes import find_class, name_of
from ..object_kind import Filling, Surveying
from ..values import Node, Value, child_path

_CODE = "$code"
_DEEPEST = 16
# A function keeps its first description, whatever becomes of its variables.
_descriptions: "weakref.WeakKeyDictionary[Value, str]" = weakref.WeakKeyDictionary()


def attributes_of(value: Value, items: dict[Value, Value]) -> dict[str, Value]:
    return {
        name: item
        for name, item in getattr(value, "__dict__", {}).items()
        if name not in items and not name.startswith(("_pytree__", "__"))
    }


def survey(walk: Surveying, attributes: dict[str, Value], path: str) -> None:
    for name, node in _nodes_of(attributes).items():
        walk.facts("static")[child_path(path, name)] = node


def _nodes_of(attributes: dict[str, Value]) -> dict[str, Node]:
    """Takes plain values, members of enums, functions and classes, also in tuples, lists and dicts."""
    nodes = {}
    for name, item in attributes.items():
        with contextlib.suppress(Unsupported):
            nodes[name] = {_CODE: _describe(item, _DEEPEST)} if _is_code(item) else _encode(item, _DEEPEST)
    return nodes


def changed(
    walk: Filling, attributes: dict[str, Value], items: dict[Value, Value], path: str
) -> dict[str, Value]:
    """Returns those that the load is to set. It cannot make a function or a class."""
    nodes = walk.live_changes.get("static", {}) | walk.stored_changes.get("static", {})
    own = {at.rpartition(".")[2]: node for at, node in nodes.items() if at.rpartition(".")[0] == path}
    live = _nodes_of(attributes) if own else {}
    wanted = {name: node for name, node in own.items() if name not in items and node != live.get(name)}
    for name in [name for name, node in wanted.items() if values.tag_of(node) == _CODE]:
        del wanted[name]
        if name in live and walk.is_for_trainer:
            walk.plan.misfit(
                child_path(path, name),
                "is another function or class here than in the checkpoint, since training replaces it; set "
                "it before the load, or keep what changes in the state, as optax.inject_hyperparams does",
            )
    return {name: _decode(node, attributes.get(name)) for name, node in wanted.items()}


def put(value: Value, statics: dict[str, Value]) -> Value:
    for name, item in statics.items():
        object.__setattr__(value, name, item)
    return value


def _is_code(item: Value) -> bool:
    """Optax's transformations are tuples of functions."""
    if isinstance(item, tuple):
        return any(map(inspect.isfunction, item))
    return inspect.isfunction(item) or inspect.isclass(item)


def _describe(item: Value, depth: int) -> str:
    """Is the same in every process for a function that was made in the same way."""
    if isinstance(item, tuple) and depth:
        return ",".join(_describe(part, depth - 1) for part in item)
    if inspect.isclass(item):
        return getattr(item, "__name__", "")
    if not (inspect.isfunction(item) and depth):
        return repr(item) if type(item) in values.SCALARS else ""
    if item not in _descriptions:
        parts = [item.__qualname__]
        for cell in item.__closure__ or ():
            with contextlib.suppress(ValueError):  # it is empty
                parts.append(_describe(cell.cell_contents, depth - 1))
        _descriptions[item] = hashlib.sha256(ascii(parts).encode()).hexdigest()[:16]
    return _descriptions[item]


def _encode(item: Value, depth: int) -> Node:
    if isinstance(item, enum.Enum):
        return {"$enum": _encode(item.value, depth), "class": name_of(type(item))}
    children = values.items_of(item)
    if children is None or not depth:
        return values.encode_scalar(item)
    return values.encode_container(item, {key: _encode(child, depth - 1) for key, child in children})


def _decode(node: Node, like: Value) -> Value:
    if (children := values.children_of(node)) is not None:
        return values.decode_container(node, {key: _decode(child, None) for key, child in children.items()})
    if values.tag_of(node) != "$enum":
        return values.decode_scalar(node)
    cls = type(like)
    if cls.__qualname__ != node["class"][1]:
        cls = find_class(node["class"], lambda found: issubclass(found, enum.Enum))
    try:
        return cls(_decode(node["$enum"], None))
    except ValueError:
        raise Unsupported(f"saved with a {cls.__qualname__} of {node['$enum']!r}, which has gone") from None
