"""Arrays that training replaces by others, and does not change in place.

A load fills the array that a restarted script has put there. That is wrong if the script keeps
it for another use, as when it resets a hidden state to the zeros that it began with.
"""

import weakref
from collections.abc import Callable

from .._arrays.view import Array
from .survey import Survey


class FirstArrays:
    """Those that a state's containers held at its start."""

    def __init__(self, survey: Survey) -> None:
        self._first: dict[str, weakref.ref[Array]] = {}
        self._tied: list[tuple[str, str]] = []
        paths: dict[int, str] = {}
        for path, array in survey.loose_arrays.items():
            if not getattr(array, "requires_grad", False):  # an optimizer needs that very object
                self._first[path] = weakref.ref(array)
                if paths.setdefault(id(array), path) != path:
                    self._tied.append((paths[id(array)], path))

    def kept_elsewhere(self, survey: Survey, is_stored: Callable[[Array], bool]) -> dict[str, bool]:
        """Returns the paths whose first array has left the state, and is still in use."""
        now = survey.loose_arrays
        left = {path: first() for path, first in self._first.items() if first() is not now.get(path)}
        return {path: True for path, array in left.items() if array is not None and not is_stored(array)}

    def parted(self, survey: Survey) -> list[str]:
        """Describes the places that began with one array, which no load could give both their values."""
        now = survey.loose_arrays
        return [
            f"{second} began as the same array as {first}, and is another now; give each its own copy at the start"
            for first, second in self._tied
            if first in now and second in now and now[first] is not now[second]
        ]
