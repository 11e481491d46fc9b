"""The document that a load walks. Each stored layout has an adapter that yields one."""

from collections.abc import Callable, Sequence

from ..._engine.load import Candidate
from ..._errors import IncompatibleError
from ..._types import Ranks
from ..encode import FORMAT, FORMAT_WITH_TRAINING
from ..object_kind import Surveyed
from ..values import Node, Value, children_of
from . import dcp, parts

# What each rank of ckpt.lightning saves for itself. For the other keys, rank 0's count.
LIGHTNING_POSITION = "ckpt_position"


def as_state(
    candidate: Candidate, state: Value, survey: Surveyed, ranks: Ranks, also: Sequence[str] = ()
) -> Candidate:
    """Returns the checkpoint as Saver.save would have stored it.

    The state says only what another layout leaves open, such as whose moments an optimizer has.
    also are the starts of further paths that the load needs, beside the state's keys.
    """
    if candidate.is_in_parts:
        wanted = [] if "" in also else [*map(str, state), *also]
        return candidate.adapted(parts.Parts(candidate, survey, wanted).document)
    rank = ranks.rank if candidate.world_size == ranks.world_size else 0
    own = candidate.values(rank)
    if dcp.is_dcps(own):
        return dcp.as_state(candidate, state, survey)
    if _checked(own).get("generators") is None:  # only an import has none
        own = dcp.fit_import(candidate, own, state, survey)

    def stored(other: int) -> Node:
        return own if other == rank else candidate.values(other)

    if candidate.world_size > 1 and LIGHTNING_POSITION in (children_of(own["state"]) or {}):
        return candidate.adapted(_with_keys_of_first_rank(stored))
    return candidate.adapted(stored)


def read_document(candidate: Candidate, rank: int) -> Node:
    return _checked(candidate.values(rank))


def describe_top(document: Node) -> str:
    """Returns a sentence for an error."""
    keys = parts.some(list(map(str, children_of(document["state"]) or ()))) or "nothing"
    return f"The checkpoint has {keys}{parts.describe_passed_over(document.get('passed_over', []))}."


def _checked(document: Node) -> Node:
    if not isinstance(document, dict) or document.get("format") not in (FORMAT, FORMAT_WITH_TRAINING):
        raise IncompatibleError("its values are not those of a state, or need a newer release of ckpt")
    return document


def _with_keys_of_first_rank(stored: Callable[[int], Node]) -> Callable[[int], Node]:
    first = stored(0)

    def document(rank: int) -> Node:
        own = stored(rank) if rank else first
        position = {LIGHTNING_POSITION: own["state"][LIGHTNING_POSITION]}
        return first | {"state": first["state"] | position, "generators": own["generators"]}

    return document
