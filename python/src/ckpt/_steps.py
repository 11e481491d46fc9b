"""A training loop that resumes where it stopped."""

import contextlib
import signal
import sys
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, SupportsFloat

from ._engine.session import Session
from ._engine.status import Status
from ._errors import Error, FencedError, Stopped, UsageError, log
from ._state.encode import child_path, encode
from ._state.estimate import reserve_memory
from ._state.restore import Restore, load_state
from ._state.values import Value
from ._types import Checkpoint, State

_MEETING_INTERVAL = 0.25  # seconds


@dataclass(frozen=True)
class Schedule:
    """The arguments of Saver.steps."""

    total: int
    every: int | None
    every_seconds: float | None
    background: bool
    grace: float
    max_failed_saves: int


class Steps:
    """What Saver.steps returns. It yields the number of completed steps.

    A step is complete when the loop's body has ended, so leaving by break or by an
    exception saves nothing more. epoch, metrics and labels are the trainer's to set.
    epoch and labels are saved with each checkpoint, and metrics only with the next. resumed
    is the one that was loaded, if any, at the start or after the Saver's last rollback.
    """

    def __init__(self, session: Session, state: State, schedule: Schedule, generators: bool) -> None:
        _refuse_optimizer_copies(state, "", set())
        self._session, self._state, self._schedule = session, state, schedule
        self._meetings = _Meetings(session.ranks.world_size, schedule)
        self._generators = generators
        self._signalled_at: float | None = None
        self._rollback_seen = session.last_rollback
        self._restore: Restore | None = None
        self._load()

    def _load(self) -> None:
        session = self._session
        self._restore = Restore(self._state, session.ranks, session.allow_pickle, self._generators)
        self._go_on_from(load_state(session, self._restore, None))
        if self._restore.keys_left_out:
            log.warning("the state lacks %s, so the next checkpoints will too", self._restore.keys_left_out)

    def _go_on_from(self, resumed: Checkpoint | None) -> None:
        self.resumed = resumed
        self.step = self.resumed.step if self.resumed else 0
        self.epoch = self.resumed.epoch if self.resumed else 0
        # A metric describes one step. Carried over, it could make a worse one the best.
        self.metrics: dict[str, SupportsFloat] = {}
        self.labels = dict(self.resumed.labels) if self.resumed else {}
        self._stored_step = self.step  # known to be in the store
        self._last_save = time.monotonic()
        self._failures = 0

    def _follow_rollback(self) -> bool:
        """Reports whether the Saver has rolled back since the last look."""
        rollback = self._session.last_rollback
        if rollback is None or rollback is self._rollback_seen:
            return False
        self._rollback_seen = rollback
        if rollback.filled is self._state:
            self._go_on_from(rollback.to)
        else:
            self._load()  # or the next save would hold parts of the abandoned state
        self._restore = None
        return True

    def __iter__(self) -> Iterator[int]:
        self._follow_rollback()
        if self._restore:
            # The code since the load has drawn what a first run drew before its first step.
            self._restore.restore_generators()
            self._restore = None
        first = self.step
        with self._catching_sigterm():
            while self.step < self._schedule.total:
                yield self.step
                if self._follow_rollback():
                    if self._meetings.agree(self._signalled_at is not None, False, True)[0]:
                        raise Stopped(self.step)  # that step is in the store
                    continue
                self.step += 1
                if self.step < self._schedule.total:
                    self._after_step()
                if self.step == first + 1:
                    reserve_memory(self._session, self._state)  # the optimizer has its state now
            if self.step != self._stored_step:
                self._save_last()

    def _after_step(self) -> None:
        every, seconds = self._schedule.every, self._schedule.every_seconds
        on_schedule = every is not None and self.step % every == 0
        overdue = seconds is not None and time.monotonic() - self._last_save >= seconds
        stop, overdue = self._meetings.agree(self._signalled_at is not None, overdue, on_schedule)
        if stop:
            self._signalled_at = self._signalled_at or time.monotonic()
            self._save_last()
            raise Stopped(self.step)
        if on_schedule or overdue:
            self._save_and_go_on()

    def _start_save(self, background: bool) -> Error | None:
        """Raises this save's failure, and returns those of earlier ones."""
        status = Status(self.step, self.epoch, self.metrics, self.labels)
        session = self._session
        return session.save(
            lambda: encode(self._state, session.ranks, allow_pickle=session.allow_pickle),
            status,
            background=background,
        ).earlier

    def _save_and_go_on(self) -> None:
        try:
            failure = self._start_save(self._schedule.background)
        except Error as error:
            if isinstance(error, UsageError) or not self._session.usable:
                raise  # no later save would fare better
            failure = error
        self._last_save = time.monotonic()
        self.metrics = {}  # ties go to the newer, so a repeated score would cost the best checkpoint
        self._failures = self._failures + 1 if failure else 0
        if isinstance(failure, FencedError) or (failure and self._failures > self._schedule.max_failed_saves):
            raise failure
        if failure:
            log.warning("training goes on after %d failed save(s) in a row: %s", self._failures, failure)

    def _save_last(self) -> None:
        """Returns once this step is in the store. It has two tries."""
        if self._signalled_at is not None:
            self._session.give_up_after(self._schedule.grace - (time.monotonic() - self._signalled_at))
        try:
            self._save_and_wait()
        except Error as error:
            if type(error) is not Error or not self._session.usable:
                raise
            log.warning("trying the last save again: %s", error)
            self._save_and_wait()
        self._session.give_up_after(None)

    def _save_and_wait(self) -> None:
        # In the background, so that the agent can tell this save's failure from earlier ones.
        earlier = self._start_save(background=True)
        outcome = self._session.wait()
        for failure in filter(None, (earlier, outcome.earlier)):
            log.warning("an earlier save failed: %s", failure)
        if outcome.failure:
            raise outcome.failure
        self._stored_step = self.step

    @contextlib.contextmanager
    def _catching_sigterm(self) -> Iterator[None]:
        if threading.current_thread() is not threading.main_thread():
            log.warning("steps cannot catch SIGTERM, because it is not on the main thread")
            yield
            return

        def note(*_: object) -> None:
            self._signalled_at = self._signalled_at or time.monotonic()
            # The signal may have killed a data loader's workers too. PyTorch's handler
            # would raise that in the middle of the last save.
            if callable(signal.getsignal(signal.SIGCHLD)):
                before.setdefault(signal.SIGCHLD, signal.signal(signal.SIGCHLD, signal.SIG_DFL))

        before: dict[int, Any] = {}
        before[signal.SIGTERM] = signal.signal(signal.SIGTERM, note)
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)


def _refuse_optimizer_copies(value: Value, path: str, seen: set[int]) -> None:
    """Such a copy does not follow the training, and a load into it never reaches the optimizer."""
    if not isinstance(value, dict) or id(value) in seen:
        return
    seen.add(id(value))
    if value.keys() == {"state", "param_groups"}:
        raise UsageError(f"{path or 'the state'} is an optimizer's state_dict(); pass the optimizer itself")
    for key, item in value.items():
        _refuse_optimizer_copies(item, child_path(path, key), seen)


class _Meetings:
    """Lets the ranks agree on what signals and clocks ask for, through torch.distributed.

    They meet only at steps agreed beforehand, often enough for a prompt stop and seldom
    enough to cost nothing.
    """

    def __init__(self, world_size: int, schedule: Schedule) -> None:
        self._alone = world_size == 1
        self._dist = sys.modules.get("torch.distributed")
        dist = self._dist
        if not (
            dist and dist.is_available() and dist.is_initialized() and dist.get_world_size() == world_size
        ):
            self._dist = None
        if not self._alone and not self._dist:
            if schedule.every_seconds is not None:
                raise UsageError("on several ranks, every_seconds needs torch.distributed to be initialized")
            log.warning("without torch.distributed, ranks act on SIGTERM only at their next periodic save")
        self._interval = min(_MEETING_INTERVAL, schedule.grace / 5, (schedule.every_seconds or 1) / 2)
        self._stride = self._until_next = 1
        self._last = time.monotonic()

    def agree(self, stop: bool, overdue: bool, on_schedule: bool) -> tuple[bool, bool]:
        """Returns whether to stop, and whether a save is overdue."""
        if self._alone:
            return stop, overdue
        if not self._dist:
            return stop and on_schedule, False
        self._until_next -= 1
        if self._until_next > 0 and not on_schedule:
            return False, False

        # Grow with care: the first steps may not be typical.
        steps, elapsed = self._stride - self._until_next, time.monotonic() - self._last
        stride = max(1, min(4 * self._stride, int(steps * self._interval / max(elapsed, 1e-9))))
        torch = sys.modules["torch"]
        device = (
            "cpu" if "gloo" in self._dist.get_backend_config() else torch.accelerator.current_accelerator()
        )
        votes = torch.tensor([stop, overdue, -stride], dtype=torch.int64, device=device)
        self._dist.all_reduce(votes, self._dist.ReduceOp.MAX)
        any_stop, any_overdue, shortest = votes.tolist()
        self._stride = self._until_next = -shortest
        self._last = time.monotonic()
        return bool(any_stop), bool(any_overdue)
