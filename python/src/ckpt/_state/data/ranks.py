"""What the kinds of loaders keep beside the state, for a load on another number of ranks to compare."""

from ..object_kind import Filling, Saving
from ..values import Node


def write_notes(walk: Saving, path: str, notes: Node) -> None:
    walk.document.setdefault("loaders", {})[path] = notes


def read_notes(document: Node, path: str) -> Node:
    return document.get("loaders", {}).get(path)


def is_resized(walk: Filling) -> bool:
    return walk.saved_world_size != walk.ranks.world_size


def is_replicated(walk: Filling, path: str) -> bool:
    marked = (*walk.plan.replicated_paths, *walk.document["replicated"])
    return any(path == each or path.startswith(f"{each}.") for each in marked)


def notes_of_ranks(walk: Filling, path: str, *, every_rank: bool = False) -> list[Node]:
    """Returns rank 0's first. Each loading rank reads some more, so that together they read all once."""
    rank, world_size = (0, 1) if every_rank else (walk.ranks.rank, walk.ranks.world_size)
    others = range(rank or world_size, walk.saved_world_size, world_size)
    return [read_notes(document, path) for document in (walk.document, *map(walk.document_of, others))]
