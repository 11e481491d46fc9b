"""A training loop that resumes where it stopped."""

from collections.abc import Callable, Iterator
from typing import SupportsFloat

from ._arrays.torch import is_lazy
from ._engine.session import Outcome, Session
from ._engine.status import Status
from ._errors import DivergedError, Error, UsageError, log
from ._schedule import Decision, Schedule, ScheduleOptions
from ._state import buckets, training
from ._state.encode import encode_for
from ._state.estimate import reserve_memory
from ._state.families import optimizers_of, parameters_of
from ._state.gradient_watch import LoopWatch
from ._state.history import History
from ._state.jax.stale import StaleWatch
from ._state.restore import Restore, load_state
from ._state.roles import find_exemptions
from ._state.survey import Survey
from ._state.trial import try_state
from ._state.values import Value, child_path
from ._types import Checkpoint, State

_MAX_HEAL_ATTEMPTS = 3  # from one step


class Steps:
    """What Saver.steps returns. It yields the number of completed steps.

    A step is complete when the loop's body has ended, so leaving by break or by an
    exception saves nothing more. epoch, metrics and labels are the trainer's to set.
    epoch and labels are saved with each checkpoint, and metrics only with the next. resumed
    is the one that was loaded, if any, at the start or after the Saver's last rollback.
    """

    def __init__(
        self,
        session: Session,
        history: History,
        state: State,
        total: int,
        options: ScheduleOptions,
        generators: bool,
        on_diverged: Callable[[int], object] | None,
        *,
        in_place: bool,
        best_by: str | None,
    ) -> None:
        _refuse_optimizer_copies(state, "", set())
        self._session, self._history, self._state, self._total = session, history, state, total
        self._schedule = Schedule(session, options, lambda: Survey(state).objects.values())
        self._generators, self._on_diverged, self._in_place = generators, on_diverged, in_place
        self._healed_step, self._heal_attempts = -1, 0
        self._score_name = best_by.rpartition(":")[0].strip() if best_by else ""
        self._earlier_score: SupportsFloat | None = None
        self._rollback_seen = session.last_rollback
        self._restore: Restore | None = None
        self._stale = StaleWatch({}, ())
        if isinstance(state, dict):
            history.note_loop(state)
        self._load(goes_back=False)

    def _load(self, *, goes_back: bool) -> None:
        self._restore = self._new_restore(goes_back=goes_back)
        self._go_on_from(load_state(self._session, self._restore, None))
        self._after_load: Survey | None = Survey(self._state)
        if self._restore.keys_left_out:
            log.warning("the state lacks %s, so the next checkpoints will too", self._restore.keys_left_out)

    def _new_restore(self, *, goes_back: bool) -> Restore:
        ranks = self._session.ranks
        return Restore(
            self._state, ranks, self._generators, self._history, goes_back, in_place=self._in_place
        )

    def _go_on_from(self, resumed: Checkpoint | None) -> None:
        self.resumed = resumed
        self.step = self.resumed.step if self.resumed else 0
        self.epoch = self.resumed.epoch if self.resumed else 0
        # A metric describes one step. Carried over, it could make a worse one the best.
        self.metrics: dict[str, SupportsFloat] = {}
        self.labels = dict(self.resumed.labels) if self.resumed else {}
        self._schedule.start_from(self.step, is_stored=not resumed or resumed.number > 0)

    def _follow_rollback(self) -> bool:
        """Reports whether the Saver has rolled back since the last look."""
        rollback = self._session.last_rollback
        if rollback is None or rollback is self._rollback_seen:
            return False
        self._rollback_seen = rollback
        if rollback.filled is self._state:
            self._go_on_from(rollback.to)
        else:
            self._load(goes_back=True)  # or the next save would hold parts of the abandoned state
        self._restore = self._after_load = None
        return True

    def __iter__(self) -> Iterator[int]:
        self._follow_rollback()
        if self._restore:
            self._outlast_set_up(self._restore)
        has_loaded = self._restore and self.resumed and self.step < self._total
        self._stale = StaleWatch(
            self._state, self._restore.arrays_before() if self._restore and has_loaded else ()
        )
        self._restore = self._after_load = None
        self._session.begin(self.step)
        self._schedule.signals.catch()
        if self._schedule.overlap:  # the loop may have been left, and be taken up again
            self._schedule.overlap.start()
        has_steps = self.step < self._total
        try:
            yield from self._train_to_the_end()
            if has_steps:  # the code after the loop may be another loop
                self._after_step(wants_save=True)
        finally:
            self._history.loop = None
            self._schedule.close()

    def _train_to_the_end(self) -> Iterator[int]:
        cause: DivergedError | None = None
        while True:
            try:
                if cause:
                    self._heal(cause)
                yield from self._remaining_steps()
                self._schedule.finish(self.step, self._save)
                return
            except DivergedError as error:
                if self._on_diverged is None:
                    raise
                if not self._has_attempt_left():
                    raise DivergedError(f"gave up after {_MAX_HEAL_ATTEMPTS} attempts: {error}") from None
                cause = error

    def _has_attempt_left(self) -> bool:
        if self._schedule.healthy_step > self._healed_step:
            self._healed_step, self._heal_attempts = self._schedule.healthy_step, 0
        self._heal_attempts += 1
        return self._heal_attempts <= _MAX_HEAL_ATTEMPTS

    def _heal(self, cause: DivergedError) -> None:
        """It saves what on_diverged has changed, for a restart and for the next attempt."""
        assert self._on_diverged
        try:
            self._new_restore(goes_back=True).roll_back(self._session, "latest")
        except Error as failure:
            self._on_diverged = None
            raise DivergedError(f"{cause}\nIt could not go back: {failure}") from failure
        self._follow_rollback()
        log.warning(
            "training has diverged, and goes back to step %d (attempt %d)", self.step, self._heal_attempts
        )
        self._on_diverged(self._heal_attempts)
        self._follow_rollback()  # it may have gone further back
        self._stale.check_follows_rollback()
        self._schedule.save_and_go_on(self.step, self._save)
        self._after_step(wants_save=True)  # this only lets ranks stop

    def _outlast_set_up(self, restore: Restore) -> None:
        """The code since the load has drawn, and frozen, what a first run did before its first step."""
        restore.restore_generators()
        assert self._after_load
        survey = Survey(self._state)
        self._history.note_choices(self._state, self._after_load, survey)
        if self.resumed is None:  # it may have loaded weights
            self._history.note_exemptions(find_exemptions(survey, is_resumed=False))
        for set_flag in training.flag_setters(survey, restore.changes):
            set_flag()

    def _remaining_steps(self) -> Iterator[int]:
        if self.step >= self._total:
            return
        self._try_state(is_trained=False)
        # A step to go back to, with all that the script has set since the load.
        if self._schedule.owes_save or (self._on_diverged and not self._heal_attempts):
            self._schedule.save_and_go_on(self.step, self._save)
        survey = Survey(self._state)
        optimizers = list(optimizers_of(survey).values())
        gradients = self._history.loop = LoopWatch(list(training.parameters_of(survey).values()), optimizers)
        # An optimizer has its state only after its own first step. One parameter stands for each.
        untried = {id(first) for optimizer in optimizers for first in parameters_of(optimizer)[:1]}
        is_first = True
        # A lazy module cannot go back to before its first step, so the step after that is saved too.
        wants_save = self._on_diverged is not None and any(map(is_lazy, survey.arrays.values()))
        del survey  # it would keep alive all that the trainer replaces
        while self.step < self._total:
            self._earlier_score = self.metrics.get(self._score_name)
            gradients.begin_step()
            try:
                yield self.step
            finally:
                gradients.end_step()
            if self._follow_rollback():
                self._stale.check_follows_rollback()
                self._after_step(wants_save=True)  # the store has that step, so this only lets ranks stop
                continue
            self.step += 1
            if is_first or untried & gradients.stepped:
                is_first, untried = False, untried - gradients.stepped
                self._prepare_for_saves()
            self._session.pin_if_reserved()
            if self.step < self._total:
                self._after_step(wants_save=wants_save)
            wants_save = False

    def _prepare_for_saves(self) -> None:
        buckets.settle(Survey(self._state))
        self._stale.check_first_step()
        self._try_state(is_trained=True)
        reserve_memory(self._session, self._state)

    def _try_state(self, *, is_trained: bool) -> None:
        session = self._session
        try_state(
            self._state,
            session.ranks,
            self._history,
            allow_pickle=session.allow_pickle,
            is_trained=is_trained,
        )

    def _after_step(self, *, wants_save: bool = False) -> None:
        decision = self._schedule.decide(self.step, wants_save=wants_save)
        if decision is Decision.STOP:
            self._schedule.finish(self.step, self._save)
            raise self._schedule.stopped(self.step)
        if decision is Decision.SAVE:
            self._warn_of_an_old_score()
            self._schedule.save_and_go_on(self.step, self._save)
            self.metrics = {}  # ties go to the newer, so a repeated score would cost the best checkpoint
        elif decision is Decision.SAVE_TO_MEMORY:
            self._schedule.memory.save(self._save)

    def _warn_of_an_old_score(self) -> None:
        if self._earlier_score is not None and self.metrics.get(self._score_name) is self._earlier_score:
            log.warning(
                "the keep rule will rank step %d by an earlier step's %r, and so may delete the best "
                "checkpoint; set it in the step that is saved, where (step + 1) %% every == 0",
                self.step,
                self._score_name,
            )
            self._score_name = ""

    def _save(self, background: bool) -> Outcome:
        self._stale.check()
        return self._session.save(
            lambda: encode_for(self._session, self._state, self._history),
            Status(self.step, self.epoch, self.metrics, self.labels),
            background=background,
            overlap=self._schedule.overlap,
            to=self._schedule.memory.destination,
        )


def _refuse_optimizer_copies(value: Value, path: str, seen: set[int]) -> None:
    """Such a copy does not follow the training, and a load into it never reaches the optimizer."""
    if not isinstance(value, dict) or id(value) in seen:
        return
    seen.add(id(value))
    if value.keys() == {"state", "param_groups"}:
        raise UsageError(f"{path or 'the state'} is an optimizer's state_dict(); pass the optimizer itself")
    for key, item in value.items():
        _refuse_optimizer_copies(item, child_path(path, key), seen)
