"""Loads a checkpoint into a state, all of it or none."""

from collections.abc import Container
from dataclasses import dataclass

from .._arrays.memory import Memory
from .._arrays.registry import note_filled
from .._engine import collector
from .._engine.load import Candidate
from .._engine.session import Session
from .._errors import IncompatibleError, UsageError, log
from .._types import Checkpoint, Number, Ranks
from . import buckets, global_generators, resize, training
from .changes import Changes
from .estimate import reserve_memory
from .families import optimizers_of
from .history import History
from .plan import Call, Plan
from .planner import Planner
from .roles import find_exemptions
from .stored.documents import as_state, read_document
from .survey import Survey
from .values import Node, Value, children_of, valid_text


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

    def __post_init__(self) -> None:
        if not isinstance(self.state, dict):
            raise UsageError(f"a state is a dict, not a {type(self.state).__qualname__}")
        self._survey = Survey(self.state)
        if self.history and not self.goes_back:
            self.history.note_start(self.state, self._survey, is_certain=True)
        # The checkpoint's keys that the state does not ask for.
        self.keys_left_out: list[Value] = []
        # What training had changed by then, if the load repeats that.
        self.changes: Changes = {}
        self._generators: Node = None
        self._generators_before: Node = None
        self._plan = Plan()
        self._memory: Memory | None = None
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
        candidate = as_state(candidate, self.state, self._survey, self.ranks)
        is_resized = candidate.world_size != self.ranks.world_size
        document = read_document(candidate, 0 if is_resized else self.ranks.rank)
        stored = children_of(document["state"]) or {}
        survey, history = self._survey, self.history
        live_changes = (
            history.changes(self.state, survey, going_back=True) if history and self.goes_back else {}
        )
        planner = Planner(
            candidate,
            document,
            self.ranks,
            survey,
            live_changes=live_changes,
            is_for_trainer=history is not None,
        )
        plan, wanted = planner.plan, self._choose_keys(stored, planner.stored_changes.get("late_key", {}))
        planner.fill_state(self.state, {key: stored[key] for key in wanted})
        # Weights alone are for an evaluation, or for another stage of training.
        if optimizers_of(survey) or (history and not self.keys_left_out):
            if history and not is_resized:
                buckets.fill(planner)
            training.fill(planner)
            self.changes = planner.stored_changes
        if is_resized:
            paths = resize.differing_paths(
                candidate, self.ranks, document, wanted, planner.extras_read, plan.replicated_paths
            )
            plan.misfits += _describe_differing(paths, candidate.world_size, self.ranks.world_size)
        if self.generators:
            self._generators = _read_generators(candidate, self.ranks.rank, document, is_resized)
        self._memory = _read_tensors(candidate, plan)
        self._plan = plan

    def _choose_keys(self, stored: dict[Value, Node], late: Container[str]) -> list[Value]:
        """A trainer that asks for all other keys also gets those that training has added."""
        absent = [key for key in stored if key not in self.state]
        takes_late = self.history is not None and all(str(key) in late for key in absent)
        self.keys_left_out = [] if takes_late else absent
        return [key for key in self.state if key in stored] + (absent if takes_late else [])

    def overwrite(self) -> None:
        assert self._memory
        self._plan.blocks.copy_in(self._memory, self._plan.new)
        for call in sorted(self._plan.calls, key=lambda call: call.is_last):
            self._undo.append((call, call.remember()))
            try:
                call.load(call.state)
            except Exception as error:
                raise IncompatibleError(f"{call.path} refused its stored state: {error!r}") from error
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
        global_generators.restore(self._generators_before)

    def apply(self) -> None:
        assert self._memory
        plan, self._plan, self._undo = self._plan, Plan(), []
        plan.blocks.copy_in(self._memory, plan.live)
        note_filled([plan.blocks.views[i].array for i in plan.live])
        for change in plan.last:
            change()
        # They refer to the planner, and so to themselves. A dropped loader should not wait for the collector.
        plan.calls.clear()
        plan.last.clear()
        global_generators.restore(self._generators or self._generators_before)


def load_state(session: Session, restore: Restore, number: Number | None) -> Checkpoint | None:
    """Loads for a trainer, whose first save should then find the shared memory ready."""
    found = session.load(restore.stage, number)
    if found is None:  # else the load has made it ready
        reserve_memory(session, restore.state)
    if restore.history and not (found and session.has_loaded_finite):
        restore.history.exemptions = find_exemptions(Survey(restore.state), is_resumed=found is not None)
    return found


def _read_generators(candidate: Candidate, rank: int, document: Node, is_resized: bool) -> Node:
    if rank >= candidate.world_size:
        log.warning(
            "rank %d keeps its random generators: only %d ranks saved theirs", rank, candidate.world_size
        )
        return None
    return (read_document(candidate, rank) if is_resized and rank > 0 else document)["generators"]


def _describe_differing(paths: list[str], saved: int, loading: int) -> list[str]:
    if not paths:
        return []
    hint = "leave these out, or wrap them in ckpt.Replicated to take rank 0's"
    lines = [f"{path} differs among the {saved} ranks that saved it" for path in paths]
    if any(path.endswith(".grad") for path in paths):
        hint = f"first go on with {saved} until the optimizer has stepped, and save there"
    return [*lines, f"To load on {loading} rank(s), {hint}."]


def _read_tensors(candidate: Candidate, plan: Plan) -> Memory:
    """Raises IncompatibleError with all that does not fit, not just the first."""
    if not plan.misfits:
        try:
            memory = candidate.read(plan.blocks)
        except IncompatibleError:
            # The catalog is slow to send, so it is asked for only now.
            if not _wrong_shapes(candidate, plan):
                raise
        else:
            plan.misfits += _wrongly_tied(memory, plan)
            if not plan.misfits:
                return memory
    misfits = _wrong_shapes(candidate, plan) + plan.misfits
    raise IncompatibleError("the state does not fit:\n  " + "\n  ".join(misfits))


def _wrong_shapes(candidate: Candidate, plan: Plan) -> list[str]:
    misfits = []
    for path, name, view in zip(plan.paths, plan.blocks.names, plan.blocks.views, strict=True):
        stored, form = candidate.catalog().get(valid_text(name)), view.form
        shape = form.shape if form.whole is None else form.whole
        if stored is None:
            misfits.append(f"{path} is stored as {name!r}, which no rank has written")
        elif (stored.dtype, stored.shape) != (form.dtype, shape):
            there = f"{stored.dtype} {list(stored.shape)}"
            misfits.append(f"{path} is {form.dtype} {list(shape)} here, and {there} in the checkpoint")
    return misfits


def _wrongly_tied(memory: Memory, plan: Plan) -> list[str]:
    def staged(index: int) -> memoryview:
        return memoryview(
            memory.bytes_at(plan.blocks.positions[index], plan.blocks.views[index].form.size)
        ).cast("B")

    return [
        f"{plan.paths[second]} is tied to {plan.paths[first]} here, and differs from it in the checkpoint"
        for first, second in plan.must_match
        if staged(first) != staged(second)
    ]
