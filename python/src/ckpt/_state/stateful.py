"""Any other object with state_dict and load_state_dict, such as a scheduler."""

import copy
import functools
from collections.abc import Callable

from .._arrays.registry import is_array, kind_of
from .._arrays.torch import is_lazy
from . import attributes, families
from .arrangement import Arrangement
from .bending.options import Bend
from .object_kind import Filling, ObjectKind, Saving, Surveying, Writer
from .plan import Call
from .values import Node, Value, child_path


class StatefulKind(ObjectKind):
    """A kind that only gets or sets its state in another way overrides get_state and set_state."""

    def owns(self, cls: type) -> bool:
        return attributes.is_stateful(cls)

    def get_state(self, value: Value) -> Value:
        return value.state_dict()

    def set_state(self, value: Value, state: Value) -> None:
        value.load_state_dict(state)

    def survey(self, walk: Surveying, value: Value, path: str) -> None:
        walk.visit_attributes(value, path)

    def encode(self, walk: Saving, value: Value, path: str, writer: Writer) -> Node:
        names = families.Names(walk.survey, value, path)
        if names.members:
            walk.document["optimizers"][path] = names.describe()
        return walk.encode(self.get_state(value), path, writer)

    def fill(self, walk: Filling, value: Value, node: Node, path: str) -> None:
        # The state of an optimizer within it goes by position.
        arrangement = Arrangement(walk, value, path)
        arrangement.check_is_followed(can_resize=False)
        set_state = functools.partial(self.set_state, value)
        try:
            current = self.get_state(value)
        except (AttributeError, RuntimeError):  # it may have no state before its first step
            current = None
        load = functools.partial(arrangement.load, set_state)

        def undo(bring_back: Callable[[], Value]) -> None:
            arrangement.undo(lambda: current is None or set_state(bring_back()))

        state = walk.make(node, path, current)
        if walk.bend != Bend():
            _check_lists_of_weights(walk, current, state, path)
        # It may read the weights of a module in its state, which are filled only later.
        if any(hasattr(part, "named_parameters") for part in walk.live_parts(current)):
            walk.plan.last.append(functools.partial(set_state, state))
        walk.plan.calls.append(Call(path, load, state, functools.partial(set_aside, walk, current), undo))


def _check_lists_of_weights(walk: Filling, live: Value, stored: Value, path: str) -> None:
    """A list may mirror a model, as an average's does, and has no names by which to follow a change."""
    if isinstance(live, dict) and isinstance(stored, dict):
        for key in live.keys() & stored.keys():
            _check_lists_of_weights(walk, live[key], stored[key], child_path(path, key))
    elif isinstance(live, list | tuple) and isinstance(stored, list | tuple) and live:
        here, there = (
            [tuple(item.shape) if is_array(item) else None for item in items] for items in (live, stored)
        )
        weights = {
            tuple(a.shape)
            for p, a in walk.survey.arrays.items()
            if p not in walk.survey.loose_arrays and not is_lazy(a)
        }
        if here != there and weights.issuperset(here):
            walk.plan.misfit(
                path, "lists other weights here than in the checkpoint; leave its object out of the load"
            )


def set_aside(walk: Filling, state: Value) -> Callable[[], Value]:
    """Copies a state to main memory, and returns what brings the copy back to its devices.

    The stateful objects within it are not copied, since each is loaded, and put back, by itself.
    """
    parts = {id(part): part for part in walk.live_parts(state)}
    arrays = {key: kind_of(part).set_aside(part) for key, part in parts.items() if is_array(part)}
    outline = copy.deepcopy(state, dict(parts))
    return lambda: copy.deepcopy(outline, parts | {key: bring_back() for key, bring_back in arrays.items()})


KIND = StatefulKind()
