"""Notes how each pass of a StatefulDataLoader begins, and begins a resumed one alike.

The loader's attributes stay as they are, but for the one that makes its iterators. The members of
torchdata's that start with an underscore are private: it has no other way to these facts.
"""

import contextlib
import copy
import functools
import weakref
from collections.abc import Iterator

from ..values import Node, Value
from . import parts, torchdata_states
from .dealing import Order, PlaceLost, Progress, deal_of, is_distributed
from .draws import Generators, Snapshot
from .recorded import Recorded, Replayed
from .workers import Carrying, CarryingStream, StandIn, WorkerInit, keep_queues_open

_RANDOM_SAMPLERS = ("RandomSampler", "SubsetRandomSampler", "WeightedRandomSampler")
_MAX_LISTED = 1 << 20  # indices


def drop_unread_iterator(loader: Value) -> None:
    """Asking for the state makes one, as Accelerate does at once. It has been shuffled unwatched."""
    if loader._initial_iter_for_state_dict and not loader._iterator._num_yielded:
        loader._iterator, loader._initial_iter_for_state_dict = None, False


def _end(iterator: Value) -> None:
    getattr(iterator, "_shutdown_workers", lambda: None)()
    iterator._next_data = iter(()).__next__


def is_over_stream(loader: Value) -> bool:
    dataset = loader.dataset.dataset if isinstance(loader.dataset, StandIn) else loader.dataset
    return parts.is_torch(dataset, "IterableDataset")


def _stand_in_for_order(loader: Value) -> Recorded | None:
    """Returns None if the order is in the loader's state, or is decided in its workers."""
    order, dataset = Order(loader), loader.dataset
    if parts.is_pipe(dataset):
        return None
    if not is_over_stream(loader):
        is_known = parts.is_stateful(order.sampler) and not is_distributed(order.sampler)
        return None if is_known else Recorded(order.sampler, order.indices, order.batch_size)
    is_known = loader.num_workers or parts.is_stateful(dataset)
    return None if is_known else Recorded(dataset, lambda _: iter(dataset), order.batch_size)


class Watch:
    """Makes one loader's iterators, with stand-ins for its sampler and its dataset."""

    def __init__(self, loader: Value) -> None:
        drop_unread_iterator(loader)
        self._loader = weakref.ref(loader)  # or its workers would outlive it
        self._recorded = _stand_in_for_order(loader)
        self._is_recording = False  # the present iterator
        self._running = None if loader._iterator is None else weakref.ref(loader._iterator)
        self._workers_epochs: dict[str, int] = {}
        self._saved: Node = None  # during a load
        keep_queues_open(loader._iterator)
        if loader._iterator is not None and loader.persistent_workers:
            with self._stand_ins({}):
                loader._iterator._index_sampler = parts.index_sampler(loader)

    def __reduce__(self) -> tuple[Value, ...]:
        """A copy of the loader is not watched."""
        return functools.partial, (type(self.loader)._get_iterator, self.loader)

    @property
    def loader(self) -> Value:
        return self._loader()

    def __call__(self, reused: Value = None) -> Value:
        loader = self.loader
        if self._saved and "resized" in self._saved:
            loader.next_iter_state = None
        state = loader.next_iter_state
        if state and self._saved and is_distributed(Order(loader).sampler):
            state = loader.next_iter_state = torchdata_states.with_true_count(state)
        state, at_start = torchdata_states.without_starts(state)
        loader.next_iter_state = state
        with self._epochs_of_workers(), self._stand_ins(at_start):
            if reused is None:
                iterator = type(loader)._get_iterator(loader)
            else:
                getattr(reused, "_shutdown_workers", lambda: None)()
                iterator, loader.next_iter_state = reused, None
                type(reused).__init__(reused, loader, state)
        self._running = weakref.ref(iterator)
        keep_queues_open(iterator)
        if state:
            torchdata_states.correct_count(iterator, state)
        if state and iterator._finished and hasattr(sampler := Order(loader).sampler, "next_yielded"):
            sampler.next_yielded = None  # or it would pass over all of the next epoch
        return iterator

    @contextlib.contextmanager
    def _epochs_of_workers(self) -> Iterator[None]:
        """set_epoch never reaches a persistent worker's copy of the dataset, so new ones get the old one."""
        dataset = self.loader.dataset
        is_left_behind = self.loader.persistent_workers and not isinstance(dataset, StandIn)
        now = parts.epochs_of(dataset, only_copied=True) if is_left_behind else {}
        self._workers_epochs = now | (self._saved or {}).get("workers_epochs", {})
        parts.set_epochs(dataset, self._workers_epochs)
        yield
        parts.set_epochs(dataset, now)

    @contextlib.contextmanager
    def _stand_ins(self, at_start: dict[str, Snapshot]) -> Iterator[None]:
        attributes: dict[str, Value] = self.loader.__dict__
        stand_ins = self._for_workers(at_start) | self._for_order()
        own = {name: attributes[name] for name in stand_ins}
        attributes.update(stand_ins)
        try:
            yield
        finally:
            attributes.update(own)

    def _for_workers(self, at_start: dict[str, Snapshot]) -> dict[str, Value]:
        loader = self.loader
        if not loader.num_workers or parts.is_pipe(loader.dataset):
            return {}
        carrying = Carrying(loader.dataset, loader.collate_fn)
        if is_over_stream(loader):
            carrying = CarryingStream(loader.dataset, loader.collate_fn)
            carrying.at_start = at_start
        return {"dataset": carrying, "worker_init_fn": WorkerInit(loader.worker_init_fn)}

    def _for_order(self) -> dict[str, Value]:
        loader, recorded = self.loader, self._recorded
        # A DistributedSampler's order needs no record, unless the epoch has been dealt anew.
        self._is_recording = recorded is not None and (
            not is_distributed(recorded.dataset) or bool(recorded.offset) or recorded.resumed is not None
        )
        if recorded is None or not self._is_recording:
            return {}
        if is_over_stream(loader):
            return {"dataset": recorded if recorded.resumed is None else Replayed(recorded)}
        stand_in: Value = recorded
        if Order(loader).is_cut:
            stand_in = copy.copy(parts.index_sampler(loader))
            stand_in.sampler = recorded
        return {"sampler" if loader.batch_sampler is None else "batch_sampler": stand_in}

    def notes(self) -> Node:
        loader = self.loader
        iterator, order = loader._iterator, Order(loader)
        is_finished = bool(iterator is not None and iterator._finished)
        taken = 0 if iterator is None else iterator._num_yielded * order.batch_size
        recorded = self._recorded.notes() if self._recorded is not None and self._is_recording else None
        if recorded is None and taken and not is_finished:
            recorded = self._list_the_rest(order, taken)
        offset, deal = recorded["offset"] if recorded else 0, deal_of(loader)
        # With a deal, the rest of an epoch may be empty, and the trainer still sees the epoch end.
        is_done = is_finished or (not deal and not is_over_stream(loader) and order.is_done(0, taken))
        return {
            "order": recorded if iterator is not None else None,
            "generators": Generators([loader.generator, order.sampler], with_global=False).snapshot(),
            "shares_draws": self._recorded is not None and self._recorded.shares_draws,
            "workers_epochs": self._workers_epochs,
            "progress": vars(Progress(0, offset, taken, is_done, deal)),
        }

    def _list_the_rest(self, order: Order, taken: int) -> Node:
        """Saves what it can of a shuffled pass that began before the loader was in a state."""
        loader, recorded = self.loader, self._recorded
        if recorded is None or not any(parts.is_torch(order.sampler, name) for name in _RANDOM_SAMPLERS):
            return None
        cutter = loader._iterator._sampler_iter
        if loader.num_workers or not hasattr(cutter, "sampler_iter") or len(order.sampler) > _MAX_LISTED:
            return {"offset": 0, "unknown": True}
        rest = [int(index) for index in cutter.sampler_iter]
        cutter.sampler_iter, self._is_recording = iter(rest), True
        recorded.list_the_rest(cutter.samples_yielded, rest)
        return recorded.notes()

    def prepare(self, saved: Node) -> None:
        """Comes before the loader gets its state."""
        self._saved, recorded = saved, self._recorded
        if hasattr(sampler := Order(self.loader).sampler, "next_yielded"):
            sampler.next_yielded = None
        if recorded is not None:
            recorded.offset = saved.get("resized", 0) if saved else 0
            recorded.shares_draws = not saved or saved.get("shares_draws", False)
        if not saved or not saved["order"]:
            return
        if "unknown" in saved["order"]:
            raise PlaceLost("the loader had shuffled that epoch before it was first given to steps or load")
        if recorded is None:
            raise PlaceLost("its sampler or stream is of another sort than the one that was saved")
        recorded.replay(saved["order"])

    def start(self, *, only_if_running: bool) -> None:
        """Makes the iterator now, since that draws from generators which are restored afterward.

        One that the trainer is still reading is made over, so that it goes back too.
        """
        loader, saved = self.loader, self._saved or {}
        running = self._running and self._running()
        if running is not None and getattr(running, "_finished", False):
            running = None
        if running is None and only_if_running:
            return
        if (
            running is not None
            and loader._iterator is None
            and not (loader.next_iter_state or "resized" in saved)
        ):
            _end(running)  # the loader had not begun, and its first pass must draw in its turn
            running = None
        if "resized" in saved and not saved["resized"]:
            loader.next_iter_state = None
        if loader._iterator is None and (
            running is not None or loader.next_iter_state or saved.get("resized")
        ):
            loader._iterator, loader._initial_iter_for_state_dict = self(running), True
        generators = Generators([loader.generator, Order(loader).sampler], with_global=False)
        generators.restore(saved.get("generators", {}))

    def finish(self) -> None:
        self._saved = None
        if self._recorded is not None:
            self._recorded.resumed = None
