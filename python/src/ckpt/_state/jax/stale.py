"""Refuses a loop that trains other arrays than those in its state.

A step of functional code returns new arrays, and so does a load. If the state does not get the first,
it is saved unchanged for ever. If the loop does not get the second, it starts over after each restart.
"""

import collections
import sys
import weakref
from collections.abc import Iterable
from dataclasses import dataclass

from ..._arrays.jax import has_data
from ..._arrays.registry import is_immutable
from ..._arrays.view import Array
from ..._errors import UsageError
from ..registry import live_parts
from ..values import Value
from . import loop_variables

_ADVICE = 'Keep it in the state itself, as in state["params"] = step(state["params"])'


@dataclass
class _Alias:
    """A variable of the loop that began with arrays of the state."""

    name: str
    # Each of those, and in how many places the state had it.
    first: list[tuple["weakref.ref[Array]", int]]


class StaleWatch:
    """Make it, and call it, only while the loop asks for a step.

    replaced are the arrays that a load has just taken out of the state.
    """

    def __init__(self, state: Value, replaced: Iterable[Array]) -> None:
        self._state = state
        held = _places(state) if "jax" in sys.modules else collections.Counter()
        variables = loop_variables.carried() if held else {}
        _check_are_loaded(variables, set(map(id, replaced)) - held.keys())
        self._aliases = [
            _Alias(name, first)
            for name, value in variables.items()
            if (first := [(weakref.ref(a), held[id(a)]) for a in _arrays(value) if id(a) in held])
        ]
        self._first = list(map(weakref.ref, _arrays(state))) if held else []
        self._older = list(map(weakref.ref, sys.modules["jax"].live_arrays())) if held else []

    def check_first_step(self) -> None:
        """Also finds a stale state where no variable shows it, by the arrays that the step has made."""
        self.check()
        first, older, self._first, self._older = self._first, self._older, [], []
        if not first or _places(self._state).keys() != {id(each()) for each in first}:
            return
        known = {id(each()) for each in older}
        # Reading an array makes another over the same memory.
        unknown = [array for array in _floats(sys.modules["jax"].live_arrays()) if id(array) not in known]
        made = {_address(array): array for array in sorted(unknown, key=lambda array: array.size)}
        addresses = {_address(shard.data) for a in _floats(self._state) for shard in a.addressable_shards}
        new = _outlines(array for address, array in made.items() if address not in addresses)
        entries = {key: own for key, value in self._state.items() if (own := _outlines(_floats(value)))}
        for key, own in entries.items():
            # One array among others may well have the shape of some batch.
            if own <= new and (own.total() > 1 or len(entries) == 1):
                raise UsageError(
                    f"the first step has left the state as it was, and made arrays like those of {key} "
                    f"elsewhere, so they would never be saved. {_ADVICE}. Gradients that are being "
                    "accumulated belong there too"
                )

    def check(self) -> None:
        """Raises UsageError if a variable has gone on to new arrays, and the state still has its first."""
        if not self._aliases:
            return
        held, variables = _places(self._state), loop_variables.carried()
        for alias in self._aliases:
            now = _places(variables.get(alias.name))
            left = [(id(first()), places) for first, places in alias.first if id(first()) not in now]
            is_outside = not now.keys() <= held.keys()
            if left and is_outside and all(held[key] == places for key, places in left):
                raise UsageError(
                    f"the loop has given {alias.name} new arrays, and the state still has the first ones, "
                    f"which would be saved for ever. {_ADVICE}"
                )

    def check_follows_rollback(self) -> None:
        """The variables that stood for parts of the state must do so again."""
        if self._aliases:
            variables = loop_variables.carried()
            aliases = {alias.name: variables.get(alias.name) for alias in self._aliases}
            _check_are_loaded(aliases, _places(aliases).keys() - _places(self._state).keys())


def _check_are_loaded(variables: dict[str, Value], lost: set[int]) -> None:
    for name, value in variables.items() if lost else ():
        if not lost.isdisjoint(_places(value)):
            raise UsageError(
                f"a load has put new arrays in the state, and the loop would go on with the old ones "
                f"in {name}. {_ADVICE}, or take it from the state after each load"
            )


def _arrays(value: Value) -> list[Array]:
    return list(filter(is_immutable, live_parts(value)))


def _places(value: Value) -> collections.Counter[int]:
    """Counts them for each array, by its ID."""
    return collections.Counter(map(id, _arrays(value)))


def _floats(value: Value) -> list[Array]:
    return [
        array for array in _arrays(value) if array.ndim and "float" in str(array.dtype) and has_data(array)
    ]


def _address(array: Array) -> int:
    shards = array.addressable_shards
    return int(shards[0].data.unsafe_buffer_pointer()) if shards else 0


def _outlines(arrays: Iterable[Array]) -> collections.Counter[object]:
    return collections.Counter((array.shape, array.dtype) for array in arrays)
