"""Reads tensors through a small part of the shared memory, so that a load needs no second copy."""

import collections
from collections.abc import Iterator, Sequence

from .._arrays.blocks import Blocks
from .._arrays.cuts import cut
from .._arrays.view import View
from .connection import Connection

# The host fills the other slots while the trainer empties one.
SLOTS, SLOT_SIZE = 4, 16 << 20
_PAGE = 4096


def is_needed_for(blocks: Blocks) -> bool:
    return blocks.size > SLOTS * SLOT_SIZE


def read_through(host: Connection, blocks: Blocks, indexes: Sequence[int]) -> Iterator[Blocks]:
    """Yields pieces of those blocks. They lie in the host's memory until the next are asked for."""
    batches = list(_batches(blocks, indexes))
    slot_size = max((_placed(batch, 0).size for batch in batches), default=0)
    slot_size += -slot_size % _PAGE
    size = min(SLOTS, len(batches)) * slot_size
    under_way: collections.deque[Blocks] = collections.deque()

    def take_oldest(new: Blocks) -> Blocks:
        host.call("read", blocks=new.message(), size=size, ahead=len(under_way) - 1)
        host.memory.map(size)
        return under_way.popleft()

    for number, batch in enumerate(batches):
        under_way.append(_placed(batch, number % SLOTS * slot_size))
        if len(under_way) < SLOTS:
            host.call("read", blocks=under_way[-1].message(), size=size, ahead=SLOTS)
        else:
            yield take_oldest(under_way[-1])
    while under_way:
        yield take_oldest(Blocks())


def _batches(blocks: Blocks, indexes: Sequence[int]) -> Iterator[list[tuple[str, View]]]:
    def place_in_files(i: int) -> tuple[bool, str]:
        """Going by this, few chunks are read twice."""
        return blocks.views[i].form.size % _PAGE != 0, blocks.names[i]

    batch: list[tuple[str, View]] = []
    size = 0
    for i in sorted(indexes, key=place_in_files):
        for piece in cut(blocks.views[i], SLOT_SIZE):
            if batch and size + piece.form.size > SLOT_SIZE:
                yield batch
                batch, size = [], 0
            batch.append((blocks.names[i], piece))
            size += piece.form.size
    if batch:
        yield batch


def _placed(batch: list[tuple[str, View]], start: int) -> Blocks:
    placed = Blocks(start)
    for name, view in batch:
        placed.add(name, view)
    return placed
