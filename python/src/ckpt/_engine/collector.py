"""Pausing the garbage collector while a state is walked.

A walk makes a few short-lived objects for each tensor. With many tensors, the
collections that these set off would take longer than the walk.
"""

import contextlib
import gc
import os
from collections.abc import Iterator

_is_paused = False


@contextlib.contextmanager
def paused() -> Iterator[None]:
    global _is_paused
    if not gc.isenabled():
        yield
        return
    _is_paused = True
    gc.disable()
    try:
        yield
    finally:
        _resume()


def _resume() -> None:
    global _is_paused
    if _is_paused:
        _is_paused = False
        gc.enable()


# Asking a data loader for its state may fork its workers.
os.register_at_fork(after_in_child=_resume)
