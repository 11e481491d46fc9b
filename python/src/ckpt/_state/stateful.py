"""Any other object with state_dict and load_state_dict, such as a scheduler."""

import copy
import functools

from .._arrays.registry import is_array, kind_of
from .object_kind import Filling, ObjectKind, Saving, Writer
from .plan import Call
from .values import Node, Value


class StatefulKind(ObjectKind):
    """A kind that only gets or sets its state in another way overrides get_state and set_state."""

    def owns(self, cls: type) -> bool:
        return hasattr(cls, "state_dict") and hasattr(cls, "load_state_dict")

    def get_state(self, value: Value) -> Value:
        return value.state_dict()

    def set_state(self, value: Value, state: Value) -> None:
        value.load_state_dict(state)

    def encode(self, walk: Saving, value: Value, path: str, writer: Writer) -> Node:
        return walk.encode(self.get_state(value), path, writer)

    def fill(self, walk: Filling, value: Value, node: Node, path: str) -> None:
        current, load = self.get_state(value), functools.partial(self.set_state, value)
        remember = functools.partial(copy_state, walk, current)
        walk.plan.calls.append(Call(path, load, walk.make(node, path, current), remember))


def copy_state(walk: Filling, state: Value) -> Value:
    """Like deepcopy, but each array is copied by its kind."""
    clones = {id(part): kind_of(part).clone(part) for part in walk.live_parts(state) if is_array(part)}
    return copy.deepcopy(state, clones)


KIND = StatefulKind()
