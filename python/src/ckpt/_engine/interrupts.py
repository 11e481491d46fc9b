"""Keeps signal handlers, Ctrl-C's among them, from running in the middle of a change."""

import contextlib
import signal
import threading
from collections.abc import Iterator


@contextlib.contextmanager
def deferred() -> Iterator[None]:
    """The handlers of the signals that arrive in the block run when it ends."""
    if threading.current_thread() is not threading.main_thread():  # no handler runs here
        yield
        return
    arrived: list[int] = []
    with contextlib.ExitStack() as afterwards:
        afterwards.callback(lambda: [signal.raise_signal(number) for number in arrived])
        for number in signal.valid_signals():
            if callable(handler := signal.getsignal(number)):
                afterwards.callback(signal.signal, number, handler)
                signal.signal(number, lambda number, _: arrived.append(number))
        yield
