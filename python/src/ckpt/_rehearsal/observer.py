"""Reports each start and each save of a trainer that is being rehearsed."""

import os

from .._arrays.memory import Memory
from .._engine import rehearsal
from .._engine.session import Encoded, Session
from . import saved, variables
from .items import Items


class Reporter:
    """A Session's Observer. The rehearsal kills the trainer within one of these calls."""

    def __init__(self, session: Session) -> None:
        self._root, self._ranks = session.root, session.ranks

    def starts(self, step: int) -> None:
        self._report(step, {}, is_start=True)

    def has_saved(self, step: int, encoded: Encoded, memory: Memory) -> None:
        self._report(step, saved.of_state(encoded, memory))

    def has_saved_folder(self, step: int, folder: str | os.PathLike[str]) -> None:
        self._report(step, saved.of_folder(folder))

    def _report(self, step: int, items: Items, *, is_start: bool = False) -> None:
        report = {"root": self._root, "rank": self._ranks.rank, "world_size": self._ranks.world_size}
        report |= {"step": step, "is_start": is_start, "saved": items, "variables": variables.of_trainer()}
        rehearsal.call({"report": report})


def observe(session: Session) -> None:
    if rehearsal.is_on():
        session.observer = Reporter(session)
