"""Batches, for a caller that says itself when each pass over the loader begins."""

import dataclasses
from collections.abc import Iterator, Mapping

from ..values import Value
from .batches import Batches, note_start
from .epoch import Position


class Passes(Batches[Value]):
    def __init__(self, loader: Value) -> None:
        super().__init__(loader)
        note_start(self)

    def begin(self, epoch: int) -> None:
        """The pass before need not have ended, and may have had the same number."""
        if self._current is None or self._leftovers is None:
            self._current = self._open(dataclasses.replace(self._beginning, epoch=epoch))
            return
        self._current = self._current.following()
        if self._current.position.epoch != epoch:
            counters = self._leftovers.only_changed(self._leftovers.counters())
            self._current = self._open(
                dataclasses.replace(self._current.position, epoch=epoch, counters=counters)
            )

    def rest(self) -> Iterator[Value]:
        """Yields batches up to the end of the pass."""
        assert self._current
        return iter(self._current.take, object())

    def has_gone_past(self, batches: int) -> bool:
        return self._current is not None and self._current.position.batches > batches

    def go_to(self, state: Mapping[str, Value] | None) -> None:
        """Is load_state_dict, but raises PlaceLost. With None, no pass has begun."""
        if state is None:
            self._wait_at(Position())
        else:
            self._find(state)
        self._lost = None
