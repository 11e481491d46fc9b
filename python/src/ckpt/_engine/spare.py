"""Keeps a Reader's agent from one call to the next, with its connections to the store."""

import contextlib
import os
import weakref
from collections.abc import Callable, Iterator

from .session import Session


class Spare:
    """Holds at most one idle session, and none of its memory. Calls that run at once each get their own."""

    def __init__(self) -> None:
        self._idle: list[Session] = []
        self._environment: dict[str, str] = {}
        weakref.finalize(self, _end_all, self._idle)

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
            _end(session)
            raise
        _end_all(self._idle)
        self._idle.append(session)

    def _take(self) -> Session | None:
        environment, self._environment = self._environment, dict(os.environ)
        session = _pop(self._idle)
        if session is None:
            return None
        is_alive = session.usable and session.host.agent and session.host.agent.poll() is None
        if is_alive and environment == self._environment:  # a new one may hold new credentials
            return session
        _end(session)
        return None


@contextlib.contextmanager
def used_once(session: Session) -> Iterator[Session]:
    try:
        yield session
    finally:
        _end(session)


def _pop(idle: list[Session]) -> Session | None:
    try:
        return idle.pop()
    except IndexError:  # also if another thread has just taken it
        return None


def _end_all(idle: list[Session]) -> None:
    while session := _pop(idle):
        _end(session)


def _end(session: Session) -> None:
    if not session.host.is_inherited:
        session.host.kill()
