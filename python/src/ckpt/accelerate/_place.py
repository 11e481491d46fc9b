"""A prepared loader's place in its data.

Accelerate's loader wraps one of PyTorch's, and reads ahead of the loop in order to know the last batch.
Here Passes reads the inner loader, and a checkpoint holds its state from before that reading ahead.
A resumed epoch then looks to the outer loader like a new and shorter one.
"""

import contextlib
import copy
import gc
import itertools
import types
from collections.abc import Callable, Iterator, Sequence

import accelerate
import torch
from accelerate.data_loader import DataLoaderDispatcher, DataLoaderShard, SeedableRandomSampler
from accelerate.utils import recursively_apply

from .._errors import IncompatibleError, UsageError, log
from .._state.data import fingerprints, parts
from .._state.data.dealing import PlaceLost, Progress, carry_over
from .._state.data.indexed import is_indexed
from .._state.data.kept import KEEPER
from .._state.data.passes import Passes
from .._state.data.watch import drop_unread_iterator
from .._state.trainers.wrappers import Wrappers
from .._state.values import Value

_END = object()
_ADVICE = "To start that epoch over, give ckpt.accelerate.state may_restart_epoch=True"


def place_of(loader: Value, key: str) -> "Place":
    """From the first call on, every loop over the loader goes through its Place."""
    if not hasattr(type(loader), KEEPER):
        _check(loader, key)
        _take_over(loader, Place(loader, key))
    place: Place = getattr(type(loader), KEEPER)
    return place


def _check(loader: Value, key: str) -> None:
    if not isinstance(loader, DataLoaderShard | DataLoaderDispatcher) or loader.skip_batches:
        raise UsageError(f"{key} is not as accelerator.prepare returns it, so its place cannot be followed")
    base = loader.base_dataloader
    if base.num_workers and not base.in_order and not is_indexed(base):
        raise UsageError(f"{key} has in_order=False, so no run could repeat its batches: leave that out")
    holders = gc.get_referrers(loader) if loader.gradient_state.in_dataloader else ()
    if any(_is_loop_over(loader, holder) for holder in holders):
        raise UsageError(
            f"a loop over {key} has begun: call ckpt.accelerate.state, and load, before the loop"
        )


def _is_loop_over(loader: Value, holder: object) -> bool:
    frame = holder.gi_frame if isinstance(holder, types.GeneratorType) else holder
    return isinstance(frame, types.FrameType) and frame.f_code is type(loader).__iter__.__code__


def _take_over(loader: Value, place: "Place") -> None:
    """Python looks __iter__ up in the class, so the loader gets a subclass of its own."""
    members = {
        KEEPER: place,
        "__iter__": lambda _: iter(place),
        "state_dict": lambda _: place.state_dict(),
        "load_state_dict": lambda _, state: place.load_state_dict(state),
        "_update_state_dict": lambda _: None,  # it would start the inner loader a second time
    }
    cls = type(loader)
    # A plain assignment fails, since the loader poses as PyTorch's through a property of this name.
    vars(object)["__class__"].__set__(loader, type(cls.__name__, (cls,), members))


class Place:
    def __init__(self, loader: Value, key: str) -> None:
        self.loader, self._key, self._base = loader, key, loader.base_dataloader
        self.may_restart_epoch = False
        self.is_in_loop = False  # also after a load, if the next loop is to go on within an epoch
        self._ranks: int = accelerate.PartialState().num_processes  # type: ignore[has-type]
        self._iterate = type(loader).__iter__
        if parts.is_torchdata(self._base):
            drop_unread_iterator(self._base)
        self._passes = Passes(self._base)
        # The state of Passes before the group of batches that was read last. None before any was.
        self._mark: Value = None
        self._has_ended = False  # the inner loader's pass
        self._ahead: list[Value] | None = None  # that group, from a load until the loop goes on
        self._padding: list[torch.Tensor] = []
        # Is replaced by each new loop and each load, which tells a running loop of them.
        self._turn = self._loaded_turn = object()
        self._taken = 0  # by plain loops, since the start or the last load

    @property
    def epoch(self) -> int:
        return int(self.loader.iteration)

    @property
    def _group_size(self) -> int:
        """A dispatcher joins a batch for each rank, all of which the first rank reads."""
        loader = self.loader
        joins = isinstance(loader, DataLoaderDispatcher) and not (loader.split_batches or loader.submesh_tp)
        return self._ranks if joins else 1

    def has_just_begun(self) -> bool:
        return self.is_in_loop and self._taken == 1

    def __iter__(self) -> Iterator[Value]:
        return self.rest_of_epoch(is_plain=True)

    def rest_of_epoch(self, *, is_plain: bool = False) -> Iterator[Value]:
        """It follows a rollback. A newer loop takes over, and one that is left ends the epoch's pass."""
        turn = self._turn = object()
        try:
            outer, batch = self._open()
            while batch is not _END:
                self._taken += is_plain
                yield batch
                if self._turn is turn:
                    batch = next(outer, _END)
                elif self._turn is self._loaded_turn:
                    turn = self._turn = object()
                    outer, batch = self._open()
                else:
                    raise UsageError(f"two loops read {self._key} at once: prepare a loader for each")
        finally:
            if self._turn is turn:
                self.is_in_loop = False
                if self.loader.gradient_state.initialized:  # a script may have reset it
                    self.loader.end()  # Accelerate leaves that out after a break

    def _open(self) -> tuple[Iterator[Value], Value]:
        """Starts Accelerate's own iterator, and returns it with its first batch."""
        loader, ahead, self._ahead = self.loader, self._ahead, None
        if ahead is not None and loader.end_of_dataloader:
            loader.iteration += 1
            return iter(()), _END
        opening, handing = Wrappers(), Wrappers()
        handed: list[Iterator[Value]] = []

        def hand_over(_: object) -> Iterator[Value]:
            handing.remove()
            handed.append(self._read(ahead))
            return handed[0]

        handing.around(self._base, "__iter__", hand_over)
        opening.around(loader, "set_epoch", lambda *_: None)  # Passes tells the samplers
        if isinstance(loader, DataLoaderDispatcher) and self._ranks > 1:
            opening.around(loader, "slice_fn", self._keeping_padding(is_resumed=ahead is not None))
        synchronized = vars(loader).get("rng_types")
        if ahead is not None:
            opening.around(loader, "begin", lambda _: None)
            loader.rng_types = None
        self.is_in_loop = True
        try:
            outer = self._iterate(loader)
            batch = next(outer, _END)
        finally:
            loader.rng_types = synchronized
            opening.remove()
            handing.remove()
        if not handed:
            raise UsageError(f"ckpt cannot follow the loaders of Accelerate {accelerate.__version__}")
        return outer, batch

    def _keeping_padding(self, *, is_resumed: bool) -> Callable[..., Value]:
        """A dispatcher first cuts a few examples from the epoch's first batch, to fill up the last."""
        is_due = not self.loader._drop_last  # private: nothing else tells

        def cut(method: Callable[..., Value], /, *args: object, **kwargs: object) -> Value:
            nonlocal is_due
            examples, is_padding, is_due = method(*args, **kwargs), is_due, False
            if is_padding and is_resumed:
                stored = iter(self._padding)
                return recursively_apply(lambda tensor: next(stored).to(tensor.device), examples)
            if is_padding:
                self._padding = []
                recursively_apply(lambda tensor: self._padding.append(tensor.to("cpu", copy=True)), examples)
            return examples

        return cut

    def _read(self, ahead: list[Value] | None) -> Iterator[Value]:
        if ahead is None:
            self._passes.begin(self.epoch)
            self._has_ended = False
            ahead = self._take_group()
        yield from ahead
        while not self._has_ended:
            self._mark = copy.deepcopy(self._passes.state_dict())
            yield from self._take_group()

    def _take_group(self) -> list[Value]:
        group = list(itertools.islice(self._passes.rest(), self._group_size))
        self._has_ended = len(group) < self._group_size
        if self._has_ended and not self._passes.has_gone_past(len(group)):
            self._mark = None  # the pass was only this group, so nothing is left of it
        return group

    def progress(self) -> Progress:
        is_done = self.is_in_loop and self.loader.end_of_dataloader
        return Progress(self.epoch, 0, int(self.is_in_loop), is_done, None)

    def _seeded(self) -> dict[str, Value]:
        """These take their seed from the process, which has another each time unless the script sets it."""
        chain = parts.chain_of(self._base)
        return {path: part for path, part in chain.items() if isinstance(part, SeedableRandomSampler)}

    def _streams(self) -> dict[str, tuple[Value, Value]]:
        """Returns those with a state, and that state. The trainer may have changed it since the mark."""
        found = {}
        for path, part in parts.chain_of(self._base).items():
            if parts.is_torch(part, "IterableDataset") and parts.is_stateful(part):
                with contextlib.suppress(AttributeError):  # it has no state until it is read
                    found[path] = part, part.state_dict()
        return found

    def _load_streams(self, states: dict[str, Value]) -> None:
        for path, (stream, now) in self._streams().items():
            if path in states and not fingerprints.are_equal(now, states[path]):
                stream.load_state_dict(copy.deepcopy(states[path]))

    def state_dict(self) -> dict[str, Value]:
        # Indices are quick to replay, so the present state is loaded too, for what the trainer has changed.
        has_present = is_indexed(self._base) or self._mark is None
        state = self._at_start_of(self.epoch) | {
            "is_in_loop": self.is_in_loop,
            "is_at_last_batch": self.is_in_loop and self.loader.end_of_dataloader,
            "remainder": self.loader.remainder if self.is_in_loop else -1,
            "mark": self._mark if self.is_in_loop or not has_present else None,
            "present": self._passes.state_dict() if has_present else None,
            "streams": {path: now for path, (_, now) in self._streams().items()},
            "padding": self._padding if self.is_in_loop else [],
        }
        return copy.deepcopy(state)

    def _at_start_of(self, epoch: int) -> dict[str, Value]:
        seeds = {path: sampler.initial_seed for path, sampler in self._seeded().items()}
        state = {"epoch": epoch, "is_in_loop": False, "is_at_last_batch": False, "remainder": -1}
        return state | {"mark": None, "present": None, "streams": {}, "padding": [], "seeds": seeds}

    def state_on_other_ranks(self, saved: Sequence[Progress]) -> dict[str, Value]:
        try:
            return self._at_start_of(carry_over(saved, None)[0])
        except PlaceLost:
            return self._start_over(saved[0].epoch, "the number of ranks has changed within an epoch")

    def _start_over(self, epoch: int, why: object) -> dict[str, Value]:
        if not self.may_restart_epoch:
            raise IncompatibleError(f"cannot go on where it was: {why}. {_ADVICE}") from None
        log.warning("%s starts epoch %d over: %s", self._key, epoch, why)
        return self._at_start_of(epoch)

    def load_state_dict(self, state: dict[str, Value]) -> None:
        self._turn = self._loaded_turn = object()
        why: PlaceLost | None = None
        try:
            self._go_to(copy.deepcopy(state))
        except PlaceLost as lost:
            why = lost
        if why:
            self._go_to(self._start_over(state["epoch"], why))

    def _go_to(self, state: dict[str, Value]) -> None:
        loader = self.loader
        for path, sampler in self._seeded().items():
            if sampler.initial_seed != state["seeds"].get(path, sampler.initial_seed):
                sampler.initial_seed = state["seeds"][path]
                self._passes = Passes(self._base)  # the old one would take that for a change by training
        self._mark, self._padding, self._taken, self._has_ended = state["mark"], state["padding"], 0, True
        ahead = []
        if self._base.num_workers:  # each starts with a copy
            self._load_streams(state["streams"])
        if self._mark is not None:
            self._passes.go_to(copy.deepcopy(self._mark))
            ahead = self._take_group()
        if self._mark is None or state["present"] is not None:
            self._passes.go_to(state["present"])
        self._load_streams(state["streams"])
        self.is_in_loop, self._ahead = state["is_in_loop"], ahead if state["is_in_loop"] else None
        loader.iteration, loader.remainder = state["epoch"], state["remainder"]
        loader.end_of_dataloader = state["is_at_last_batch"]
