"""What samplers and streams carry from one epoch into the next: counters, and lists shuffled in place."""

import copy
from collections.abc import Iterator, Sequence

import torch
from torch.utils.data import Dataset, IterableDataset

from ..._arrays.registry import is_array
from ..data.parts import chain_of
from ..values import Value
from .compare import is_same

# Their parts take the epoch from set_epoch.
_LIBRARIES = ("torch", "torchdata", "lightning", "accelerate", "datasets")
_LONGEST = 1 << 24  # what is longer is the data itself, which must not be copied


class Samplers:
    """Stores only what has changed since it first saw them, which must be before their first epoch."""

    def __init__(self) -> None:
        self._first: dict[str, tuple[object, Value]] = {}

    def changes(self, loaders: Sequence[object]) -> dict[str, Value]:
        changes: dict[str, Value] = {}
        for path, attributes, name, first in self._attributes(loaders):
            value = attributes[name]
            if type(value) is not list:
                changes |= {} if is_same(value, first) else {path: copy.deepcopy(value)}
            elif len(value) == len(first) and any(a is not b for a, b in zip(value, first, strict=True)):
                places = {id(item): place for place, item in enumerate(first)}
                if all(id(item) in places for item in value):  # any other list is made anew for each epoch
                    changes[path] = torch.tensor([places[id(item)] for item in value], device="cpu")
        return changes

    def restore(self, loaders: Sequence[object], changes: dict[str, Value] | None) -> None:
        """changes is None in an older checkpoint."""
        if changes is None:
            return
        for path, attributes, name, first in self._attributes(loaders):
            if type(first) is not list:
                if not is_same(attributes[name], changes.get(path, first)):
                    attributes[name] = copy.deepcopy(changes.get(path, first))
            elif path in changes and len(changes[path]) == len(first):
                attributes[name][:] = [first[place] for place in changes[path].tolist()]
            elif {*map(id, attributes[name])} == {*map(id, first)}:
                attributes[name][:] = first

    def _attributes(self, loaders: Sequence[object]) -> Iterator[tuple[str, dict[str, Value], str, Value]]:
        for index, loader in enumerate(loaders):
            for prefix, part in chain_of(loader).items():
                is_library = type(part).__module__.partition(".")[0] in _LIBRARIES
                is_indexed = isinstance(part, Dataset) or hasattr(part, "__getitem__")
                if is_library or (is_indexed and not isinstance(part, IterableDataset)):
                    continue
                for name, value in list(getattr(part, "__dict__", {}).items()):
                    is_sequence = type(value) is list or (is_array(value) and value.ndim == 1)
                    if type(value) is int or (is_sequence and len(value) <= _LONGEST):
                        path = f"{index}.{prefix}.{name}"
                        owner, first = self._first.get(path, (None, None))
                        if owner is not part or type(first) is not type(value):
                            first = list(value) if type(value) is list else copy.deepcopy(value)
                            self._first[path] = part, first
                        yield path, part.__dict__, name, first
