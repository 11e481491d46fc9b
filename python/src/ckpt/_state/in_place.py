"""Loads that read straight into the state's tensors, and so cannot be undone."""

from collections.abc import Sequence

from .._engine.load import Candidate
from .._errors import Error, IncompatibleError
from .bending.options import Bend
from .misfits import too_large
from .plan import Plan


class InPlace:
    """It lasts through all the candidates of one load."""

    def __init__(self, bend: Bend) -> None:
        self._bend = bend
        # The path and the shape of each block that a candidate has begun to overwrite.
        self._overwritten: set[tuple[str, object]] = set()

    @property
    def has_overwritten(self) -> bool:
        return bool(self._overwritten)

    def check_mends_damage(self, plan: Plan) -> None:
        """The next candidate must fill all that a damaged one has touched, as a strict load does."""
        if self._overwritten and (self._bend.resize or not self._bend.strict):
            for path, _ in self._overwritten - _live_blocks(plan):
                raise Error(f"{path} holds part of a damaged checkpoint, and the one before does not fill it")

    def fill(self, candidate: Candidate, plan: Plan, indexes: Sequence[int]) -> None:
        if indexes is plan.live:
            self._overwritten |= _live_blocks(plan)
        path_of = dict(zip(plan.blocks.names, plan.paths, strict=True))
        for pieces, memory in candidate.read_in_pieces(plan.blocks, indexes):
            if misfits := too_large(memory, pieces, [path_of[name] for name in pieces.names]):
                raise IncompatibleError(f"the state does not fit:\n  {misfits[0]}")
            pieces.copy_in(memory, range(len(pieces.names)))


def _live_blocks(plan: Plan) -> set[tuple[str, object]]:
    return {(plan.paths[i], plan.blocks.views[i].form.shape) for i in plan.live}
