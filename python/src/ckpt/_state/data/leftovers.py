"""What a sampler or a stream without state_dict carries from one epoch to the next.

Some count their epochs themselves, and some shuffle a list of theirs in place.
"""

import contextlib
import copy
from collections.abc import Iterator, Mapping

from ..._arrays.registry import is_array
from ..values import Value, child_path
from . import fingerprints
from .parts import is_from_pytorch, is_stateful

_MAX_COPIED, _MAX_SAVED = 1 << 24, 1 << 20  # items of one list


class Leftovers:
    """Make it before the first epoch. Both sorts of value go by the paths of their attributes."""

    def __init__(self, parts: Mapping[str, Value]) -> None:
        self._owners = {
            path: part
            for path, part in parts.items()
            if hasattr(part, "__dict__") and not (is_from_pytorch(part) or is_stateful(part))
        }
        self._first = {
            path: _copy(value) for path, value in self._attributes() if _size(value) <= _MAX_COPIED
        }
        self.changed: set[str] = set()

    def _attributes(self) -> Iterator[tuple[str, Value]]:
        for path, owner in self._owners.items():
            for name, value in vars(owner).items():
                if type(value) in (int, bool, list) or (is_array(value) and value.ndim == 1):
                    yield child_path(path, name), value

    def counters(self) -> dict[str, int]:
        return {
            child_path(path, name): value
            for path, owner in self._owners.items()
            for name, value in vars(owner).items()
            if type(value) in (int, bool)
        }

    def orders(self) -> dict[str, int]:
        """Returns the fingerprints of the lists that are as long as they were at first."""
        return {
            path: fingerprints.of_value(value)
            for path, value in self._attributes()
            if not isinstance(value, int) and path in self._first and len(value) == _size(self._first[path])
        }

    @contextlib.contextmanager
    def watch(self) -> Iterator[None]:
        """Notes the counters that the block changes. What the trainer changes is the trainer's to restore."""
        before = self.counters()
        yield
        self._note(before, self.counters())

    def note_reordered(self, before: Mapping[str, int]) -> dict[str, int]:
        """Returns the present orders."""
        orders = self.orders()
        self._note(before, orders)
        return orders

    def _note(self, before: Mapping[str, int], after: Mapping[str, int]) -> None:
        if before != after:
            self.changed.update(path for path, mark in before.items() if after.get(path, mark) != mark)

    def moved(self) -> dict[str, int]:
        """Returns the counters that are not as they were at first, whoever changed them."""
        return {path: value for path, value in self.counters().items() if self._first.get(path) != value}

    def shuffled(self) -> dict[str, list[int]]:
        """Returns the lists of indices that have changed, if they are short enough to save."""
        lists = {}
        for path, value in self._attributes():
            first = self._first.get(path)
            if 0 < _size(value) == _size(first) <= _MAX_SAVED and type(_listed(value[:1])[0]) is int:
                lists[path] = (_listed(value), _listed(first))
        return {
            path: now for path, (now, first) in lists.items() if now != first and {*map(type, now)} == {int}
        }

    def only_changed(self, marks: Mapping[str, int]) -> dict[str, int]:
        return {path: mark for path, mark in marks.items() if path in self.changed}

    def put_back(self, values: Mapping[str, Value]) -> None:
        """Sets those counters or lists, and all else that has changed to what it was at first."""
        self.changed.update(values)
        for path in self.changed & (self._first.keys() | values.keys()):
            parent, _, name = path.rpartition(".")
            if parent not in self._owners:
                continue
            value, attributes = values.get(path, self._first.get(path)), vars(self._owners[parent])
            if isinstance(value, int):
                attributes[name] = value
            elif _size(target := attributes.get(name)) == _size(value):
                # In place, since another part may share it.
                target[:] = target.new_tensor(_listed(value)) if hasattr(target, "new_tensor") else value


def _listed(items: Value) -> list[Value]:
    return list(items) if type(items) is list else list(items.tolist())


def _size(value: Value) -> int:
    return len(value) if type(value) is list or is_array(value) else -1


def _copy(value: Value) -> Value:
    return value.clone() if hasattr(value, "clone") else copy.copy(value)
