"""Saves and loads a stateful loader, with notes on all that torchdata's own state leaves out."""

import contextlib
import sys
from collections.abc import Callable, Iterator

from ..._arrays.lookup import derives_from
from ..values import Node, Value
from . import parts, torchdata_states
from .dealing import is_distributed
from .draws import Generators
from .watch import Watch, is_over_stream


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
            found = loader._get_iterator = Watch(loader)  # private: it makes all iterators
        watches[path] = found
    return watches


def state_of(holder: Value) -> Value:
    """Asking an unused loader would start it, before its epoch is set and out of turn."""
    is_bare = parts.is_torchdata(holder) and parts.is_unchanged_loader(holder)
    is_unused = is_bare and holder._iterator is None  # private: nothing else tells
    if is_unused and not any(map(parts.is_stateful, _inner_parts(holder))):
        return holder.next_iter_state or {}
    return holder.state_dict()


def state_without_a_trace(holder: Value) -> Value:
    """Like state_of, and stops again the loaders that asking has started."""
    # private: nothing else tells whether a loader has started, or stops it
    unused = [(each, each.next_iter_state) for each in loaders_in(holder).values() if each._iterator is None]
    if not unused:
        return holder.state_dict()
    with Generators([loader for loader, _ in unused]):
        state = holder.state_dict()
    for loader, pending in unused:
        loader.load_state_dict({})
        loader.next_iter_state = pending
    return state


def _node_loaders_in(holder: Value) -> list[Value]:
    found = parts.reachable(holder).values() if "torchdata.nodes" in sys.modules else ()
    return [part for part in found if derives_from(type(part), "torchdata.nodes", "Loader")]


@contextlib.contextmanager
def ending_with_the_epoch(holder: Value) -> Iterator[None]:
    """The Loader of torchdata.nodes would pass from an epoch's end to the next epoch unseen."""
    restarting = [loader for loader in _node_loaders_in(holder) if loader.restart_on_stop_iteration]
    for loader in restarting:
        loader.restart_on_stop_iteration = False
    try:
        yield
    finally:
        for loader in restarting:
            loader.restart_on_stop_iteration = True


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
        for loader in _node_loaders_in(holder):
            loader._iter_for_state_dict = False  # private: once asked for its state, it would ignore the load
        for each in watches.values():
            # The releases that took no notes left it to a wrapper to start its loader.
            each.start(only_if_running=notes is None and each.loader is not holder)
    finally:
        for each in watches.values():
            each.finish()


def holds_place(holder: Value, saved: Value) -> bool:
    """Is False for torchdata's loader over a stream without state, which it would replay unchecked."""
    if not (parts.is_torchdata(holder) and parts.is_unchanged_loader(holder) and is_over_stream(holder)):
        return True
    return torchdata_states.has_dataset_state(saved["state"])


def resized(notes: Node, offset: int) -> Node:
    """Returns a loader's notes for going on with what follows so many examples of all ranks."""
    return notes | {"order": None, "generators": {}, "resized": offset}
