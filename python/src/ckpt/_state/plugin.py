"""What the plug-ins share."""

import signal
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

from .._engine.load import Candidate
from .._errors import IncompatibleError, log
from .decode import Planner
from .values import Node, Value, children_of


def read_values(
    candidate: Candidate, document: Node, wanted: Callable[[str], bool], *, allow_pickle: bool
) -> dict[str, Value]:
    """Returns the wanted keys of an encoded state, as new values with their tensors on the CPU."""
    planner = Planner(candidate, document, allow_pickle=allow_pickle)
    stored = children_of(document["state"]) or {}
    values = {key: planner.make(node, key) for key, node in stored.items() if wanted(key)}
    plan = planner.plan
    if plan.misfits:
        raise IncompatibleError("it cannot be loaded:\n  " + "\n  ".join(plan.misfits))
    if plan.new:
        plan.blocks.copy_in(candidate.read(plan.blocks), plan.new)
    return values


class NothingToApply:
    """What a load has staged, if it changes no live state."""

    def overwrite(self) -> None:
        pass

    def undo(self) -> None:
        pass

    def apply(self) -> None:
        pass


class Sigterm:
    """Notes SIGTERM between catch and release, so that training can stop where it is safe to save."""

    def __init__(self) -> None:
        self.received = False
        self._replaced: list[tuple[int, Any, Any]] = []

    def catch(self, also_call: object = None) -> None:
        """also_call is a handler that is to hear of the signal too."""
        if threading.current_thread() is not threading.main_thread():
            log.warning("SIGTERM will not save, because training is not on the main thread")
            return

        def note(number: int, frame: FrameType | None) -> None:
            self.received = True
            # The signal may have killed a loader's workers, which PyTorch would raise in mid-save.
            self._replace(signal.SIGCHLD, signal.SIG_DFL)
            if callable(also_call):
                also_call(number, frame)

        self._replace(signal.SIGTERM, note)

    def _replace(self, number: int, handler: Any) -> None:  # noqa: ANN401
        self._replaced.append((number, signal.signal(number, handler), handler))

    def release(self) -> None:
        while self._replaced:
            number, before, ours = self._replaced.pop()
            if signal.getsignal(number) is ours:  # the framework may have put back an earlier one
                signal.signal(number, signal.SIG_DFL if before is None else before)
