"""Reads stored values with no state to fill."""

from collections.abc import Callable

from ..._engine.load import Candidate
from ..._errors import IncompatibleError
from ..._types import Ranks
from ..planner import Planner
from ..survey import Survey
from ..values import Node, Value, children_of


def read_values(candidate: Candidate, document: Node, wanted: Callable[[str], bool]) -> dict[str, Value]:
    """Returns the wanted keys of an encoded state, as new values with their tensors on the CPU."""
    planner = Planner(candidate, document, Ranks(), Survey({}))
    stored = children_of(document["state"]) or {}
    values = {key: planner.make(node, key) for key, node in stored.items() if wanted(key)}
    plan = planner.plan
    if plan.misfits:
        raise IncompatibleError("it cannot be loaded:\n  " + "\n  ".join(plan.misfits))
    if plan.new:
        plan.blocks.copy_in(candidate.read(plan.blocks), plan.new)
    return values


class NothingToApply:
    """What a load has staged, if it changes no live state."""

    def overwrite(self) -> None: ...

    def undo(self) -> None: ...

    def apply(self) -> None: ...
