"""Loads a checkpoint into a state, all of it or none."""

import contextlib
import functools
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass, field

from .._arrays.registry import note_filled
from .._arrays.view import Array
from .._engine import collector, window
from .._engine.load import Candidate
from .._engine.session import Session
from .._errors import Error, IncompatibleError, UsageError, log
from .._types import Checkpoint, Loaded, Number, Ranks
from . import buckets, global_generators, resize, training
from .bending.meta import MetaTensors
from .bending.options import Bend
from .bending.renamed import Renaming, sources_of
from .changes import Changes
from .drafts import Drafts
from .estimate import reserve_memory
from .families import optimizers_of
from .history import History, note_reader_load
from .in_place import InPlace
from .misfits import check_tensors, read_tensors
from .plan import Call, Plan
from .planner import Planner
from .roles import find_exemptions
from .stored.documents import as_state, describe_top, read_document
from .survey import Survey
from .values import Node, Value, children_of


@dataclass
class Restore:
    """One load into a state. A trainer's has a history.

    goes_back says that the state is to lose what training has changed since the checkpoint.
    """

    state: Value
    ranks: Ranks
    generators: bool = False
    history: History | None = None
    goes_back: bool = False
    bend: Bend = field(default_factory=Bend)
    in_place: bool = False

    @collector.paused()
    def __post_init__(self) -> None:
        if not isinstance(self.state, dict):
            raise UsageError(f"a state is a dict, not a {type(self.state).__qualname__}")
        self._survey = Survey(self.state)
        if self.in_place and self._survey.has_immutable:
            raise UsageError(
                "JAX arrays cannot be filled in place; leave out in_place, and load into abstract arrays"
            )
        if self.history and not self.goes_back:
            self.history.note_start(self.state, self._survey, is_certain=True)
        # The checkpoint's keys that the state does not ask for.
        self.keys_left_out: list[Value] = []
        # What training had changed by then, if the load repeats that.
        self.changes: Changes = {}
        self._generators: Node = None
        self._generators_before: Node = None
        self._plan = Plan()
        self._meta = MetaTensors(self._survey)
        self._missing: list[str] = []
        self._unexpected: list[str] = []
        self._in_place = InPlace(self.bend)
        # Fills those of the plan's blocks. If that can fail, it is done before the load is applied.
        self._fill: Callable[[Sequence[int]], None] = lambda _: None
        self._fill_can_fail = False
        self._undo: list[tuple[Call, Value]] = []

    def stage(self, candidate: Candidate) -> "Restore":
        # Asking a data loader for its state may draw from a generator.
        self._generators_before = self._generators_before or global_generators.capture()
        try:
            self._read(candidate)
        except BaseException:
            self.undo()
            raise
        return self

    @collector.paused()
    def _read(self, candidate: Candidate) -> None:
        rename, renaming = self.bend.rename, None
        candidate = as_state(candidate, self.state, self._survey, self.ranks, sources_of(rename))
        is_resized = candidate.world_size != self.ranks.world_size
        rank = 0 if is_resized else self.ranks.rank
        if rename is not None:
            renaming = Renaming(candidate, rename, self.state, self._survey, rank)
            candidate = candidate.adapted(renaming.document)
        document = read_document(candidate, rank)
        self._meta.allocate()
        stored = children_of(document["state"]) or {}
        survey, history = self._survey, self.history
        live_changes = (
            history.changes(self.state, survey, going_back=True) if history and self.goes_back else {}
        )
        drafts = Drafts()
        wanted = self._choose_keys(stored, document.get("changed", {}).get("late_key", {}))

        def walk() -> Planner:
            planner = Planner(
                candidate,
                document,
                self.ranks,
                survey,
                live_changes=live_changes,
                is_for_trainer=history is not None,
                bend=self.bend,
                drafts=drafts,
            )
            planner.fill_state(self.state, {key: stored[key] for key in wanted})
            return planner

        planner = walk()
        if drafts.is_due and not planner.plan.misfits:
            drafts.build(read_tensors(candidate, planner.plan, self.bend))
            planner = walk()
        plan = planner.plan
        if self.bend.strict and any(str(key) in plan.missing for key in self.state):
            plan.misfits.append(describe_top(document))
        # Weights alone are for an evaluation, or for another stage of training.
        if optimizers_of(survey) or (history and not self.keys_left_out):
            if history and not is_resized:
                buckets.fill(planner)
            training.fill(planner)
            self.changes = planner.stored_changes
        if is_resized:
            exempt = [*plan.replicated_paths, *plan.unexpected]
            paths = resize.differing_paths(
                candidate, self.ranks, document, wanted, planner.extras_read, exempt
            )
            plan.misfits += _describe_differing(paths, candidate.world_size, self.ranks.world_size)
        if self.generators:
            self._generators = _read_generators(candidate, self.ranks.rank, document, is_resized)
        if not self.bend.strict and drafts.is_empty:
            self._check_fills_something(plan, list(stored), wanted)
        if renaming:
            plan.misfits += renaming.strays(set(plan.unexpected))
        self._meta.complete(plan)
        self._prepare_fill(candidate, plan, drafts)
        plan.unexpected += renaming.left_out() if renaming else []
        self._plan = plan

    def _prepare_fill(self, candidate: Candidate, plan: Plan, drafts: Drafts) -> None:
        self._fill_can_fail = self.in_place and window.is_needed_for(plan.blocks) and drafts.is_empty
        if self._fill_can_fail:
            check_tensors(candidate, plan, self.bend)
            self._fill = functools.partial(self._in_place.fill, candidate, plan)
        else:
            memory = read_tensors(candidate, plan, self.bend)
            drafts.build(memory)
            self._fill = functools.partial(plan.blocks.copy_in, memory)
        self._in_place.check_mends_damage(plan)

    def _check_fills_something(self, plan: Plan, stored: list[Value], wanted: list[Value]) -> None:
        if plan.missing and not plan.misfits and not plan.paths and (self._survey.arrays or not wanted):
            there = ", ".join(plan.unexpected[:1] or map(str, stored))
            problem = f"is not in the checkpoint, which has {there}, and no tensor would be filled"
            plan.misfit(plan.missing[0], problem, "rename")

    def _choose_keys(self, stored: dict[Value, Node], late: Container[str]) -> list[Value]:
        """A trainer that asks for all other keys also gets those that training has added."""
        absent = [key for key in stored if key not in self.state]
        takes_late = self.history is not None and all(str(key) in late for key in absent)
        self.keys_left_out = [] if takes_late else absent
        return [key for key in self.state if key in stored] + (absent if takes_late else [])

    def overwrite(self) -> None:
        for prepare in self._plan.first:
            prepare()
        self._fill(self._plan.new)
        for call in sorted(self._plan.calls, key=lambda call: call.is_last):
            self._undo.append((call, call.remember()))
            try:
                call.load(call.state)
            except Exception as error:
                advice = self.bend.advice(self._plan.options_if_refused[call.path])
                raise IncompatibleError(
                    "\n".join([f"{call.path} refused its stored state: {error!r}", *advice])
                ) from error
        if self._fill_can_fail:  # last, since nothing can undo it
            self._fill(self._plan.live)
        self.restore_generators()

    def restore_generators(self) -> None:
        if self._generators:
            global_generators.restore(self._generators)

    def undo(self) -> None:
        while self._undo:
            call, before = self._undo.pop()
            try:
                (call.undo or call.load)(before)
            except Exception:  # noqa: BLE001 (the others must still be put back)
                log.exception("after a failed load, %s could not be put back as it was", call.path)
        self._meta.release()
        global_generators.restore(self._generators_before)

    def apply(self) -> None:
        plan, self._plan, self._undo = self._plan, Plan(), []
        self._missing, self._unexpected = plan.missing, plan.unexpected
        self._meta.keep()
        if self.history is None:
            note_reader_load(self._survey, self.changes)
        fill, self._fill = self._fill, lambda _: None
        if not self._fill_can_fail:
            fill(plan.live)
        note_filled([plan.blocks.views[i].array for i in plan.live])
        for change in plan.last:
            change()
        # They refer to the planner, and so to themselves. A dropped loader should not wait for the collector.
        plan.first.clear()
        plan.calls.clear()
        plan.last.clear()
        global_generators.restore(self._generators or self._generators_before)

    def load(self, session: Session, number: Number | None) -> Checkpoint | None:
        """Is Session.load."""
        with self._naming_damage():
            found = session.load(self.stage, number)
            if found is None and self._in_place.has_overwritten:
                raise Error("the checkpoint was removed while it was being read")
        if found is None:  # this rank may have staged a save that another could not
            self._generators, self.changes, self.keys_left_out, self._plan = None, {}, [], Plan()
        return found

    def roll_back(self, session: Session, number: Number) -> Checkpoint:
        with self._naming_damage():
            return session.roll_back(self.stage, number, self.state)

    @contextlib.contextmanager
    def _naming_damage(self) -> Iterator[None]:
        try:
            yield
        except Error as error:
            if self._in_place.has_overwritten:
                error.args = (f"{error}\nThe load was in place, and has partly overwritten the state.",)
            raise

    def arrays_before(self) -> list[Array]:
        return list(self._survey.arrays.values())

    def result(self, checkpoint: Checkpoint) -> Loaded:
        """Is for a load that has been applied."""
        missing, unexpected = (list(dict.fromkeys(paths)) for paths in (self._missing, self._unexpected))
        return Loaded(**vars(checkpoint), missing=missing, unexpected=unexpected)


def load_state(session: Session, restore: Restore, number: Number | None) -> Checkpoint | None:
    """Loads for a trainer, whose first save should then find the shared memory ready."""
    found = restore.load(session, number)
    # A load leaves the memory ready, and too large if other ranks will store part of the state.
    if found is None or (session.ranks.world_size > 1 and not restore.in_place):
        reserve_memory(session, restore.state)
    if restore.history:
        is_finite = found and session.has_loaded_finite
        restore.history.note_exemptions(
            {} if is_finite else find_exemptions(Survey(restore.state), is_resumed=found is not None)
        )
    return found


def _read_generators(candidate: Candidate, rank: int, document: Node, is_resized: bool) -> Node:
    if rank >= candidate.world_size:
        log.warning(
            "rank %d keeps its random generators: only %d ranks saved theirs", rank, candidate.world_size
        )
        return None
    generators = (read_document(candidate, rank) if is_resized and rank > 0 else document)["generators"]
    if generators is None and rank == 0:
        log.warning("the checkpoint holds no random generators, so they stay as they are")
    return generators


def _describe_differing(paths: list[str], saved: int, loading: int) -> list[str]:
    if not paths:
        return []
    hint = "leave these out, or wrap them in ckpt.Replicated to take rank 0's"
    lines = [f"{path} differs among the {saved} ranks that saved it" for path in paths]
    if any(path.endswith(".grad") for path in paths):
        hint = f"first go on with {saved} until the optimizer has stepped, and save there"
    return [*lines, f"To load on {loading} rank(s), {hint}."]
