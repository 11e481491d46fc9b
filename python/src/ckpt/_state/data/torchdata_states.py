"""Reads and mends the states of torchdata's StatefulDataLoader, whose keys and counts are private."""

from collections.abc import Iterator

from ..values import Value
from .draws import Snapshot
from .workers import at_start_in


def has_dataset_state(state: Value) -> bool:
    found = (*_find(state, "dataset_state"), *_find(state, "dataset_iter_state"))
    return any(each is not None and at_start_in(each) is None for each in found)


def _find(state: Value, key: str) -> Iterator[Value]:
    if isinstance(state, dict) and key in state:
        yield state[key]
    elif isinstance(state, dict):
        for item in state.values():
            yield from _find(item, key)


def with_true_count(state: Value) -> Value:
    """A StatefulDistributedSampler counts from its first index on, and until then reports an old count."""
    if not isinstance(state, dict):
        return state
    for key, count in (
        ("sampler_state", "samples_yielded"),
        ("_index_sampler_state", "_sampler_iter_yielded"),
    ):
        if count in state and "yielded" in (state.get(key) or ()):
            return state | {key: state[key] | {"yielded": state[count]}}
    return {key: item if key == "dataset_state" else with_true_count(item) for key, item in state.items()}


def without_starts(state: Value) -> tuple[Value, dict[str, Snapshot]]:
    """Takes out what would make torchdata believe that a stream has a state."""
    workers = state["_snapshot"]["_worker_snapshots"] if state and "_snapshot" in state else {}
    starts = {name: start for name, each in workers.items() if (start := at_start_in(each["dataset_state"]))}
    if not starts:
        return state, {}
    workers = {name: each | {"dataset_state": None} for name, each in workers.items()}
    return state | {"_snapshot": state["_snapshot"] | {"_worker_snapshots": workers}}, starts


def correct_count(iterator: Value, state: Value) -> None:
    """torchdata counts the batches of a stream that it replays twice, and would lose its place next time."""
    if "_snapshot" in state:
        extra = iterator._num_yielded - state["_snapshot"]["_snapshot_step"] - state["_steps_since_snapshot"]
        iterator._snapshot["_snapshot_step"] -= extra
    else:
        extra = iterator._num_yielded - state["_num_yielded"]
    iterator._num_yielded -= extra
