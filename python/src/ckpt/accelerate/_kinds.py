"""How the walks of a state save and fill a Place and a Progress."""

import functools
from collections.abc import Iterable

from torch.nn.parallel import DistributedDataParallel

from .._errors import IncompatibleError, UsageError
from .._state.data import ranks
from .._state.data.dealing import Progress as DataProgress
from .._state.object_kind import Filling, ObjectKind, Saving, Surveying, Writer
from .._state.plan import Call
from .._state.values import Node, Value, children_of
from ._place import Place
from ._progress import Progress


class PlaceKind(ObjectKind):
    def owns(self, cls: type) -> bool:
        return cls is Place

    def encode(self, walk: Saving, value: Value, path: str, writer: Writer) -> Node:
        if walk.is_untrained and value.has_just_begun():
            raise UsageError(
                f"a batch of {path} was taken before the first step began, so a resume would pass over one: "
                "take each batch within its step, as zip(steps, batches) does"
            )
        ranks.write_notes(walk, path, {"place": vars(value.progress())})
        return walk.encode(value.state_dict(), path, writer)

    def fill(self, walk: Filling, value: Value, node: Node, path: str) -> None:
        if "place" not in (ranks.read_notes(walk.document, path) or {}):
            walk.plan.misfit(path, "is a prepared loader here, and not in the checkpoint")
            return
        if ranks.is_resized(walk):
            walk.plan.replicated_paths.append(path)
            saved = ranks.notes_of_ranks(walk, path, every_rank=True)
            try:
                state = value.state_on_other_ranks([DataProgress(**notes["place"]) for notes in saved])
            except IncompatibleError as error:
                walk.plan.misfit(path, str(error))
                return
        else:
            state = walk.make(node, path)
        walk.plan.calls.append(Call(path, value.load_state_dict, state, value.state_dict))


class ProgressKind(ObjectKind):
    def owns(self, cls: type) -> bool:
        return cls is Progress

    def survey(self, walk: Surveying, value: Value, path: str) -> None:
        value.check()

    def likely_replicas(self, value: Value) -> Iterable[Value]:
        return [part for part in value.parts.values() if not isinstance(part, DistributedDataParallel)]

    def encode(self, walk: Saving, value: Value, path: str, writer: Writer) -> Node:
        return walk.encode(value.shared() | {"buffers": value.unsynced_buffers()}, path, Writer.EACH_RANK)

    def fill(self, walk: Filling, value: Value, node: Node, path: str) -> None:
        if "sync_gradients" not in (children_of(node) or {}):
            walk.plan.misfit(path, "is an Accelerator here, and not in the checkpoint")
            return
        stored = walk.make(node, path)
        walk.plan.replicated_paths.append(path)
        if problem := value.misfit(stored):
            walk.plan.misfit(path, problem)
        walk.plan.last.append(functools.partial(value.restore, stored, stored["buffers"]))
