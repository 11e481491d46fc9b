"""What a writer has seen of the training that it saves."""

import weakref
from dataclasses import dataclass

from . import changes, gradient_watch, training
from .changes import Changes, Facts
from .families import optimizers_of
from .gradient_watch import LoopWatch
from .rebinding import FirstValues, Reference
from .registry import is_functional
from .roles import Exemptions
from .survey import BARE, Survey
from .values import Value

_NNX_MODES = (".deterministic", ".use_running_average")


@dataclass
class _Start:
    """A top-level key as the script built it."""

    # It is known again in the same state, or as the same object in a state that is built for each save.
    state: Reference
    value: Value
    facts: Facts
    # False if a save saw it first, and so training may have changed it already.
    is_certain: bool


class History:
    def __init__(self) -> None:
        self.exemptions: Exemptions | None = None  # until a load has seen the parameters
        self.loop: LoopWatch | None = None  # while one runs
        self._starts: dict[Value, _Start] = {}
        self._first_values: FirstValues | None = None
        self._loop_state: Value = None
        self._loop_keys: set[Value] = set()
        self._flagged_by_reader: set[int] = set()
        _histories.add(self)
        gradient_watch.watch([])

    def note_start(self, state: Value, survey: Survey, *, is_certain: bool) -> None:
        """Remembers the keys that it has not met before."""
        gradient_watch.watch(list(optimizers_of(survey).values()) if is_certain else [])
        if survey.has_immutable:
            self._let_go(state)
        if self._start_of(state, BARE):  # what is new in it, training has put there
            return
        if BARE not in self._starts:
            self._first_values = FirstValues(survey)
        reference = Reference(state)
        for key, facts in survey.facts_by_key.items():
            if key not in self._starts:
                self._starts[key] = _Start(reference, state.get(key), facts, is_certain)

    def _let_go(self, state: Value) -> None:
        """Functional code replaces all its arrays in each step. The first ones must not stay alive."""
        for key, start in self._starts.items():
            is_gone = start.state() is None
            is_replaced = (is_gone or start.state() is state) and start.value is not state.get(key)
            if is_replaced and is_functional(start.value):
                start.value = None
            if key is BARE and is_gone:
                self._first_values = None

    def note_exemptions(self, found: Exemptions) -> None:
        self.exemptions = (self.exemptions or {}) | found

    def note_loop(self, state: Value) -> None:
        """From now on the state is saved only between steps, and a restart goes on from just there."""
        if state is not self._loop_state:
            self._loop_state, self._loop_keys = state, set(state)
            self._starts = {
                key: start
                for key, start in self._starts.items()
                if start.value is not None and start.value is state.get(key)
            }

    def note_choices(self, state: Value, after_load: Survey, now: Survey) -> None:
        """The flags that a script sets between its load and its loop are its own choice too."""
        for key, facts in now.facts_by_key.items():
            start = self._start_of(state, key)
            if start is None:
                continue
            chosen = changes.compare(after_load.facts_by_key.get(key, {}), facts, going_back=False)
            for (flag, path), holder in training.flag_holders(now, chosen).items():
                if holder not in self._flagged_by_reader:
                    start.facts.setdefault(flag, {})[path] = chosen[flag][path]
        self._flagged_by_reader.clear()

    def is_certain(self, state: Value, survey: Survey) -> bool:
        """Reports whether the state's objects were seen before they were trained."""
        starts = (self._start_of(state, key) for key in survey.facts_by_key if key is not BARE)
        return all(start and start.is_certain for start in starts)

    def changes(self, state: Value, survey: Survey, *, going_back: bool = False) -> Changes:
        found: Changes = {}
        if state is self._loop_state and state.keys() != self._loop_keys:
            found["late_key"] = {
                str(key): key in state for key in sorted(state.keys() ^ self._loop_keys, key=str)
            }
        for key, facts in survey.facts_by_key.items():
            start = self._start_of(state, key)
            # Such a key was not there, or held no container or object.
            is_new = start is None and self._start_of(state, BARE) is not None
            if start or (is_new and going_back):
                before = start.facts if start else {}
                for aspect, paths in changes.compare(before, facts, going_back=going_back).items():
                    found.setdefault(aspect, {}).update(paths)
        # A loop of the user's own may save in the middle of an evaluation, where no restart goes on.
        is_between_steps = going_back or state is self._loop_state
        if not is_between_steps and "training" in found:
            evaluated = tuple(f"{path}." for path in survey.objects.keys() & found["training"].keys())
            found["training"] = {
                path: mode for path, mode in found["training"].items() if not f"{path}.".startswith(evaluated)
            }
        if not is_between_steps and "static" in found:
            found["static"] = {
                path: v for path, v in found["static"].items() if not path.endswith(_NNX_MODES)
            }
        first = self.first_values(state)
        if going_back and first:
            found["kept"] = first.kept_elsewhere(survey, survey.is_saved_by_itself) | first.borrowed(survey)
        return found

    def first_values(self, state: Value) -> FirstValues | None:
        return self._first_values if self._start_of(state, BARE) else None

    def close(self) -> None:
        self._starts, self._loop_state, self._first_values = {}, None, None

    def _start_of(self, state: Value, key: Value) -> _Start | None:
        start = self._starts.get(key)
        is_known = start and (
            start.state() is state or (start.value is not None and start.value is state.get(key))
        )
        return start if is_known else None


_histories: "weakref.WeakSet[History]" = weakref.WeakSet()


def note_reader_load(survey: Survey, repeated: Changes) -> None:
    """The flags that a warm start sets are not the script's choice: a restart leaves it out."""
    for history in _histories:
        history._flagged_by_reader.update(training.flag_holders(survey, repeated).values())
