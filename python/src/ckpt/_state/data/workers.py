"""What stands in for a dataset, to give a loader's workers the same random numbers after a resume."""

import copy
import itertools
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from ..values import Value
from . import fingerprints
from .dealing import PlaceLost
from .draws import Generators, Snapshot, differing, split
from .parts import is_stateful, set_epoch

_CARRIED, _INNER, _AT_START = "ckpt_generators", "ckpt_state", "ckpt_at_start"


class StandIn:
    def __init__(self, dataset: Value) -> None:
        self.dataset = dataset

    def __len__(self) -> int:
        return len(self.dataset)

    def begin_in_worker(self) -> None:
        """Comes right after worker_init_fn, which may have seeded or made generators."""


class WorkerInit:
    """Shows the user's code its own dataset in get_worker_info(), and calls its worker_init_fn."""

    def __init__(self, init: Callable[[int], None] | None) -> None:
        self._init = init

    def __call__(self, worker: int) -> None:
        info = sys.modules["torch.utils.data"].get_worker_info()
        stand_ins = []
        while isinstance(info.dataset, StandIn):
            stand_ins.append(info.dataset)
            object.__setattr__(info, "dataset", info.dataset.dataset)
        if self._init:
            self._init(worker)
        for stand_in in stand_ins:
            stand_in.begin_in_worker()


def keep_queues_open(iterator: Value) -> None:
    """The collector would close them before the workers are told to end, and then wait 5 s for each."""
    queues = getattr(iterator, "_index_queues", None)  # private: nothing else leads to them
    if queues:
        weakref.finalize(iterator, len, queues)


class Job(NamedTuple):
    """One batch of a map dataset."""

    index: Value
    seeds: dict[str, int]
    epoch: int
    number: int
    # Of the epoch's indices up to here. It keeps ranks that were seeded alike from drawing alike.
    fingerprint: int


class Fetcher(StandIn):
    """Loads a Job with generators that are seeded for it, so no batch depends on those before it."""

    def __init__(self, loader: Value, epoch: int) -> None:
        super().__init__(loader.dataset)
        self._collate, self._is_batched = loader.collate_fn, loader.batch_sampler is not None
        self._epoch = epoch
        self._generators: Generators | None = None

    def find_generators(self) -> Generators:
        return Generators({"dataset": self.dataset, "collate_fn": self._collate})

    def __getitem__(self, job: Job) -> Value:
        if job.epoch != self._epoch and sys.modules["torch.utils.data"].get_worker_info():
            set_epoch(self.dataset, job.epoch)  # this copy of the dataset has outlived its epoch
        if job.epoch != self._epoch or self._generators is None:
            self._epoch, self._generators = job.epoch, self.find_generators()
        with self._generators:
            salt = job.epoch, job.number, job.fingerprint
            self._generators.seed(job.seeds, *salt, default=job.seeds["torch"])
            return self._collate(
                _items(self.dataset, job.index) if self._is_batched else self.dataset[job.index]
            )


def _items(dataset: Value, indices: Value) -> Value:
    if getattr(dataset, "__getitems__", None):
        return dataset.__getitems__(indices)
    return [dataset[index] for index in indices]


def unchanged(batch: Value) -> Value:
    return batch


class Reseeded(StandIn):
    """A stream in a persistent worker. Each pass gets set_epoch, and seeds that no earlier pass affects."""

    def __init__(self, dataset: Value, epoch: int) -> None:
        super().__init__(dataset)
        self._epoch = epoch
        self._has_begun = False
        if is_stateful(dataset):
            self.state_dict, self.load_state_dict = dataset.state_dict, dataset.load_state_dict

    def begin_in_worker(self) -> None:
        self._seeds = Generators(self.dataset).seeds()

    def __iter__(self) -> Iterator[Value]:
        if self._has_begun:
            self._epoch += 1
            set_epoch(self.dataset, self._epoch)
        self._has_begun = True
        # A dataset with state has already put its own generators where they belong.
        Generators(None if is_stateful(self.dataset) else self.dataset).seed(self._seeds, self._epoch)
        return iter(self.dataset)


class Carrying(StandIn):
    """Adds a worker's generators to its dataset's state, which torchdata saves with each batch."""

    def __init__(self, dataset: Value, collate: Value) -> None:
        super().__init__(dataset)
        self._collate = collate
        self._carried: Value = None

    def begin_in_worker(self) -> None:
        self._generators = Generators({"dataset": self.dataset, "collate_fn": self._collate})
        self._unused = self._generators.snapshot()

    def __getitem__(self, index: Value) -> Value:
        return self.dataset[index]

    def __getitems__(self, indices: Value) -> Value:
        return _items(self.dataset, indices)

    def state_dict(self) -> Value:
        drawn = differing(self._generators.snapshot(), self._unused)
        return _joined(self.dataset.state_dict() if is_stateful(self.dataset) else None, {"at_load": drawn})

    def load_state_dict(self, state: Value) -> None:
        if isinstance(state, dict) and _CARRIED in state:
            state = dict(state)
            self._carried = state.pop(_CARRIED)
            state = state.get(_INNER, state)
        if state is not None and is_stateful(self.dataset):
            self.dataset.load_state_dict(state)
        if self._carried:
            self._generators.restore(self._carried["at_load"])


def _joined(state: Value, carried: Value) -> Value:
    """The dataset's keys stay where they are, so that a process without ckpt can load the state too."""
    return (state if isinstance(state, dict) else {_INNER: state}) | {_CARRIED: carried}


class CarryingStream(Carrying):
    """The same for a stream. One without a state is replayed by torchdata, from at_start."""

    # The generators that each persistent worker began the pass with, by torchdata's name for it.
    at_start: Mapping[str, Snapshot] = {}

    def begin_in_worker(self) -> None:
        super().begin_in_worker()
        worker = sys.modules["torch.utils.data"].get_worker_info()
        self._generators.restore(self.at_start.get(f"worker_{worker.id}", {}))

    def __iter__(self) -> Iterator[Value]:
        generators = self._generators
        self._at_iter = differing(generators.snapshot(), self._unused)
        iterator = iter(self.dataset)
        self._reading = (_StatefulReading if is_stateful(iterator) else _Reading)(iterator, generators)
        return self._reading if is_stateful(iterator) or is_stateful(self.dataset) else iterator

    def state_dict(self) -> Value:
        reading, dataset = self._reading, self.dataset
        if not (is_stateful(dataset) or is_stateful(reading)):
            return {_AT_START: self._at_iter} if self._at_iter else None
        # torchdata asks once right after a load, when the iterator has its state too.
        saved, self._carried = self._carried, None
        has_own = is_stateful(dataset) and reading.iterator is not dataset
        state = reading.kept(dataset.state_dict(), saved) if has_own else None
        place = reading.go_on_from(saved) if saved and saved["count"] else reading.describe(self._unused)
        return _joined(state, place | {"at_load": self._at_iter})


def at_start_in(dataset_state: Value) -> Snapshot | None:
    """Returns None unless a CarryingStream gave this for a stream without a state."""
    return dataset_state.get(_AT_START) if isinstance(dataset_state, dict) else None


class _Reading:
    """What a stream draws for its first item may be noise, or the order of all its items.

    For such a stream the next item is read ahead, and a resume that gets another is refused.
    """

    def __init__(self, iterator: Value, generators: Generators) -> None:
        self.iterator, self._generators = iterator, generators
        self._count = 0
        self._after_first = generators.snapshot()
        self._looks_ahead = self._has_ended = False
        self._ahead: list[Value] = []

    def __iter__(self) -> "_Reading":
        return self

    def __next__(self) -> Value:
        if self._ahead:
            return self._ahead.pop()
        if self._has_ended:
            raise StopIteration
        item = next(self.iterator)
        self._count += 1
        if self._count == 1:
            before, self._after_first = self._after_first, self._generators.snapshot()
            self._looks_ahead = self._after_first != before
        return item

    def kept(self, state: Value, saved: Value = None) -> Value:
        """Returns a state that reading ahead will not change."""
        return copy.deepcopy(state) if self._looks_ahead or saved else state

    def describe(self, unused: Snapshot) -> Value:
        now = later = self._generators.snapshot()
        place = {"count": self._count, "now": differing(now, unused), "next": None}
        if self._looks_ahead:
            place["next"], later = self._look_ahead(), self._generators.snapshot()
        return place | {"busy": list(differing(later, self._after_first))}

    def go_on_from(self, saved: Value) -> Value:
        self._count, self._looks_ahead = saved["count"], saved["next"] is not None
        busy, idle = split(saved["now"], saved["busy"])
        self._generators.restore(busy)
        if self._looks_ahead and self._look_ahead() != saved["next"]:
            raise PlaceLost("its stream goes on with other data, so the stream's state_dict lacks something")
        self._generators.restore(idle)
        self._after_first = split(self._generators.snapshot(), saved["busy"])[1]
        return saved

    def _look_ahead(self) -> int:
        self._ahead = list(itertools.islice(self, 1))
        self._has_ended = not self._ahead
        return fingerprints.of_value(self._ahead)


class _StatefulReading(_Reading):
    def state_dict(self) -> Value:
        return self.kept(self.iterator.state_dict())

    def load_state_dict(self, state: Value) -> None:
        self.iterator.load_state_dict(state)
