"""The random generators that decide what a DataLoader yields, in the trainer and in the workers."""

import functools
import random
import sys
import types
import zlib
from collections.abc import Callable, Iterator, Sequence

import torch
from torch.utils._pytree import tree_map  # private: it has no public form
from torch.utils.data import DataLoader, get_worker_info

from .. import global_generators
from ..values import Node, Value
from .compare import is_same
from .wrappers import Wrappers

# The attributes through which a loader, and each of its parts in turn, reaches its parts.
_PARTS = ("sampler", "batch_sampler", "dataset", "collate_fn", "data_collator", "transform")


def capture(loaders: Sequence[object]) -> Node:
    """Returns the state of the global generators, and of those that the loaders' parts hold."""
    return {"global": global_generators.capture(), "own": _own_states(loaders)}


def restore(loaders: Sequence[object], state: Node) -> None:
    global_generators.restore(state["global"])
    for path, owner, name in _attributes(loaders):
        saved = state.get("own", {}).get(path)
        if isinstance(saved, torch.Tensor) and getattr(owner, name) is None:  # it is made at its first use
            setattr(owner, name, torch.Generator())
        if saved is not None and getattr(owner, name) is not None:
            _set_state(getattr(owner, name), saved)


def _attributes(loaders: Sequence[object]) -> Iterator[tuple[str, object, str]]:
    owners, seen = [(str(i), loader) for i, loader in enumerate(loaders)], set()
    for path, owner in owners:
        if id(owner) in seen:
            continue
        seen.add(id(owner))
        for name, value in list(getattr(owner, "__dict__", {}).items()):
            if name in _PARTS:
                owners.append((f"{path}.{name}", value))
            else:
                yield f"{path}.{name}", owner, name


def _own_states(loaders: Sequence[object]) -> dict[str, Value]:
    states = {path: _get_state(getattr(owner, name)) for path, owner, name in _attributes(loaders)}
    return {path: state for path, state in states.items() if state is not None}


def _get_state(value: Value) -> Value:
    """Returns None for what is no generator."""
    numpy = sys.modules.get("numpy.random")
    if isinstance(value, torch.Generator):
        return value.get_state()
    if type(value) is random.Random:
        return value.getstate()
    if numpy and isinstance(value, numpy.Generator | numpy.RandomState):
        state = value.bit_generator.state if isinstance(value, numpy.Generator) else value.get_state(False)
        return tree_map(lambda item: item.tolist() if hasattr(item, "tolist") else item, state)
    return None


def _set_state(generator: Value, state: Value) -> None:
    if isinstance(generator, random.Random):
        generator.setstate(state)
    elif hasattr(generator, "bit_generator"):
        generator.bit_generator.state = state
    else:
        generator.set_state(state)


class Workers:
    """Finds out whether the workers of some loaders draw random numbers.

    A worker's generators cannot be saved. They come back if it starts from the same seed
    and loads the same batches again, so workers that draw must not outlast an epoch.
    """

    def __init__(self, wrappers: Wrappers) -> None:
        self._wrappers, self._epoch = wrappers, 0
        self._drew = torch.zeros((), dtype=torch.bool, device="cpu")

    @property
    def have_drawn(self) -> bool:
        return bool(self._drew)

    def resume(self, have_drawn: bool) -> None:
        self._drew.fill_(have_drawn)

    def before_iter(self, loader: Value, epoch: int) -> None:
        """Call it before each epoch's iterator is made."""
        if not isinstance(loader, DataLoader) or not loader.num_workers:
            return
        self._epoch = epoch
        if self.have_drawn:
            stop(loader)
        if "_get_iterator" not in vars(loader):
            self._drew.share_memory_()  # type: ignore[no-untyped-call]
            self._wrappers.around(loader, "_get_iterator", functools.partial(self._start_watched, loader))

    def _start_watched(self, loader: Value, start_workers: Callable[[], object]) -> object:
        spy, generator = _Spy(loader.worker_init_fn, loader.collate_fn, self._drew), loader.generator
        loader.worker_init_fn, loader.collate_fn = spy.init, spy
        if loader.persistent_workers and self._epoch > 0 and self.have_drawn:
            # They would not have started anew, so their seed must take no number from the trainer.
            state = bytes((generator or torch.default_generator).get_state().tolist())
            loader.generator = torch.Generator().manual_seed(zlib.crc32(state, self._epoch))
        try:
            return start_workers()
        finally:
            loader.worker_init_fn, loader.collate_fn = spy.worker_init_fn, spy.collate_fn
            loader.generator = generator


def is_running(loader: Value) -> bool:
    """Reports whether persistent workers have started. Starting them draws a random number."""
    return getattr(loader, "persistent_workers", False) and vars(loader).get("_iterator") is not None


def start(loader: Value) -> None:
    if getattr(loader, "persistent_workers", False) and not is_running(loader):
        iter(loader)


def stop(loader: Value) -> None:
    if is_running(loader):
        loader._iterator._shutdown_workers()  # private: a loader has no public way to end them
        loader._iterator = None


class _Spy:
    """Is a worker's collate_fn, and compares the worker's generators with what they were at its start."""

    def __init__(self, worker_init_fn: Value, collate_fn: Value, drew: torch.Tensor) -> None:
        self.worker_init_fn, self.collate_fn, self._drew = worker_init_fn, collate_fn, drew
        self._at_start: Value = None

    def init(self, worker: int) -> None:
        if self.worker_init_fn:
            self.worker_init_fn(worker)
        self._at_start = self._generators()

    def __call__(self, examples: object) -> object:
        batch = self.collate_fn(examples)
        if not self._drew and not self._is_as_at_start():
            self._drew.fill_(True)
        return batch

    def _is_as_at_start(self) -> bool:
        (plain, others), (plain_before, others_before) = self._generators(), self._at_start
        return bool(plain == plain_before) and is_same(others, others_before)

    def _generators(self) -> tuple[Value, Value]:
        numpy = sys.modules.get("numpy.random")
        parts = types.SimpleNamespace(
            dataset=getattr(get_worker_info(), "dataset", None), collate_fn=self.collate_fn
        )
        numpys = numpy and (numpy.get_state()[1].tobytes(), numpy.get_state()[2:])
        return (random.getstate(), numpys), (torch.get_rng_state(), _own_states([parts]))
