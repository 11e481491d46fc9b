"""When a training loop saves and stops. Saver.steps and every plug-in that has a loop go by it."""

import contextlib
import enum
import math
import operator
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from . import _peers
from ._engine.memory_schedule import MemorySchedule, Save, Vote, passes
from ._engine.position import Ending
from ._engine.session import Session
from ._engine.stop_signals import StopSignals, launchers_grace, report_stop
from ._errors import DivergedError, Error, FencedError, Stopped, UsageError, log
from ._state.overlap import Overlap
from ._types import check_positive

DEFAULT_MAX_FAILED_SAVES = 3
_MEETING_INTERVAL = 0.25  # seconds
_NOTICE_DELAY = 3  # seconds; JAX looks for a signal once a second
_VERDICT_INTERVAL = 0.02  # seconds between two questions to the host, while a save is being written


@dataclass(frozen=True, kw_only=True)
class ScheduleOptions:
    """Saver.steps describes them."""

    every: int | None = None
    every_seconds: float | None = None
    memory_every: int | None = None
    background: bool = True
    overlap: bool = False
    grace: float | None
    max_failed_saves: int

    def __post_init__(self) -> None:
        check_positive(every=self.every, every_seconds=self.every_seconds, grace=self.grace)
        check_positive(memory_every=self.memory_every)
        if operator.index(self.max_failed_saves) < 0:
            raise UsageError("max_failed_saves must not be negative")
        if self.overlap and not self.background:
            raise UsageError("overlap needs saves in the background")


class Decision(enum.Enum):
    GO_ON = enum.auto()
    SAVE = enum.auto()
    SAVE_TO_MEMORY = enum.auto()
    STOP = enum.auto()


class Schedule:
    """Decides alike on all ranks, as long as all make the same calls."""

    def __init__(
        self, session: Session, options: ScheduleOptions, objects: Callable[[], Iterable[object]] = tuple
    ) -> None:
        """objects returns what is being trained and what works on it, for overlap."""
        self.signals = StopSignals(self._start_grace)
        self.memory = MemorySchedule(session, options.memory_every, background=options.background)
        # The loop hands it to each save.
        self.overlap = Overlap(objects, is_rehearsal=bool(session.observer)) if options.overlap else None
        self._session, self._options = session, options
        self._meetings = _Meetings(session.ranks.world_size, options, session.patience)
        self._grace_ends = math.inf
        self._is_storing_last = False
        self._asks_jax_until: float | None = None
        self._stored_step: int | None
        self._reset(0)

    def start_from(self, step: int, *, is_stored: bool = True) -> None:
        """Takes the step that was loaded, or 0 on a first run. One from memory is not stored."""
        self._reset(step)
        if not is_stored:
            self._stored_step, self.owes_save = None, True
        self._session.begin(step)
        if self.overlap:
            self.overlap.start()

    def _reset(self, step: int) -> None:
        self._tried_step = self._stored_step = step
        # Whether the loop has gone on from memory, and has not saved since.
        self.owes_save = False
        self._started_step: int | None = None  # of a save that has not been waited for
        self._tried_at = time.monotonic()
        self._failures = 0
        # The last step whose save has not diverged, and the one whose verdict is still to come.
        self.healthy_step = step
        self._unjudged_step: int | None = None
        self._asked_at, self._has_diverged = 0.0, False
        self._meetings.start_from(step)
        self.memory.start_from(step)

    def _start_grace(self, number: int) -> None:
        """It runs in a signal handler, and so also bounds a call that is waiting already."""
        grace = self._options.grace or launchers_grace(number)
        self._grace_ends = time.monotonic() + grace
        self._session.give_up_after(grace)

    def close(self) -> None:
        """Gives the signals back. After a last save that failed, the grace period also bounds closing."""
        self.signals.release()
        if self.overlap:
            self.overlap.close()
        self._session.is_stopping = False
        if self.signals.is_received and not self._is_storing_last:
            self._session.give_up_after(None)

    def decide(self, step: int, *, wants_save: bool = False) -> Decision:
        """Call it between steps. wants_save is the loop's own reason to save, the same on all ranks."""
        self._session.position.reach(step)
        self._heed_earlier_stop()
        every = 1 if self._session.observer else self._options.every
        is_planned = wants_save or self.owes_save or passes(self._tried_step, step, every)
        can_vote = self._meetings.has_group
        vote = self.memory.look(step, can_vote=can_vote, is_store_busy=self._unjudged_step is not None)
        if self.overlap:
            self.overlap.after_step()
        must_meet = is_planned or (self.memory.is_due and can_vote)
        stop, is_overdue, *agreed = self._meetings.agree(
            step, self.signals.is_received, self._is_overdue(), list(vote), must_meet
        )
        if stop:
            self.signals.note()  # the signal may have gone to another rank
            self._session.is_stopping = True
            return Decision.STOP
        self.memory.settle(Vote(*agreed))
        if step > self._tried_step and (is_planned or is_overdue):
            return Decision.SAVE
        return Decision.SAVE_TO_MEMORY if self.memory.is_due else Decision.GO_ON

    def _is_overdue(self) -> bool:
        """Reports whether this rank has its own reason to save. Ranks act on a divergence at a save."""
        seconds = self._options.every_seconds
        is_time = seconds is not None and time.monotonic() - self._tried_at >= seconds
        is_spoiled = self.overlap is not None and self.overlap.has_spoiled_last_save
        return self._knows_of_divergence() or self.memory.has_diverged or is_time or is_spoiled

    def _heed_earlier_stop(self) -> None:
        """Until the loop begins, jax.distributed takes a SIGTERM, and only notes it a little later."""
        if self._asks_jax_until is None:
            self._asks_jax_until = time.monotonic() + _NOTICE_DELAY
        if self._asks_jax_until:
            if time.monotonic() > self._asks_jax_until:
                self._asks_jax_until = 0
            if _peers.has_stop_notice():
                self.signals.note()

    def _knows_of_divergence(self) -> bool:
        if self._unjudged_step is not None and time.monotonic() - self._asked_at >= _VERDICT_INTERVAL:
            self._asked_at = time.monotonic()
            with contextlib.suppress(DivergedError):
                self._judge(wait=False)
        return self._has_diverged

    def _judge(self, *, wait: bool) -> None:
        """Raises DivergedError if the last save has. With wait, all ranks do."""
        if self._unjudged_step is None:
            return
        try:
            if self._session.check_verdict(wait=wait):
                self.healthy_step, self._unjudged_step = self._unjudged_step, None
        except DivergedError:
            self._has_diverged = True
            raise

    def save_and_go_on(self, step: int, save: Save) -> None:
        """Makes a periodic save. Up to max_failed_saves in a row may fail, each with a warning."""
        self.memory.save_apart_if_needed(save)
        self.owes_save = False
        self._judge(wait=True)
        try:
            failure = self.memory.save_durably(save).earlier
            self._started_step = self._unjudged_step = step
        except Error as error:
            if isinstance(error, UsageError) or not self._session.usable:
                raise  # no later save would fare better
            failure, self._started_step = error, None
        self._tried_step, self._tried_at = step, time.monotonic()
        self._failures = self._failures + 1 if failure else 0
        if isinstance(failure, FencedError) or (failure and self._failures > self._options.max_failed_saves):
            raise failure
        if failure:
            log.warning("training goes on after %d failed save(s) in a row: %s", self._failures, failure)
        if not self._options.background:
            self._judge(wait=True)

    def finish(self, step: int, save: Save) -> None:
        """Like save_last, but a save of this step that was already made or started counts."""
        if self._session.is_stopping and step not in (self._started_step, self._stored_step):
            self.memory.save_last(save)
        if step == self._started_step:
            self._store_last(step, None, save)
        elif step != self._stored_step:
            self.save_last(step, save)
        else:
            self._note_end()

    def save_last(self, step: int, save: Save) -> None:
        """Returns once this step is in the store. It has two tries."""
        self._store_last(step, save, save)

    def stopped(self, step: int) -> Stopped:
        """Returns what to raise after the last save. A `ckpt run` above then exits with 75 too."""
        report_stop()
        return Stopped(step)

    def _store_last(self, step: int, first_try: Save | None, second_try: Save) -> None:
        self._judge(wait=True)
        self._is_storing_last = True
        self._session.position.note_save(step)
        try:
            self._save_and_wait(first_try)
        except Error as error:
            if type(error) is not Error or not self._session.usable or time.monotonic() > self._grace_ends:
                raise
            log.warning("trying the last save again: %s", error)
            self._save_and_wait(second_try)
        self._stored_step = self._tried_step = step
        self.memory.start_from(step)  # a later save of it to memory would pass for newer
        self._started_step, self._is_storing_last = None, False
        self._unjudged_step = step
        self._judge(wait=True)
        self._note_end()

    def _note_end(self) -> None:
        self._session.position.end(Ending.STOPPED if self._session.is_stopping else Ending.FINISHED)

    def _save_and_wait(self, save: Save | None) -> None:
        # In the background, so that the host can tell this save's failure from earlier ones.
        earlier = save(True).earlier if save else None
        outcome = self._session.wait()
        for failure in filter(None, (earlier, outcome.earlier)):
            log.warning("an earlier save failed: %s", failure)
        if outcome.failure:
            raise outcome.failure


class _Meetings:
    """Lets the ranks agree on what signals and clocks ask for, through their framework's group.

    They meet only at steps agreed beforehand, often enough for a prompt stop and seldom
    enough to cost nothing.
    """

    def __init__(self, world_size: int, options: ScheduleOptions, grace: Callable[[], float | None]) -> None:
        self._grace = grace
        self._alone, self.has_group = world_size == 1, _peers.world_size() == world_size
        if not self._alone and not self.has_group:
            if options.every_seconds is not None:
                raise UsageError("on several ranks, every_seconds needs torch.distributed or jax.distributed")
            log.warning(
                "without torch.distributed or jax.distributed, "
                "ranks act on SIGTERM only at their next periodic save"
            )
        self._interval = min(_MEETING_INTERVAL, (options.grace or 25) / 5, (options.every_seconds or 1) / 2)

    def start_from(self, step: int, stride: int = 1) -> None:
        self._last_step, self._last_time, self._stride = step, time.monotonic(), stride

    def agree(
        self, step: int, stop: bool, is_overdue: bool, others: list[bool], must_meet: bool
    ) -> list[bool]:
        """Returns whether to stop, whether a save is overdue, and whether any rank has each of the others."""
        if self._alone:
            return [stop, is_overdue, *others]
        if not self.has_group:
            return [stop and must_meet, False, *others]
        steps = step - self._last_step
        if 0 < steps < self._stride and not must_meet:
            return [False, False, *others]

        # Grow with care: the first steps may not be typical.
        elapsed = max(time.monotonic() - self._last_time, 1e-9)
        stride = max(1, min(4 * self._stride, int(steps * self._interval / elapsed)))
        shortest, *votes = _peers.largest([-stride, stop, is_overdue, *others], self._grace)
        self.start_from(step, -shortest)
        return [bool(vote) for vote in votes]
