"""Lets a Trainer's ranks work on folders that they may or may not share."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist
from transformers import TrainingArguments

from .._errors import from_failure, to_failure

T = TypeVar("T")


def on_every_rank(args: TrainingArguments, work: Callable[[], T]) -> list[T]:
    """Returns each rank's result. If one fails all raise, so that none is left waiting."""
    if args.world_size == 1:
        return [work()]
    outcomes: list[Any] = [None] * args.world_size
    try:
        result = work()
    except Exception as error:
        dist.all_gather_object(outcomes, (None, to_failure(error)))
        raise
    dist.all_gather_object(outcomes, (result, None))
    for _, failure in outcomes:
        if failure:
            raise from_failure(failure)
    return [result for result, _ in outcomes]


def on_first_rank(args: TrainingArguments, work: Callable[[], T]) -> T | None:
    return on_every_rank(args, lambda: work() if args.process_index == 0 else None)[0]


def on_every_node(args: TrainingArguments, work: Callable[[], T]) -> T:
    """Runs work on each node's first rank, and returns its result on all of that node's."""
    results: list[Any] = on_every_rank(args, lambda: work() if args.local_process_index == 0 else None)
    result: T = results[args.process_index - args.local_process_index]
    return result
