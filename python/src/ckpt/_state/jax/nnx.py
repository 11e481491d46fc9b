"""The modules, optimizers, metrics and generators of Flax's NNX. A load fills them in place."""

import copy

from ..._arrays.lookup import derives_from
from ..._arrays.registry import is_array
from ..object_kind import Filling, Replacement
from ..values import Node, Value, child_path, children_of, items_of
from . import pytrees, variables
from .nodes import NodeKind


class ModuleKind(NodeKind):
    def owns(self, cls: type) -> bool:
        return derives_from(cls, "flax.nnx", "Pytree")

    def items(self, value: Value) -> dict[Value, Value]:
        """Goes by the attributes, since a module need not be a pytree. nnx.List numbers its own."""
        return {
            int(name) if name.isdecimal() else name: item
            for name, item in vars(value).items()
            if not name.startswith("_pytree__") and self._holds_state(item)
        }

    def _holds_state(self, value: Value) -> bool:
        cls = type(value)
        if self.owns(cls) or variables.KIND.owns(cls) or is_array(value):
            return True
        if isinstance(value, tuple):
            return any(map(self._holds_state, value))
        items = items_of(value)
        if items is None:
            items = pytrees.KIND.items(value).items() if pytrees.KIND.owns(cls) else ()
        return any(self._holds_state(item) for _, item in items)

    def copy(self, value: Value) -> Value:
        return copy.copy(value)

    def put(self, value: Value, items: dict[Value, Value]) -> Value:
        value.__dict__.update((str(name), item) for name, item in items.items())
        return value

    def fill(self, walk: Filling, value: Value, node: Node, path: str) -> Replacement | None:
        stored = children_of(node) or {}
        for name, item in self.items(value).items():
            at = child_path(path, name)
            is_plain = derives_from(type(item), "flax.nnx", "Variable") and is_array(item.get_raw_value())
            is_filled = is_plain and name in stored and not walk.has_changed("kept", at)
            if is_filled and not walk.plan.claim(item, stored[name]):
                walk.plan.misfit(at, "is tied to another variable here, and apart from it in the checkpoint")
        return super().fill(walk, value, node, path)


KIND = ModuleKind()
