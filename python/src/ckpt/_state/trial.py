"""Finds out early whether a state can be saved."""

from .._errors import UsageError
from .._types import Ranks
from . import global_generators
from .encode import encode
from .history import History
from .values import Value


def try_state(state: Value, ranks: Ranks, history: History, *, allow_pickle: bool, is_trained: bool) -> None:
    """Raises the UsageError that a save would. It stores nothing, and training goes on as it would have."""
    generators = global_generators.capture()
    try:
        encode(
            state,
            ranks,
            allow_pickle=allow_pickle,
            history=history,
            trial="trained" if is_trained else "untrained",
        )
    except Exception as error:
        # An object may well have no state before its first step.
        if is_trained or isinstance(error, UsageError):
            raise
    finally:
        global_generators.restore(generators)
