"""A light walk of a state, which asks no object for its state and so has no side effects."""

import collections
import functools
import itertools
from collections.abc import Mapping

from .._arrays.array_kind import ArrayKind
from .._arrays.immutable import ImmutableKind
from .._arrays.registry import array_kind
from .._arrays.view import Array
from .._engine import collector
from . import attributes
from .changes import Aspect, Facts
from .registry import object_kind
from .sharing import can_be_shared
from .values import Value
from .wrappers import plain_class

BARE = object()


class Survey:
    """The Surveying and the Surveyed that kinds are handed."""

    @collector.paused()
    def __init__(self, state: dict[Value, Value]) -> None:
        self.arrays: dict[str, Array] = {}
        self.loose_arrays: dict[str, Array] = {}  # those in containers, and not in modules
        self.objects: dict[str, Value] = {}
        self.containers: dict[str, Value] = {}
        self.has_immutable = False
        # For each top-level key that holds a container or an object. The others are together, under BARE.
        self.facts_by_key: dict[Value, Facts] = {BARE: {}}
        self._within: set[int] = set()
        self._referring: collections.deque[tuple[Facts, Value, str]] = collections.deque()
        self._facts = self.facts_by_key[BARE]
        for key, value in self.visit_arrays(state, "").items():
            self._facts = self.facts_by_key[key] = {}
            self.visit(value, str(key))
        self._own_objects, self._own_array_count = list(self.objects.values()), len(self.arrays)
        self._visit_what_is_referred_to()

    def visit_arrays(self, items: Mapping[Value, Value], path: str) -> dict[Value, Value]:
        prefix, classes = path and f"{path}.", set(map(type, items.values()))
        for cls in sorted(classes, key=str):  # the same order on all ranks
            if library := array_kind(cls):
                self._add_arrays(
                    library, {f"{prefix}{key}": item for key, item in items.items() if type(item) is cls}
                )
        with_parts = {cls for cls in classes if not array_kind(cls) and object_kind(cls)}
        return {key: item for key, item in items.items() if type(item) in with_parts} if with_parts else {}

    def _add_arrays(self, library: ArrayKind, arrays: dict[str, Array]) -> None:
        self.arrays.update(arrays)
        self.loose_arrays.update(arrays)
        self.facts("form").update(zip(arrays, library.outlines(arrays.values()), strict=True))
        if isinstance(library, ImmutableKind):
            self.has_immutable = True
            self.facts("placement").update(zip(arrays, map(library.placement, arrays.values()), strict=True))
        if library.holds_weights:
            self.facts("trainable").update(
                {path: a.requires_grad and a.is_leaf for path, a in arrays.items()}
            )

    def visit(self, value: Value, path: str) -> None:
        cls = type(value)
        if library := array_kind(cls):
            self._add_arrays(library, {path: value})
        elif (kind := object_kind(cls)) and id(value) not in self._within:
            if kind.is_container:
                self.containers[path] = value
            else:
                self.objects[path] = value
                self.facts("form")[path] = "object"
                self.facts("class")[path] = plain_class(value)
            self._within.add(id(value))
            kind.survey(self, value, path)
            self._within.remove(id(value))

    def visit_attributes(self, value: Value, path: str) -> None:
        # They wait, so that an object which is also in the state itself gets that path.
        self._referring.append((self._facts, value, path))

    def _visit_what_is_referred_to(self) -> None:
        seen = set(map(id, self._own_objects))
        while self._referring:
            self._facts, value, path = self._referring.popleft()
            for name, part in attributes.stateful_attributes(value):
                if id(part) not in seen:
                    seen.add(id(part))
                    self.visit(part, f"{path}.{name}")

    def facts(self, aspect: Aspect) -> dict[str, object]:
        return self._facts.setdefault(aspect, {})

    def path_of(self, value: Value) -> str | None:
        return self._paths.get(id(value))

    def anchors(self) -> dict[str, Value]:
        return self._anchors

    @functools.cached_property
    def _anchors(self) -> dict[str, Value]:
        own = {path: v for path, v in (self.arrays | self.objects).items() if self.is_saved_by_itself(v)}
        loose = {path: v for path, v in self.containers.items() if can_be_shared(v)} | self.loose_arrays
        nested = {path for path, v in loose.items() if "." in path and not getattr(v, "requires_grad", False)}
        return {path: value for path, value in (own | loose).items() if path not in nested}

    def is_saved_by_itself(self, value: Value) -> bool:
        return id(value) in self._saved_by_themselves

    @functools.cached_property
    def _saved_by_themselves(self) -> set[int]:
        arrays = itertools.islice(self.arrays.values(), self._own_array_count)
        return set(map(id, (*self._own_objects, *arrays)))

    @functools.cached_property
    def _paths(self) -> dict[int, str]:
        return {
            id(value): path
            for found in (self.arrays, self.objects)
            for path, value in reversed(found.items())
        }
