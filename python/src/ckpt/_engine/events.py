"""What a Saver tells monitoring."""

import contextlib
import json
import os
import threading
from collections.abc import Callable, Iterator

from .._errors import from_failure, log
from .._types import Event


class EventPipe:
    """Calls back, on a thread of its own, with the events that the host writes to a pipe."""

    def __init__(self, callback: Callable[[Event], object]) -> None:
        ours, self._theirs = os.pipe()
        self._thread = threading.Thread(
            target=_deliver, args=(ours, callback), name="ckpt-events", daemon=True
        )
        self._thread.start()

    @contextlib.contextmanager
    def handing_over(self) -> Iterator[int]:
        """Yields the host's end, and then closes it here, so that the events end when the host does."""
        try:
            yield self._theirs
        finally:
            os.close(self._theirs)

    def wait_for_end(self) -> None:
        if threading.current_thread() is not self._thread:
            self._thread.join()


def _deliver(descriptor: int, callback: Callable[[Event], object]) -> None:
    with open(descriptor, "rb") as lines:
        for line in lines:
            try:
                callback(_parse(line))
            except Exception:  # noqa: BLE001 (later events are still wanted)
                log.exception("the events callback failed")


def _parse(line: bytes) -> Event:
    fields = json.loads(line)
    deleted, failure = fields.pop("deleted", ()), fields.pop("failure", None)
    return Event(**fields, deleted=tuple(deleted), error=from_failure(failure) if failure else None)
