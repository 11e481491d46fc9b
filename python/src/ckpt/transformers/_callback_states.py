"""The state of a Trainer's callbacks. By itself it restores that only with a flag, and into new objects."""

import collections
import copy
import json
from collections.abc import Iterator

from transformers import EarlyStoppingCallback, Trainer
from transformers.trainer_callback import ExportableState

from .._state.trainers.compare import is_same
from .._state.values import Value


class CallbackStates:
    """An argument is stored only if training has changed it, so a script may restart with more patience."""

    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._first_args = {key: copy.deepcopy(c.state().get("args", {})) for key, c in self._exportable()}

    def _by_key(self) -> Iterator[tuple[str, Value]]:
        counts: collections.Counter[str] = collections.Counter()
        for callback in self._trainer.callback_handler.callbacks:
            name = type(callback).__name__
            yield f"{name}.{counts[name]}", callback
            counts[name] += 1

    def _exportable(self) -> list[tuple[str, Value]]:
        return [(key, callback) for key, callback in self._by_key() if isinstance(callback, ExportableState)]

    def exported(self) -> dict[str, Value]:
        states = {}
        for key, callback in self._exportable():
            state, first = callback.state(), self._first_args.get(key, {})
            changed = [
                name for name, value in state.get("args", {}).items() if not is_same(value, first.get(name))
            ]
            states[key] = state, changed
        return states

    def state_dicts(self) -> dict[str, Value]:
        return {
            key: callback.state_dict()
            for key, callback in self._by_key()
            if hasattr(callback, "state_dict") and hasattr(callback, "load_state_dict")
        }

    def exported_by_trainer(self) -> dict[str, Value]:
        """Is like exported, for a folder that only the Trainer has written."""
        states: dict[str, Value] = {}
        for name, stored in dict(self._trainer.state.stateful_callbacks or {}).items():  # type: ignore[arg-type, var-annotated]
            keys = [key for key, callback in self._exportable() if type(callback).__name__ == name]
            # For several callbacks of one class, each save adds to the list.
            newest = stored[-len(keys) :] if isinstance(stored, list) else [stored]
            states |= {key: (state, []) for key, state in zip(keys, newest, strict=False)}
        return states

    def restore(self, exported: dict[str, Value], state_dicts: dict[str, Value]) -> None:
        for key, callback in self._by_key():
            if key in exported and isinstance(callback, ExportableState):
                _import(callback, *copy.deepcopy(exported[key]))
            if key in state_dicts and hasattr(callback, "load_state_dict"):
                callback.load_state_dict(copy.deepcopy(state_dicts[key]))

    def refusals(self) -> Iterator[str]:
        for key, callback in self._exportable():
            state = callback.state()
            if state.keys() - {"args", "attributes"} and not _has_own_from_state(callback):
                yield f'callbacks.{key} has other state than "args" and "attributes": give it a from_state'
            try:
                json.dumps(state)
            except (TypeError, ValueError) as error:
                yield f"callbacks.{key} has a state that the Trainer cannot write as JSON: {error}"

    def has_run_out_of_patience(self) -> bool:
        return any(
            callback.early_stopping_patience_counter >= max(callback.early_stopping_patience, 1)
            for _, callback in self._exportable()
            if isinstance(callback, EarlyStoppingCallback)
        )


def _has_own_from_state(callback: Value) -> bool:
    return any("from_state" in vars(cls) for cls in type(callback).__mro__ if cls is not ExportableState)


def _import(callback: Value, state: Value, changed_args: list[str]) -> None:
    if _has_own_from_state(callback) or not all(hasattr(callback, name) for name in changed_args):
        callback.__dict__.update(vars(type(callback).from_state({"args": {}, "attributes": {}} | state)))
        return
    for name, value in (
        {name: state["args"][name] for name in changed_args} | state.get("attributes", {})
    ).items():
        setattr(callback, name, value)
