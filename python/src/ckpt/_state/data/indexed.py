"""An epoch of a PyTorch loader over a map dataset. Its place is found from the indices alone."""

import collections
import contextlib
import copy
import itertools
import sys
import weakref
from collections.abc import Iterator
from typing import NamedTuple

from ..._errors import UsageError
from ..values import Value
from . import fingerprints, parts
from .dealing import Order, is_distributed
from .epoch import Epoch, Position, Way
from .leftovers import Leftovers
from .steering import Steering
from .workers import Fetcher, Job, WorkerInit, keep_queues_open, unchanged

_REPLAYED_AT_ONCE = 1 << 16  # indices


def is_indexed(loader: Value) -> bool:
    if not parts.is_unchanged_loader(loader):
        return False
    dataset = loader.dataset
    has_state_in_workers = parts.is_torchdata(loader) and loader.num_workers and parts.is_stateful(dataset)
    return not (parts.is_torch(dataset, "IterableDataset") or parts.is_pipe(dataset) or has_state_in_workers)


def samplers_of(loader: Value) -> dict[str, Value]:
    chain = parts.chain_of(parts.index_sampler(loader))
    return {path: part for path, part in chain.items() if "dataset" not in path}


class _Drawn(NamedTuple):
    """A batch's indices, and the epoch's fingerprint after them."""

    items: list[Value]
    fingerprint: int


class _Feed:
    """The sampler of the loader that fetches for us."""

    jobs: Iterator[Job]

    def __iter__(self) -> Iterator[Job]:
        return self.jobs


class IndexedEpoch(Epoch):
    def __init__(self, loader: Value, leftovers: Leftovers, steering: Steering, beginning: Position) -> None:
        super().__init__(loader, leftovers, steering, beginning)
        self._order = Order(loader)
        samplers = samplers_of(loader)
        self._stateful = {
            path: part
            for path, part in samplers.items()
            if parts.is_stateful(part) and not is_distributed(part)
        }
        # PyTorch's own samplers draw from the global generators for their first index only.
        self._draws_later = not all(
            parts.is_from_pytorch(part) and getattr(part, "generator", None) is None
            for part in samplers.values()
        )
        # PyTorch's own look at nothing but the dataset's length.
        self._may_read_dataset = not all(
            parts.is_from_pytorch(part) or is_distributed(part) for part in samplers.values()
        )
        self._states_at_start: Value = None
        self._dataset_at_start: Value = None
        self._drawn, self._has_ended = 0, False  # of the sampler's indices
        self._cut_to: int | None = None  # the batch size of those ahead
        self._indices: Iterator[Value] | None = None
        self._is_empty = False
        self._ahead: collections.deque[_Drawn] = collections.deque()  # not yet taken
        self._fetcher = Fetcher(loader, beginning.epoch)
        self._fetching: Value = None  # a DataLoader, if workers or pinned memory need one
        self._batches: Iterator[Value] | None = None

    def take(self) -> Value:
        self._follow_batch_size()
        if not self._has_batch(0):
            self._batches = None  # which ends its workers, unless they are persistent
            raise StopIteration
        is_direct = not (self._loader.num_workers or self._loader.pin_memory)
        try:
            batch = self._fetcher[self._job(0)] if is_direct else next(self._fetched())
        except StopIteration as error:
            raise RuntimeError("the dataset raised StopIteration") from error
        except Exception:
            self._count()  # a DataLoader goes on with the next batch too
            raise
        except BaseException:
            self._batches = None  # after Ctrl-C, nobody knows whether it has passed this batch
            raise
        self._count()
        return batch

    def skip(self) -> None:
        self._follow_batch_size()
        if not self._has_batch(0):
            raise StopIteration
        self._count()
        self._batches = None

    def following(self) -> Epoch:
        following = super().following()
        assert isinstance(following, IndexedEpoch)
        following._fetching = self._fetching  # its workers may be persistent
        return following

    def _count(self) -> None:
        drawn, position = self._ahead.popleft(), self.position
        position.batches += 1
        position.taken += len(drawn.items)
        position.fingerprint = drawn.fingerprint

    def _begin(self) -> Iterator[Value]:
        if self._may_read_dataset:
            with contextlib.suppress(AttributeError):  # it has no state until it is read
                self._dataset_at_start = copy.deepcopy(self._dataset_state())
        with self._first_fetch():
            self.position.seeds = self.position.seeds or self._first_seeds()
            self._states_at_start = self._sampler_states()
            with self._steering.drawing(0):
                self._open_sampler()
                return self._start_sampler()

    def _open_sampler(self) -> None:
        loader, position, torch = self._loader, self.position, sys.modules["torch"]
        self._indices = self._order.indices(position.offset)
        if position.epoch == position.origin["epoch"] or not loader.persistent_workers:
            # A DataLoader draws its workers' seed here. Doing the same keeps its order.
            torch.empty((), dtype=torch.int64).random_(generator=loader.generator)

    def _start_sampler(self) -> Iterator[Value]:
        assert self._indices is not None
        first = list(itertools.islice(self._indices, 1))
        self._indices, self._is_empty = itertools.chain(first, self._indices), not first
        return self._indices

    def _first_seeds(self) -> dict[str, int]:
        """They depend on just the generators that the loader would depend on without us."""
        if not self._loader.num_workers:
            return self._fetcher.find_generators().seeds()
        seeds = self._draws.generators.seeds()
        return {"torch": seeds.get(".generator", seeds["torch"])}

    def _sampler_states(self) -> Value:
        return {path: copy.deepcopy(sampler.state_dict()) for path, sampler in self._stateful.items()}

    def _load_samplers(self, states: Value) -> None:
        for path in self._stateful.keys() & states.keys():
            self._stateful[path].load_state_dict(copy.deepcopy(states[path]))

    def _next_items(self, count: int) -> list[Value]:
        indices = self._begin() if self._indices is None else self._indices
        with contextlib.ExitStack() as stack:
            stack.enter_context(self._steering.drawing(self._drawn))
            if self._draws_later:
                stack.enter_context(self._draws.generators)
                stack.enter_context(self._leftovers.watch())
            items = list(itertools.islice(indices, count))
        self._drawn += len(items)
        self._has_ended = len(items) < count
        return items

    def _has_batch(self, place: int) -> bool:
        """Draws that batch of those ahead, if it is the next."""
        if place == len(self._ahead):
            self._add_ahead(self._next_items(self._order.batch_size))
        return place < len(self._ahead) and len(self._ahead[place].items) >= self._order.smallest_batch

    def _add_ahead(self, items: list[Value]) -> None:
        if items:
            before = self._ahead[-1].fingerprint if self._ahead else self.position.fingerprint
            self._ahead.append(_Drawn(items, fingerprints.of_indices(items, before)))

    def _follow_batch_size(self) -> None:
        """A new size holds from the next batch, however far the workers have read ahead."""
        size = self._order.batch_size
        if size == self._cut_to:
            return
        if size < 1:
            raise UsageError(f"the loader's batch size is {size}, and must be at least 1")
        items = [item for drawn in self._ahead for item in drawn.items]
        items += self._next_items(-len(items) % size) if len(items) % size else []
        self._ahead.clear()
        for start in range(0, len(items), size):
            self._add_ahead(items[start : start + size])
        self._cut_to, self._batches = size, None

    def _job(self, place: int) -> Job:
        """Returns the job for that batch of those ahead."""
        drawn, position = self._ahead[place], self.position
        index = drawn.items if self._order.is_cut else drawn.items[0]
        return Job(index, position.seeds, position.epoch, position.batches + place, drawn.fingerprint)

    def _fetched(self) -> Iterator[Value]:
        if self._batches is not None:
            return self._batches
        if self._fetching is None or not self._loader.persistent_workers:
            self._fetching = _fetching_loader(self._loader, self.position.epoch)
        self._fetching.sampler.jobs = _jobs(weakref.proxy(self), self.position.batches)
        self._batches = iter(self._fetching)
        keep_queues_open(self._batches)
        return self._batches

    def job_numbered(self, number: int) -> Job | None:
        place = number - self.position.batches
        return self._job(place) if self._has_batch(place) else None

    @classmethod
    def ways_to(cls, saved: Position) -> list[Way]:
        return [cls.replay, cls._jump]  # indices are quick to replay, and a replay is checked

    def replay(self, saved: Position) -> bool:
        own, position = saved.own, self.position
        if self._indices is None:
            self._load_samplers(own["at_start"] or {})
            self._load_dataset(copy.deepcopy(own.get("dataset_at_start", own["dataset"])))
            self._begin()
            if self._is_empty and self._stateful:
                self._begin()  # their states were still those of the last epoch's end
        while position.taken < saved.taken:
            items = self._replay_items(min(saved.taken - position.taken, _REPLAYED_AT_ONCE))
            if not items:
                return False
            position.taken += len(items)
            position.fingerprint = fingerprints.of_indices(items, position.fingerprint)
        if position.fingerprint != saved.fingerprint:
            return False
        position.batches = saved.batches
        drawn, has_ended = _drawn_by(saved)
        ahead = self._replay_items(drawn - saved.taken + has_ended)
        if own["samplers"] is None:
            self._add_ahead(ahead)
        elif not self._replay_ahead(own, iter(ahead)):
            return False
        self._load_dataset(own["dataset"])
        return True

    def _replay_items(self, count: int) -> list[Value]:
        items: list[Value] = []
        while len(items) < count:
            more = self._next_items(self._steering.unchanged_after(self._drawn, count - len(items)))
            if not more:
                break
            items += more
        return items

    def _replay_ahead(self, own: Value, ahead: Iterator[Value]) -> bool:
        """The trainer may have changed the samplers' states, so they get them once they have drawn as far."""
        for items, _ in own["ahead"]:
            self._add_ahead(list(itertools.islice(ahead, len(items))))
        if [drawn.fingerprint for drawn in self._ahead] != [fingerprint for _, fingerprint in own["ahead"]]:
            return False
        with self._draws.generators:
            if not fingerprints.are_equal(self._sampler_states(), own["samplers"]):
                self._load_samplers(own["samplers"])
        return True

    def _jump(self, saved: Position) -> bool:
        """Goes by the samplers' own states."""
        own = saved.own
        if own["samplers"] is None or fingerprints.are_equal(own["samplers"], own["at_start"]):
            return False  # their states do not hold a place

        def reopen() -> None:
            parts.set_epoch(self._loader, saved.epoch)
            self._load_dataset(own["dataset"])
            self._load_samplers(own["samplers"])
            self._open_sampler()

        self.position, self._states_at_start = copy.copy(saved), own["at_start"]
        self._draws.go_on_from(own["draws"], reopen, self._start_sampler)
        self._ahead.extend(_Drawn(*drawn) for drawn in own["ahead"])
        self._drawn, self._has_ended = _drawn_by(saved)
        self._dataset_at_start = own.get("dataset_at_start", copy.deepcopy(own["dataset"]))
        self._steering.catch_up(self._drawn)
        self._load_dataset(own["dataset"])
        return True

    def _dataset_state(self) -> Value:
        dataset = self._loader.dataset
        return dataset.state_dict() if parts.is_stateful(dataset) else None

    def _load_dataset(self, state: Value) -> None:
        if state is not None and parts.is_stateful(self._loader.dataset):
            self._loader.dataset.load_state_dict(state)

    def describe(self) -> Position:
        position = self.position
        own = {"dataset": self._dataset_state(), "drawn": [self._drawn, self._has_ended]}
        own |= {"at_start": self._states_at_start, "samplers": None}
        if self._may_read_dataset and not fingerprints.are_equal(self._dataset_at_start, own["dataset"]):
            own["dataset_at_start"] = self._dataset_at_start
        if self._stateful and self._indices:
            with self._draws.generators:
                own |= {"samplers": self._sampler_states(), "draws": self._draws.describe()}
            own["ahead"] = [list(drawn) for drawn in self._ahead]
        is_done = position.taken > 0 and self._order.is_done(position.offset, position.taken)
        return self._described(is_done=is_done, own=own)


def _drawn_by(saved: Position) -> tuple[int, bool]:
    """Returns how many indices the sampler had given, and whether it had ended."""
    ahead = sum(len(items) for items, _ in saved.own.get("ahead", ()))
    count, has_ended = saved.own.get("drawn", (saved.taken + ahead, False))
    return count, has_ended


def _jobs(epoch: IndexedEpoch, first: int) -> Iterator[Job]:
    """epoch is a weak proxy, so that the workers end as soon as their epoch is dropped."""
    for number in itertools.count(first):
        job = epoch.job_numbered(number)
        if job is None:
            return
        yield job


def _fetching_loader(loader: Value, epoch: int) -> Value:
    torch = sys.modules["torch"]
    names = "num_workers", "pin_memory", "timeout", "multiprocessing_context", "prefetch_factor"
    return torch.utils.data.DataLoader(
        Fetcher(loader, epoch),
        batch_size=None,
        sampler=_Feed(),
        collate_fn=unchanged,
        worker_init_fn=WorkerInit(loader.worker_init_fn),
        generator=torch.Generator(),
        persistent_workers=loader.persistent_workers,
        **{name: getattr(loader, name) for name in names},
    )
