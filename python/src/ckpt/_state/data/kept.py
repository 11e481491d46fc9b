"""Batches over a loader whose place something else in the state keeps, as ckpt.accelerate does."""

import dataclasses
from collections.abc import Iterator

from ..values import Value
from .epoch import Epoch, Position, Way

# The attribute of the loader's class that leads to its keeper.
KEEPER = "ckpt_place"


class Kept:
    """Stands in for the loader. It has no __dict__, so that no search finds the loader's parts."""

    __slots__ = ("keeper",)

    def __init__(self, keeper: Value) -> None:
        self.keeper = keeper


class KeptEpoch(Epoch):
    """It lasts through all of the loader's epochs, and records only their number."""

    _batches: Iterator[Value] | None = None

    def take(self) -> Value:
        keeper = self._loader.keeper
        for _ in range(3):  # this pass may be over, and a load may have left nothing of the next
            self._batches = self._batches or keeper.rest_of_epoch()
            try:
                for batch in self._batches:
                    self.position.epoch = keeper.epoch
                    return batch
            except BaseException:
                self._batches = None
                raise
            self._batches = None
        raise StopIteration

    def skip(self) -> None:
        self.take()

    def replay(self, saved: Position) -> bool:
        return False

    @classmethod
    def ways_to(cls, saved: Position) -> list[Way]:
        return []

    def describe(self) -> Position:
        return dataclasses.replace(self.position)
