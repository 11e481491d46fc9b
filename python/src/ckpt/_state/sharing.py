"""Containers that a state holds in several places, as a replay buffer does the current episode."""

import collections
import dataclasses
from collections.abc import Callable

from .object_kind import Filling
from .replicated import Replicated
from .values import Node, Value, class_of, tag_of


def can_be_shared(value: Value) -> bool:
    """Only for what can change does it matter whether two places hold the same object."""
    return isinstance(value, list | dict | set | collections.deque) or (
        dataclasses.is_dataclass(value) and not isinstance(value, Replicated)
    )


class SharedContainers:
    """Loads each once, so that all its places hold one object again. That is a live one, if there is one."""

    def __init__(self, walk: Filling) -> None:
        self._walk = walk
        later: dict[str, str] = walk.document.get("shared", {})
        self._first_path = later | {first: first for first in later.values()}
        self._live: dict[str, Value] = {}
        self._loaded: dict[str, Value] = {}
        for path in sorted(self._first_path, key=len):  # the trainer most likely has a name for the outermost
            first, live = self._first_path[path], walk.survey.containers.get(path)
            if (
                first not in self._live
                and can_be_shared(live)
                and not walk.has_changed("kept", path)
                and walk.plan.claim(live, first)
            ):
                self._live[first] = live

    def __contains__(self, path: str) -> bool:
        return path in self._first_path

    def load(self, node: Node, path: str, fill: Callable[..., object], make: Callable[..., Value]) -> Value:
        """fill and make are the walk's, for a value that is not shared."""
        first = self._first_path[path]
        if first not in self._loaded:
            live = self._live.get(first)
            if type(live) is class_of(node) or (dataclasses.is_dataclass(live) and tag_of(node) == "$record"):
                self._walk.plan.release(live)
                self._loaded[first] = live if fill(live, node, path) is None else make(node, path)
            else:
                self._loaded[first] = make(node, path)
        return self._loaded[first]
