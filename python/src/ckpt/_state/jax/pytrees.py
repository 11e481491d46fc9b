"""Any class that is registered as a pytree, such as Flax's TrainState."""

import sys
from typing import Any

from ..values import Value
from .nodes import NodeKind


class PytreeKind(NodeKind):
    def owns(self, cls: type) -> bool:
        is_node = getattr(sys.modules.get("jax.tree_util"), "is_tree_node", None)
        return bool(is_node and cls is not type(None) and not hasattr(cls, "_fields") and is_node(cls))

    def items(self, value: Value) -> dict[Value, Value]:
        children, _ = _flatten(value)
        named = {_plain_key(key, i): child for i, ((key,), child) in enumerate(children)}
        return named if len(named) == len(children) else dict(enumerate(child for _, child in children))

    def copy(self, value: Value) -> Value:
        children, structure = _flatten(value)
        return structure.unflatten(child for _, child in children)

    def put(self, value: Value, items: dict[Value, Value]) -> Value:
        new = _flatten(value)[1].unflatten(items.values())
        if type(new) is not type(value) or not _is_all_in_attributes(value):
            return new
        value.__dict__.update(vars(new))
        return value


def _flatten(value: Value) -> tuple[list[tuple[Any, Value]], Any]:
    """Goes down one level."""
    flat: tuple[list[tuple[Any, Value]], Any] = sys.modules["jax"].tree.flatten_with_path(
        value, is_leaf=lambda part: part is not value
    )
    return flat


def _plain_key(key: object, index: int) -> Value:
    name = getattr(key, "name", getattr(key, "key", index))
    return name if type(name) in (str, int) else index


def _is_all_in_attributes(value: Value) -> bool:
    """Is False for a class with slots, or with a built-in base that holds data."""
    classes = type(value).__mro__[:-1]
    has_other_data = any(vars(cls).get("__slots__") or cls.__module__ in _BUILT_IN for cls in classes)
    return hasattr(value, "__dict__") and not has_other_data


_BUILT_IN = ("builtins", "functools", "collections")

KIND = PytreeKind()
