"""Arrays and containers that training replaces by others, and does not change in place.

A load fills what a restarted script has put there. That is wrong if the script has another use
for it, as when it resets a hidden state to the zeros that it began with.
"""

import gc
import sys
import weakref
from collections.abc import Callable

from .._arrays.dtensor import is_dtensor
from .._arrays.registry import is_array, is_immutable
from .._arrays.view import Array
from .registry import is_functional, live_parts, object_kind
from .sharing import can_be_shared
from .survey import Survey
from .values import Value


class Reference:
    """Like a weak reference, for a list or a dict, which cannot have one."""

    def __init__(self, container: Value) -> None:
        self._held = [container, []]  # only this refers to the second

    def __call__(self) -> Value:
        if self._held and sys.getrefcount(self._held[0]) <= sys.getrefcount(self._held[1]):
            self._held = []
        return self._held[0] if self._held else None


class FirstValues:
    """Those that a state held at its start."""

    def __init__(self, survey: Survey) -> None:
        self._first: dict[str, Callable[[], Value]] = {}
        self._tied: list[tuple[str, str]] = []
        self._verified: set[str] = set()
        arrays = {
            path: array
            for path, array in survey.loose_arrays.items()
            if _can_be_replaced(array) and not is_immutable(array)  # a load replaces that anyway
        }
        paths: dict[int, str] = {}
        for path, array in arrays.items():
            self._first[path] = weakref.ref(array)
            if paths.setdefault(id(array), path) != path:
                self._tied.append((paths[id(array)], path))
        references: dict[int, Reference] = {}
        for path, container in survey.containers.items():
            kind = object_kind(type(container))
            can_change = can_be_shared(container) or (kind and kind.changes_in_place)
            if can_change and all(map(_can_be_replaced, live_parts(container))):
                self._first[path] = references.setdefault(id(container), Reference(container))
        # What these are views of is in use, even once they have gone.
        self._views = _sharing_memory_with_objects(arrays, survey)
        self._views.update(path for path, array in arrays.items() if _is_part_of_another(array))

    def kept_elsewhere(self, survey: Survey, is_stored: Callable[[Array], bool]) -> dict[str, bool]:
        """Returns the paths whose first value has left the state, and is still in use."""
        kept = self._find_kept(survey, is_stored)
        if not self._verified.issuperset(kept):
            gc.collect()  # garbage is no use
            kept = self._find_kept(survey, is_stored)
            self._verified.update(kept)
        return dict.fromkeys(kept, True)

    def _find_kept(self, survey: Survey, is_stored: Callable[[Array], bool]) -> list[str]:
        now, containers, kept = (
            survey.loose_arrays | survey.containers,
            set(map(id, survey.containers.values())),
            [],
        )
        for path, reference in self._first.items():
            first = reference()
            if first is not None and first is now.get(path):
                continue
            is_in_state = first is not None and (
                is_stored(first) if is_array(first) else id(first) in containers and not is_functional(first)
            )
            if path in self._views or (first is not None and not is_in_state):
                kept.append(path)
        return kept

    def borrowed(self, survey: Survey) -> dict[str, bool]:
        """Returns the paths where training has put a part of a larger array, such as a row of its data."""
        arrays = survey.loose_arrays
        replaced = (
            path for path, first in self._first.items() if path in arrays and first() is not arrays[path]
        )
        return {path: True for path in replaced if _is_part_of_another(arrays[path])}

    def parted(self, survey: Survey) -> list[str]:
        """Describes the places that began with one array, which no load could give both their values."""
        now = survey.loose_arrays
        return [
            f"{second} began as the same array as {first}, and is another now; begin with two copies"
            for first, second in self._tied
            if first in now and second in now and now[first] is not now[second]
        ]


def _can_be_replaced(part: Value) -> bool:
    """A load cannot make an object, and an optimizer needs the very tensors that it trains."""
    return is_array(part) and not getattr(part, "requires_grad", False)


def _sharing_memory_with_objects(arrays: dict[str, Array], survey: Survey) -> set[str]:
    """As those of a module's state_dict do, which a script may put in the state as the best so far."""
    tensors = {path: array for path, array in arrays.items() if _address(array)}
    held = (
        part
        for value in (survey.objects.values() if tensors else ())
        if hasattr(value, "named_parameters") and (kind := object_kind(type(value)))
        for part in kind.contents(value)
    )
    addresses = set(map(_address, held))
    return {path for path, tensor in tensors.items() if _address(tensor) in addresses}


def _address(array: Array) -> int:
    try:
        return int(array.data_ptr())
    except (AttributeError, RuntimeError, ValueError):  # it is no tensor, or has no data
        return 0


def _is_part_of_another(array: Array) -> bool:
    if hasattr(array, "untyped_storage"):
        return (
            bool(_address(array))
            and not is_dtensor(array)
            and array.untyped_storage().nbytes() > array.nbytes
        )
    return bool(getattr(getattr(array, "base", None), "nbytes", 0) > getattr(array, "nbytes", 0))
