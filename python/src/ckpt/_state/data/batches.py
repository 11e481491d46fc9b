"""An endless iterator over any loader, which a checkpoint can take back to any batch."""

import contextlib
import copy
import dataclasses
import operator
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Generic, SupportsIndex, TypeVar

from ..._errors import IncompatibleError, UsageError, log
from ..values import Node, Value
from . import parts, watching
from .dealing import PlaceLost, Progress, carry_over, deal_of, is_distributed
from .draws import Generators
from .epoch import Epoch, Position
from .indexed import IndexedEpoch, is_indexed, samplers_of
from .kept import KEEPER, Kept, KeptEpoch
from .leftovers import Leftovers
from .steering import Steering, only_integers
from .streamed import StreamedEpoch

T = TypeVar("T")

_FORMAT = {"batches_format": 1}
_PYTHONS_OWN = ("builtins", "itertools")
_TAKE, _SKIP = operator.methodcaller("take"), operator.methodcaller("skip")
_OTHER_DATA = "its loader does not give the same batches again, so its data has changed or is not repeatable"


class Batches(Generic[T]):
    """Yields a loader's batches, epoch after epoch. Put it in the state, and call next() on it.

    The loader is any iterable. After a load the batches are those of an unbroken run, and on
    another number of ranks the rest of a DistributedSampler's epoch is dealt anew. A load that
    cannot find the place raises IncompatibleError, or with may_restart_epoch starts the epoch over.
    """

    def __init__(self, loader: Iterable[T], *, may_restart_epoch: bool = False) -> None:
        if not (isinstance(loader, Iterable) or hasattr(loader, "__getitem__")):
            raise UsageError(f"Batches needs a loader or another iterable, not a {type(loader).__qualname__}")
        self._loader: Value = loader
        self._may_restart_epoch = may_restart_epoch
        self._is_indexed = is_indexed(loader)
        self._sort: type[Epoch] = IndexedEpoch if self._is_indexed else StreamedEpoch
        # Python's own iterators cannot begin again. Other classes may, in their __iter__.
        self._is_one_shot = isinstance(loader, Iterator) and type(loader).__module__ in _PYTHONS_OWN
        self._leftovers: Leftovers | None = None
        self._steering: Steering | None = None
        self._beginning = Position()
        self._current: Epoch | None = None
        self._unused: _Unused | None = None
        self._lost: str | None = None

    @property
    def epoch(self) -> int:
        """The epoch that the last batch belonged to, from 0."""
        return (self._current.position if self._current else self._beginning).epoch

    def __iter__(self) -> "Batches[T]":
        return self

    def __next__(self) -> T:
        batch: T = self._advance(_TAKE)
        return batch

    def skip(self, n: SupportsIndex) -> None:
        """Passes over n batches. Those of a map dataset are not loaded."""
        if operator.index(n) < 0:
            raise UsageError("Batches cannot skip backward")
        for _ in range(n):
            self._advance(_SKIP)

    def _advance(self, step: Callable[[Epoch], Value]) -> Value:
        if self._lost:
            raise UsageError(f"Batches lost its place in a failed load: {self._lost}")
        current = self._current = self._current or self._open(self._beginning)
        while True:
            try:
                return step(current)
            except StopIteration:
                if not (current.position.batches or current.position.offset):
                    raise UsageError(self._why_empty(current.position.epoch)) from None
            current = self._current = current.following()

    def _why_empty(self, epoch: int) -> str:
        if epoch and isinstance(self._loader, Iterator):
            return "the iterator that Batches was given has ended; for more epochs, give it the loader itself"
        return f"the loader has no batches in epoch {epoch}"

    def _open(self, beginning: Position) -> Epoch:
        steering, loader = note_start(self), self._loader
        self._unused = self._unused or _Unused(loader)
        if self._leftovers is None:
            if not self._is_indexed:
                watching.watch(loader)  # while it is still as it was made
            self._leftovers = Leftovers(samplers_of(loader) if self._is_indexed else parts.chain_of(loader))
        self._leftovers.put_back(beginning.counters)
        beginning = dataclasses.replace(beginning.beginning(), deal=self._deal())
        return self._sort(loader, self._leftovers, steering, beginning)

    def _deal(self) -> Node:
        return deal_of(self._loader) if self._is_indexed else None

    def state_dict(self) -> dict[str, Any]:
        if self._lost:
            raise UsageError(f"Batches lost its place in a failed load: {self._lost}")
        position = self._current.describe() if self._current else self._beginning
        return _FORMAT | vars(position) | {"steering": note_start(self).describe()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        try:
            self._find(state)
        except PlaceLost as why:
            self._lost = str(why)
            self._wait_at(_start_over(self, state["epoch"] if _is_ours(state) else 0, why))
        self._lost = None

    def _find(self, state: Mapping[str, Any]) -> None:
        if not _is_ours(state):
            raise PlaceLost("it was not saved from a Batches; keep in the state what this run had there")
        saved, deal = position_in(state), self._deal()
        if saved.deal and deal and saved.deal["ranks"] != deal["ranks"]:
            saved = Position(
                *carry_over([saved.progress()], deal), deal, steering=only_integers(saved.steering)
            )
        self._lost = "it was interrupted"
        with note_start(self).replaying(saved.steering):
            self._go_to(saved)

    def _wait_at(self, beginning: Position) -> None:
        self._current, self._beginning = None, beginning
        if self._unused:
            self._unused.put_back()

    def _go_to(self, saved: Position) -> None:
        if self._is_one_shot and self._current:
            if saved.batches < self._current.position.batches:
                raise PlaceLost("a generator cannot go back; give Batches an object whose __iter__ makes it")
            if not self._current.replay(saved):
                raise PlaceLost(_OTHER_DATA)
        elif saved.generators is None:
            self._wait_at(saved)
        elif not (self._find_in_its_epoch(saved) or self._replay_from_origin(saved)):
            raise PlaceLost(_OTHER_DATA)

    def _find_in_its_epoch(self, saved: Position) -> bool:
        for way in self._sort.ways_to(saved):
            self._current = None  # which ends its workers
            current = self._current = self._open(saved)
            note_start(self).rewind()
            try:
                if way(current, saved):
                    has_earlier_epochs = saved.origin["epoch"] < saved.epoch
                    return not has_earlier_epochs or saved.orders.items() <= current.position.orders.items()
            except PlaceLost as error:
                traceback.clear_frames(error.__traceback__)  # which may hold workers
        return False

    def _replay_from_origin(self, saved: Position) -> bool:
        """For a loader whose order depends on the epochs before, in a way that it does not show."""
        origin = saved.origin
        if origin["epoch"] == saved.epoch or not (self._is_indexed or saved.own is None):
            return False
        log.warning(
            "the loader's order differs; Batches goes through its earlier epochs to see if they matter"
        )
        self._wait_at(
            Position(origin["epoch"], origin["offset"], None, origin["generators"], seeds=saved.seeds)
        )
        current = self._current = self._open(self._beginning)
        while current.position.epoch < saved.epoch:
            try:
                current.skip()
            except StopIteration:
                current = self._current = current.following()
            if current.position.origin.get("first") != origin.get("first"):
                return False
        return current.replay(saved)


class _Unused:
    """A loader's generators and states before its first batch."""

    def __init__(self, loader: Value) -> None:
        self._generators = Generators(loader, with_global=False)
        self._drawn = self._generators.snapshot()
        self._states: list[tuple[Value, Value]] = []
        for part in parts.chain_of(loader).values():
            if parts.is_torchdata(part):
                self._states.append((part, {}))
            elif parts.is_stateful(part) and not (is_distributed(part) or watching.loaders_in(part)):
                with contextlib.suppress(AttributeError):  # it has no state until it is read
                    self._states.append((part, copy.deepcopy(part.state_dict())))

    def put_back(self) -> None:
        for part, state in self._states:
            part.load_state_dict(copy.deepcopy(state))
        self._generators.restore(self._drawn)


def _is_ours(state: Value) -> bool:
    return isinstance(state, Mapping) and _FORMAT.items() <= state.items()


def _start_over(batches: Batches[Value], epoch: int, why: PlaceLost) -> Position:
    if not batches._may_restart_epoch:
        raise IncompatibleError(
            f"cannot go on where it was: {why}. To start that epoch over, give Batches may_restart_epoch=True"
        )
    log.warning("Batches starts epoch %d over: %s", epoch, why)
    return Position(epoch)


def note_start(batches: Batches[Value]) -> Steering:
    """What changes in the loader's samplers after the first call counts as changed by training."""
    if keeper := getattr(type(batches._loader), KEEPER, None):
        keeper.may_restart_epoch |= batches._may_restart_epoch
        batches._loader, batches._sort = Kept(keeper), KeptEpoch
        batches._steering = batches._leftovers = batches._unused = None
    batches._steering = batches._steering or Steering(batches._loader)
    return batches._steering


def keeper_of(batches: Batches[Value]) -> Value:
    """Returns None if batches keeps its place itself."""
    return batches._loader.keeper if isinstance(batches._loader, Kept) else None


def needs_every_rank(batches: Batches[Value]) -> bool:
    """A refusal on one rank reaches the others. A fresh start does not, so all must decide alike."""
    return batches._may_restart_epoch


def position_in(state: Mapping[str, Any]) -> Position:
    return Position(**{key: value for key, value in state.items() if key not in _FORMAT})


def state_on_other_ranks(
    batches: Batches[Value], saved: Sequence[Progress], steering: Node
) -> dict[str, Any]:
    """Raises IncompatibleError if the ranks' places cannot be carried over."""
    deal = batches._deal()
    try:
        position = Position(*carry_over(saved, deal), deal)
    except PlaceLost as why:
        position = _start_over(
            batches, saved[0].epoch, PlaceLost(f"the number of ranks has changed, and {why}")
        )
    return _FORMAT | vars(position) | {"steering": steering}
