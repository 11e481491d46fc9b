"""What stands in for a sampler or a stream without state, so that torchdata can resume in its order.

In a run that release 0.2 began, the source keeps the trainer's generators, so an order that it draws in
mid-epoch is not restored.
"""

import collections
import itertools
import weakref
from collections.abc import Callable, Iterator

from ..values import Node, Value
from . import fingerprints, parts
from .dealing import PlaceLost
from .draws import Draws, Generators, Snapshot, differing
from .leftovers import Leftovers
from .workers import StandIn

# No loader reads so many batches ahead of the place that it saves.
_BATCHES_AHEAD = 4096


class Recorded(StandIn):
    """Notes what each pass over its source began with. open makes a pass, given the offset."""

    def __init__(self, source: Value, open_pass: Callable[[int], Iterator[Value]], batch_size: int) -> None:
        super().__init__(source)
        self.offset = 0  # of the next pass
        # A run that release 0.2 began goes on drawing from the trainer's generators, so its bits stay.
        # No replay can repeat such draws, so none is checked.
        self.shares_draws = False
        self._open_pass, self._batch_size = open_pass, batch_size
        self._is_stream = parts.is_torch(source, "IterableDataset")
        self._leftovers = Leftovers(parts.chain_of(source))
        self._pass: _Pass | None = None
        self._notes: Node = None
        # What a load has made ready. torchdata asks for several iterators then, and uses the last.
        self.resumed: Iterator[Value] | None = None

    def __iter__(self) -> Iterator[Value]:
        return self._open(None) if self.resumed is None else self.resumed

    def _open(self, saved: Node) -> Iterator[Value]:
        generators = Generators(self.dataset)
        before = generators.snapshot()
        notes = {
            "offset": self.offset,
            "leftovers": self._leftovers.moved() | self._leftovers.shuffled(),
            "epochs": parts.epochs_of(self.dataset),
        }
        iterator = self._open_pass(self.offset)
        if parts.is_stateful(iterator):
            self._pass = self._notes = None
            return iterator
        self._notes = notes | {"at_iter": differing(before, generators.snapshot())}
        self._pass = _Pass(weakref.proxy(self), iterator, self._batch_size, saved and saved["start"])
        return self._pass

    def fingerprint(self, batch: list[Value], before: int) -> int:
        if self._is_stream:
            return fingerprints.of_value(batch[-1:], before)
        return fingerprints.of_indices(batch, before)

    def notes(self) -> Node:
        if self._pass is None:
            return self._notes
        return self._notes | self._pass.notes() | {"counters": self._leftovers.moved()}

    def list_the_rest(self, taken: int, rest: list[int]) -> None:
        """For a pass that began before anyone watched."""
        self._pass, self._notes = None, {"offset": 0, "taken": taken, "rest": rest}

    def replay(self, saved: Node) -> None:
        """Makes resumed ready. It may leave the source's own generators in any state."""
        self.offset = saved["offset"]
        if "rest" in saved:
            self.list_the_rest(saved["taken"], saved["rest"])
            self.resumed = itertools.chain(itertools.repeat(None, saved["taken"]), saved["rest"])
            return
        self._leftovers.changed = {*self._leftovers.moved(), *self._leftovers.shuffled()}
        self._leftovers.put_back(saved["leftovers"])
        parts.set_epochs(self.dataset, saved["epochs"])
        with Generators():
            Generators(self.dataset).restore(saved["at_iter"])
            current = self._open(saved)
        if not isinstance(current, _Pass):
            raise PlaceLost("its sampler or stream is of another sort than the one that was saved")
        Generators(self.dataset, with_global=False).restore(saved["own_at_start"])
        # torchdata passes over a sampler's items itself, and looks only at those that it had read ahead.
        last = collections.deque[list[Value]](maxlen=0 if self._is_stream else _BATCHES_AHEAD)
        count = 0
        for _ in range(saved["batches"]):
            last.append(batch := current.next_batch())
            count += 0 if self._is_stream else len(batch)
        if current.fingerprint != saved["fingerprint"] and not self.shares_draws:
            raise PlaceLost("its sampler or stream does not give the same order again")
        self._leftovers.changed = set(self._leftovers.moved())
        self._leftovers.put_back(saved["counters"])
        self.resumed = itertools.chain(itertools.repeat(None, count - sum(map(len, last))), *last, current)


class Replayed(StandIn):
    """A stream that is already at its place. Having a state keeps torchdata from replaying it."""

    def __iter__(self) -> Iterator[Value]:
        return iter(self.dataset)

    def state_dict(self) -> None: ...

    def load_state_dict(self, state: Value) -> None: ...


class _Pass:
    def __init__(
        self, owner: Recorded, items: Iterator[Value], batch_size: int, start: Snapshot | None
    ) -> None:
        self._owner, self._items, self._batch_size = owner, items, batch_size
        self._draws = Draws(Generators(), start)
        # PyTorch's own samplers draw from the global generators for their first index only.
        self._draws_later = not (
            parts.is_from_pytorch(owner.dataset) and parts.is_torch(owner.dataset, "Sampler")
        )
        self._own_at_start: Snapshot = {}
        self._batches = self.fingerprint = 0
        self._unread: list[Value] = []  # last first

    def __iter__(self) -> "_Pass":
        return self

    def __next__(self) -> Value:
        if not self._unread:
            self._unread = self.next_batch()[::-1]
        if not self._unread:
            raise StopIteration
        return self._unread.pop()

    def next_batch(self) -> list[Value]:
        items = itertools.islice(self._items, self._batch_size)
        if not self._batches:
            self._owner.offset = 0
            self._own_at_start = Generators(self._owner.dataset, with_global=False).snapshot()
            with self._draws.first():
                batch = list(items)
        elif self._draws_later and not self._owner.shares_draws:
            with self._draws.generators:
                batch = list(items)
        else:
            batch = list(items)
        self._batches += 1
        self.fingerprint = self._owner.fingerprint(batch, self.fingerprint)
        return batch

    def notes(self) -> Node:
        start = {"start": self._draws.start, "own_at_start": self._own_at_start}
        return start | {"batches": self._batches, "fingerprint": self.fingerprint}
