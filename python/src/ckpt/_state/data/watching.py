"""Saves and loads a stateful loader, with all that torchdata's own state leaves out.

The loader's attributes stay as they are, but for one that makes its iterators. The members of
torchdata's that start with an underscore are private: it has no other way to these facts.
"""

import contextlib
import copy
import functools
import sys
import weakref
from collections.abc import Callable, Iterator

from ..values import Node, Value
from . import parts
from .dealing import Order, PlaceLost, Progress, deal_of, is_distributed
from .draws import Generators, Snapshot
from .recorded import Recorded, Replayed
from .workers import Carrying, CarryingStream, StandIn, WorkerInit, at_start_in

_RANDOM_SAMPLERS = ("RandomSampler", "SubsetRandomSampler", "WeightedRandomSampler")
_MAX_LISTED = 1 << 20  # indices


def loaders_in(holder: Value) -> dict[str, Value]:
    """Returns torchdata's loaders that holder is or wraps, by path."""
    if "torchdata.stateful_dataloader" not in sys.modules:
        return {}
    return {path: part for path, part in parts.reachable(holder).items() if parts.is_torchdata(part)}


def watch(holder: Value) -> dict[str, "Watch"]:
    """From now on, notes how each pass of those loaders begins."""
    watches = {}
    for path, loader in loaders_in(holder).items():
        found = vars(loader).get("_get_iterator")
        if not (isinstance(found, Watch) and found.loader is loader):
            found = loader._get_iterator = Watch(loader)
        watches[path] = found
    return watches


def drop_unread_iterator(loader: Value) -> None:
    """Asking for the state makes one, as Accelerate does at once. It has been shuffled unwatched."""
    if loader._initial_iter_for_state_dict and not loader._iterator._num_yielded:
        loader._iterator, loader._initial_iter_for_state_dict = None, False


def state_of(holder: Value) -> Value:
    """Asking an unused loader would start it, before its epoch is set and out of turn."""
    is_bare = parts.is_torchdata(holder) and parts.is_unchanged_loader(holder)
    if is_bare and holder._iterator is None and not any(map(parts.is_stateful, _inner_parts(holder))):
        return holder.next_iter_state or {}
    return holder.state_dict()


def _inner_parts(loader: Value) -> list[Value]:
    return [part for path, part in parts.chain_of(loader).items() if path and not is_distributed(part)]


def notes_of(holder: Value) -> Node:
    """Call it after state_of."""
    loaders = {path: each.notes() for path, each in watch(holder).items()}
    return {"epochs": parts.epochs_of(holder), "loaders": loaders}


def save(holder: Value) -> Value:
    watch(holder)
    return {"state": state_of(holder), "notes": notes_of(holder)}


def load(holder: Value, saved: Value) -> None:
    load_with(holder, saved["notes"], lambda: holder.load_state_dict(saved["state"]))


def load_with(holder: Value, notes: Node, load_state: Callable[[], object]) -> None:
    """notes are None for the checkpoints of releases that took none."""
    watches = watch(holder)
    try:
        for path, each in watches.items():
            each.prepare(notes and notes["loaders"].get(path))
        parts.set_epochs(holder, notes["epochs"] if notes else {})
        load_state()
        for each in watches.values():
            each.start()
    finally:
        for each in watches.values():
            each.finish()


def holds_place(holder: Value, saved: Value) -> bool:
    """Is False for torchdata's loader over a stream without state, which it would replay unchecked."""
    if not (parts.is_torchdata(holder) and parts.is_unchanged_loader(holder) and _is_over_stream(holder)):
        return True
    states = (*_find(saved["state"], "dataset_state"), *_find(saved["state"], "dataset_iter_state"))
    return any(state is not None and at_start_in(state) is None for state in states)


def _find(state: Value, key: str) -> Iterator[Value]:
    if isinstance(state, dict) and key in state:
        yield state[key]
    elif isinstance(state, dict):
        for item in state.values():
            yield from _find(item, key)


def _is_over_stream(loader: Value) -> bool:
    dataset = loader.dataset.dataset if isinstance(loader.dataset, StandIn) else loader.dataset
    return parts.is_torch(dataset, "IterableDataset")


def _stand_in_for_order(loader: Value) -> Recorded | None:
    """Returns None if the order is in the loader's state, or is decided in its workers."""
    order, dataset = Order(loader), loader.dataset
    if parts.is_pipe(dataset):
        return None
    if not _is_over_stream(loader):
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
            state = loader.next_iter_state = _with_true_count(state)
        state, at_start = _without_starts(state)
        loader.next_iter_state = state
        with self._epochs_of_workers(), self._stand_ins(at_start):
            if reused is None:
                iterator = type(loader)._get_iterator(loader)
            else:
                getattr(reused, "_shutdown_workers", lambda: None)()
                iterator, loader.next_iter_state = reused, None
                type(reused).__init__(reused, loader, state)
        self._running = weakref.ref(iterator)
        if state:
            _correct_count(iterator, state)
        if state and iterator._finished and hasattr(sampler := Order(loader).sampler, "next_yielded"):
            sampler.next_yielded = None  # or it would pass over all of the next epoch
        return iterator

    @contextlib.contextmanager
    def _epochs_of_workers(self) -> Iterator[None]:
        """set_epoch never reaches a persistent worker's copy of the dataset, so new ones get the old epoch."""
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
        if _is_over_stream(loader):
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
        if _is_over_stream(loader):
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
        is_done = is_finished or (not deal and not _is_over_stream(loader) and order.is_done(0, taken))
        return {
            "order": recorded if iterator is not None else None,
            "generators": Generators([loader.generator, order.sampler], with_global=False).snapshot(),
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
        if not saved or not saved["order"]:
            return
        if "unknown" in saved["order"]:
            raise PlaceLost("the loader had shuffled that epoch before it was first given to steps or load")
        if recorded is None:
            raise PlaceLost("its sampler or stream is of another sort than the one that was saved")
        recorded.replay(saved["order"])

    def start(self) -> None:
        """Makes the iterator now, since that draws from generators which are restored afterward.

        One that the trainer is still reading is made over, so that it goes back too.
        """
        loader, saved = self.loader, self._saved or {}
        running = self._running and self._running()
        if running is not None and getattr(running, "_finished", False):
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


def resized(notes: Node, offset: int) -> Node:
    """Returns a loader's notes for going on with what follows so many examples of all ranks."""
    return notes | {"order": None, "generators": {}, "resized": offset}


def _with_true_count(state: Value) -> Value:
    """A StatefulDistributedSampler counts from its first index on, and until then reports an old count."""
    if not isinstance(state, dict):
        return state
    for key, count in (
        ("sampler_state", "samples_yielded"),
        ("_index_sampler_state", "_sampler_iter_yielded"),
    ):
        if count in state and "yielded" in (state.get(key) or ()):
            return state | {key: state[key] | {"yielded": state[count]}}
    return {key: item if key == "dataset_state" else _with_true_count(item) for key, item in state.items()}


def _without_starts(state: Value) -> tuple[Value, dict[str, Snapshot]]:
    """Takes out what would make torchdata believe that a stream has a state."""
    workers = state["_snapshot"]["_worker_snapshots"] if state and "_snapshot" in state else {}
    starts = {name: start for name, each in workers.items() if (start := at_start_in(each["dataset_state"]))}
    if not starts:
        return state, {}
    workers = {name: each | {"dataset_state": None} for name, each in workers.items()}
    return state | {"_snapshot": state["_snapshot"] | {"_worker_snapshots": workers}}, starts


def _correct_count(iterator: Value, state: Value) -> None:
    """torchdata counts the batches of a stream that it replays twice, and would lose its place next time."""
    if "_snapshot" in state:
        extra = iterator._num_yielded - state["_snapshot"]["_snapshot_step"] - state["_steps_since_snapshot"]
        iterator._snapshot["_snapshot_step"] -= extra
    else:
        extra = iterator._num_yielded - state["_num_yielded"]
    iterator._num_yielded -= extra
