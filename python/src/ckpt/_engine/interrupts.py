"""Keeps signal handlers, Ctrl-C's among them, from running in the middle of a change."""

import contextlib
import signal
import threading
from collections.abc import Iterator
from types import FrameType
from typing import Any

_SIGNALS = tuple(signal.valid_signals())


@contextlib.contextmanager
def deferred(*, may_hang: bool = False) -> Iterator[None]:
    """The handlers of the signals that arrive in the block run when it ends.

    In a block that may hang, a second Ctrl-C gets through at once.
    """
    if threading.current_thread() is not threading.main_thread():  # no handler runs here
        yield
        return
    handlers: dict[int, Any] = {
        number: own for number in _SIGNALS if callable(own := signal.getsignal(number))
    }
    arrived: list[int] = []
    is_deferring = True

    def defer(number: int, frame: FrameType | None) -> None:
        # If an exception has cut the end of the block short, this stays in place and does no harm.
        if not is_deferring or (may_hang and number == signal.SIGINT and number in arrived):
            handlers[number](number, frame)
        else:
            arrived.append(number)

    try:
        for number in handlers:
            signal.signal(number, defer)
        yield
    finally:
        is_deferring = False
        for number, handler in handlers.items():
            if signal.getsignal(number) is defer:
                signal.signal(number, handler)
        with contextlib.ExitStack() as all_in_turn:  # also if one raises
            for number in dict.fromkeys(reversed(arrived)):
                all_in_turn.callback(handlers[number], number, None)
