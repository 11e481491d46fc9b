"""One rank's random generators and place in its training data.

The Trainer works its place out from the step, which is wrong after an epoch that was cut
short and in a stream's second pass. It also restores the generators at the wrong moment for
a sampler, a dataset or a collator that draws from them.
"""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sized
from typing import Any

from accelerate.data_loader import DataLoaderShard
from torch.utils.data import DataLoader, IterableDataset
from transformers import Trainer

from .._state.trainers import randomness
from .._state.trainers.samplers import Samplers
from .._state.trainers.wrappers import Wrappers
from .._state.values import Node, Value

# An epoch, the optimizer steps and batches taken of it, and the generators at some moments.
Position = dict[str, Any]


class Data:
    def __init__(self, trainer: Trainer, wrappers: Wrappers) -> None:
        self._trainer: Value = trainer
        self._workers, self._samplers = randomness.Workers(wrappers), Samplers()
        self._position: Position = start_of(0)
        # After a resume in mid-epoch, it takes the place of the Trainer's iterator.
        self._resumed: Iterator[object] | None = None
        self._to_return_to: Position | None = None
        wrappers.around(trainer, "get_batch_samples", self._fetch_step)

    @property
    def _loader(self) -> Value:
        return self._trainer.callback_handler.train_dataloader

    @property
    def epoch(self) -> int:
        return int(self._position["epoch"])

    def is_used_up(self) -> bool:
        """Reports whether the epoch has no more batches, as far as that can be known."""
        with contextlib.suppress(TypeError):
            if self._position["batches"] >= len(self._loader):
                return True
        return bool(getattr(self._loader, "end_of_dataloader", False))

    def generators(self) -> Node:
        return randomness.capture([_base(self._loader)])

    def restore_generators(self, state: Node) -> None:
        randomness.restore([_base(self._loader)], state)

    def before_epoch_hooks(self) -> None:
        self._position["at_epoch_start"] = self.generators()

    def before_iter(self) -> None:
        self._workers.before_iter(_base(self._loader), self.epoch)
        self._position["samplers"] = self._samplers.changes([_base(self._loader)])
        self._position["at_iter"], self._resumed = self.generators(), None

    def end_epoch(self, is_cut_short: bool) -> None:
        if is_cut_short:  # a longer run would go on from here, without what ends the epoch
            self._position["generators"] = self.generators()
        else:
            self._position = start_of(self.epoch + 1) | {
                "samplers": self._samplers.changes([_base(self._loader)])
            }

    def _fetch_step(self, fetch: Callable[..., Any], batches: Iterator[object], *args: object) -> object:
        def counted() -> Iterator[object]:
            for batch in self._resumed or batches:
                position["batches"] += 1
                yield batch

        if self._to_return_to:
            self._return_to_batch(self._to_return_to)
        position, self._to_return_to = self._position, None
        if self.is_used_up() and position["batches"]:  # for a stream, the Trainer asks up to max_steps times
            return fetch(counted(), *args)
        position["before_step"] = position["batches"], self.generators()
        position["steps"] += 1
        return fetch(counted(), *args)

    def position(self) -> Position:
        evaluating = getattr(self._trainer, "_eval_dataloaders", {})  # private: those with persistent workers
        return {
            "generators": self.generators(),
            "workers_have_drawn": self._workers.have_drawn,
            "evaluating": [key for key, loader in evaluating.items() if randomness.is_running(_base(loader))],
        } | self._position

    def resume(self, position: Position) -> None:
        """Restores the generators, after starting the persistent workers, which draws from them."""
        self._position = start_of(position["epoch"])
        self._workers.resume(position["workers_have_drawn"])
        self._workers.before_iter(_base(self._loader), self.epoch)
        for key in position["evaluating"]:
            if key == "eval" or key in self._trainer.eval_dataset:
                randomness.start(_base(self._trainer.get_eval_dataloader(None if key == "eval" else key)))
        self._samplers.changes([_base(self._loader)])  # to see them before an iterator changes them
        if not position["steps"]:
            self._start_workers_that_outlasted_an_epoch()
            self._samplers.restore([_base(self._loader)], position.get("samplers"))
        self.restore_generators(position["at_epoch_start" if position["steps"] else "generators"])

    def _start_workers_that_outlasted_an_epoch(self) -> None:
        if self.epoch > 0 and not self._workers.have_drawn:
            randomness.start(_base(self._loader))

    def go_on_from(self, position: Position) -> None:
        """That waits for the first batch, since the Trainer's own iterator may yet draw numbers."""
        self._to_return_to = position

    def _return_to_batch(self, position: Position) -> None:
        """Loads the last step's batches again, since Accelerate has read one ahead with them."""
        loader, (before_step, generators) = self._loader, position["before_step"]
        with _skipping(_base(loader)) as sampler:
            self._start_workers_that_outlasted_an_epoch()
            self._samplers.restore([_base(loader)], position.get("samplers"))
            for part in (loader, getattr(getattr(loader, "batch_sampler", None), "batch_sampler", None)):
                if part is not None and hasattr(part, "set_epoch"):
                    part.set_epoch(self.epoch)
            if type(loader) in (DataLoader, DataLoaderShard) and sampler and not self._workers.have_drawn:
                # Each batch still goes to the worker that it went to.
                workers = max(loader.num_workers, 1)
                sampler.count = max(before_step - 1, 0) // workers * workers
            to_read = before_step - (sampler.count if sampler else 0)
            self.restore_generators(position["at_iter"])
            self._resumed = iter(loader)
            _drop(self._resumed, to_read)
            if before_step:
                self.restore_generators(generators)
            _drop(self._resumed, position["batches"] - before_step)
        self._position = {key: position.get(key) for key in start_of(0)}
        self.restore_generators(position["generators"])


def start_of(epoch: int) -> Position:
    moments = dict.fromkeys(("at_epoch_start", "at_iter", "before_step", "samplers"))
    return {"epoch": epoch, "steps": 0, "batches": 0} | moments


def guess_position(epoch: int, steps: int, batches_a_step: int, generators: Node) -> Position:
    """Is for a checkpoint that holds no position, or one for other batches."""
    batches = steps * batches_a_step
    moments = dict.fromkeys(("generators", "at_epoch_start", "at_iter"), generators)
    counts = {"epoch": epoch, "steps": steps, "batches": batches, "before_step": (batches, generators)}
    return counts | moments | {"workers_have_drawn": False, "evaluating": []}


def has_length(loader: Sized) -> bool:
    try:
        return len(loader) >= 0
    except TypeError:
        return False


def _base(loader: Value) -> Value:
    return getattr(loader, "base_dataloader", loader)


def _drop(batches: Iterator[object], count: int) -> None:
    for _ in itertools.islice(batches, count):
        pass


class _SkippingSampler:
    """Leaves out the first count batches of one epoch, so that they are not loaded."""

    def __init__(self, sampler: Value) -> None:
        self.inner, self.count = sampler, 0

    def __iter__(self) -> Iterator[object]:
        return self._skip(iter(self.inner))

    def _skip(self, batches: Iterator[object]) -> Iterator[object]:
        count, self.count = self.count, 0
        yield from itertools.islice(batches, count, None)

    def __len__(self) -> int:
        return len(self.inner)


@contextlib.contextmanager
def _skipping(loader: Value) -> Iterator[_SkippingSampler | None]:
    """Gives the sampler to the iterators made meanwhile, if the loader takes its batches by index."""
    if (
        type(loader) is not DataLoader
        or isinstance(loader.dataset, IterableDataset)
        or not loader.batch_sampler
    ):
        yield None
        return
    sampler, wrappers = _SkippingSampler(loader.batch_sampler), Wrappers()

    def make_iterator(make: Callable[[], object]) -> object:
        vars(loader)["batch_sampler"] = sampler  # a DataLoader refuses a plain assignment
        try:
            return make()
        finally:
            vars(loader)["batch_sampler"] = sampler.inner

    wrappers.around(loader, "_get_iterator", make_iterator)
    try:
        yield sampler
    finally:
        wrappers.remove()
