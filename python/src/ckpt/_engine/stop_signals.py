"""The signals by which a launcher asks a trainer to stop, and how long it then waits."""

import contextlib
import math
import os
import signal
import socket
import threading
import time
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any

from .._errors import log

STOPS = (signal.SIGTERM, signal.SIGUSR1)  # the second is Slurm's warning of a time limit
_USUAL_LIMIT = 30  # seconds, of Kubernetes and torchrun, and of Slurm after SIGTERM
_MARGIN = 5


def launchers_grace(number: int) -> float:
    """Returns a little less than the time that the launcher allows after that signal."""
    limit = _seconds("CKPT_GRACE")
    if limit is None and number == signal.SIGUSR1 and (end := _seconds("SLURM_JOB_END_TIME")):
        limit = max(end - time.time(), _USUAL_LIMIT)
    limit = limit or _seconds("TORCH_ELASTIC_SHUTDOWN_TIMEOUT") or _USUAL_LIMIT
    return max(limit - _MARGIN, limit / 2)


def _seconds(variable: str) -> float | None:
    text = os.environ.get(variable)
    with contextlib.suppress(ValueError):
        if text and 0 < float(text) < math.inf:
            return float(text)
    if text:
        log.warning("%s is %r, which is no number of seconds", variable, text)
    return None


def report_stop() -> None:
    """Tells the `ckpt run` above this process, if any, what torchrun's exit status would hide."""
    if folder := os.environ.get("CKPT_ATTEMPT"):
        with socket.socket(socket.AF_UNIX) as supervisor, contextlib.suppress(OSError):
            supervisor.settimeout(_MARGIN)
            supervisor.connect(os.path.join(folder, "stop"))
            supervisor.recv(1)  # it hangs up once it has taken note


class StopSignals:
    """Between catch and release it only notes them, so that training can stop where it is safe to save.

    on_stop is called from the handler, with the first signal.
    """

    def __init__(self, on_stop: Callable[[int], None]) -> None:
        self.is_received = False
        self._on_stop = on_stop
        self._replaced: list[tuple[int, Any, Any]] = []

    def catch(self, also_call: object = None, *, replaceable: object = signal.SIG_DFL) -> None:
        """also_call is a handler that is to hear of SIGTERM too.

        SIGUSR1 is left to the trainer if that has a handler for it, other than replaceable.
        """
        if threading.current_thread() is not threading.main_thread():
            log.warning("SIGTERM will not save, because training is not on the main thread")
            return

        def handle(number: int, frame: FrameType | None) -> None:
            self.note(number)
            # It may have killed workers that nothing shields, which PyTorch would raise in mid-save.
            if callable(signal.getsignal(signal.SIGCHLD)):
                self._replace(signal.SIGCHLD, signal.SIG_DFL)
            if callable(also_call) and number == signal.SIGTERM:
                also_call(number, frame)

        _catching.add(self)
        self._replace(signal.SIGTERM, handle)
        if signal.getsignal(signal.SIGUSR1) in (signal.SIG_DFL, replaceable):
            self._replace(signal.SIGUSR1, handle)

    def note(self, number: int = signal.SIGTERM) -> None:
        """Is also for a signal that another rank has had."""
        if not self.is_received:
            self.is_received = True
            self._on_stop(number)

    def _replace(self, number: int, handler: Any) -> None:  # noqa: ANN401
        self._replaced.append((number, signal.signal(number, handler), handler))

    def release(self) -> None:
        _catching.discard(self)
        while self._replaced:
            number, before, ours = self._replaced.pop()
            if signal.getsignal(number) is ours:  # a framework may have put back an earlier handler
                signal.signal(number, signal.SIG_DFL if before is None else before)


# A forked child must not keep the handlers, or nothing could terminate it. It also must not
# get a signal before they are gone, since Python would drop that.
_catching: "weakref.WeakSet[StopSignals]" = weakref.WeakSet()
_forking = threading.local()


def _before_fork() -> None:
    _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOPS) if _catching else None


def _after_fork() -> None:
    if getattr(_forking, "mask", None) is not None:
        signal.pthread_sigmask(signal.SIG_SETMASK, _forking.mask)


def _in_child() -> None:
    for signals in list(_catching):
        signals.release()
    _after_fork()


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_in_child)
