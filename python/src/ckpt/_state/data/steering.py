"""What training changes in a loader's samplers: their numbers, their weights, their data's length.

A replay needs these settings as they were when each index was drawn, and the run needs them as they
were at the save. They go by the paths of their attributes.
"""

import collections
import contextlib
import copy
import math
from collections.abc import Iterable, Iterator, Mapping

from ..._arrays.registry import is_array
from ..._errors import log
from ..values import Node, Value, child_path
from . import fingerprints, parts

# PyTorch's samplers use only the length of what these hold.
_SOURCES = ("data_source", "dataset")
_NUMBERS = (int, bool, float, type(None))
# A short array is compared before each draw. So many of an epoch's changes to arrays are kept.
_MAX_COMPARED, _MAX_ARRAY_CHANGES = 1024, 1024


class Steering:
    """Make it before training begins. It takes the settings for the script's own choice."""

    def __init__(self, loader: Value) -> None:
        self._numbers: dict[str, tuple[dict[str, Value], str]] = {}
        self._arrays: dict[str, tuple[dict[str, Value], str]] = {}
        self._sources: dict[str, tuple[dict[str, Value], str]] = {}
        self._watched: set[str] = set()  # the arrays that may be read in mid-epoch
        for path, sampler in _samplers_in(loader).items():
            for name, value in vars(sampler).items():
                is_from_pytorch, place = parts.is_from_pytorch(sampler), (sampler.__dict__, name)
                if name in _SOURCES:
                    self._sources |= {child_path(path, name): place} if is_from_pytorch else {}
                elif type(value) in _NUMBERS:
                    self._numbers[child_path(path, name)] = place
                elif name != "sampler" and _holds(value, float, int if is_from_pytorch else float):
                    self._arrays[child_path(path, name)] = place
                    if _is_worth_watching(sampler, value):
                        self._watched.add(child_path(path, name))
        self._first_arrays = {path: owner[name] for path, (owner, name) in self._arrays.items()}
        self._last_seen: dict[str, tuple[Value, Value]] = {}  # each array, and its setting
        self._first: dict[str, Value] = {}
        self._first = self._at_start = self._settings()
        self._at_last_draw = self._cheap_settings()
        self._steered: set[str] = set()
        # Each is how much of the epoch had been drawn, and the settings that had changed by then.
        self._changes: list[Value] = []
        self._saved: Node = None  # during a replay
        self._shared: set[str] = set()  # the settings that this script and the saved run began alike with
        self._has_warned = False
        self._to_replay = collections.deque[Value]()
        self._saved_lengths: dict[str, int] = {}  # until the first draw after a load

    def _cheap_settings(self) -> dict[str, Value]:
        numbers = {path: owner.get(name) for path, (owner, name) in self._numbers.items()}
        lengths = {path: parts.length_of(owner[name]) for path, (owner, name) in self._sources.items()}
        plain = {path: _plain(value) for path, value in numbers.items() if _is_number(value)}
        return plain | lengths | self._array_settings(self._watched, _MAX_COMPARED)

    def _settings(self) -> dict[str, Value]:
        return self._cheap_settings() | self._array_settings(self._arrays, math.inf)

    def _array_settings(self, paths: Iterable[str], max_compared: float) -> dict[str, Value]:
        """An array that has not changed gets the very same setting again."""
        settings = {}
        for path in paths:
            owner, name = self._arrays[path]
            items, (seen, setting) = owner.get(name), self._last_seen.get(path, (None, None))
            if not (type(items) is list or (is_array(items) and getattr(items, "ndim", 0) == 1)):
                continue
            if items is not seen or len(items) <= max_compared:
                now = {"items": items, "is_replaced": items is not self._first_arrays[path]}
                known = (each for each in (self._first.get(path), setting) if _are_equal(now, each))
                setting = next(known, None) or now | {"items": _copy(items)}
            self._last_seen[path], settings[path] = (items, setting), setting
        return settings

    def _note_changes(self) -> dict[str, Value]:
        last = self._at_last_draw
        changed = {
            path: value
            for path, value in self._cheap_settings().items()
            if (last.get(path) is not value if path in self._arrays else last.get(path) != value)
        }
        self._steered.update(changed)
        return changed

    def _note_settings(self) -> dict[str, Value]:
        """A number that a sampler changes itself does not count as steered."""
        settings, first = self._settings(), self._first
        self._steered.update(path for path in self._arrays if settings.get(path) is not first[path])
        self._steered.update(path for path in self._sources if settings[path] != first[path])
        return settings

    @contextlib.contextmanager
    def beginning(self) -> Iterator[None]:
        """The block tells the loader of a new epoch."""
        if self._saved:
            self.rewind()
            yield
            self.rewind()
        else:
            self._note_changes()
            yield
            self._at_start, self._changes = self._note_settings(), []
        self._at_last_draw = self._cheap_settings()

    @contextlib.contextmanager
    def drawing(self, count: int) -> Iterator[None]:
        """The block draws what follows the epoch's first count items."""
        if self._saved:
            self.catch_up(count)
        elif changed := self._note_changes():
            self._record(count, changed)
        self._warn_of_lost_growth()
        yield
        self._at_last_draw = self._cheap_settings()

    def _record(self, count: int, changed: dict[str, Value]) -> None:
        if len(self._changes) >= _MAX_ARRAY_CHANGES and changed.keys() & self._arrays.keys():
            if not self._has_warned:
                log.warning("a sampler's weights change too often to replay; give it a state_dict")
            self._has_warned = True
            changed = {path: value for path, value in changed.items() if path not in self._arrays}
        if changed:
            self._changes.append([count, changed])

    def _warn_of_lost_growth(self) -> None:
        while self._saved_lengths:
            path, saved = self._saved_lengths.popitem()
            if (now := self._cheap_settings()[path]) == self._first[path] != saved:
                log.warning("the dataset had %s examples at the save, and has %s now", saved, now)

    def describe(self) -> Node:
        self._note_changes()
        now = self._note_settings()
        paths = sorted(self._steered & now.keys() & self._at_start.keys() & self._first.keys())
        if not paths:
            return None
        return {
            "first": {path: self._mark_of_first(path) for path in paths},
            "at_start": {path: self._at_start[path] for path in paths},
            "changes": list(self._changes),
            "now": {path: now[path] for path in paths},
        }

    def _mark_of_first(self, path: str) -> Value:
        first = self._first.get(path)
        return fingerprints.of_value(first, wait_for_device=True) if path in self._arrays else first

    @contextlib.contextmanager
    def replaying(self, saved: Node) -> Iterator[None]:
        """Ends with the settings of the save, but for those that this script began with another value of."""
        self._note_changes()
        self._note_settings()
        self._put({path: self._first[path] for path in self._steered - self._sources.keys()})
        self._steered, self._saved_lengths = set(), {}
        self._at_last_draw = self._cheap_settings()
        if not saved:
            yield
            self._steered, self._at_last_draw = set(), self._cheap_settings()
            return
        paths = saved["now"].keys() & self._first.keys()
        shared = self._shared = {path for path in paths if saved["first"][path] == self._mark_of_first(path)}
        sources = {path: owner[name] for path, (owner, name) in self._sources.items()}
        self._saved, self._steered, self._changes = saved, paths, list(saved["changes"])
        try:
            self.rewind()
            yield
        finally:
            self._saved, self._at_last_draw = None, self._cheap_settings()
            for path, (owner, name) in self._sources.items():
                owner[name] = sources[path]
            self._saved_lengths = {path: saved["now"][path] for path in paths & sources.keys()}
            self._put(
                {path: (saved["now"] if path in shared else self._first)[path] for path in paths - {*sources}}
            )

    def rewind(self) -> None:
        """Takes a replay to the epoch's start."""
        if self._saved:
            self._put(self._saved["at_start"])
            self._at_start, self._to_replay = self._settings(), collections.deque(self._changes)

    def catch_up(self, count: int) -> None:
        while self._saved and self._to_replay and self._to_replay[0][0] <= count:
            self._put(self._to_replay.popleft()[1])

    def unchanged_after(self, count: int, at_most: int) -> int:
        """Returns how many items a replay may draw at once."""
        self.catch_up(count)
        return min(self._to_replay[0][0] - count, at_most) if self._saved and self._to_replay else at_most

    def _put(self, settings: Mapping[str, Value]) -> None:
        for path, value in settings.items():
            if path in self._numbers:
                owner, name = self._numbers[path]
                owner[name] = value
            elif path in self._sources and path in self._shared:
                owner, name = self._sources[path]
                owner[name] = range(value)
            elif path in self._arrays:
                owner, name = self._arrays[path]
                owner[name] = _restored(self._first_arrays[path], value)


def only_integers(saved: Node) -> Node:
    """Returns what holds for another deal of the epoch too, such as the batch size."""
    paths = [path for path, value in saved["now"].items() if type(value) is int] if saved else []
    paths = [path for path in paths if path.rpartition(".")[2] not in _SOURCES]
    if not paths:
        return None
    first, now = ({path: saved[key][path] for path in paths} for key in ("first", "now"))
    return {"first": first, "at_start": now, "changes": [], "now": now}


def _samplers_in(loader: Value) -> dict[str, Value]:
    """One with a state_dict looks after its own settings."""
    return {
        path: part
        for path, part in parts.chain_of(loader).items()
        if (path.endswith("sampler") or parts.is_torch(part, "Sampler"))
        and hasattr(part, "__dict__")
        and not parts.is_stateful(part)
    }


def _is_worth_watching(sampler: Value, items: Value) -> bool:
    """Of PyTorch's samplers, only one reads its array after the epoch's start."""
    if parts.is_from_pytorch(sampler):
        return parts.is_torch(sampler, "SubsetRandomSampler")
    return len(items) <= _MAX_COMPARED


def _is_number(value: Value) -> bool:
    return type(value) in _NUMBERS or (hasattr(value, "item") and getattr(value, "ndim", None) == 0)


def _plain(number: Value) -> Value:
    return number if type(number) in _NUMBERS else number.item()


def _holds(items: Value, *types: type) -> bool:
    if is_array(items) and items.ndim == 1:
        items = items[:1].tolist()
    return type(items) is list and bool(items) and type(items[0]) in types


def _copy(items: Value) -> Value:
    return items.detach().clone() if hasattr(items, "detach") else copy.copy(items)


def _are_equal(one: Value, other: Value) -> bool:
    if other is None or one["is_replaced"] != other["is_replaced"]:
        return False
    one, other = one["items"], other["items"]
    if type(one) is not type(other) or getattr(one, "device", None) != getattr(other, "device", None):
        return False
    return one == other if type(one) is list else fingerprints.are_equal(one, other)


def _restored(first: Value, setting: Value) -> Value:
    """Fills the script's own array only if training did, since other objects may share it."""
    items = setting["items"]
    is_tensor = hasattr(first, "detach") and hasattr(items, "detach")
    if setting["is_replaced"] or (type(first) is not list and first.shape != items.shape):
        return _copy(items).to(first.device) if is_tensor else _copy(items)
    (first.detach() if is_tensor else first)[:] = items
    return first
