"""Compares the copies of an array that several devices of this process hold, and picks the one to store."""

from collections.abc import Sequence
from dataclasses import dataclass

from .._arrays.immutable import Piece
from .._arrays.registry import checksums
from .._arrays.view import Role, View
from . import replicas
from .object_kind import Writer
from .replicas import Replica, Variants


@dataclass
class Named:
    name: str
    piece: Piece
    role: Role
    # None if the piece is not for the ranks to share, or says by itself which do.
    writer: Writer | None


class Choice:
    """The devices vote as ranks do."""

    def __init__(self, pieces: Sequence[Named], *, compares: bool) -> None:
        compared = [named for named in pieces if compares and len(named.piece.copies) > 1]
        arrays = [view.array for named in compared for view in named.piece.copies.values()]
        # By the ID of an array.
        self.sums = dict(zip(map(id, arrays), checksums(arrays), strict=True))
        trained: list[Variants] = []
        others: list[Variants] = []
        for named in compared:
            held = {device: self.sums[id(view.array)] for device, view in named.piece.copies.items()}
            if len(set(held.values())) > 1:
                (trained if named.role in replicas.TRAINED else others).append((named.name, held))
        self._comparison = replicas.judge(trained, others)
        self.drifted = list(self._comparison.drifts)

    def view(self, named: Named) -> View:
        copies = named.piece.copies
        return copies[self._comparison.first_in_majority(sorted(copies))]

    def replica(self, named: Named, world_size: int) -> Replica | None:
        """Returns None if only this rank has the piece."""
        holders = range(world_size) if named.writer else named.piece.holders
        is_shared = world_size > 1 and len(holders) > 1
        return Replica(named.name, self.view(named), named.role, holders, named.writer) if is_shared else None
