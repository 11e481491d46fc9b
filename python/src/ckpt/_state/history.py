"""What a writer has seen of the training that it saves."""

from collections.abc import Callable
from dataclasses import dataclass

from . import changes, gradient_watch
from .changes import Changes, Facts
from .families import optimizers_of
from .gradient_watch import LoopWatch
from .registry import object_kind
from .survey import Survey
from .values import Value


@dataclass
class _Start:
    """A top-level key as the script built it."""

    # It is known again in the same state, or as the same object in a state that is built for each save.
    state: Value
    value: Value
    facts: Facts
    # False if a save saw it first, and so training may have changed it already.
    is_certain: bool


class History:
    """is_equal_on_all_ranks is collective. Without it, no optimizer's state counts as shared."""

    def __init__(self, is_equal_on_all_ranks: Callable[[int], bool] | None = None) -> None:
        self.is_equal_on_all_ranks = is_equal_on_all_ranks
        self.loop: LoopWatch | None = None  # while one runs
        self._starts: dict[Value, _Start] = {}
        self._loop_state: Value = None
        self._loop_keys: set[Value] = set()
        gradient_watch.watch([])

    def note_start(self, state: Value, survey: Survey, *, is_certain: bool) -> None:
        """Remembers the keys that it has not met before."""
        gradient_watch.watch(list(optimizers_of(survey).values()) if is_certain else [])
        for key, facts in survey.facts_by_key.items():
            if key not in self._starts and not self._is_late(state, key):
                self._starts[key] = _Start(state, _unless_replaceable(state[key]), facts, is_certain)

    def note_loop(self, state: Value) -> None:
        """From now on the state is saved only between steps, and a restart goes on from just there."""
        if state is not self._loop_state:
            self._loop_state, self._loop_keys = state, set(state)
        self._starts = {key: start for key in state if (start := self._start_of(state, key))}

    def is_certain(self, state: Value) -> bool:
        """Reports whether all of the state was seen before it was trained."""
        return all((start := self._start_of(state, key)) and start.is_certain for key in state)

    def changes(self, state: Value, survey: Survey, *, going_back: bool = False) -> Changes:
        found: Changes = {}
        for key, facts in survey.facts_by_key.items():
            start, is_late = self._start_of(state, key), self._is_late(state, key)
            if is_late:
                found.setdefault("late_key", {})[str(key)] = True
            if start or (is_late and going_back):
                for aspect, paths in changes.compare(
                    start.facts if start else {}, facts, going_back=going_back
                ).items():
                    found.setdefault(aspect, {}).update(paths)
        # A loop of the user's own may save in the middle of an evaluation, where no restart goes on.
        if (
            not going_back
            and state is not self._loop_state
            and survey.objects.keys() & found.get("training", {}).keys()
        ):
            del found["training"]
        return found

    def close(self) -> None:
        self._starts, self._loop_state = {}, None

    def _start_of(self, state: Value, key: Value) -> _Start | None:
        start = self._starts.get(key)
        return (
            start
            if start and (start.state is state or (start.value is not None and start.value is state[key]))
            else None
        )

    def _is_late(self, state: Value, key: Value) -> bool:
        return state is self._loop_state and key not in self._loop_keys


def _unless_replaceable(value: Value) -> Value:
    return value if object_kind(type(value)) else None
