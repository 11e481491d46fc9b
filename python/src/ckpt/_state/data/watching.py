"""Saves and loads a stateful loader, with notes on all that torchdata's own state leaves out."""

import sys
from collections.abc import Callable

from ..values import Node, Value
from . import parts, torchdata_states
from .dealing import is_distributed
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
    if not (parts.is_torchdata(holder) and parts.is_unchanged_loader(holder) and is_over_stream(holder)):
        return True
    return torchdata_states.has_dataset_state(saved["state"])


def resized(notes: Node, offset: int) -> Node:
    """Returns a loader's notes for going on with what follows so many examples of all ranks."""
    return notes | {"order": None, "generators": {}, "resized": offset}
