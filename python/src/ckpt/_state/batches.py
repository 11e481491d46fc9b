"""ckpt.Batches."""

import copy

from .._arrays.view import LacksData
from .._errors import IncompatibleError
from .data import batches, ranks
from .data.dealing import Progress
from .data.steering import only_integers
from .object_kind import Filling, ObjectKind, Saving, Surveying, Writer
from .plan import Call
from .values import Node, Value


class BatchesKind(ObjectKind):
    def owns(self, cls: type) -> bool:
        return issubclass(cls, batches.Batches)

    def survey(self, walk: Surveying, value: Value, path: str) -> None:
        batches.note_start(value)

    def encode(self, walk: Saving, value: Value, path: str, writer: Writer) -> Node:
        keeper = batches.keeper_of(value)
        if keeper and not walk.survey.is_saved_by_itself(keeper):
            raise LacksData("a Batches whose place is in ckpt.accelerate.state; keep that loader's key too")
        state = value.state_dict()
        progress = vars(batches.position_in(state).progress())
        ranks.write_notes(walk, path, {"progress": progress, "steering": only_integers(state["steering"])})
        return walk.encode(state, path, writer)

    def fill(self, walk: Filling, value: Value, node: Node, path: str) -> None:
        try:
            state = _dealt_anew(walk, value, path) or walk.make(node, path)
        except IncompatibleError as error:
            walk.plan.misfit(path, str(error))
            return
        walk.plan.calls.append(
            Call(path, value.load_state_dict, state, lambda: copy.deepcopy(value.state_dict()))
        )


def _dealt_anew(walk: Filling, value: Value, path: str) -> Value:
    """Returns None if the stored state is the one to go on from."""
    notes = ranks.read_notes(walk.document, path)
    if not ranks.is_resized(walk):
        return None
    takes_rank_0s = ranks.is_replicated(walk, path)
    walk.plan.replicated_paths.append(path)
    if takes_rank_0s or notes is None or "progress" not in notes:  # or no Batches saved it
        return None
    saved = ranks.notes_of_ranks(walk, path, every_rank=batches.needs_every_rank(value))
    progress = [Progress(**each["progress"]) for each in saved]
    return batches.state_on_other_ranks(value, progress, notes.get("steering"))


KIND = BatchesKind()
