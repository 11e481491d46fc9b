"""Lets a Trainer's ranks work on folders that they may or may not share."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist
from transformers import TrainingArguments

from .._errors import from_failure, to_failure
from .._peers import Peers

T = TypeVar("T")


def on_every_rank(args: TrainingArguments, work: Callable[[], T], peers: Peers | None = None) -> list[T]:
    """Returns each rank's result. If one fails all raise, so that none is left waiting.

    With peers they wait for each other without a time limit.
    """
    if args.world_size == 1:
        return [work()]

    def gather(outcome: object) -> list[Any]:
        if peers:
            return peers.gather(outcome)
        outcomes: list[Any] = [None] * args.world_size
        dist.all_gather_object(outcomes, outcome)
        return outcomes

    try:
        result = work()
    except Exception as error:
        gather((None, to_failure(error)))
        raise
    outcomes = gather((result, None))
    for _, failure in outcomes:
        if failure:
            raise from_failure(failure)
    return [result for result, _ in outcomes]
