"""One pass of Batches over its loader, and the record of how far it has come."""

import contextlib
import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from ..values import Node, Value
from .dealing import Progress
from .draws import Draws, Generators, Snapshot
from .leftovers import Leftovers
from .parts import set_epoch
from .steering import Steering


@dataclass
class Position:
    """The state of Batches. docs/reference/format.md describes the fields."""

    # These decide the epoch's order.
    epoch: int = 0
    offset: int = 0
    deal: Node = None
    generators: Snapshot | None = None
    counters: dict[str, int] = field(default_factory=dict)
    # These are fixed by the first batch of the first epoch.
    seeds: dict[str, int] = field(default_factory=dict)
    origin: Node = None
    # These say how far the epoch has come.
    batches: int = 0
    taken: int = 0
    is_done: bool = False
    # These check a replay.
    fingerprint: int = 0
    first: int | None = None
    orders: dict[str, int] = field(default_factory=dict)
    # The states of the parts that have a state_dict.
    own: Value = None
    # What training has changed in the samplers.
    steering: Node = None

    def beginning(self) -> "Position":
        return Position(
            self.epoch, self.offset, self.deal, self.generators, self.counters, self.seeds, self.origin
        )

    def progress(self) -> Progress:
        return Progress(self.epoch, self.offset, self.taken, self.is_done, self.deal)


# Takes an epoch to a saved place, and reports whether it got there.
Way = Callable[[Value, Position], bool]


class Epoch(ABC):
    """Touches the loader only once a batch is asked for. take and skip raise StopIteration at its end."""

    def __init__(self, loader: Value, leftovers: Leftovers, steering: Steering, beginning: Position) -> None:
        self.position = beginning
        self._loader, self._leftovers, self._steering = loader, leftovers, steering
        self._draws = Draws(Generators(loader), beginning.generators, beginning.epoch)

    @abstractmethod
    def take(self) -> Value: ...

    @abstractmethod
    def skip(self) -> None: ...

    @abstractmethod
    def replay(self, saved: Position) -> bool:
        """Goes on to that place in this epoch, and reports whether all on the way was as it had been."""

    @classmethod
    @abstractmethod
    def ways_to(cls, saved: Position) -> list[Way]:
        """Returns the methods that are to be tried in turn, each on an epoch that has not begun."""

    @abstractmethod
    def describe(self) -> Position:
        """Changes nothing that a later batch or the trainer could notice."""

    def following(self) -> "Epoch":
        self._leftovers.note_reordered(self.position.orders)
        beginning = dataclasses.replace(
            self.position.beginning(),
            epoch=self.position.epoch + 1,
            offset=0,
            generators=self._draws.next_start(),
        )
        return type(self)(self._loader, self._leftovers, self._steering, beginning)

    @contextlib.contextmanager
    def _first_fetch(self) -> Iterator[None]:
        position = self.position
        with self._draws.first():
            position.generators = self._draws.start
            position.origin = position.origin or {
                "epoch": position.epoch,
                "offset": position.offset,
                "generators": position.generators,
            }
            with self._steering.beginning():
                set_epoch(self._loader, position.epoch)
            position.counters = self._leftovers.counters()
            orders = self._leftovers.orders()
            with self._leftovers.watch():
                yield
        position.orders = self._leftovers.note_reordered(orders)

    def _described(self, *, is_done: bool, own: Value) -> Position:
        position, changed = self.position, self._leftovers.only_changed
        counters, orders = changed(position.counters), changed(position.orders)
        return dataclasses.replace(position, counters=counters, orders=orders, is_done=is_done, own=own)
