"""Loading on another number of ranks than saved.

What each rank saved for itself has no right place then, unless it turns out that all
saved the same.
"""

from collections.abc import Iterator, Sequence

from .._arrays.registry import kind_of_tag
from .._engine.load import Candidate
from .._types import Ranks
from .values import Node, Value, child_path, children_of, tag_of

# A path, and the names of two tensors there, or None if the values plainly differ.
_Suspect = tuple[str, tuple[str, str] | None]


def differing_paths(
    candidate: Candidate,
    ranks: Ranks,
    first: Node,
    keys: Sequence[Value],
    extras: Sequence[str],
    replicated: Sequence[str],
) -> list[str]:
    """Returns where, under those keys or among those extras, a rank saved something else than rank 0 did.

    Each loading rank checks some of the saving ranks, so that together they check all once.
    """
    ours = children_of(first["state"]) or {}
    exempt = {*first["replicated"], *replicated}
    suspects: list[_Suspect] = []
    for rank in range(ranks.rank or ranks.world_size, candidate.world_size, ranks.world_size):
        document = candidate.values(rank)
        theirs = children_of(document["state"]) or {}
        for path in extras:
            if not any(path.startswith(f"{prefix}.") for prefix in exempt):
                suspects += _compare(first["extras"][path], document["extras"].get(path), path, exempt)
        for key in keys:
            suspects += _compare(ours.get(key), theirs.get(key), str(key), exempt)
    different = candidate.different([names for _, names in suspects if names])
    return list(dict.fromkeys(path for path, names in suspects if names is None or names[0] in different))


def _compare(ours: Node, theirs: Node, path: str, exempt: set[str]) -> Iterator[_Suspect]:
    if path in exempt or ours == theirs:
        return
    tag = tag_of(ours)
    our_children, their_children = children_of(ours), children_of(theirs)
    if kind_of_tag(tag) and tag == tag_of(theirs):
        yield path, (theirs[tag], ours[tag])
    elif our_children is None or their_children is None or our_children.keys() != their_children.keys():
        yield path, None
    else:
        for key, child in our_children.items():
            yield from _compare(child, their_children[key], child_path(path, key), exempt)
