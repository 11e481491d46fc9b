"""Which of a loop's steps are saved to memory."""

import contextlib
from collections.abc import Callable
from typing import NamedTuple

from .._errors import Error, FencedError, UsageError, log
from . import memory_saves
from .memory_saves import Destination, MemoryStatus
from .session import Outcome, Session

_SLOTS = 2  # for each share

# Starts the save of the current step, in the background or not. It may be called twice.
Save = Callable[[bool], Outcome]


def passes(last_step: int, step: int, every: int | None) -> bool:
    """Reports whether a multiple of every has been reached since last_step."""
    return every is not None and step // every > last_step // every


class Vote(NamedTuple):
    """One rank's, or what holds on any rank."""

    is_busy: bool
    # A durable save of the same step must not take this one along.
    must_save_apart: bool


class MemorySchedule:
    """After each step, call look and then settle. All ranks must make the same calls."""

    def __init__(self, session: Session, every: int | None, *, background: bool) -> None:
        # The loop hands it to each save.
        self.destination = Destination.STORE
        self._session, self._background = session, background
        self._every = (every or 1) if session.has_memory else None
        self._status: MemoryStatus | None = None  # as of the last step that was due
        self.start_from(0)

    def start_from(self, step: int) -> None:
        self._last_step = step
        # Whether the step that was last looked at is still to be saved.
        self.is_due = self._must_save_apart = False

    def look(self, step: int, *, can_vote: bool, is_store_busy: bool) -> Vote:
        """The first step is always due, which shows whether there is room."""
        is_next = self._status is None or passes(self._last_step, step, self._every)
        self.is_due = self._every is not None and step > self._last_step and is_next
        if not self.is_due:
            return Vote(is_busy=False, must_save_apart=False)
        self._last_step = step
        status = self._status = memory_saves.ask(self._session.host, wait=not self._background)
        # A durable save would keep a lack of room to itself, and may have to wait for the one before.
        must_save_apart = is_store_busy or not self._has_shown_room()
        return Vote(status.is_busy if can_vote else status.may_skip_alone, must_save_apart)

    def settle(self, agreed: Vote) -> None:
        self._must_save_apart = agreed.must_save_apart
        if agreed.is_busy:
            self.is_due = False
            memory_saves.ask(self._session.host, skip=True)

    @property
    def has_diverged(self) -> bool:
        return self.is_due and self._status is not None and self._status.has_diverged

    def _has_shown_room(self) -> bool:
        return self._status is not None and self._status.counts.saved >= _SLOTS

    def save(self, save: Save) -> None:
        """It fails only until both slots have been filled. Later, a failure costs no durable save."""
        self.is_due = False
        try:
            self._save_to(Destination.MEMORY, save, background=self._background)
        except Error as error:
            is_final = isinstance(error, UsageError | FencedError) or not self._session.usable
            if is_final or not self._has_shown_room():
                raise
            log.debug("a save to memory has failed: %s", error)  # the host warns of the first in a row

    def save_apart_if_needed(self, save: Save) -> None:
        """Comes before any wait for a durable save."""
        if self.is_due and self._must_save_apart:
            self.save(save)

    def save_durably(self, save: Save) -> Outcome:
        """Takes along the save to memory, if that is still due."""
        destination = Destination.BOTH if self.is_due else Destination.STORE
        self.is_due = False
        return self._save_to(destination, save, background=self._background)

    def save_last(self, save: Save) -> None:
        if self._every is not None:
            with contextlib.suppress(Error):  # the store may still take it
                self._save_to(Destination.MEMORY, save, background=False)

    def _save_to(self, destination: Destination, save: Save, *, background: bool) -> Outcome:
        self.destination = destination
        try:
            return save(background)
        finally:
            self.destination = Destination.STORE
