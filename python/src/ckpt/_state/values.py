"""Plain values as JSON.

What JSON has no form for becomes an object whose first key is a tag, such as
{"$tuple": [1, 2]}. Types must match exactly, since a subclass would come back as
something else.
"""

import base64
import collections
import datetime
import math
import pathlib
import re
from collections.abc import Callable, Iterable
from typing import Any

from .._arrays import registry as arrays
from .._arrays.view import Unsupported

Node = Any  # decoded JSON
Value = Any

AS_THEY_ARE = (str, int, bool, type(None))
SCALARS = {*AS_THEY_ARE, float}  # the most common

# Stands in a list for an item that a rename has taken out. It is never stored.
GAP: Node = {"$gap": None}

_SEQUENCES: dict[type, str] = {tuple: "$tuple", set: "$set", frozenset: "$frozenset"}
_MAPPINGS: dict[type, str] = {
    dict: "$dict",
    collections.OrderedDict: "$ordered_dict",
    collections.Counter: "$counter",
}
_FACTORIES = {factory.__name__: factory for factory in (int, float, list, dict, set)}
_SEQUENCE_TAGS = {tag: kind for kind, tag in _SEQUENCES.items()}
_MAPPING_TAGS = {tag: kind for kind, tag in _MAPPINGS.items()}
_CLASSES: dict[str | None, type] = {
    None: dict,
    "$deque": collections.deque,
    "$defaultdict": collections.defaultdict,
}
_CLASSES.update((_SEQUENCE_TAGS | _MAPPING_TAGS).items())
# These hold pairs of a name and a node too, and stand for no plain container.
_WITH_FIELDS = ("$record", "$wrapper", "$sparse")
_ALL_SEQUENCES = {list, collections.deque, *_SEQUENCES}
CONTAINERS = {collections.defaultdict, *_ALL_SEQUENCES, *_MAPPINGS}
_LONG = 1000  # items


def child_path(path: str, key: Value) -> str:
    return f"{path}.{key}" if path else str(key)


def tag_of(node: Node) -> str | None:
    if type(node) is dict:
        for key in node:
            return key if key[:1] == "$" else None
    return None


def items_of(value: Value) -> Iterable[tuple[Value, Value]] | None:
    """Returns the keys and values of a container that can be stored, and None for all else."""
    kind = type(value)
    if kind in _MAPPINGS or (
        kind is collections.defaultdict and value.default_factory in _FACTORIES.values()
    ):
        items: Iterable[tuple[Value, Value]] = value.items()
        return items
    if kind in _ALL_SEQUENCES:
        return enumerate(value)
    return None


def is_flat(value: Value) -> bool:
    """Reports whether it is a sequence of numbers and the like. The walks take a long one all at once."""
    return type(value) in _ALL_SEQUENCES and len(value) > _LONG and SCALARS.issuperset(map(type, value))


def encode_flat(value: Value) -> Node:
    nodes = [
        item if type(item) is not float or math.isfinite(item) else encode_scalar(item) for item in value
    ]
    return _encode_sequence(value, nodes)


def decode_flat(node: Node) -> Value:
    """Returns None unless encode_flat could have made node."""
    cls = class_of(node)
    nodes = node if cls is list else node[tag_of(node)] if cls in _ALL_SEQUENCES else ()
    if len(nodes) <= _LONG or not all(type(each) in SCALARS or tag_of(each) == "$float" for each in nodes):
        return None
    return _decode_sequence(node, map(decode_scalar, nodes))


def _encode_sequence(value: Value, nodes: list[Node]) -> Node:
    if type(value) is collections.deque:
        return {"$deque": nodes, "maxlen": value.maxlen}
    return nodes if type(value) is list else {_SEQUENCES[type(value)]: nodes}


def _decode_sequence(node: Node, items: Iterable[Value]) -> Value:
    cls: Value = class_of(node)
    return cls(items, node["maxlen"]) if cls is collections.deque else cls(items)


def encode_container(value: Value, nodes: dict[Value, Node]) -> Node:
    """Returns the node of a container, given those of its items."""
    kind = type(value)
    if kind in _ALL_SEQUENCES:
        return _encode_sequence(value, list(nodes.values()))
    if kind is dict and all(type(key) is str and key[:1] != "$" for key in nodes):
        return nodes
    pairs = encode_pairs(nodes)
    if kind is collections.defaultdict:
        return {"$defaultdict": pairs, "factory": value.default_factory.__name__}
    return {_MAPPINGS[kind]: pairs}


def encode_pairs(nodes: dict[Value, Node]) -> Node:
    return [[_encode_key(key), node] for key, node in nodes.items()]


def _encode_key(key: Value) -> Node:
    if type(key) in (tuple, frozenset):
        return {_SEQUENCES[type(key)]: [_encode_key(item) for item in key]}
    try:
        return encode_scalar(key)
    except Unsupported as what:
        raise Unsupported(f"a dict with {what} as a key") from None


def children_of(node: Node) -> dict[Value, Node] | None:
    """Returns the nodes within a container's, by key or index, and None for any other node."""
    if type(node) is list:
        return dict(enumerate(node))
    if type(node) is not dict:
        return None
    tag = tag_of(node)
    if tag is None:
        return node
    if tag in _SEQUENCE_TAGS or tag == "$deque":
        return dict(enumerate(node[tag]))
    if tag in _MAPPING_TAGS or tag == "$defaultdict" or tag in _WITH_FIELDS:
        return {_decode_key(key): child for key, child in node[tag]}
    return None


def class_of(node: Node) -> type | None:
    """Returns that of the container which node stands for, and None for any other node."""
    return list if type(node) is list else _CLASSES.get(tag_of(node)) if type(node) is dict else None


def valid_text(name: str) -> str:
    """Returns a tensor's name as it is stored. A key that came from a file name may be no valid text."""
    return name if name.isascii() else re.sub("[\ud800-\udfff]", "\ufffd", name)


def is_mapping(node: Node) -> bool:
    return type(node) is dict and tag_of(node) in (None, "$defaultdict", *_MAPPING_TAGS)


def _decode_key(node: Node) -> Value:
    children = children_of(node)
    if children is None:
        return decode_scalar(node)
    return decode_container(node, {i: _decode_key(child) for i, child in children.items()})


def decode_container(node: Node, items: dict[Value, Value]) -> Value:
    """Returns the container that node stands for, given its decoded items."""
    if class_of(node) in _ALL_SEQUENCES:
        return _decode_sequence(node, items.values())
    tag = tag_of(node)
    if tag is None:
        return items
    if tag == "$defaultdict":
        return collections.defaultdict(_FACTORIES[node["factory"]], items)
    return _MAPPING_TAGS[tag](items)


def encode_bytes(data: bytes) -> str:
    return base64.b64encode(data).decode()


_ENCODERS: dict[type, Callable[[Value], Node]] = {
    float: lambda value: value if math.isfinite(value) else {"$float": str(value)},
    complex: lambda value: {"$complex": str(value)},
    bytes: lambda value: {"$bytes": encode_bytes(value)},
    bytearray: lambda value: {"$bytearray": encode_bytes(value)},
    range: lambda value: {"$range": [value.start, value.stop, value.step]},
    pathlib.PosixPath: lambda value: {"$path": str(value)},
    datetime.timedelta: lambda value: {"$timedelta": [value.days, value.seconds, value.microseconds]},
}

_DECODERS: dict[str, Callable[[Node], Value]] = {
    "$float": float,
    "$complex": complex,
    "$bytes": base64.b64decode,
    "$bytearray": lambda text: bytearray(base64.b64decode(text)),
    "$range": lambda numbers: range(*numbers),
    "$path": pathlib.Path,
    "$timedelta": lambda numbers: datetime.timedelta(*numbers),
}


def encode_scalar(value: Value) -> Node:
    """Returns the node of a value that holds no others, or raises Unsupported."""
    kind = type(value)
    if kind in AS_THEY_ARE:
        return value
    if kind in _ENCODERS:
        return _ENCODERS[kind](value)
    for library in arrays.KINDS:
        if node := library.encode_scalar(value):
            return node
    raise unsupported(value)


def unsupported(value: Value) -> Unsupported:
    return Unsupported(f"a {type(value).__module__}.{type(value).__qualname__}".replace(" builtins.", " "))


def decode_scalar(node: Node) -> Value:
    if type(node) is not dict:
        return node
    tag = tag_of(node)
    for decoders in (_DECODERS, *(library.decoders for library in arrays.KINDS)):
        if tag and tag in decoders:
            return decoders[tag](node[tag])
    raise Unsupported(f"a value of the unknown kind {tag}")
