"""Keeps a Reader's agent from one call to the next, with its connections to the store."""

import contextlib
import os
from collections.abc import Callable, Iterator

from .session import Session


class Spare:
    """Holds at most one idle session, and none of its memory. Calls that run at once each get their own."""

    def __init__(self) -> None:
        self._idle: list[Session] = []
        self._environment: dict[str, str] = {}

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """A copy, such as a spawned worker gets, starts its own."""
        return Spare, ()

    @contextlib.contextmanager
    def session(self, open_new: Callable[[], Session]) -> Iterator[Session]:
        session = self._take() or open_new()
        try:
            yield session
            with session.host.turn():
                session.host.free_memory()
        except BaseException:
            session.host.kill()
            raise
        self._idle[:] = [session]

    def _take(self) -> Session | None:
        if self._environment != (now := dict(os.environ)):  # it may hold new credentials
            self._idle, self._environment = [], now
        try:
            session = self._idle.pop()
        except IndexError:
            return None
        agent = session.host.agent
        return session if session.usable and agent and agent.poll() is None else None


@contextlib.contextmanager
def used_once(session: Session) -> Iterator[Session]:
    try:
        yield session
    finally:
        session.host.kill()
