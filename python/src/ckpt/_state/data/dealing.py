"""How a DistributedSampler deals an epoch to the ranks, and how the rest is dealt to other ranks."""

import copy
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ..values import Node, Value
from .parts import index_sampler, inherits, is_batch_sampler, is_torch, length_of


class PlaceLost(Exception):
    """Says why a loader cannot go on exactly where it was."""


@dataclass
class Progress:
    """How far one rank has come, in terms that other ranks can compare."""

    epoch: int
    # The examples that all ranks together had taken of this epoch when it was last dealt.
    offset: int
    # What this rank has taken since: indices if there is a deal, and else any count.
    taken: int
    is_done: bool
    deal: Node


def is_distributed(sampler: Value) -> bool:
    bases = (
        ("torch.utils.data", "DistributedSampler"),
        ("torchdata.stateful_dataloader.sampler", "StatefulDistributedSampler"),
    )
    return inherits(sampler, "__iter__", *bases)


class Order:
    """The sampler that decides a loader's order, and how many of its items make a batch."""

    def __init__(self, loader: Value) -> None:
        outer = index_sampler(loader)
        self.is_cut = is_batch_sampler(outer)
        self.sampler = outer.sampler if self.is_cut else outer
        self._outer = outer

    @property
    def batch_size(self) -> int:
        return int(self._outer.batch_size) if self.is_cut else 1

    @property
    def smallest_batch(self) -> int:
        return self.batch_size if self.is_cut and self._outer.drop_last else 1

    def indices(self, offset: int) -> Iterator[Value]:
        """With an offset, it is this rank's share of what follows so many examples of all ranks."""
        sampler = self.sampler
        if not is_distributed(sampler):
            return iter(sampler)
        deal = sys.modules["torch.utils.data"].DistributedSampler.__iter__
        if not offset:
            return iter(deal(sampler))
        alone = copy.copy(sampler)
        alone.num_replicas, alone.rank = 1, 0
        alone.num_samples = alone.total_size = len(sampler.dataset)
        whole, ranks = list(deal(alone)), sampler.num_replicas
        # The sampler pads with the epoch's first examples too, so that no rank runs out early.
        places = range(offset + sampler.rank, offset + self._share(offset) * ranks, ranks)
        return (whole[place % len(whole)] for place in places)

    def _share(self, offset: int) -> int:
        rest, ranks = max(len(self.sampler.dataset) - offset, 0), int(self.sampler.num_replicas)
        return rest // ranks if self.sampler.drop_last else -(-rest // ranks)

    def is_done(self, offset: int, taken: int) -> bool:
        length = self._share(offset) if offset else length_of(self.sampler)
        return length is not None and length - taken < self.smallest_batch


def deal_of(loader: Value) -> Node:
    """Returns all that decides which rank gets which example, or None if that is not known."""
    if not is_torch(loader, "DataLoader") or not is_distributed(sampler := Order(loader).sampler):
        return None
    order = {"examples": len(sampler.dataset), "seed": int(sampler.seed) if sampler.shuffle else None}
    return {"ranks": int(sampler.num_replicas), "order": order}


def carry_over(saved: Sequence[Progress], deal: Node) -> tuple[int, int]:
    """Returns the epoch and the offset at which other ranks go on, or raises PlaceLost."""
    first = saved[0]
    if all(each.epoch == first.epoch for each in saved):
        if all(each.is_done for each in saved):
            return first.epoch + 1, 0
        if not any(each.taken or each.offset for each in saved):
            return first.epoch, 0
    if deal is None or first.deal is None:
        raise PlaceLost(
            "only a DataLoader with a DistributedSampler tells which examples the others have had"
        )
    if deal["order"] != first.deal["order"]:
        raise PlaceLost(f"its order was that of {first.deal['order']}, and is now that of {deal['order']}")
    if any(each != first for each in saved):
        raise PlaceLost("the ranks that saved it had come unequally far")
    return first.epoch, first.offset + first.taken * first.deal["ranks"]
