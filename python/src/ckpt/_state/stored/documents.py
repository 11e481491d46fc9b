"""The document that a load walks."""

from ..._engine.load import Candidate
from ..._errors import IncompatibleError
from ..._types import Ranks
from ..encode import FORMAT, FORMAT_WITH_TRAINING
from ..object_kind import Surveyed
from ..values import Node, Value


def as_state(candidate: Candidate, state: Value, survey: Surveyed, ranks: Ranks) -> Candidate:
    """Returns the checkpoint as Saver.save would have stored it."""
    return candidate


def read_document(candidate: Candidate, rank: int) -> Node:
    document = candidate.values(rank)
    if not isinstance(document, dict) or document.get("format") not in (FORMAT, FORMAT_WITH_TRAINING):
        raise IncompatibleError("it was not saved by ckpt.Saver.save, or needs a newer release of ckpt")
    return document
