"""The variables of Flax's NNX, and JAX's own mutable references. Each is stored as its value."""

import sys

from ..._arrays.lookup import derives_from
from ..._arrays.view import Array
from ..object_kind import Filling, Replacement, Saving, Surveying, Writer
from ..values import Node, Value, tag_of
from . import statics
from .nodes import CLASS, NodeKind


class VariableKind(NodeKind):
    def owns(self, cls: type) -> bool:
        return derives_from(cls, "flax.nnx", "Variable") or _is_reference(cls)

    def items(self, value: Value) -> dict[Value, Value]:
        if _is_reference(type(value)):
            return {"": value[...]}
        raw = value.get_raw_value()  # its hooks are for the model to see
        return self.items(raw) if _is_reference(type(raw)) else {"": raw}

    def copy(self, value: Value) -> Value:
        if _is_reference(type(value)):
            return sys.modules["jax"].new_ref(value[...])
        new, raw = value.copy(), value.get_raw_value()
        new.set_raw_value(self.copy(raw) if _is_reference(type(raw)) else raw)
        return new

    def put(self, value: Value, items: dict[Value, Value]) -> Value:
        raw = value if _is_reference(type(value)) else value.get_raw_value()
        if _is_reference(type(raw)):
            raw[...] = items[""]
        else:
            value.set_raw_value(items[""])
        return value

    def survey(self, walk: Surveying, value: Value, path: str) -> None:
        walk.visit(self.items(value)[""], path)
        statics.survey(walk, _attributes_of(value), path)

    def encode(self, walk: Saving, value: Value, path: str, writer: Writer) -> Node:
        node = walk.encode(self.items(value)[""], path, writer)
        return node | {CLASS: type(value).__qualname__} if tag_of(node) and CLASS not in node else node

    def fill(self, walk: Filling, value: Value, node: Node, path: str) -> Replacement | None:
        new = walk.fill(self.items(value)[""], _bare(node, value), path)
        metadata = statics.changed(walk, _attributes_of(value), {}, path)
        return lambda: _set_metadata(self.put(value, {"": new()}) if new else value, metadata)

    def make(self, walk: Filling, node: Node, path: str, like: Value, parameter: Array) -> Value:
        new = walk.make(_bare(node, like), path, self.items(like)[""])
        if walk.is_provisional():
            return like
        metadata = statics.changed(walk, _attributes_of(like), {}, path)
        return _set_metadata(self.put(self.copy(like), {"": new}), metadata)


def _is_reference(cls: type) -> bool:
    return derives_from(cls, "jax", "Ref")


def _attributes_of(variable: Value) -> dict[str, Value]:
    """NNX's filters go by these, so they decide what is trained."""
    return {} if _is_reference(type(variable)) else {**variable.get_metadata(), "type": type(variable)}


def _set_metadata(variable: Value, metadata: dict[str, Value]) -> Value:
    for name, item in metadata.items():
        variable.set_metadata(name, item)
    return variable


def _bare(node: Node, variable: Value) -> Node:
    is_marked = type(node) is dict and tag_of(node) and node.get(CLASS) == type(variable).__qualname__
    return {key: item for key, item in node.items() if key != CLASS} if is_marked else node


KIND = VariableKind()
